# Three apiservers behind port 6443 of a floating address. docs/configuration.md has every key.
services:
  - name: api
    frontends: ["192.0.2.100:6443"]
    backends:
      - 192.0.2.11:6443
      - 192.0.2.12:6443
      - 192.0.2.13:6443
    # Should a frontend be on an apiserver's own address too, its kubelet still notices when it is dead.
    own-address: strict
    # The host's firewall does not apply to a frontend.
    allow: [192.0.2.0/24]
