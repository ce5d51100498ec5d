//! Block lists: addresses, networks and users whose clicks are invalid for a time.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::event::Ip;
use super::record::Visitor;
use super::time::{Minute, minute_of};

/// Whom a block list names.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Target {
    /// The addresses that share their first `bits` with `start`. IPv4 is held as `::ffff:a.b.c.d`.
    Network {
        /// From 0 to 128.
        bits: u8,
        /// Zero past those bits.
        start: u128,
    },
    /// An `ip` that is no address.
    Opaque(String),
    /// A `user_id`.
    User(String),
}

/// As a diff file has it.
impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::User(text) | Self::Opaque(text) => f.write_str(text),
            Self::Network { bits, start } => match std::net::Ipv6Addr::from_bits(*start).to_canonical() {
                std::net::IpAddr::V4(address) => write!(f, "{address}/{}", bits - 96),
                address => write!(f, "{address}/{bits}"),
            },
        }
    }
}

impl Target {
    /// Reads an address, a network such as `10.0.0.0/8` or `10.0.0.*`, or opaque text.
    /// `None` if it is meant as a network and is none, such as `10.0.0.0/33` or `10.0.*.*`.
    pub fn of_ip(text: &str) -> Option<Self> {
        let network =
            text.split_once('/').and_then(|(address, bits)| Some((address.parse::<IpAddr>().ok()?, bits)));
        let Some((address, bits)) = network else {
            let is_numeric =
                text.matches('.').count() >= 3 && text.bytes().all(|byte| b"0123456789.*-/ ".contains(&byte));
            let network = Ip::new(text).network().map(|(start, bits)| Self::network(start, bits));
            return network.or_else(|| (!is_numeric).then(|| Self::Opaque(text.to_owned())));
        };
        let bits: u8 = bits.parse().ok()?;
        match address {
            IpAddr::V4(address) => {
                (bits <= 32).then(|| Self::network(address.to_ipv6_mapped().to_bits(), 96 + bits))
            }
            IpAddr::V6(address) => (bits <= 128).then(|| Self::network(address.to_bits(), bits)),
        }
    }

    fn network(address: u128, bits: u8) -> Self {
        Self::Network { bits, start: address & !u128::MAX.checked_shr(bits.into()).unwrap_or(0) }
    }
}

impl Ip<'_> {
    /// The address as IPv6, and how many of its bits are known.
    fn network(self) -> Option<(u128, u8)> {
        match self {
            Self::V4(octets) => Some((Ipv4Addr::from(octets).to_ipv6_mapped().to_bits(), 128)),
            Self::V6(octets) => Some((u128::from_be_bytes(octets), 128)),
            Self::Masked([a, b, c]) => Some((Ipv4Addr::new(a, b, c, 0).to_ipv6_mapped().to_bits(), 120)),
            Self::Opaque(_) => None,
        }
    }
}

/// An entry of a block list.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Block {
    /// Whose clicks are invalid,
    pub target: Target,
    /// from this time, in Unix milliseconds,
    pub from_ms: i64,
    /// until just before this one.
    pub to_ms: i64,
}

/// Blocks, sorted for look-up. One that is given twice is held twice, so that each can be reverted.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct BlockList {
    pub(crate) blocks: Vec<Block>,
    pub(crate) network_bits: BTreeSet<u8>,
}

impl BlockList {
    pub(crate) fn new(mut blocks: Vec<Block>) -> Self {
        blocks.sort();
        let bits = blocks
            .iter()
            .filter_map(|it| if let Target::Network { bits, .. } = it.target { Some(bits) } else { None });
        Self { network_bits: bits.collect(), blocks }
    }

    pub(crate) fn changed(&self, added: &[Block], removed: &[Block]) -> Self {
        let mut removed = Self::new(removed.to_vec()).blocks.into_iter().peekable();
        let mut blocks = Self::new([&self.blocks, added].concat()).blocks;
        blocks.retain(|block| removed.next_if_eq(block).is_none());
        Self::new(blocks)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// The minutes that its blocks touch.
    pub(crate) fn minutes(&self) -> Range<Minute> {
        let start = self.blocks.iter().map(|block| minute_of(block.from_ms)).min();
        start.unwrap_or(0)..self.blocks.iter().map(|block| minute_of(block.to_ms) + 1).max().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn covers(&self, visitor: &Visitor<'_>, ts_ms: i64) -> bool {
        if self.is_empty() {
            return false;
        }
        let is_blocked = |target: Target| {
            let from_target = &self.blocks[self.blocks.partition_point(|block| block.target < target)..];
            from_target
                .iter()
                .take_while(|block| block.target == target)
                .any(|block| (block.from_ms..block.to_ms).contains(&ts_ms))
        };
        let by_ip = match visitor.ip.map(|ip| (ip, ip.network())) {
            Some((_, Some((address, known)))) => {
                self.network_bits.range(..=known).any(|&bits| is_blocked(Target::network(address, bits)))
            }
            Some((Ip::Opaque(text), _)) => is_blocked(Target::Opaque(text.to_owned())),
            _ => false,
        };
        by_ip
            || (!visitor.user.is_empty()
                && is_blocked(Target::User(String::from_utf8_lossy(visitor.user).into_owned())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn networks_are_read_in_every_spelling() {
        let network = Target::of_ip("10.0.7.0/24");
        assert!(
            ["10.0.7.*", "10.0.7.9/24", "::ffff:10.0.7.0/120"]
                .iter()
                .all(|text| Target::of_ip(text) == network)
        );
        assert_eq!(Target::of_ip("10.0.7.9"), Target::of_ip("10.0.7.9/32"));
        assert_eq!(Target::of_ip("::/0"), Some(Target::Network { bits: 0, start: 0 }));
        assert_eq!(Target::of_ip("a/b"), Some(Target::Opaque("a/b".into())));
        for text in ["10.0.7.0/33", "10.0.7.0/", "::1/129", "10.0.*.*", "10.0.0.1-10.0.0.9", "010.0.0.1"] {
            assert_eq!(Target::of_ip(text), None, "{text}");
        }
    }
}
