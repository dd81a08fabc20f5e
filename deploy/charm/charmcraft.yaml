# For `charmcraft pack --platform NAME`, once a release build for that platform has been copied to bin/apilb.
# `cargo xtask package` makes the same charm without charmcraft.
type: charm
platforms:
  ubuntu@22.04:amd64:
  ubuntu@24.04:amd64:
  ubuntu@22.04:arm64:
  ubuntu@24.04:arm64:
parts:
  apilb:
    plugin: dump
    source: .
    prime: [dispatch, bin/apilb, lxd-profile.yaml]
