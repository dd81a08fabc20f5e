description: Lets apilb load eBPF programs and mount a BPF filesystem
config:
  security.privileged: "true"
  security.nesting: "true"
  raw.lxc: |
    lxc.apparmor.profile=unconfined
    lxc.mount.auto=proc:rw sys:rw
    lxc.cap.drop=
