name: kubernetes-control-plane
requires:
  loadbalancer-internal: {interface: loadbalancer, limit: 1}
  loadbalancer-external: {interface: loadbalancer, limit: 1}
