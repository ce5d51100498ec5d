//! Replaces a person's `user_id` or `ip` with a pseudonym, under which every count and verdict stays the same.
//!
//! An erased value is never stored. It is recognised by a salted hash, and the pseudonym is that hash in hex. The
//! pseudonym of an address also names a network that holds it, because the `subnet_rate` rule and the blocks need that.

use std::collections::BTreeSet;
use std::fmt::Write;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::blocks::{Block, Target};
use super::correction::{Action, Correction};
use super::event::{Event, Ip, PSEUDONYM};
use super::extras::{FullEvent, PREFETCH, Pairs};
use super::hash::hash;
use super::record::{OwnedRecord, Record};

/// What is kept of one erased value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErasedValue {
    pub(crate) is_ip: bool,
    /// The value's length in bytes, by which it is looked for in free text.
    pub(crate) length: u16,
    /// Sixteen bits of a quick hash, which spare nearly all other values the salted hash.
    pub(crate) hint: u16,
    pub(crate) salt: [u8; 16],
    pub(crate) digest: [u8; 16],
    /// For an address, the first address and the prefix length of the network that the pseudonym names.
    pub(crate) network: Option<(u128, u8)>,
}

impl ErasedValue {
    /// Returns what is kept of a user's id. `salt` must be random.
    pub fn user(user_id: &str, salt: [u8; 16]) -> Self {
        let (length, hint) = (user_id.len() as u16, hash(user_id.as_bytes()) as u16);
        Self { is_ip: false, length, hint, salt, digest: digest(&salt, user_id.as_bytes()), network: None }
    }

    /// Returns what is kept of an address. Its pseudonym names its subnet, or the smallest network among `blocks` that
    /// holds it together with other addresses.
    pub fn ip<'a>(ip: Ip<'_>, salt: [u8; 16], blocks: impl IntoIterator<Item = &'a Block>) -> Self {
        let network = ip.network().map(|(address, _)| {
            let holding = blocks.into_iter().filter_map(|block| match block.target {
                Target::Network { bits: bits @ ..128, .. }
                    if Target::network(address, bits) == block.target =>
                {
                    Some(bits)
                }
                _ => None,
            });
            let bits = holding.fold(if matches!(ip, Ip::V4(_)) { 120 } else { 48 }, u8::max);
            (address >> (128 - bits) << (128 - bits), bits)
        });
        Self { is_ip: true, network, ..Self::user(&ip.to_string(), salt) }
    }

    /// Returns whether the value is an `ip`, rather than a `user_id`.
    pub fn is_ip(&self) -> bool {
        self.is_ip
    }

    /// Returns whether a `user_id`, or the text of an opaque `ip`, has the form of a pseudonym.
    pub fn is_pseudonym(text: &str) -> bool {
        let digits = text.strip_prefix(PSEUDONYM).and_then(|rest| rest.get(..32));
        digits.is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
    }

    /// Returns the text that takes the value's place.
    pub fn pseudonym(&self) -> String {
        let network = self.network.map(|(start, bits)| format!("-{start:x}-{bits}")).unwrap_or_default();
        format!("{PSEUDONYM}{:032x}{network}", u128::from_be_bytes(self.digest))
    }
}

fn digest(salt: &[u8; 16], value: &[u8]) -> [u8; 16] {
    let hash = blake3::Hasher::new().update(salt).update(value).finalize();
    *hash.as_bytes().first_chunk().expect("a hash has 32 bytes")
}

/// A set of erased values, which replaces them wherever they occur.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<ErasedValue>", into = "Vec<ErasedValue>")]
pub struct Eraser {
    /// The values with their pseudonyms, by their hints.
    values: HashMap<u16, Vec<(ErasedValue, String)>>,
    lengths: BTreeSet<usize>,
    has_ips: bool,
}

impl Eraser {
    /// Returns the number of values.
    pub fn len(&self) -> usize {
        self.values.values().map(Vec::len).sum()
    }

    /// Returns whether no value is erased.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Returns what is kept of `value`, if that `ip` or `user_id` is erased. An address must be spelled as [`Ip`] does.
    pub fn find(&self, is_ip: bool, value: &[u8]) -> Option<(&ErasedValue, &str)> {
        let mut alike = self.values.get(&(hash(value) as u16))?.iter();
        let found = alike.find(|(it, _)| it.is_ip == is_ip && it.digest == digest(&it.salt, value));
        found.map(|(it, pseudonym)| (it, pseudonym.as_str()))
    }

    pub(crate) fn user(&self, user_id: &[u8]) -> Option<&str> {
        self.find(false, user_id).map(|(_, pseudonym)| pseudonym)
    }

