//! Who holds the VIP, as one node sees it, and whether this one could.

use std::net::IpAddr;

use anyhow::anyhow;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    sources::Sources,
    status::{Peer, Status},
};
use crate::config::{Frontend, Settings};

/// What the agent tells `apilb vip`. That runs on through upgrades of the agent, and gives the VIP up
/// if it cannot read this. So add fields, but change none.
#[derive(Deserialize, Serialize)]
pub(crate) struct Standing {
    /// Why this node would not serve the VIP's clients.
    pub unready: Option<String>,
    /// It is only compared with the one before.
    pub settings: Value,
}

impl Standing {
    /// One service on the VIP is enough. Otherwise a service whose backends are all down would take
    /// the others with it, on every node.
    pub(crate) fn new(
        status: &Status,
        settings: &Settings,
        sources: &Sources,
        vip: &[IpAddr],
    ) -> Self {
        // The status would show a frontend such as `:6443` with the VIP only on the holder.
        let is_on_vip = |frontend: &Frontend| vip.iter().any(|&address| frontend.takes(address));
        let services = sources.iter().map(|owned| owned.service);
        let outcome = services
            .filter(|service| service.frontends.iter().any(is_on_vip))
            .map(|service| status.check_ready(std::slice::from_ref(&service.name)))
            .reduce(Result::or)
            .unwrap_or_else(|| Err(anyhow!("no service has a frontend on it")));
        Self {
            unready: outcome.err().map(|error| format!("{error:#}")),
            settings: Self::settings(settings),
        }
    }

    /// The part of a config that keepalived's is made from.
    pub(crate) fn settings(settings: &Settings) -> Value {
        json!([settings.vip, settings.peers])
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct VipStatus {
    pub addresses: Vec<IpAddr>,
    /// Whether this host has one of them.
    pub held: bool,
    /// Those that it lacks although it has another.
    #[serde(default)]
    pub missing: Vec<IpAddr>,
    /// The peers that say that they have one.
    pub held_by_peers: Vec<IpAddr>,
    /// The peers that say nothing: their agent is stopped, out of reach, or has no `vip`.
    pub unheard_peers: Vec<IpAddr>,
}

impl VipStatus {
    /// `others` are the other nodes of the election, and `peers` what replication knows of them.
    pub(crate) fn new(
        addresses: Vec<IpAddr>,
        has_address: impl Fn(IpAddr) -> bool,
        others: &[IpAddr],
        peers: &[Peer],
    ) -> Self {
        let saying = |wanted| {
            let says =
                |address| peers.iter().find(|it| it.address == address && it.receiving)?.holds_vip;
            others.iter().copied().filter(|&address| says(address) == wanted).collect()
        };
        let held = addresses.iter().any(|&address| has_address(address));
        let missing = addresses.iter().copied().filter(|&it| held && !has_address(it)).collect();
        Self {
            addresses,
            held,
            missing,
            held_by_peers: saying(Some(true)),
            unheard_peers: saying(None),
        }
    }

    pub(crate) fn holders(&self) -> Vec<String> {
        let own = self.held.then(|| "this node".to_owned());
        own.into_iter().chain(self.held_by_peers.iter().map(ToString::to_string)).collect()
    }

    pub(crate) fn is_split(&self) -> bool {
        self.holders().len() > 1
    }

    /// Says so unless exactly one node holds all of it. Peers say what they hold only if it `is_replicated`.
    pub(crate) fn warning(&self, is_replicated: bool) -> Option<String> {
        let join =
            |list: &[IpAddr]| list.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let (vip, advice) = (
            join(&self.addresses),
            "a node takes it when it is ready and runs `apilb vip` (`systemctl start apilb-vip`)",
        );
        match (&self.holders()[..], &self.unheard_peers[..]) {
            (_, [_, ..]) if !is_replicated => Some(format!(
                "this node has no key for its peers, so it cannot tell who else holds the VIP {vip}, and a move of the VIP breaks every connection; give all nodes the same `peer-key-file`"
            )),
            ([_], _) if self.missing.is_empty() => None,
            ([_], _) => Some(format!(
                "this node holds the VIP but lacks its address {}; `journalctl --unit apilb-vip` says why",
                join(&self.missing)
            )),
            ([], []) => Some(format!("no node holds the VIP {vip}; {advice}")),
            ([], unheard) => Some(format!(
                "no node is known to hold the VIP {vip}, though nothing is heard of it from {}; {advice}",
                join(unheard)
            )),
            (holders, _) => Some(format!(
                "several nodes hold the VIP {vip}: {}; let VRRP (IP protocol 112) pass between them, and give them the same `vip` and `peers`",
                holders.join(" and ")
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_with_peers_and_no_key_warns() {
        let warning = |others: &[IpAddr]| {
            VipStatus::new(vec![[192, 0, 2, 100].into()], |_| true, others, &[]).warning(false)
        };
        assert_eq!(warning(&[]), None);
        assert!(warning(&[[192, 0, 2, 2].into()]).unwrap().contains("`peer-key-file`"));
    }

    #[test]
    fn only_a_peer_that_is_heard_now_counts_as_a_holder() {
        let address = IpAddr::from([192, 0, 2, 2]);
        let warning = |held, receiving, holds_vip| {
            let peer = Peer { receiving, holds_vip, ..Peer::new(address) };
            VipStatus::new(vec![[192, 0, 2, 100].into()], |_| held, &[address], &[peer])
                .warning(true)
        };
        assert_eq!(warning(false, true, Some(true)), None);
        assert_eq!(warning(true, false, Some(true)), None);
        assert!(warning(true, true, Some(true)).unwrap().contains("this node and 192.0.2.2"));
        assert!(warning(false, true, Some(false)).unwrap().starts_with("no node holds"));
        assert!(
            warning(false, true, None).unwrap().contains("nothing is heard of it from 192.0.2.2")
        );
    }
}
