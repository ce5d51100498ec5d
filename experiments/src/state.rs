//! The rows that an engine shows or should show, and the measures of how the two differ.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// The value of each row that is not zero.
#[derive(Clone)]
pub(crate) struct State<K> {
    rows: HashMap<K, i128>,
    /// The sum of the rows' hashes, by which whole states are compared.
    pub(crate) fingerprint: u64,
}

/// How a state differs from the right one.
#[derive(Default)]
pub(crate) struct Distance {
    pub(crate) over: u128,
    pub(crate) under: u128,
    pub(crate) rows: usize,
}

/// A run of epochs after each of which an output was wrong.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct ErrorSpan {
    /// The first of the epochs.
    pub from_epoch: u64,
    /// How many epochs the error lasted.
    pub epochs: u64,
    /// The largest sum of the rows' absolute errors.
    pub peak: u128,
    /// Whether the output ends with the error.
    pub is_final: bool,
}

pub(crate) fn row_hash<K: Hash>(key: &K, value: i128) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((key, value))
}

impl<K> Default for State<K> {
    fn default() -> Self {
        Self { rows: HashMap::new(), fingerprint: 0 }
    }
}

impl<K: Hash + Eq> FromIterator<(K, i128)> for State<K> {
    fn from_iter<I: IntoIterator<Item = (K, i128)>>(rows: I) -> Self {
        let mut state = Self::default();
        rows.into_iter().for_each(|(key, value)| state.set(key, value));
        state
    }
}

impl<K: Hash + Eq> State<K> {
    pub(crate) fn get(&self, key: &K) -> i128 {
        self.rows.get(key).copied().unwrap_or(0)
    }

    pub(crate) fn set(&mut self, key: K, value: i128) {
        if let Some(old) = self.rows.remove(&key) {
            self.fingerprint = self.fingerprint.wrapping_sub(row_hash(&key, old));
        }
        if value != 0 {
            self.fingerprint = self.fingerprint.wrapping_add(row_hash(&key, value));
            self.rows.insert(key, value);
        }
    }

    pub(crate) fn rows(&self) -> impl Iterator<Item = (&K, i128)> {
        self.rows.iter().map(|(key, value)| (key, *value))
    }

    pub(crate) fn total(&self) -> i128 {
        self.rows.values().sum()
    }

    pub(crate) fn distance(&self, truth: &Self) -> Distance {
        let missing = truth.rows().filter(|(key, _)| self.get(key) == 0).map(|(_, value)| -value);
        let excesses = self.rows().map(|(key, value)| value - truth.get(key)).chain(missing);
        let mut distance = Distance::default();
        for excess in excesses.filter(|excess| *excess != 0) {
            distance.rows += 1;
            *(if excess > 0 { &mut distance.over } else { &mut distance.under }) += excess.unsigned_abs();
        }
        distance
    }
}

impl Distance {
    pub(crate) fn size(&self) -> u128 {
        self.over + self.under
    }
}

/// Groups the size of the error after each epoch, in their order, into runs.
pub(crate) fn error_spans(errors: &[(u64, u128)]) -> Vec<ErrorSpan> {
    let (mut spans, mut rest) = (Vec::new(), errors);
    for run in errors.chunk_by(|a, b| (a.1 > 0) == (b.1 > 0)) {
        rest = &rest[run.len()..];
        let (from_epoch, peak) = (run[0].0, run.iter().map(|it| it.1).max().unwrap_or(0));
        let end = rest.first().map_or(run[run.len() - 1].0 + 1, |it| it.0);
        spans.extend((peak > 0).then(|| ErrorSpan {
            from_epoch,
            epochs: end - from_epoch,
            peak,
            is_final: rest.is_empty(),
        }));
    }
    spans
}