    pub(crate) fn ip(&self, ip: Option<Ip<'_>>) -> Option<Ip<'_>> {
        let (ip, mut text) = (ip.filter(|_| self.has_ips)?, String::with_capacity(48));
        write!(text, "{ip}").ok()?;
        self.find(true, text.as_bytes()).map(|(_, pseudonym)| Ip::Opaque(pseudonym))
    }

    /// Returns the event under its pseudonyms and without its kept fields, or `None` if it has no erased value.
    pub fn record(&self, record: Record<'_>) -> Option<OwnedRecord> {
        let visitor = (!self.is_empty()).then(|| record.visitor())?;
        let (user_id, ip) = (self.user(visitor.user), self.ip(visitor.ip));
        let full = (user_id.is_some() || ip.is_some()).then(|| record.full())?;
        let event = Event { user_id: user_id.unwrap_or(full.user_id), ip: ip.or(full.ip), ..full.event };
        // The mark of a prefetch stays, because a verdict depends on it.
        let mut buffer = Vec::new();
        let kept = Pairs::pack([(PREFETCH, full.kept.get(PREFETCH))], &mut buffer)?;
        OwnedRecord::from_full(&FullEvent { event, kept, ..full }).ok()
    }

    /// Returns the pseudonyms of this set that the event has.
    fn pseudonyms_of<'a>(&self, record: Record<'a>) -> impl Iterator<Item = &'a [u8]> {
        let visitor = record.visitor();
        let ip = if let Some(Ip::Opaque(text)) = visitor.ip { text.as_bytes() } else { &[] };
        let is_known = |text: &[u8]| self.values.values().flatten().any(|(_, it)| it.as_bytes() == text);
        [visitor.user, ip]
            .into_iter()
            .filter(move |text| text.starts_with(PSEUDONYM.as_bytes()) && is_known(text))
    }

    /// Returns whether the event has one of this set's pseudonyms.
    pub fn has_pseudonym(&self, record: Record<'_>) -> bool {
        self.pseudonyms_of(record).next().is_some()
    }

    /// Returns whether the event has a pseudonym, and its id or an extra dimension still holds the erased value. Those
    /// cannot be replaced, because a count would change.
    pub fn cannot_erase(&self, record: Record<'_>) -> bool {
        self.pseudonyms_of(record).any(|pseudonym| {
            let holds = |text: &str| self.occurrences(text).any(|it| it.as_bytes() == pseudonym);
            holds(&record.event().id.to_string()) || record.extras().iter().any(|(_, value)| holds(value))
        })
    }

    /// Replaces the values in an assert, and returns whether it had any.
    pub(crate) fn action(&self, action: &mut Action) -> bool {
        let Action::Assert(version) = action else { return false };
        self.record(version.record()).map(|erased| *version = erased).is_some()
    }

    /// Replaces a block's user or single address, and returns whether it was an erased one.
    pub(crate) fn block(&self, block: &mut Block) -> bool {
        let address = |text: &str| self.find(true, text.as_bytes()).map(|(_, it)| Target::Opaque(it.into()));
        let target = match &block.target {
            Target::User(user) => self.user(user.as_bytes()).map(|it| Target::User(it.into())),
            Target::Opaque(text) => address(text),
            Target::Network { bits: 128, start } => {
                address(&std::net::Ipv6Addr::from_bits(*start).to_canonical().to_string())
            }
            Target::Network { .. } => None,
        };
        target.map(|target| block.target = target).is_some()
    }

    /// Replaces the values in a correction's asserts and blocks, and returns whether it had any.
    pub fn correction(&self, correction: &mut Correction) -> bool {
        let asserts = correction.actions.iter_mut().fold(false, |any, (_, action)| self.action(action) | any);
        correction.blocks.iter_mut().fold(asserts, |any, block| self.block(block) | any)
    }

    /// Returns whether `text` has an erased value, with no letter or digit directly before or after it.
    pub fn is_in(&self, text: &str) -> bool {
        self.occurrences(text).next().is_some()
    }

    /// Iterates over the pseudonyms of the erased values in `text`.
    fn occurrences(&self, text: &str) -> impl Iterator<Item = &str> {
        let text = text.as_bytes();
        let is_edge = |at: usize| text.get(at).is_none_or(|byte| !byte.is_ascii_alphanumeric());
        let starts = (0..text.len()).filter(move |start| is_edge(start.wrapping_sub(1)));
        let ranges = starts.flat_map(|start| self.lengths.iter().map(move |length| start..start + length));
        let words = ranges.filter(move |range| is_edge(range.end)).filter_map(|range| text.get(range));
        words.flat_map(|word| [false, true].map(|is_ip| self.find(is_ip, word))).flatten().map(|(_, it)| it)
    }
}

impl Extend<ErasedValue> for Eraser {
    fn extend<I: IntoIterator<Item = ErasedValue>>(&mut self, values: I) {
        for value in values {
            self.lengths.insert(value.length.into());
            self.has_ips |= value.is_ip;
            let pseudonym = value.pseudonym();
            self.values.entry(value.hint).or_default().push((value, pseudonym));
        }
    }
}

impl From<Vec<ErasedValue>> for Eraser {
    fn from(values: Vec<ErasedValue>) -> Self {
        let mut eraser = Self::default();
        eraser.extend(values);
        eraser
    }
}

impl From<Eraser> for Vec<ErasedValue> {
    fn from(eraser: Eraser) -> Self {
        eraser.values.into_values().flatten().map(|(value, _)| value).collect()
    }
}
