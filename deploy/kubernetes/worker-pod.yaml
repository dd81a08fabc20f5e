# A worker's static pod, for /etc/kubernetes/manifests. It reads /etc/apilb/apilb.yaml on the host, and
# the kubelet's credentials.
apiVersion: v1
kind: Pod
metadata:
  name: apilb
  namespace: kube-system
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  containers:
    - name: apilb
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
        - {name: state, mountPath: /var/lib/apilb}
        # Whole directories, since the kubelet replaces its files.
        - {name: kubeconfig, mountPath: /etc/kubernetes, readOnly: true}
        - {name: certificate, mountPath: /var/lib/kubelet/pki, readOnly: true}
        - {name: bpf, mountPath: /bpf}
  volumes:
    - {name: config, hostPath: {path: /etc/apilb, type: Directory}}
    - {name: state, hostPath: {path: /var/lib/apilb, type: DirectoryOrCreate}}
    - {name: kubeconfig, hostPath: {path: /etc/kubernetes, type: Directory}}
    - {name: certificate, hostPath: {path: /var/lib/kubelet/pki, type: DirectoryOrCreate}}
    - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
