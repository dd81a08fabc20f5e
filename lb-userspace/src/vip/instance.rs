//! The VRRP instance of this host, and keepalived's config for it. Pure.

use std::{net::IpAddr, path::Path, time::Duration};

use anyhow::Result;
use ipnet::IpNet;

use crate::{
    config::Vip,
    error,
    host::{Host, Link, Route},
};

/// The highest priority of a router that does not own its address.
const TOP_PRIORITY: usize = 254;
/// What stands between a VIP and its interface in keepalived's config.
const DEV: &str = " dev ";

#[derive(Debug, PartialEq)]
pub(crate) struct Instance {
    /// The interface that advertisements go through.
    interface: String,
    /// This node's address and the others'. `None` on a node that has no peers, which uses multicast.
    unicast: Option<(IpAddr, Vec<IpAddr>)>,
    is_v4: bool,
    router_id: u32,
    priority: usize,
    interval: Duration,
    /// Each with its interface.
    pub addresses: Vec<(IpAddr, String)>,
}

impl Instance {
    /// `host` must have the routes to `peers`.
    pub(crate) fn new(vip: &Vip, peers: &[IpAddr], host: &Host) -> Result<Self> {
        check_membership(peers, host)?;
        let place = |&address| {
            check_not_own(address, host)?;
            anyhow::Ok((address, interface_for(address, vip, host)?.name.clone()))
        };
        let addresses: Vec<_> = vip.addresses.iter().map(place).collect::<Result<_>>()?;
        let is_v4 = vip.is_vrrp_v4(peers);
        let of_family = peers.iter().copied().filter(|peer| peer.is_ipv4() == is_v4);
        let (own, others): (Vec<_>, Vec<_>) = of_family.partition(|&peer| host.has_address(peer));
        let way = others.iter().find_map(|&peer| match host.route(peer)? {
            Route::Remote { next_hop, source } => {
                Some((host.links.get(&next_hop.interface)?, source))
            }
            Route::Local => None,
        });
        let (interface, unicast, priority) = match (way, others.first()) {
            (Some((link, source)), _) => {
                let source = own.first().copied().unwrap_or(source);
                // With one priority, all standbys would take over at the same moment.
                let rank = others.iter().filter(|&&peer| peer < source).count();
                let priority = TOP_PRIORITY - rank * (TOP_PRIORITY / (others.len() + 1));
                (link.name.clone(), Some((source, others)), priority)
            }
            (None, Some(peer)) => {
                return Err(error::with_help(
                    format!("this host has no route to its peer {peer}"),
                    "correct `peers`, or bring the interface up",
                ));
            }
            (None, None) => (addresses[0].1.clone(), None, TOP_PRIORITY),
        };
        let (router_id, interval) = (vip.router_id(), vip.interval());
        Ok(Self { interface, unicast, is_v4, router_id, priority, interval, addresses })
    }

    /// keepalived takes part in the election only while the file `fault` holds 0.
    pub(super) fn config(&self, fault: &Path) -> String {
        let Self { interface, router_id, priority, .. } = self;
        let unicast = self.unicast.as_ref().map_or_else(String::new, |(source, peers)| {
            let peers = block("unicast_peer", peers.iter().map(ToString::to_string));
            format!("    unicast_src_ip {source}\n{peers}")
        });
        // keepalived ignores a holder that advertises other addresses than it would itself. So it
        // advertises only the first, and the rest can change on one node after another.
        let first = self.addresses.iter().find(|(address, _)| address.is_ipv4() == self.is_v4);
        let addresses = |key, is_first| {
            let own = self.addresses.iter().filter(|&it| (Some(it) == first) == is_first);
            block(key, own.map(|(address, interface)| format!("{address}{DEV}{interface}")))
        };
        format!(
            "# Written by `apilb vip` from apilb's config. Changes here are lost.
global_defs {{
    vrrp_version 3
    # A node that has held the VIP by mistake leaves its MAC address in the clients' caches.
    vrrp_garp_master_refresh 3
}}

track_file apilb {{
    file \"{fault}\"
    weight 0
}}

vrrp_instance apilb {{
    interface {interface}
    virtual_router_id {router_id}
    priority {priority}
    advert_int {interval:.2}
    # A node that comes back does not take the VIP from one that serves.
    state BACKUP
    nopreempt
{unicast}{advertised}{carried}    track_file {{
        apilb
    }}
}}
",
            fault = fault.display(),
            interval = self.interval.as_secs_f64(),
            advertised = addresses("virtual_ipaddress", true),
            carried = addresses("virtual_ipaddress_excluded", false),
        )
    }
}

/// The VIPs in a config that [`Instance::config`] has made.
pub(super) fn addresses_in(config: &str) -> impl Iterator<Item = IpAddr> {
    config.lines().filter_map(|line| line.split_once(DEV)?.0.trim().parse().ok())
}

/// The holder tells only the nodes in `peers` that it lives, so any other would take the VIP as well.
pub(super) fn check_membership(peers: &[IpAddr], host: &Host) -> Result<()> {
    if peers.is_empty() || peers.iter().any(|&peer| host.has_address(peer)) {
        return Ok(());
    }
    Err(error::with_help(
        "`peers` has no address of this host, so it may not hold the VIP",
        "list every node in `peers`, this one too, and the same on all nodes",
    ))
}

/// Nothing, if there are no lines.
fn block(key: &str, lines: impl Iterator<Item = String>) -> String {
    let lines = lines.collect::<Vec<_>>().join("\n        ");
    if lines.is_empty() { lines } else { format!("    {key} {{\n        {lines}\n    }}\n") }
}

