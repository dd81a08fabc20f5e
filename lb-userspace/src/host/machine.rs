//! Who else uses this machine's addresses and ports.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    process::Command,
};

use anyhow::{Context as _, Result};
use ipnet::IpNet;

/// A machine may have rules of all kinds at once, or lack any of these programs.
const RULE_LISTERS: [(&str, &[&str]); 7] = [
    ("iptables-save", &[]),
    ("ip6tables-save", &[]),
    ("iptables-legacy-save", &[]),
    ("ip6tables-legacy-save", &[]),
    ("iptables-nft-save", &[]),
    ("ip6tables-nft-save", &[]),
    ("nft", &["list", "ruleset"]),
];
// Values of `st` in `/proc/net/tcp`.
const ESTABLISHED: &str = "01";
const LISTEN: &str = "0A";

#[derive(Default)]
pub(crate) struct Machine {
    pub addresses: Vec<IpAddr>,
    pub subnets: Vec<IpNet>,
    pub listeners: Vec<SocketAddr>,
    pub sockets: Vec<Socket>,
    pub redirects: Vec<Redirect>,
    /// What each firewall tool that works here lists.
    pub rulesets: Vec<String>,
}

/// A TCP socket that listens, or is established.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Socket {
    pub local: SocketAddr,
    /// `None` if it listens.
    pub remote: Option<SocketAddr>,
    /// What its owners' file descriptors name it by.
    pub inode: u64,
}

impl Socket {
    pub(crate) fn listener(&self) -> Option<SocketAddr> {
        self.remote.is_none().then_some(self.local)
    }
}

/// A firewall rule that sends TCP ports elsewhere, as a pod's `hostPort` does.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Redirect {
    /// `None` for any of the machine's addresses.
    pub destination: Option<IpNet>,
    pub ports: Vec<RangeInclusive<u16>>,
}

impl Machine {
    pub(crate) fn inspect() -> Result<Self> {
        let subnets = super::subnets()?;
        let v4 = fs::read_to_string("/proc/self/net/tcp")
            .context("cannot list the listening sockets")?;
        let v6 = fs::read_to_string("/proc/self/net/tcp6").unwrap_or_default();
        let list = |(program, arguments)| {
            let output = Command::new(program).args(arguments).output().ok()?;
            output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
        };
        let rulesets: Vec<_> = RULE_LISTERS.into_iter().filter_map(list).collect();
        let sockets: Vec<_> = v4.lines().chain(v6.lines()).filter_map(socket).collect();
        Ok(Self {
            addresses: subnets.iter().map(IpNet::addr).collect(),
            subnets,
            listeners: sockets.iter().filter_map(Socket::listener).collect(),
            sockets,
            redirects: rulesets
                .iter()
                .flat_map(|listing| listing.lines())
                .filter_map(redirect)
                .collect(),
            rulesets,
        })
    }

    pub(crate) fn is_on_link(&self, address: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(&address))
    }

    /// What would lose its clients to this frontend. A server on all addresses does not own a VIP.
    pub(crate) fn user_of(
        &self,
        frontend: SocketAddr,
        is_own_address: bool,
    ) -> Option<&'static str> {
        let (address, port) = (frontend.ip(), frontend.port());
        let listens = |&listener: &SocketAddr| {
            accepts(listener, frontend) && (is_own_address || listener.ip() == address)
        };
        let redirects = |rule: &Redirect| {
            rule.ports.iter().any(|ports| ports.contains(&port))
                && rule.destination.map_or(is_own_address, |net| net.contains(&address))
        };
        let server = self.listeners.iter().any(listens).then_some("a local server");
        server.or(self.redirects.iter().any(redirects).then_some("a hostPort rule"))
    }
}

/// Whether a socket that is bound to `listener` can take connections to `address`, if the host has that.
pub(crate) fn accepts(listener: SocketAddr, address: SocketAddr) -> bool {
    let is_on_all = listener.ip().is_unspecified() && (listener.is_ipv6() || address.is_ipv4());
    listener.port() == address.port() && (listener.ip() == address.ip() || is_on_all)
}

