//! What else a Kubernetes node has: pods, kube-proxy's rules, cgroups.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    process::Command,
};

use nix::mount::{MsFlags, mount};

use crate::{Family, Host, Lab, Subnet, wait_until};

const POD_GATEWAY: u8 = 1;

impl Lab {
    /// Adds a pod to the balancer, on the routed subnet: behind a veth of its own, or on the bridge `cni0`.
    pub fn add_pod(&self, number: u8, bridged: bool) -> Host {
        let (node, family, name) = (&self.balancer, self.family, format!("pod{number}"));
        let pod = Host::new(&self.sandbox, &name);
        let [gateway, address] =
            [POD_GATEWAY, number].map(|number| Subnet::Routed.address(family, number));
        node.forward();
        node.run(&format!(
            "ip link add {name} up type veth peer name eth0 netns {}",
            pod.namespace
        ));
        pod.run("ip link set eth0 up");
        pod.run(&format!("ip address add {} dev eth0", Subnet::Routed.prefix(family, number)));
        if bridged {
            node.run("ip link add cni0 up address 02:00:00:00:02:01 type bridge mcast_snooping 0");
            node.run(&format!(
                "ip address add {} dev cni0",
                Subnet::Routed.prefix(family, POD_GATEWAY)
            ));
            node.run(&format!("ip link set {name} master cni0"));
        } else {
            node.run(&format!("ip address add {gateway} dev {name}"));
            node.run(&format!("ip route add {address} dev {name}"));
        }
        for subnet in [Subnet::Near, Subnet::Far] {
            pod.run(&format!("ip route add {} via {gateway}", subnet.prefix(family, 0)));
        }
        wait_until("the pod's link is up", || {
            let link = node.run(&format!("ip -details link show {name}"));
            link.contains("state UP")
                && (!bridged || link.contains("state forwarding"))
                && pod.run("ip -6 address show dev eth0 -tentative").contains("fe80")
        });
        pod
    }

    /// Gives the balancer rules like kube-proxy's, and returns the cluster address that leads to `backend`.
    ///
    /// Pods, and the host's connections to that address, are masqueraded to random ones of `ports`.
    pub fn add_kube_proxy(&self, backend: SocketAddr, ports: &str) -> SocketAddr {
        let ip = if self.family == Family::V4 { "ip" } else { "ip6" };
        let (service, pods): (IpAddr, _) =
            (Subnet::Far.address(self.family, 200), Subnet::Routed.prefix(self.family, 0));
        let to_service = format!("{ip} daddr {service} tcp dport 443 dnat to {backend}");
        let masquerade = format!("meta l4proto tcp masquerade to :{ports} fully-random");
        let strict = |hook| {
            format!(
                "chain {hook} {{ type filter hook {hook} priority 0; meta l4proto tcp ct state invalid counter drop; }}"
            )
        };
        self.balancer.add_rules(&format!(
            "table {ip} kube {{
                chain prerouting {{ type nat hook prerouting priority -100; {to_service}; }}
                chain local {{ type nat hook output priority -100; {to_service}; }}
                chain postrouting {{
                    type nat hook postrouting priority 100
                    {ip} saddr {pods} oifname eth0 {masquerade}
                    ct status dnat oifname eth0 {masquerade}
                }}
                {}\n{}\n{}
            }}",
            strict("input"),
            strict("forward"),
            strict("output"),
        ));
        self.balancer.run(&format!("ip route add {service} dev eth0"));
        SocketAddr::new(service, 443)
    }

    /// Makes a cgroup, which ends with the lab.
    pub fn add_cgroup(&self) -> Cgroup {
        let root = self.sandbox.path("cgroup");
        fs::create_dir(&root).expect("cannot make a mount point");
        mount(Some("cgroup2"), &root, Some("cgroup2"), MsFlags::empty(), None::<&str>)
            .expect("cannot mount cgroup2");
        Cgroup { path: self.sandbox.add_cgroup_below(&root, "clients") }
    }
}

/// A cgroup of version 2.
pub struct Cgroup {
    /// Its directory.
    pub path: PathBuf,
}

impl Cgroup {
    /// Connects from a process in it, and returns the backend's greeting.
    #[track_caller]
    pub fn connect(&self, host: &Host, to: SocketAddr) -> String {
        let script = r#"echo $$ > "$0/cgroup.procs" && exec 3<> "/dev/tcp/$1/$2" && printf E >&3 && head -c 64 <&3"#;
        let mut command = Command::new("bash");
        command
            .args(["-c", script])
            .arg(&self.path)
            .args([to.ip().to_string(), to.port().to_string()]);
        host.output(&mut command).expect_success()
    }
}
