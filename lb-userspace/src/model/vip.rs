//! Who holds the VIP, as one node sees it, and whether this one could.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::status::{Peer, Status};
use crate::config::Settings;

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
    pub(crate) fn new(status: &Status, settings: &Settings, vip: &[IpAddr]) -> Self {
        let on_vip = status
            .services
            .iter()
            .filter(|it| it.frontends.iter().any(|it| vip.contains(&it.ip())));
        let outcomes =
            on_vip.map(|service| status.check_ready(std::slice::from_ref(&service.name)));
        // A frontend such as `:6443` has the VIP only on the holder.
        let outcome = outcomes.reduce(Result::or).unwrap_or_else(|| status.check_ready(&[]));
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
    /// The peers that say that they have one.
    pub held_by_peers: Vec<IpAddr>,
    /// The peers that say nothing: their agent is stopped, out of reach, or has no `vip`.
    pub unheard_peers: Vec<IpAddr>,
}

impl VipStatus {
    /// `others` are the other nodes of the election, and `peers` what replication knows of them.
    pub(crate) fn new(
        addresses: Vec<IpAddr>,
        held: bool,
        others: &[IpAddr],
        peers: &[Peer],
    ) -> Self {
        let saying = |wanted| {
            let says =
                |address| peers.iter().find(|it| it.address == address && it.receiving)?.holds_vip;
            others.iter().copied().filter(|&address| says(address) == wanted).collect()
        };
        Self { addresses, held, held_by_peers: saying(Some(true)), unheard_peers: saying(None) }
    }

    pub(crate) fn holders(&self) -> Vec<String> {
        let own = self.held.then(|| "this node".to_owned());
        own.into_iter().chain(self.held_by_peers.iter().map(ToString::to_string)).collect()
    }

    pub(crate) fn is_split(&self) -> bool {
        self.holders().len() > 1
    }

    /// Says so if there is not exactly one holder. Peers say what they hold only if it `is_replicated`.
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
            ([_], _) => None,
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
            VipStatus::new(vec![[192, 0, 2, 100].into()], true, others, &[]).warning(false)
        };
        assert_eq!(warning(&[]), None);
        assert!(warning(&[[192, 0, 2, 2].into()]).unwrap().contains("`peer-key-file`"));
    }

    #[test]
    fn only_a_peer_that_is_heard_now_counts_as_a_holder() {
        let address = IpAddr::from([192, 0, 2, 2]);
        let warning = |held, receiving, holds_vip| {
            let peer = Peer { receiving, holds_vip, ..Peer::new(address) };
            VipStatus::new(vec![[192, 0, 2, 100].into()], held, &[address], &[peer]).warning(true)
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
