//! Block lists: the IP addresses, networks and users whose clicks are invalid during a range of time.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::event::Ip;
use super::record::Visitor;
use super::time::{Minute, minute_of};

/// The network, address or user that a block applies to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Target {
    /// The addresses that share their first `bits` with `start`. IPv4 is held as `::ffff:a.b.c.d`.
    Network {
        /// The prefix length, from 0 to 128.
        bits: u8,
        /// The network's first address, in which every bit after the prefix is zero.
        start: u128,
    },
    /// An `ip` value that is not an IP address, such as a hash. It is matched exactly.
    Opaque(String),
    /// A user, matched by `user_id`.
    User(String),
}

/// Formats the target as it is written in a diff file.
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
    /// Parses an address, a network such as `10.0.0.0/8` or `10.0.0.*`, or opaque text. Returns `None` for text that
    /// looks like a network but is not a valid one, such as `10.0.0.0/33` or `10.0.*.*`.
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

    pub(crate) fn network(address: u128, bits: u8) -> Self {
        Self::Network { bits, start: address & !u128::MAX.checked_shr(bits.into()).unwrap_or(0) }
    }
}

impl Ip<'_> {
    /// Returns the address as IPv6 and how many of its leading bits are known, or `None` if it is opaque.
    pub(crate) fn network(self) -> Option<(u128, u8)> {
        match self {
            Self::V4(octets) => Some((Ipv4Addr::from(octets).to_ipv6_mapped().to_bits(), 128)),
            Self::V6(octets) => Some((u128::from_be_bytes(octets), 128)),
            Self::Masked([a, b, c]) => Some((Ipv4Addr::new(a, b, c, 0).to_ipv6_mapped().to_bits(), 120)),
            Self::Opaque(_) => self.erased_network(),
        }
    }
}

/// An entry of a block list.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Block {
    /// The network, address or user whose clicks are invalid.
    pub target: Target,
    /// The start of the blocked range of event time, inclusive, in Unix milliseconds.
    pub from_ms: i64,
    /// The end of the blocked range of event time, exclusive, in Unix milliseconds.
    pub to_ms: i64,
}

/// The blocks in force, sorted for look-up. A block that is added twice is held twice, so that each can be reverted.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct BlockList {
    pub(crate) blocks: Vec<Block>,
    /// The distinct prefix lengths of the blocked networks. An address is looked up once for each length.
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

    /// Returns this list plus `added`, minus one occurrence of each block in `removed`, all of which must be present.
    pub(crate) fn changed(&self, added: &[Block], removed: &[Block]) -> Self {
        let mut removed = Self::new(removed.to_vec()).blocks.into_iter().peekable();
        let mut blocks = Self::new([&self.blocks, added].concat()).blocks;
        blocks.retain(|block| removed.next_if_eq(block).is_none());
        Self::new(blocks)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Returns one range of minutes that spans all the blocks.
    pub(crate) fn minutes(&self) -> Range<Minute> {
        let start = self.blocks.iter().map(|block| minute_of(block.from_ms)).min();
        start.unwrap_or(0)..self.blocks.iter().map(|block| minute_of(block.to_ms) + 1).max().unwrap_or(0)
    }

    /// Returns whether a block applies to the visitor's address or user at `ts_ms`. A masked address is blocked only if
    /// its whole subnet is.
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
        let in_network = |(address, known): (u128, u8)| {
            self.network_bits.range(..=known).any(|&bits| is_blocked(Target::network(address, bits)))
        };
        visitor.ip.and_then(Ip::network).is_some_and(in_network)
            || matches!(visitor.ip, Some(Ip::Opaque(text)) if is_blocked(Target::Opaque(text.to_owned())))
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
