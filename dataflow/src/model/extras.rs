//! The fields that an event may have beyond the built-in ones.
//!
//! An **extra dimension** is the currency or one that the user has declared. A **kept field** is only stored. Both
//! travel with their names, so a record or a count means the same whatever is declared later.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::bytes::utf8;
use super::event::Event;

/// The name of the extra dimension that holds an event's currency.
pub const CURRENCY: &str = "currency";

/// The name of the kept field that marks an event as a prefetch. Its value is `true`.
pub const PREFETCH: &str = "prefetch";

/// An extra dimension as a query names it, with the value that an event has if it lacks the dimension.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extra {
    name: &'static str,
    default: &'static str,
}

impl Extra {
    /// Returns the dimension with this name. Each distinct name stays in memory until the process ends.
    pub fn new(name: &str) -> Self {
        Self { name: intern(name), default: "" }
    }

    /// Returns the currency dimension, in which an event that names no currency has `default`.
    pub fn currency(default: &str) -> Self {
        Self { name: CURRENCY, default: intern(default) }
    }

    /// Returns the dimension's name.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// Returns the value of an event that lacks the dimension, which is empty except for the currency.
    pub fn default_value(self) -> &'static str {
        self.default
    }

    /// Returns the dimension's value among `parts`, which are names and values in turn, and end at an empty name.
    #[inline]
    pub(crate) fn find<'a>(self, mut parts: impl Iterator<Item = &'a [u8]>) -> &'a [u8] {
        let mut pairs = std::iter::from_fn(|| parts.next().filter(|name| !name.is_empty()).zip(parts.next()));
        pairs
            .find(|(name, _)| *name == self.name.as_bytes())
            .map_or(self.default.as_bytes(), |(_, value)| value)
    }
}

/// Returns a copy of `text` that is never freed, so that a query's columns can be copied like the built-in ones.
fn intern(text: &str) -> &'static str {
    static TEXTS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut texts = TEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    texts.get(text).copied().unwrap_or_else(|| {
        let text: &'static str = String::from(text).leak();
        texts.insert(text);
        text
    })
}

impl Serialize for Extra {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.name, self.default).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Extra {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (name, default) = <(String, String)>::deserialize(deserializer)?;
        Ok(Self { name: intern(&name), default: intern(&default) })
    }
}

/// Names with their values, in the order of the names. Each name and each value ends in NUL, and none is empty.
///
/// Pairs sort as they break a tie between copies: name by name, and a missing value loses.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Pairs<'a>(pub(crate) &'a [u8]);

impl<'a> Pairs<'a> {
    /// Packs `pairs` into `buffer`, and leaves out those with an empty value. Returns `None` unless the names ascend
    /// and start with a letter, and no text holds a NUL.
    #[inline]
    pub fn pack<'p>(
        pairs: impl IntoIterator<Item = (&'p str, &'p str)>,
        buffer: &'a mut Vec<u8>,
    ) -> Option<Self> {
        buffer.clear();
        let (mut last, mut ends) = ("", 0);
        for (name, value) in pairs.into_iter().filter(|(_, value)| !value.is_empty()) {
            if name <= std::mem::replace(&mut last, name) || !name.as_bytes()[0].is_ascii_alphabetic() {
                return None;
            }
            push_pair(buffer, (name.as_bytes(), value.as_bytes()));
            ends += 2;
        }
        (buffer.iter().filter(|&&byte| byte == 0).count() == ends).then_some(Self(buffer))
    }

    /// Returns whether there are no pairs.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Iterates over the names and their values.
    pub fn iter(self) -> impl Iterator<Item = (&'a str, &'a str)> + Clone {
        self.pairs().map(|(name, value)| (utf8(name), utf8(value)))
    }

    /// Returns the value of `name`, which is empty if it is missing.
    #[inline]
    pub fn get(self, name: &str) -> &'a str {
        self.pairs().find(|(other, _)| *other == name.as_bytes()).map_or("", |(_, value)| utf8(value))
    }

    /// Returns whether these pairs have every pair of `other`.
    #[inline]
    pub(crate) fn cover(self, other: Pairs<'_>) -> bool {
        other.is_empty() || self.0 == other.0 || other.pairs().all(|pair| self.pairs().any(|own| own == pair))
    }

    /// Appends these pairs to `out`, with those of `others` whose names they lack.
    #[inline]
    pub(crate) fn merge(
        ours: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        others: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        out: &mut Vec<u8>,
    ) {
        let mut others = others.peekable();
        for pair in ours {
            while let Some(other) = others.next_if(|other| other.0 <= pair.0) {
                if other.0 != pair.0 {
                    push_pair(out, other);
                }
            }
            push_pair(out, pair);
        }
        others.for_each(|other| push_pair(out, other));
    }

    /// Iterates over the names and the values in turn.
    #[inline]
    pub(crate) fn parts(self) -> impl Iterator<Item = &'a [u8]> + Clone {
        self.0.split_inclusive(|&byte| byte == 0).map(|part| &part[..part.len() - 1])
    }

    #[inline]
    pub(crate) fn pairs(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone {
        let mut parts = self.parts();
        std::iter::from_fn(move || parts.next().zip(parts.next()))
    }
}

