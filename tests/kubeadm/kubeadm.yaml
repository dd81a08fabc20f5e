# Follows the ClusterConfiguration of docs/kubeadm.md, with what nodes on one machine need.
networking: {podSubnet: 198.51.100.0/24, serviceSubnet: 203.0.113.0/24}
controllerManager:
  extraArgs: [{name: allocate-node-cidrs, value: "false"}]
dns: {disabled: true}
etcd:
  local:
    # kubeadm chooses etcd's flags by this.
    imageTag: 3.5.16-0
    # A cut loses no page cache here, and all nodes share one disk.
    extraArgs: [{name: unsafe-no-fsync, value: "true"}]
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
# The machine's disk and swap are not the node's.
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%, imagefs.available: 0%}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
# Both would change what the nodes share with the machine.
conntrack: {maxPerCore: 0}
oomScoreAdj: 0
