# A static pod, for /etc/kubernetes/manifests. It reads /etc/apilb/apilb.yaml on the host.
# It needs Kubernetes 1.29 or later.
apiVersion: v1
kind: Pod
metadata:
  name: apilb
  namespace: kube-system
  annotations: {kubectl.kubernetes.io/default-container: apilb}
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  # The agent is a sidecar, so that it stops last and sees the VIP leave.
  initContainers:
    - name: apilb
      restartPolicy: Always
      # `cargo xtask package` builds it.
      image: localhost/apilb:0.2.0
      imagePullPolicy: IfNotPresent
      args: [run, --config, /etc/apilb/apilb.yaml, --metrics, "127.0.0.1:9643"]
      env:
        # The runtimes' AppArmor profiles forbid writing below /sys.
        - {name: APILB_PIN_DIR, value: /bpf/apilb}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
          add: [BPF, PERFMON, NET_ADMIN, NET_RAW]
      resources:
        requests: {cpu: 10m, memory: 50Mi}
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
        - {name: state, mountPath: /var/lib/apilb}
        - {name: log, mountPath: /var/log/apilb}
        - {name: bpf, mountPath: /bpf}
  containers:
    # It only waits unless the config has `vip`.
    - name: vip
      image: localhost/apilb:0.2.0
      imagePullPolicy: IfNotPresent
      args: [vip, --config, /etc/apilb/apilb.yaml, --if-unset, wait]
      env:
        - {name: APILB_PIN_DIR, value: /bpf/apilb}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
          add: [NET_ADMIN, NET_RAW]
      resources:
        # On a busy node, late advertisements would move the VIP.
        requests: {cpu: 100m, memory: 20Mi}
      volumeMounts:
        - {name: config, mountPath: /etc/apilb, readOnly: true}
        - {name: state, mountPath: /var/lib/apilb}
        - {name: bpf, mountPath: /bpf, readOnly: true}
  volumes:
    - {name: config, hostPath: {path: /etc/apilb, type: Directory}}
    - {name: state, hostPath: {path: /var/lib/apilb, type: DirectoryOrCreate}}
    - {name: log, hostPath: {path: /var/log/apilb, type: DirectoryOrCreate}}
    - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
