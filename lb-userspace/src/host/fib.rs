//! A copy of the kernel's routing decisions, for any destination.
//!
//! Rules, tables and metrics are the kernel's to weigh. Its decision can change only where a prefix of
//! some route or rule begins, so it is asked about one address of each such prefix.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher as _},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use lb_common::layout::MAX_ROUTES;

/// No client has an address in these, and the kernel would not route by its tables.
const RESERVED: [&str; 6] =
    ["0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", "::/127", "::ffff:0:0/96", "ff00::/8"];
/// A client here is on whichever link it is heard on.
const LINK_LOCAL: &str = "fe80::/10";
const DEFAULTS: [&str; 2] = ["0.0.0.0/0", "::/0"];
/// With more changed prefixes than this, asking again is cheaper than finding the answers that hold.
const FEW_CHANGES: usize = 64;

/// Where the kernel sends a packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NextHop {
    pub interface: u32,
    /// `None` if the destination is on the link.
    pub gateway: Option<IpAddr>,
}

/// The decision for each address of `destination` that no longer prefix has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct FibEntry {
    /// `None` for every source that has no entries of its own.
    pub source: Option<IpAddr>,
    pub destination: IpNet,
    /// `None` if there is no route.
    pub next_hop: Option<NextHop>,
}

/// A source, if one matters, and a destination.
pub(super) type Question = (Option<IpAddr>, IpAddr);

/// What the kernel's decisions depend on.
#[derive(Default)]
pub(crate) struct Tables {
    prefixes: BTreeMap<IpNet, Prefix>,
    /// A hash of all rules.
    rules: u64,
    /// The source prefixes that rules and routes select by.
    selectors: Vec<IpNet>,
    /// The tables that a rule chooses by more than a packet's addresses.
    pub(super) conditional: BTreeSet<u32>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Prefix {
    /// A hash of its routes, in all tables.
    routes: u64,
    /// Whether it has more than the host's own, broadcast and multicast addresses.
    is_routed: bool,
}

impl Tables {
    /// Notes a route. `details` are all else that the kernel chooses it by.
    pub(super) fn add_route(&mut self, destination: IpNet, is_own: bool, details: impl Hash) {
        let prefix = self.prefixes.entry(destination.trunc()).or_default();
        (prefix.routes, prefix.is_routed) =
            (mix(prefix.routes, details), prefix.is_routed || !is_own);
    }

    pub(super) fn add_rule(&mut self, destination: Option<IpNet>, details: impl Hash) {
        self.rules = mix(self.rules, details);
        if let Some(destination) = destination {
            self.prefixes.entry(destination.trunc()).or_default().is_routed = true;
        }
    }

    pub(super) fn add_selector(&mut self, source: IpNet) {
        self.selectors.push(source);
    }

    /// Those of the host's `addresses` that need routes of their own: all of a family, or none.
    fn sources(&self, addresses: &BTreeSet<IpAddr>) -> Vec<IpAddr> {
        let is_selected = |own: &&IpAddr| self.selectors.iter().any(|net| net.contains(*own));
        let families: BTreeSet<_> =
            addresses.iter().filter(is_selected).map(IpAddr::is_ipv4).collect();
        addresses.iter().copied().filter(|own| families.contains(&own.is_ipv4())).collect()
    }

    /// Each routed prefix in order, with an address that no longer prefix has, if there is one.
    fn samples(&self) -> Vec<(IpNet, IpAddr)> {
        let reserved: Vec<_> = RESERVED.iter().chain([&LINK_LOCAL]).map(|net| parse(net)).collect();
        let others = self.prefixes.iter().map(|(&net, prefix)| (net, prefix.is_routed));
        let mut all: BTreeMap<_, _> =
            others.filter(|(net, _)| !reserved.iter().any(|it| it.contains(net))).collect();
        all.extend(reserved.iter().map(|&net| (net, false)));
        all.extend(DEFAULTS.map(|net| (parse(net), true)));
        let sample = |&net: &IpNet| {
            // A prefix sorts right before those that it contains.
            let longer = all.range(net..).skip(1).map(|(other, _)| other);
            let mut free = number(net.network());
            for other in longer.take_while(|other| net.contains(*other)) {
                if number(other.network()) > free {
                    break;
                }
                free = free.max(number(other.broadcast()).checked_add(1)?);
            }
            (free <= number(net.broadcast())).then(|| (net, address(free, net.addr().is_ipv4())))
        };
        all.iter().filter(|(_, is_routed)| **is_routed).filter_map(|(net, _)| sample(net)).collect()
    }
}

/// The kernel's answers, kept for as long as nothing changes that they depend on.
#[derive(Default)]
pub(super) struct Fib {
    tables: Tables,
    /// In the order of the entries.
    questions: Vec<(IpNet, Question)>,
    answers: HashMap<Question, Option<NextHop>>,
    is_too_large: bool,
}

impl Fib {
    /// Takes in new tables, and the addresses that the host has.
    pub(super) fn replace(&mut self, tables: Tables, addresses: &BTreeSet<IpAddr>) {
        let (old, new) = (&self.tables.prefixes, &tables.prefixes);
        let changed = old.keys().chain(new.keys()).filter(|net| old.get(net) != new.get(net));
        let changed: Vec<_> = changed.take(FEW_CHANGES + 1).collect();
        let all_differ = tables.rules != self.tables.rules || changed.len() > FEW_CHANGES;

        let (samples, sources) = (tables.samples(), tables.sources(addresses));
        let questions =
            [None].into_iter().chain(sources.into_iter().map(Some)).flat_map(|source| {
                let fits =
                    move |to: &IpAddr| source.is_none_or(|from| from.is_ipv4() == to.is_ipv4());
                samples
                    .iter()
                    .filter(move |(_, to)| fits(to))
                    .map(move |&(net, to)| (net, (source, to)))
            });
        self.questions = questions.take(MAX_ROUTES as usize).collect();
        self.is_too_large = self.questions.len() == MAX_ROUTES as usize;
        if self.is_too_large {
            self.questions = Vec::new();
        }
        let holds =
            |(_, to): &&Question| !all_differ && !changed.iter().any(|net| net.contains(to));
        let asked = self.questions.iter().map(|(_, question)| question).filter(holds);
        self.answers = asked.filter_map(|it| Some((*it, *self.answers.get(it)?))).collect();
        self.tables = tables;
    }

