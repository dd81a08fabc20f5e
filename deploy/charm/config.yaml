options:
  loadbalancer-ips:
    type: string
    default: ""
    description: |
      Addresses that something else puts in front of the units, apart by spaces.
      Consumers are given the first.
  ha-cluster-vip:
    type: string
    default: ""
    description: |
      Addresses for hacluster to float, apart by spaces. They become the
      frontends, and consumers are given the first.
  ha-cluster-dns:
    type: string
    default: ""
    description: |
      Names for hacluster to keep in MAAS DNS, apart by spaces. Consumers are
      given the first. Ignored if ha-cluster-vip is set.
  port:
    type: int
    default: 443
    description: The front port for the backends of the apiserver relation.
  frontend-addresses:
    type: string
    default: ""
    description: |
      Addresses to balance on, apart by spaces, in place of the VIPs or the
      unit's own addresses.
  allow:
    type: string
    default: ""
    description: |
      Addresses and prefixes that may connect, apart by spaces. Empty means
      everyone. The machine's firewall does not apply to a frontend.
  open-ports:
    type: string
    default: auto
    description: |
      Whether to tell Juju of the front ports, for `juju expose`: always, never,
      or auto, which does so only on a machine with no other principal unit.
