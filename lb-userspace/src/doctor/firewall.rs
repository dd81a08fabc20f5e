//! Firewall rules that seem to guard a frontend, whose packets netfilter never sees.
//!
//! It reads the listings of nftables and iptables rule by rule, and does not follow jumps.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::{Finding, Survey, list};
use crate::host::machine::Machine;

const CHECK: &str = "firewall";

pub(super) fn check(survey: &Survey, machine: &Machine) -> Vec<Finding> {
    let mut findings = Vec::new();
    // A loopback frontend's clients are this host's own, and its packets pass netfilter.
    for owned in survey.sources.iter().filter(|owned| owned.service.is_exposed()) {
        let (name, frontends) = (&owned.service.name, survey.frontends(owned));
        let frontends = frontends.into_iter().map(|(address, _)| address);
        let frontends: Vec<_> = frontends.filter(|it| !it.ip().is_loopback()).collect();
        let rules = machine.rulesets.iter().flat_map(|listing| guards(listing, &frontends));
        let mut rules: Vec<_> = rules.map(|rule| format!("`{rule}`")).collect();
        rules.sort();
        rules.dedup();
        let bypass = format!("service `{name}` bypasses the firewall's {}", list(&rules));
        findings.push(match (&owned.service.allow, rules.is_empty()) {
            (_, true) if machine.rulesets.is_empty() => Finding::note(
                CHECK,
                format!("cannot list the firewall's rules, none of which applies to service `{name}`"),
                "run it as root with nft or iptables-save installed, and restrict clients with `allow`",
            ),
            (_, true) => Finding::ok(CHECK, format!("no rule was found that service `{name}` would bypass")),
            (None, false) => Finding::warning(CHECK, format!("{bypass}, and admits everyone"), "list the permitted clients in its `allow`"),
            (Some(_), false) => Finding::note(CHECK, bypass, "see that its `allow` is as strict"),
        });
    }
    findings
}

/// The lines of a listing that would keep some client from one of the frontends.
fn guards<'a>(listing: &'a str, frontends: &[SocketAddr]) -> Vec<&'a str> {
    let (mut found, mut hook) = (Vec::new(), None);
    for line in listing.lines().map(str::trim) {
        // Leaves out the quoted comments.
        let unquoted =
            line.split('"').step_by(2).flat_map(|part| part.split([' ', ',', ';', '{', '}']));
        let rule = Rule(unquoted.filter(|word| !word.is_empty()).collect());
        let is_guard = match rule.0[..] {
            ["chain", ..] => {
                hook = None;
                false
            }
            ["type", _, "hook", name, ..] => {
                hook = Some(name);
                rule.has(&["drop"]) && is_inbound(name)
            }
            [":INPUT" | ":PREROUTING", policy, ..] => policy == "DROP",
            ["-A", chain, ..] => rule.guards(Some(chain), frontends),
            _ => rule.guards(hook, frontends),
        };
        found.extend(is_guard.then_some(line));
    }
    found
}

fn is_inbound(hook: &str) -> bool {
    ["input", "prerouting", "ingress"].contains(&&*hook.to_lowercase())
}

/// The words of a rule.
struct Rule<'a>(Vec<&'a str>);

impl Rule<'_> {
    fn has(&self, wanted: &[&str]) -> bool {
        self.0.iter().any(|word| wanted.contains(word))
    }

    fn guards(&self, hook: Option<&str>, frontends: &[SocketAddr]) -> bool {
        let is_outbound = |hook: &str| {
            ["output", "postrouting", "egress", "forward"].contains(&&*hook.to_lowercase())
        };
        let is_other_protocol = !self.has(&["tcp"])
            && self.has(&["udp", "sctp", "icmp", "icmpv6", "ipv6-icmp", "vrrp"]);
        // kube-proxy's rules for marked and invalid packets restrict no client.
        if hook.is_some_and(is_outbound)
            || is_other_protocol
            || self.has(&["invalid", "INVALID", "mark"])
        {
            return false;
        }
        let (by_port, by_source) = (self.has(&PORT), self.has(&["-s", "saddr"]));
        let restricts = if self.has(&["drop", "reject", "DROP", "REJECT"]) {
            by_port || by_source || hook.is_some_and(is_inbound)
        } else {
            by_port && by_source && self.has(&["accept", "ACCEPT"])
        };
        restricts && frontends.iter().any(|&frontend| self.may_match(frontend))
    }

    fn may_match(&self, frontend: SocketAddr) -> bool {
        let port = |word: &str| {
            let (first, last) = word.split_once([':', '-']).unwrap_or((word, word));
            Some((first.parse().ok()?..=last.parse().ok()?).contains(&frontend.port()))
        };
        let address = |word: &str| {
            let network = word.parse().or_else(|_| word.parse::<IpAddr>().map(IpNet::from));
            Some(network.ok()?.contains(&frontend.ip()))
        };
        self.may_hold(&PORT, port) && self.may_hold(&["-d", "daddr"], address)
    }

    /// Whether the condition after one of `keys` holds, is absent, or names a set that we do not know.
    fn may_hold(&self, keys: &[&str], matches: impl Fn(&str) -> Option<bool>) -> bool {
        let Some(at) = self.0.iter().position(|word| keys.contains(word)) else { return true };
        let (before, after) = (&self.0[..at], &self.0[at + 1..]);
        let is_negated = before.last() == Some(&"!") || after.first() == Some(&"!=");
        let values = after.iter().skip_while(|word| **word == "!=");
        let verdicts: Vec<_> = values.map_while(|word| matches(word)).collect();
        verdicts.is_empty() || verdicts.contains(&true) != is_negated
    }
}

const PORT: [&str; 3] = ["--dport", "--dports", "dport"];

#[cfg(test)]
mod tests {
    fn is_guard(listing: &str) -> bool {
        !super::guards(listing, &["192.0.2.1:6443".parse().unwrap()]).is_empty()
    }

    #[test]
    fn finds_what_guards_a_frontend() {
        for listing in [
            ":INPUT DROP [0:0]",
            "-A INPUT -j REJECT --reject-with icmp-host-prohibited",
            "-A ufw-user-input -s 10.0.0.0/8 -p tcp -m multiport --dports 22,6440:6450 -j ACCEPT",
            "-A INPUT -p tcp ! --dport 22 -j DROP",
            "type filter hook input priority filter; policy drop;",
            "ip saddr != 10.0.0.0/8 tcp dport { 22, 6443 } counter packets 0 bytes 0 drop",
            "ip saddr @banned drop",
            "tcp dport @guarded reject with tcp reset",
        ] {
            assert!(is_guard(listing), "{listing}");
        }
    }

    #[test]
    fn leaves_other_rules_alone() {
        for listing in [
            ":FORWARD DROP [0:0]",
            "-A INPUT -p tcp --dport 6443 -j ACCEPT",
            "-A OUTPUT -p tcp --dport 6443 -j DROP",
            "-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -j DROP",
            "-A KUBE-SERVICES -d 10.96.0.7/32 -p tcp --dport 6443 -j REJECT",
            "type filter hook input priority 0; policy accept;\nct state invalid drop",
            "type filter hook output priority 0; policy drop;\ntcp dport 6443 drop",
            "udp dport 6443 drop",
            "type filter hook input priority 0; policy accept;\nip protocol vrrp drop",
            "tcp dport != 6443 drop",
            "tcp dport 22 drop comment \"not 6443\"",
        ] {
            assert!(!is_guard(listing), "{listing}");
        }
    }
}