/// Reads a line such as `0: 0100007F:1F90 00000000:0000 0A ...`.
fn socket(line: &str) -> Option<Socket> {
    let [_, local, remote, state @ (LISTEN | ESTABLISHED), _, _, _, _, _, inode, ..] =
        line.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let remote = Some(endpoint(remote)?).filter(|_| state == ESTABLISHED);
    Some(Socket { local: endpoint(local)?, remote, inode: inode.parse().ok()? })
}

/// Reads an address, which is words in host order, and its port.
fn endpoint(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let word = |at| u32::from_str_radix(address.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&*bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// Reads a rule in the syntax of iptables or of nftables.
fn redirect(line: &str) -> Option<Redirect> {
    // Leaves out the quoted comments.
    let words: Vec<_> = line
        .split('"')
        .step_by(2)
        .flat_map(|part| part.split([' ', '\t', ',']))
        .filter(|word| !word.is_empty())
        .collect();
    let has = |wanted: &[&str]| words.iter().any(|word| wanted.contains(word));
    if !has(&["DNAT", "REDIRECT", "dnat", "redirect"]) || has(&["udp", "sctp"]) {
        return None;
    }
    let after = |keys: &[&str]| {
        let at = words.iter().position(|word| keys.contains(word))?;
        let is_negated = words[..at].last() == Some(&"!");
        (!is_negated).then(|| words[at + 1..].iter().skip_while(|word| **word == "{"))
    };
    let range = |word: &&str| {
        let (first, last) = word.split_once([':', '-']).unwrap_or((word, word));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let ports: Vec<_> = after(&["--dport", "--dports", "dport"])?.map_while(range).collect();
    let network =
        |word: &&str| word.parse().or_else(|_| word.parse::<IpAddr>().map(IpNet::from)).ok();
    let destination = after(&["-d", "daddr"]).and_then(|mut words| network(words.next()?));
    (!ports.is_empty()).then_some(Redirect { destination, ports })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_host_ports_in_both_syntaxes() {
        let cases = [
            (
                "-A CNI-DN-1 -p tcp -m tcp --dport 443 -j DNAT --to-destination 10.1.0.5:8443",
                None,
                vec![443..=443],
            ),
            (
                "-A X -d 192.0.2.1/32 -p tcp -m multiport --dports 80,440:449 -j REDIRECT",
                Some("192.0.2.1/32"),
                vec![80..=80, 440..=449],
            ),
            (
                "\t\tip daddr 192.0.2.1 tcp dport { 80, 443 } dnat ip to 10.1.0.5",
                Some("192.0.2.1/32"),
                vec![80..=80, 443..=443],
            ),
            (
                "\t\tfib daddr type local tcp dport 443 counter packets 7 bytes 9 dnat to 10.1.0.5:443",
                None,
                vec![443..=443],
            ),
        ];
        for (rule, destination, ports) in cases {
            assert_eq!(
                redirect(rule),
                Some(Redirect { destination: destination.map(|net| net.parse().unwrap()), ports }),
                "{rule}"
            );
        }
    }

    #[test]
    fn other_rules_are_no_host_ports() {
        for rule in [
            "-A KUBE-SERVICES -d 10.96.0.1/32 -p tcp -m tcp --dport 443 -j KUBE-SVC-1",
            "-A KUBE-SEP-1 -p tcp -m tcp -j DNAT --to-destination 192.0.2.11:443",
            "-A CNI-DN-1 -p udp -m udp --dport 443 -j DNAT --to-destination 10.1.0.5:443",
            "-A INPUT -p tcp -m comment --comment \"no dnat here\" --dport 443 -j ACCEPT",
            "tcp dport != 443 dnat to 10.1.0.5",
        ] {
            assert_eq!(redirect(rule), None, "{rule}");
        }
    }

    #[test]
    fn sees_a_real_listener() {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let table = fs::read_to_string("/proc/self/net/tcp").unwrap();
        let mut listeners = table.lines().filter_map(|line| socket(line)?.listener());
        assert!(listeners.any(|found| found == server.local_addr().unwrap()));
    }
}
