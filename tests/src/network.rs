//! Hosts, and the switch that joins them.

use std::{
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::PathBuf,
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    thread,
};

use nix::sched::{CloneFlags, setns};

use crate::{
    process::{self, Output, Process},
    sandbox::{Sandbox, namespace_path},
};

/// An address family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// What the veths offload, and which hook apilb is asked to use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wire {
    /// Finished checksums and single frames, as on a cable, and native XDP.
    Xdp,
    /// Native XDP, which must leave the veths' unfinished checksums to tc.
    XdpOffloaded,
    /// As on a cable, and tc.
    Tc,
    /// Untouched veths and default settings, as in a container.
    TcOffloaded,
}

impl Wire {
    /// The value of `datapath`.
    pub fn datapath(self) -> &'static str {
        match self {
            Self::Xdp | Self::XdpOffloaded => "xdp",
            Self::Tc => "tc",
            Self::TcOffloaded => "auto",
        }
    }
}

/// One of the three documentation networks, each with an IPv6 twin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subnet {
    /// 192.0.2.0/24 and `2001:db8::/64`.
    Near,
    /// 198.51.100.0/24 and `2001:db8:1::/64`.
    Far,
    /// 203.0.113.0/24 and `2001:db8:2::/64`, on no link.
    Routed,
}

impl Subnet {
    /// The address with this last number.
    pub fn address(self, family: Family, number: u8) -> IpAddr {
        let [a, b, c] = [[192, 0, 2], [198, 51, 100], [203, 0, 113]][self as usize];
        match family {
            Family::V4 => Ipv4Addr::new(a, b, c, number).into(),
            Family::V6 => {
                Ipv6Addr::new(0x2001, 0xdb8, self as u16, 0, 0, 0, 0, number.into()).into()
            }
        }
    }

    /// That address with the network's prefix length.
    pub fn prefix(self, family: Family, number: u8) -> String {
        format!("{}/{}", self.address(family, number), if family == Family::V4 { 24 } else { 64 })
    }
}

/// A network namespace.
#[derive(Clone)]
pub struct Host {
    /// Its name in the lab.
    pub name: String,
    /// Its name for `ip netns`.
    pub namespace: String,
    pub(crate) sandbox: Arc<Sandbox>,
    /// Its `apilb`, if that is not the one of this build.
    pub(crate) binary: Option<PathBuf>,
}

impl Host {
    pub(crate) fn new(sandbox: &Arc<Sandbox>, name: &str) -> Self {
        let host = Self {
            name: name.to_owned(),
            namespace: sandbox.add_namespace(name),
            sandbox: sandbox.clone(),
            binary: None,
        };
        // A new namespace may inherit forwarding and filters. Duplicate address detection would take a second.
        for setting in [
            "ipv4/ip_forward",
            "ipv4/conf/all/rp_filter",
            "ipv4/conf/default/rp_filter",
            "ipv6/conf/all/forwarding",
            "ipv6/conf/all/accept_dad",
            "ipv6/conf/default/accept_dad",
        ] {
            host.sysctl(setting, "0");
        }
        host.run("ip link set lo up");
        host
    }

    /// Moves the calling thread to this host.
    pub fn enter(&self) {
        let namespace = File::open(namespace_path(&self.namespace)).expect("the namespace is gone");
        setns(namespace, CloneFlags::CLONE_NEWNET).expect("cannot enter a namespace");
    }

    /// Does something on this host. Sockets and processes that it makes stay there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let there = || {
            self.enter();
            work()
        };
        thread::scope(|scope| scope.spawn(there).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Runs a command whose words hold no spaces, and returns what it printed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        self.output(Command::new(words.next().expect("the command is empty")).args(words))
            .expect_success()
    }

    /// Runs a command to its end.
    pub fn output(&self, command: &mut Command) -> Output {
        self.inside(|| Output::of(command))
    }

    /// Starts a server.
    pub fn spawn(&self, command: &mut Command) -> Process {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let log = self.sandbox.path(&format!(
            "{}-{}.log",
            self.name,
            COUNT.fetch_add(1, Ordering::Relaxed)
        ));
        let open =
            || File::options().create(true).append(true).open(&log).expect("cannot create a log");
        command.stdin(Stdio::null()).stdout(open()).stderr(open());
        Process { child: self.sandbox.spawn(|| self.inside(|| process::start(command))), log }
    }

    /// Loads nftables rules.
    pub fn add_rules(&self, rules: &str) {
        self.run(&format!("nft -f {}", self.sandbox.write(&format!("{}.nft", self.name), rules)));
    }

    /// Turns IP forwarding on.
    pub fn forward(&self) {
        self.sysctl("ipv4/ip_forward", "1");
        self.sysctl("ipv6/conf/all/forwarding", "1");
    }

    /// Sets a value under `/proc/sys/net`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.inside(|| fs::write(format!("/proc/sys/net/{name}"), value))
            .unwrap_or_else(|error| panic!("cannot set {name}: {error}"));
    }
}

/// A host with a bridge for each subnet.
pub(crate) struct Switch {
    pub host: Host,
    wire: Wire,
}

impl Switch {
    pub(crate) fn new(sandbox: &Arc<Sandbox>, wire: Wire) -> Self {
        let host = Host::new(sandbox, "switch");
        host.sysctl("ipv6/conf/default/disable_ipv6", "1");
        for subnet in [Subnet::Near, Subnet::Far] {
            host.run(&format!("ip link add {subnet:?} up type bridge mcast_snooping 0"));
        }
        // A switch does not look into packets.
        host.inside(|| {
            ["iptables", "ip6tables"].map(|name| {
                fs::write(format!("/proc/sys/net/bridge/bridge-nf-call-{name}"), "0").ok()
            })
        });
        Self { host, wire }
    }

    /// Gives `host` an interface on `subnet`, with both addresses that end in `number`.
    pub(crate) fn plug(&self, host: &Host, interface: &str, subnet: Subnet, number: u8) {
        let port = format!("{}-{interface}", host.name);
        let (namespace, mac) =
            (&host.namespace, format!("02:00:00:00:{:02x}:{number:02x}", subnet as u8));
        self.host.run(&format!("ip link add {port} up master {subnet:?} type veth peer name {interface} address {mac} netns {namespace}"));
        if matches!(self.wire, Wire::Xdp | Wire::Tc) {
            self.host.run(&format!("ethtool -K {port} tx off tso off gso off"));
            host.run(&format!("ethtool -K {interface} tx off tso off gso off"));
        }
        if host.name.starts_with("lb") && self.wire.datapath() == "xdp" {
            // A veth loses what XDP sends unless its peer polls, which GRO turns on.
            self.host.run(&format!("ethtool -K {port} gro on"));
        }
        host.run(&format!("ip link set {interface} up"));
        for family in [Family::V4, Family::V6] {
            host.run(&format!("ip address add {} dev {interface}", subnet.prefix(family, number)));
        }
        // The kernel notices a carrier, and starts the port, a moment later.
        crate::wait_until("the link is up", || {
            self.host
                .run(&format!("ip -details link show {port}"))
                .contains("bridge_slave state forwarding")
                && host
                    .run(&format!("ip -6 address show dev {interface} -tentative"))
                    .contains("scope global")
        });
    }
}
