//! Sets of client addresses, by which ordered rules that admit and reject become one `allow` list.

use std::net::IpAddr;

use ipnet::IpNet;

/// Far more than anyone writes, and few enough for the arithmetic to be quick.
const MOST: usize = 2048;

/// Prefixes that do not overlap. An operation gives `None` if it would take too many.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Clients(Vec<IpNet>);

impl Clients {
    pub(super) fn everyone() -> Self {
        Self(vec![IpNet::V4(ipnet::Ipv4Net::default()), IpNet::V6(ipnet::Ipv6Net::default())])
    }

    /// Reads addresses and prefixes, whose mask may be written as an address.
    pub(super) fn parse<'a>(words: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let one = |word: &str| match word.split_once('/') {
            None => word.parse::<IpAddr>().ok().map(IpNet::from),
            Some((address, mask)) => word
                .parse()
                .ok()
                .or_else(|| IpNet::with_netmask(address.parse().ok()?, mask.parse().ok()?).ok()),
        };
        Self::of(words.into_iter().map(one).collect::<Option<_>>()?)
    }

    #[expect(clippy::needless_pass_by_value, reason = "ipnet takes nothing but a vector")]
    fn of(networks: Vec<IpNet>) -> Option<Self> {
        Some(Self(IpNet::aggregate(&networks))).filter(|set| set.0.len() <= MOST)
    }

    pub(super) fn or(&self, other: &Self) -> Option<Self> {
        Self::of([&self.0[..], &other.0].concat())
    }

    pub(super) fn and(&self, other: &Self) -> Option<Self> {
        let within = |inner: &Self, outer: &Self| -> Vec<_> {
            inner
                .0
                .iter()
                .copied()
                .filter(|network| outer.0.iter().any(|wide| wide.contains(network)))
                .collect()
        };
        Self::of([within(self, other), within(other, self)].concat())
    }

    pub(super) fn complement(&self) -> Option<Self> {
        let (mut open, mut rest) = (Self::everyone().0, Vec::new());
        while let Some(network) = open.pop() {
            // In order, so only the last that starts no later than its end can touch it.
            let last =
                self.0.partition_point(|own| own.network() <= network.broadcast()).checked_sub(1);
            match last.map(|index| &self.0[index]) {
                Some(own) if own.contains(&network) => {}
                Some(own) if network.contains(own) => {
                    open.extend(network.subnets(network.prefix_len() + 1).ok()?);
                }
                _ => rest.push(network),
            }
        }
        Self::of(rest)
    }

    /// Those whom the first rule that matches admits, or no rule matches.
    pub(super) fn admitted_by(rules: &[(bool, Self)]) -> Option<Self> {
        let mut admitted = Self::everyone();
        for run in rules.chunk_by(|one, other| one.0 == other.0).rev().take(MOST) {
            let matched =
                Self::of(run.iter().flat_map(|(_, clients)| clients.0.clone()).collect())?;
            admitted = if run[0].0 {
                admitted.or(&matched)
            } else {
                admitted.and(&matched.complement()?)
            }?;
        }
        (rules.len() <= MOST).then_some(admitted)
    }

    pub(super) fn contains(&self, client: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&client))
    }

    pub(super) fn networks(&self) -> &[IpNet] {
        &self.0
    }
}
