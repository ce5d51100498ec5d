//! The validity rules beyond [`Rules`](super::Rules): prefetches, data centers, and invalid impressions.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::blocks::Target;
use super::event::{Ip, Reason};
use super::record::Visitor;

/// Further validity rules, which have a schedule of their own. All are off by default.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExtraRules {
    /// Whether an event is invalid if a browser or a link checker made it ahead of the person.
    pub prefetch: bool,
    /// The networks whose events are invalid.
    pub data_centers: Networks,
    /// Whether the rules that need no other event judge impressions too.
    pub impressions: bool,
}

impl ExtraRules {
    /// The rules with everything off.
    pub const NONE: &'static Self =
        &Self { prefetch: false, data_centers: Networks(None), impressions: false };

    /// Returns the rules with these settings.
    pub fn new(prefetch: bool, data_centers: Networks, impressions: bool) -> Self {
        Self { prefetch, data_centers, impressions }
    }

    /// Returns whether any of these rules can make a click invalid.
    #[inline]
    pub fn any(&self) -> bool {
        self.prefetch || self.data_centers.0.is_some()
    }

    #[inline]
    pub(super) fn reason(&self, visitor: &Visitor<'_>) -> Option<Reason> {
        if self.prefetch && visitor.is_prefetch {
            return Some(Reason::Prefetch);
        }
        visitor
            .ip
            .filter(|ip| self.data_centers.0.is_some() && self.data_centers.has(*ip))
            .map(|_| Reason::DataCenter)
    }
}

/// Lists the rules that are on, as in `prefetch, data_center 12 ranges`.
impl std::fmt::Display for ExtraRules {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ranges = self.data_centers.ranges().len();
        let rules = [
            self.prefetch.then(|| "prefetch".into()),
            (ranges > 0).then(|| format!("data_center {ranges} ranges")),
            self.impressions.then(|| "impressions".into()),
            (self == Self::NONE).then(|| "none".into()),
        ];
        f.write_str(&rules.into_iter().flatten().collect::<Vec<String>>().join(", "))
    }
}

/// A set of IP addresses, which is cheap to clone. IPv4 is held as `::ffff:a.b.c.d`.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Networks(Option<Arc<[(u128, u128)]>>);

impl Networks {
    /// Returns the union of ranges, each given by its first and its last address.
    pub fn new(ranges: impl IntoIterator<Item = (u128, u128)>) -> Self {
        let mut ranges = Vec::from_iter(ranges.into_iter().filter(|(first, last)| first <= last));
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            kept.1 = if touches { kept.1.max(next.1) } else { kept.1 };
            touches
        });
        Self((!ranges.is_empty()).then(|| ranges.into()))
    }

    /// Parses an address, a network such as `10.0.0.0/8`, or a range such as `10.0.0.1-10.0.0.9`.
    pub fn parse_range(text: &str) -> Option<(u128, u128)> {
        let address = |text: &str| match text.trim().parse().ok()? {
            IpAddr::V4(address) => Some((true, address.to_ipv6_mapped().to_bits())),
            IpAddr::V6(address) => Some((false, address.to_bits())),
        };
        if let Some((first, last)) = text.split_once('-') {
            let (first, last) = (address(first)?, address(last)?);
            return (first.0 == last.0 && first <= last).then_some((first.1, last.1));
        }
        let Target::Network { bits, start } = Target::of_ip(text)? else { return None };
        Some((start, start | host_mask(bits)))
    }

    /// Returns the ranges in ascending order. None overlaps or touches another.
    pub fn ranges(&self) -> &[(u128, u128)] {
        self.0.as_deref().unwrap_or_default()
    }

    /// Returns whether the set has every address that `ip` may stand for.
    pub fn has(&self, ip: Ip<'_>) -> bool {
        match ip.network() {
            // The pseudonym of an erased address that was listed alone names the pair of addresses that holds it.
            Some((start, 127)) => self.covers(start, 128) || self.covers(start + 1, 128),
            network => network.is_some_and(|(start, bits)| self.covers(start, bits)),
        }
    }

    /// Returns the widest network around `ip` that the set has whole, or else the pair of addresses that holds it. The
    /// pseudonym of an erased address must stay within that, or its verdict would change.
    pub fn network_around(&self, ip: Ip<'_>) -> Option<Target> {
        let (address, _) = ip.network().filter(|_| self.has(ip))?;
        let bits = (0..127).find(|&bits| self.covers(address & !host_mask(bits), bits));
        Some(Target::network(address, bits.unwrap_or(127)))
    }

    fn covers(&self, start: u128, bits: u8) -> bool {
        let earlier = &self.ranges()[..self.ranges().partition_point(|(first, _)| *first <= start)];
        earlier.last().is_some_and(|(_, last)| start | host_mask(bits) <= *last)
    }
}

fn host_mask(bits: u8) -> u128 {
    u128::MAX.unbounded_shr(bits.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Block, ErasedValue};

    #[test]
    fn networks_are_merged_and_an_erased_address_keeps_its_verdict() {
        let listed = ["10.0.0.0/25", "10.0.0.128 - 10.0.0.255", "10.0.1.16/28", "10.0.2.7", "2001:db8::/64"];
        let networks = Networks::new(listed.map(|text| Networks::parse_range(text).unwrap()));
        assert_eq!(networks.ranges().len(), 4);
        let inside = ["10.0.0.*", "10.0.0.9", "10.0.1.31", "10.0.2.7", "2001:db8::1"];
        for text in
            inside.into_iter().chain(["10.0.1.*", "10.0.1.32", "10.0.2.6", "2001:db8:0:1::1", "hashed"])
        {
            let ip = Ip::new(text);
            let block = networks.network_around(ip).map(|target| Block { target, from_ms: 0, to_ms: 0 });
            let pseudonym = ErasedValue::ip(ip, [1; 16], &block).pseudonym();
            assert_eq!(
                [ip, Ip::new(&pseudonym)].map(|it| networks.has(it)),
                [inside.contains(&text); 2],
                "{text}"
            );
        }
        for text in ["10.0.0.9-10.0.0.1", "10.0.0.1-::1", "10.0.0.0/33", "amazon"] {
            assert_eq!(Networks::parse_range(text), None, "{text}");
        }
    }
}
