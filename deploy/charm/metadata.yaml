name: apilb
summary: A load balancer for Kubernetes apiservers that runs in the kernel
description: |
  Replaces kubeapi-load-balancer. It binds no port, so it can share a machine
  with a control plane or a worker, and it passes TLS through untouched.
assumes:
  - juju >= 2.9
provides:
  lb-consumers:
    interface: loadbalancer
  website:
    interface: http
  loadbalancer:
    interface: public-address
  cos-agent:
    interface: cos_agent
    optional: true
    limit: 1
requires:
  apiserver:
    interface: http
    optional: true
  certificates:
    interface: tls-certificates
    optional: true
    limit: 1
  ha:
    interface: hacluster
    optional: true
peers:
  peers:
    interface: apilb-peers