fn subnets(host: &Host) -> impl Iterator<Item = (&Link, &IpNet)> {
    host.links.values().flat_map(|link| link.addresses.iter().map(move |net| (link, net)))
}

/// keepalived adds an address without a subnet, and takes any that it finds away when it starts.
fn check_not_own(address: IpAddr, host: &Host) -> Result<()> {
    let is_own = |net: &IpNet| net.addr() == address && net.prefix_len() < net.max_prefix_len();
    let Some((link, net)) = subnets(host).find(|(_, net)| is_own(net)) else { return Ok(()) };
    Err(error::with_help(
        format!("the VIP {address} is an address that {} has of its own, as {net}", link.name),
        "choose a free address; if another keepalived floats this one, stop that first",
    ))
}

pub(super) fn interface_for<'a>(address: IpAddr, vip: &Vip, host: &'a Host) -> Result<&'a Link> {
    if let Some((_, net)) = subnets(host).find(|(_, net)| {
        address.is_ipv4()
            && net.prefix_len() < 31
            && [net.network(), net.broadcast()].contains(&address)
    }) {
        return Err(error::with_help(
            format!("the VIP {address} is the network or broadcast address of {}", net.trunc()),
            "choose a free address",
        ));
    }
    if let Some(name) = &vip.interface {
        return host.links.values().find(|link| link.name == *name).ok_or_else(|| {
            error::with_help(
                format!("this host has no interface {name}"),
                "correct `interface` in `vip`, or leave it out",
            )
        });
    }
    let around = subnets(host).filter(|(link, net)| {
        link.mac.is_some() && net.contains(&address) && net.addr() != address
    });
    let closest = around.max_by_key(|(link, net)| (net.prefix_len(), link.is_running));
    closest.map(|(link, _)| link).ok_or_else(|| {
        error::with_help(
            format!("no Ethernet interface of this host has a subnet with the VIP {address}"),
            format!("choose a free address of the nodes' subnet, or write `vip: {{addresses: [{}], interface: NAME}}`", crate::config::print::scalar(address)),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Neighbour;

    fn addresses(text: &str) -> Vec<IpAddr> {
        text.split_whitespace().map(|word| word.parse().unwrap()).collect()
    }

    /// The peers are on `eth0`. `eth1` has a narrower subnet, and the IPv6 one.
    fn instance(vip: &str, interface: Option<&str>, peers: &str) -> Result<Instance> {
        let link = |name: &str, nets: &str| Link {
            name: name.to_owned(),
            mac: Some([2; 6]),
            addresses: nets.split(' ').map(|net| net.parse().unwrap()).collect(),
            ..Link::default()
        };
        let links = [
            (2, link("eth0", "192.0.2.2/24 192.0.2.100/32")),
            (3, link("eth1", "192.0.2.130/25 2001:db8::2/64")),
        ];
        let route = |address: IpAddr| {
            let (next_hop, source) = (Neighbour { interface: 2, address }, [192, 0, 2, 2].into());
            (address, Some(Route::Remote { next_hop, source }))
        };
        let routes = addresses("192.0.2.1 192.0.2.3").into_iter().map(route).collect();
        let host = Host { links: links.into(), routes, ..Host::default() };
        let vip = Vip {
            addresses: addresses(vip),
            interface: interface.map(str::to_owned),
            ..Vip::default()
        };
        Instance::new(&vip, &addresses(peers), &host)
    }

    #[test]
    fn each_address_goes_to_its_subnet_and_vrrp_to_the_peers() {
        let found = instance(
            "2001:db8::100 192.0.2.200 192.0.2.100",
            None,
            "192.0.2.1 192.0.2.2 192.0.2.3",
        )
        .unwrap();
        let interfaces: Vec<_> = found.addresses.iter().map(|(_, name)| name.as_str()).collect();
        assert_eq!(interfaces, ["eth1", "eth1", "eth0"]);
        assert_eq!((&*found.interface, found.is_v4, found.router_id), ("eth0", true, 1));
        let mut listed: Vec<_> = addresses_in(&found.config(Path::new("/a dev b"))).collect();
        assert_eq!(listed.remove(0).to_string(), "192.0.2.200", "it is the advertised one");
        assert_eq!(listed, addresses("2001:db8::100 192.0.2.100"));
        assert_eq!(found.unicast, Some(([192, 0, 2, 2].into(), addresses("192.0.2.1 192.0.2.3"))));
    }

    #[test]
    fn each_rank_has_its_priority() {
        let of = |others| instance("192.0.2.100", None, &format!("192.0.2.2 {others}")).unwrap();
        let priorities =
            ["192.0.2.3", "192.0.2.1 192.0.2.3", "192.0.2.1"].map(|others| of(others).priority);
        assert_eq!(priorities, [254, 170, 127]);
        assert_eq!(of("").unicast, None);
    }

    #[test]
    fn says_what_does_not_fit_the_host() {
        for (vip, interface, peers, cause) in [
            ("203.0.113.1", None, "", "has a subnet with the VIP"),
            ("192.0.2.255", None, "", "broadcast address of 192.0.2.0/24"),
            ("192.0.2.130", None, "", "eth1 has of its own"),
            ("192.0.2.100", Some("eth9"), "", "no interface eth9"),
            ("192.0.2.100", None, "192.0.2.2 203.0.113.1", "no route to its peer"),
            ("192.0.2.100", None, "192.0.2.1 192.0.2.3", "no address of this host"),
        ] {
            let error = instance(vip, interface, peers).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        assert_eq!(instance("203.0.113.1", Some("eth1"), "").unwrap().interface, "eth1");
    }
}
