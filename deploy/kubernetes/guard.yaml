# Adds `guard` to a running cluster. `kubectl delete` takes it off the nodes again.
# Label each node that runs another apilb: kubectl label node NAME apilb/guard=off
apiVersion: v1
kind: ServiceAccount
metadata: {name: apilb-guard, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: apilb-guard, namespace: default}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: apilb-guard, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: apilb-guard}
subjects:
  - {kind: ServiceAccount, name: apilb-guard, namespace: kube-system}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: apilb-guard, namespace: kube-system}
data:
  apilb.yaml: |
    profile: worker
    services:
      - name: api
        guard: true
        backends: []
        # With no kubeconfig, it uses the pod's service account.
        endpoint-slices: {}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: apilb-guard, namespace: kube-system}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: apilb-guard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: apilb-guard}
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      serviceAccountName: apilb-guard
      tolerations: [{operator: Exists}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  - {key: apilb/guard, operator: NotIn, values: ["off"]}
      containers:
        - name: apilb
          # `cargo xtask package` builds it.
          image: localhost/apilb:0.2.0
          imagePullPolicy: IfNotPresent
          args: [run, --config, /etc/apilb/apilb.yaml, --metrics, "127.0.0.1:9643", --detach-on-stop]
          env:
            # The usual pins, with a state directory of its own. So it refuses to start beside another apilb.
            - {name: APILB_PIN_DIR, value: /bpf/apilb}
            - {name: APILB_STATE_DIR, value: /var/lib/apilb-guard}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, NET_ADMIN, NET_RAW]
          resources:
            requests: {cpu: 10m, memory: 30Mi}
          startupProbe:
            httpGet: {host: 127.0.0.1, port: 9643, path: /livez}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9643, path: /livez}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9643, path: /readyz}
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/apilb, readOnly: true}
            - {name: state, mountPath: /var/lib/apilb-guard}
            - {name: bpf, mountPath: /bpf}
      volumes:
        - {name: config, configMap: {name: apilb-guard}}
        - {name: state, emptyDir: {}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