    /// For when the kernel may choose otherwise among the same routes.
    pub(super) fn forget_answers(&mut self) {
        self.answers.clear();
    }

    pub(super) fn unanswered(&self) -> Vec<Question> {
        let all = self.questions.iter().map(|&(_, question)| question);
        all.filter(|question| !self.answers.contains_key(question)).collect()
    }

    pub(super) fn answer(&mut self, question: Question, next_hop: Option<NextHop>) {
        self.answers.insert(question, next_hop);
    }

    /// The entries of each source, every prefix after those that contain it. `None` if there are too many.
    pub(super) fn entries(&self) -> Option<Vec<FibEntry>> {
        let entry = |&(destination, question): &(IpNet, Question)| {
            let next_hop = self.answers.get(&question).copied().flatten();
            FibEntry { source: question.0, destination, next_hop }
        };
        let mut entries: Vec<_> = self.questions.iter().map(entry).collect();
        entries.push(FibEntry { source: None, destination: parse(LINK_LOCAL), next_hop: None });
        entries.sort_by_key(|entry| (entry.source, entry.destination));
        (!self.is_too_large).then_some(entries)
    }
}

fn mix(hash: u64, more: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    (hash, more).hash(&mut hasher);
    hasher.finish()
}

fn parse(prefix: &str) -> IpNet {
    prefix.parse().expect("it is a constant")
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn address(number: u128, is_ipv4: bool) -> IpAddr {
    let short = u32::try_from(number).ok().filter(|_| is_ipv4);
    short.map_or(Ipv6Addr::from_bits(number).into(), |short| Ipv4Addr::from_bits(short).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tables(routes: &[&str]) -> Tables {
        let mut tables = Tables::default();
        for route in routes {
            let (prefix, details) = route.split_once(' ').unwrap_or((route, ""));
            tables.add_route(parse(prefix), details == "local", details);
        }
        tables
    }

    fn unanswered(fib: &mut Fib) -> Vec<String> {
        let open = fib.unanswered();
        for &question in &open {
            fib.answer(question, None);
        }
        let text =
            |(from, to): &Question| from.map_or(to.to_string(), |from| format!("{from}>{to}"));
        open.iter().map(text).collect()
    }

    #[test]
    fn each_prefix_is_asked_about_with_an_address_that_only_it_decides() {
        let routes = [
            "1.0.0.0/8",
            "10.0.0.0/24",
            "10.0.0.0/25",
            "10.0.0.128/32 local",
            "10.1.0.0/31",
            "10.1.0.0/32",
            "10.1.0.1/32",
            "127.0.0.0/8 local",
            "fe80::/64",
            "::ffff:0:0/96 unreachable",
        ];
        let mut fib = Fib::default();
        fib.replace(tables(&routes), &BTreeSet::new());
        let expected =
            ["2.0.0.0", "1.0.0.0", "10.0.0.129", "10.0.0.0", "10.1.0.0", "10.1.0.1", "::2"];
        assert_eq!(unanswered(&mut fib), expected);
    }

    #[test]
    fn only_what_a_change_covers_is_asked_again() {
        let (mut fib, own) = (Fib::default(), ["10.0.0.1", "10.0.0.2", "2001:db8::1"]);
        let own = own.map(|address| address.parse().unwrap()).into();
        fib.replace(tables(&["10.0.0.0/8 a", "10.1.0.0/16", "192.0.2.0/24"]), &own);
        assert_eq!(unanswered(&mut fib).len(), 5);
        fib.replace(tables(&["10.0.0.0/8 b", "10.1.0.0/16", "192.0.2.0/24"]), &own);
        assert_eq!(unanswered(&mut fib), ["10.0.0.0", "10.1.0.0"]);

        let mut with_rule = Tables::default();
        with_rule.add_rule(None, "from 10.0.0.2");
        with_rule.add_selector(parse("10.0.0.2/32"));
        fib.replace(with_rule, &own);
        assert_eq!(
            unanswered(&mut fib),
            ["1.0.0.0", "::2", "10.0.0.1>1.0.0.0", "10.0.0.2>1.0.0.0"]
        );
    }

    #[test]
    fn a_table_that_is_too_large_is_not_copied() {
        let (mut fib, mut large) = (Fib::default(), Tables::default());
        for host in 0..MAX_ROUTES {
            large.add_route(IpAddr::from(Ipv4Addr::from_bits(10 << 24 | host)).into(), false, ());
        }
        fib.replace(large, &BTreeSet::new());
        assert!(fib.unanswered().is_empty() && fib.entries().is_none());
    }
}
