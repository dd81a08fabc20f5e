//! A node's own cgroup in each of the machine's hierarchies.

use std::{fs, path::PathBuf};

use crate::Sandbox;

const ROOT: &str = "/sys/fs/cgroup";

/// Makes them, and returns each with the mount point of its hierarchy. They end with the sandbox.
pub(super) fn add(sandbox: &Sandbox, name: &str) -> Vec<[PathBuf; 2]> {
    let read = |file| fs::read_to_string(file).expect("/proc is not mounted");
    let hierarchies = hierarchies(&read("/proc/self/mounts"), &read("/proc/self/cgroup"));
    assert!(!hierarchies.is_empty(), "the nodes need cgroups, and {ROOT} has none");
    let add = |[parent, mount_point]: [PathBuf; 2]| {
        let own = sandbox.add_cgroup_below(&parent, name);
        if own.join("cgroup.clone_children").exists() && own.join("cpuset.cpus").exists() {
            // In version 1 a new cpuset is empty, and takes no process.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                let inherited = fs::read(parent.join(file)).expect("cannot read a cpuset");
                fs::write(own.join(file), inherited).expect("cannot fill a cpuset");
            }
            fs::write(own.join("cgroup.clone_children"), "1").expect("cannot fill a cpuset");
        }
        [own, mount_point]
    };
    hierarchies.into_iter().map(add).collect()
}

/// The cgroup to go below in each mounted hierarchy, and its mount point.
///
/// In version 1 that is our own, so that its limits still hold. In version 2 it is the top, since a
/// cgroup with processes passes no controllers on.
fn hierarchies(mounts: &str, memberships: &str) -> Vec<[PathBuf; 2]> {
    let hierarchy = |mount: &str| {
        let [_, point, kind, options, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let own = |line: &'_ str| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let is_mounted = |name| options.split(',').any(|option| option == name);
            controllers.split(',').all(is_mounted).then(|| format!("{point}{path}"))
        };
        let parent = match kind {
            "cgroup" => memberships.lines().find_map(own)?,
            "cgroup2" => point.to_owned(),
            _ => return None,
        };
        point.starts_with(ROOT).then(|| [parent.into(), point.into()])
    };
    mounts.lines().filter_map(hierarchy).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_are_found() {
        let mounts = "tmpfs /sys/fs/cgroup tmpfs rw 0 0\n\
            cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0\n\
            cgroup /sys/fs/cgroup/systemd cgroup rw,name=systemd 0 0\n\
            cgroup2 /run/elsewhere cgroup2 rw 0 0\n\
            cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n";
        let found = hierarchies(mounts, "2:cpu,cpuacct:/job\n1:name=systemd:/\n0::/job\n");
        let expected =
            [["cpu,cpuacct/job", "cpu,cpuacct"], ["systemd", "systemd"], ["unified", "unified"]];
        assert_eq!(found, expected.map(|pair| pair.map(|path| PathBuf::from(ROOT).join(path))));
    }
}
