# Lets every kubelet's credentials read the list of apiservers.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: apilb-nodes, namespace: default}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: apilb-nodes, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apilb-nodes}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
