# /etc/apilb/apilb.yaml on every node of a cluster with no VIP.
profile: worker
services:
  - name: api
    # Not 6443, on which an apiserver calls itself.
    frontends: ["127.0.0.1:7445"]
    # One apiserver is enough to learn the others from.
    backends: [192.0.2.1:6443]
    endpoint-slices: {kubeconfig: /etc/kubernetes/kubelet.conf}
    prefer-local: true
    guard: true
