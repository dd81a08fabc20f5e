# apilb's side of keepalived.conf. Use the same file on each node.
peers: [192.0.2.1, 192.0.2.2, 192.0.2.3]
peer-key-file: peer.key
services:
  - name: api
    frontends: [192.0.2.100:6443]
    backends: [192.0.2.1:6443, 192.0.2.2:6443, 192.0.2.3:6443]
    # An apiserver sees each client's own address, and replies straight to it.
    forwarding: direct
    # Where the network forbids that, connections get NAT, and still move with the VIP.
    nat-source: frontend
