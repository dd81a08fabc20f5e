options:
  loadbalancer-ips:
    type: string
    default: ""
    description: |
      Space-separated addresses that something other than hacluster floats onto
      the units or puts in front of them. Consumers are given the first.
  ha-cluster-vip:
    type: string
    default: ""
    description: |
      Space-separated addresses for hacluster to float. Consumers are given the
      first, once it floats.
  ha-cluster-dns:
    type: string
    default: ""
    description: |
      Space-separated names for hacluster to keep in MAAS DNS. Consumers are
      given the first. Ignored if ha-cluster-vip is set.
  port:
    type: int
    default: 443
    description: The front port for the backends of the apiserver relation.
  frontend-addresses:
    type: string
    default: ""
    description: |
      Space-separated addresses to balance on and to answer with, in place of the unit's own.
  allow:
    type: string
    default: ""
    description: |
      Space-separated addresses and prefixes that may connect. Empty means
      everyone. The machine's firewall does not apply to a frontend.
  forwarding:
    type: string
    default: nat
    description: |
      nat or direct. With direct, an apiserver that shares its machine with a
      unit sees each client's own address, and replies straight to it. Other
      backends still get NAT. Set nat before going back to version 0.1.0.
  open-ports:
    type: string
    default: auto
    description: |
      Whether to tell Juju of the front ports, for `juju expose`: always, never,
      or auto, which leaves 6443 to a control plane on the same machine, and 80
      and 443 to a worker.
  strict-own-address:
    type: boolean
    default: true
    description: |
      Behind a VIP, let the machine's connections to its own apiserver's address
      fail while that is down, so that its checks notice. Turn this off before
      going back to version 0.1.0.
  extra_sans:
    type: string
    default: ""
    description: |
      Space-separated names that kubeapi-load-balancer added to its certificate.
      After a refresh from that charm, nginx goes on serving until every
      apiserver's certificate has them. They have no other effect.