#[inline]
fn push_pair(out: &mut Vec<u8>, (name, value): (&[u8], &[u8])) {
    for text in [name, value] {
        out.extend_from_slice(text);
        out.push(0);
    }
}

impl Ord for Pairs<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        // No text holds the byte 0xff, so the end of the pairs sorts after any further name.
        self.0.iter().chain(&[0xff]).cmp(other.0.iter().chain(&[0xff]))
    }
}

impl PartialOrd for Pairs<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl std::fmt::Debug for Pairs<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// An [`Event`] together with its extra dimensions and its kept fields.
///
/// Of the copies of one id, the one that sorts first wins. The extra dimensions and then the kept fields decide only
/// between copies that are equal in every built-in field but `late`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FullEvent<'a> {
    /// The built-in fields.
    pub event: Event<'a>,
    /// The currency and the declared dimensions.
    pub extras: Pairs<'a>,
    /// The fields that are stored and never counted by.
    pub kept: Pairs<'a>,
}

impl<'a> FullEvent<'a> {
    /// Returns the labels of the event's count: the six built-in values, then each extra name and its value.
    pub fn labels(&self) -> impl Iterator<Item = &'a [u8]> + Clone + use<'a> {
        self.event.dimensions.map(str::as_bytes).into_iter().chain(self.extras.parts())
    }
}

impl<'a> From<Event<'a>> for FullEvent<'a> {
    #[inline]
    fn from(event: Event<'a>) -> Self {
        Self { event, extras: Pairs::default(), kept: Pairs::default() }
    }
}

impl<'a> std::ops::Deref for FullEvent<'a> {
    type Target = Event<'a>;

    #[inline]
    fn deref(&self) -> &Event<'a> {
        &self.event
    }
}

impl Ord for FullEvent<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        let key = |it: &Self| (Event { late: false, ..it.event }, it.extras, it.kept, it.late);
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for FullEvent<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_sort_by_name_and_a_missing_value_loses() {
        let lists: [&[(&str, &str)]; 6] = [
            &[("a", "1"), ("b", "9")],
            &[("a", "1")],
            &[("a", "10")],
            &[("a", "2")],
            &[("b", "0")],
            &[("b", "")],
        ];
        let mut buffers = [(); 6].map(|()| Vec::new());
        let all =
            lists.iter().zip(&mut buffers).map(|(list, it)| Pairs::pack(list.iter().copied(), it).unwrap());
        assert!(Vec::from_iter(all).is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn pairs_that_would_not_read_back_are_refused() {
        for list in [
            [("b", "1"), ("a", "1")],
            [("a", "1"), ("a", "2")],
            [("a", "\0"), ("b", "")],
            [("", "1"), ("b", "")],
        ] {
            assert_eq!(Pairs::pack(list, &mut Vec::new()), None, "{list:?}");
        }
    }
}
