//! The `vip` key.

use std::{collections::HashSet, fmt, net::IpAddr, str::FromStr, time::Duration};

use anyhow::{Result, ensure};
use serde::{Deserialize, Deserializer, Serialize, de};

use super::values::{Bounded, Period, as_text, trimmed_option};

const DEFAULT_INTERVAL: Duration = Duration::from_millis(250);
/// An advertisement has 12 bits for its interval, in hundredths of a second.
const MAX_INTERVAL: Duration = Duration::from_secs(40);
const MAX_ADDRESSES: usize = 64;

/// The addresses that `apilb vip` floats between the peers. They all move together.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(!remote))]
#[serde(deny_unknown_fields, rename_all = "kebab-case", remote = "Self")]
pub(crate) struct Vip {
    /// One address, or a list.
    #[serde(deserialize_with = "addresses")]
    #[cfg_attr(test, schemars(with = "super::schema::Addresses"))]
    pub addresses: Vec<IpAddr>,
    /// The interface that gets the addresses. By default, the one that has each address's subnet.
    #[serde(default, deserialize_with = "trimmed_option")]
    pub interface: Option<String>,
    /// The VRRP group, the same on all nodes. By default, the last byte of the first address.
    #[serde(default)]
    pub router_id: Option<Bounded<1, 255>>,
    /// How often the holder announces itself. Another node takes over after 3 to 4 times this. Default: 250ms.
    #[serde(default)]
    pub interval: Option<Period>,
}

impl Vip {
    pub(crate) fn router_id(&self) -> u32 {
        let last_byte = self.addresses.first().map(|address| match address {
            IpAddr::V4(address) => address.octets()[3],
            IpAddr::V6(address) => address.octets()[15],
        });
        self.router_id.map_or(last_byte.unwrap_or_default().max(1).into(), |id| id.0)
    }

    pub(crate) fn interval(&self) -> Duration {
        self.interval.map_or(DEFAULT_INTERVAL, |period| period.0)
    }

    /// Whether VRRP runs over IPv4. It needs an address of the VIP, and peers, in its family.
    pub(crate) fn is_vrrp_v4(&self, peers: &[IpAddr]) -> bool {
        let has_v4 = |addresses: &[IpAddr]| addresses.iter().any(IpAddr::is_ipv4);
        has_v4(&self.addresses) && (peers.is_empty() || has_v4(peers))
    }

    pub(super) fn validate(&self, peers: &[IpAddr]) -> Result<()> {
        let count = self.addresses.len();
        ensure!(count > 0, "`vip` has no address; leave it out to have no VIP");
        ensure!(
            count <= MAX_ADDRESSES,
            "`vip` has {count} addresses, and the limit is {MAX_ADDRESSES}"
        );
        let mut seen = HashSet::new();
        for address in &self.addresses {
            ensure!(seen.insert(address), "`vip` lists {address} twice");
            ensure!(
                !peers.contains(address),
                "the VIP {address} is also in `peers`; a VIP must be a free address, and no node's own"
            );
        }
        let is_of_vrrp = |address: &IpAddr| address.is_ipv4() == self.is_vrrp_v4(peers);
        ensure!(
            self.addresses.iter().any(is_of_vrrp)
                && (peers.is_empty() || peers.iter().any(is_of_vrrp)),
            "`vip` and `peers` have no address family in common; list the nodes by addresses of the VIP's family"
        );
        ensure!(
            self.interval() <= MAX_INTERVAL,
            "the `interval` of `vip` is above 40s, which VRRP cannot express"
        );
        Ok(())
    }
}

/// An address that a host can hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostAddress(pub IpAddr);
as_text!(HostAddress);

impl FromStr for HostAddress {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.trim().parse::<IpAddr>().map(|address| address.to_canonical()).map_err(|_| {
            format!("{text:?} is not a plain IP address, such as 192.0.2.100, with no port or prefix length")
        })?;
        let is_special = match address {
            IpAddr::V4(address) => address.is_broadcast(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        if is_special || address.is_unspecified() || address.is_loopback() || address.is_multicast()
        {
            return Err(format!("{text:?} is no address by which other hosts can reach one node"));
        }
        Ok(Self(address))
    }
}

impl fmt::Display for HostAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

// An untagged enum would hide both the line and the cause of a mistake.
struct Shapes;

impl<'de> de::Visitor<'de> for Shapes {
    type Value = Vip;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an address, a list of addresses, or a mapping with `addresses`")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vip, E> {
        let HostAddress(address) = text.parse().map_err(E::custom)?;
        Ok(Vip { addresses: vec![address], ..Vip::default() })
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Vip, A::Error> {
        let list = Vec::<HostAddress>::deserialize(de::value::SeqAccessDeserializer::new(list))?;
        Ok(Vip { addresses: list.into_iter().map(|it| it.0).collect(), ..Vip::default() })
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Vip, A::Error> {
        Vip::deserialize(de::value::MapAccessDeserializer::new(map))
    }
}

fn addresses<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpAddr>, D::Error> {
    Ok(deserializer.deserialize_any(Shapes)?.addresses)
}

impl<'de> Deserialize<'de> for Vip {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Shapes)
    }
}

impl Serialize for Vip {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}
