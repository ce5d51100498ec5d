//! Converts an [`Entry`] and its parts to and from their [stored forms](crate::format).

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use clicktally_dataflow::format::{decode, decode_prefix, encode};
use clicktally_dataflow::{Catalog, DeadLetter, Money, Rejection, WarningKind, Warnings};

use super::entry::{Batch, CampaignBudget, Entry, FileMark, Item, Offsets, Times};
use super::fields::same_fields;
use super::statement::{Day, Lines};
use super::{v1, v2, v3};

same_fields!(Times, v1::Times { clock_ms, watermarks_ms });

same_fields!(FileMark, v1::FileMark { hash, name, size_bytes, modified_ns, rows, is_done });

impl From<&Offsets> for v1::Offsets {
    fn from(&Offsets { topic_id, ref next, skipped, gaps, lost, .. }: &Offsets) -> Self {
        Self { topic_id, next: next.clone(), skipped, gaps, lost }
    }
}

impl From<v1::Offsets> for Offsets {
    fn from(v1::Offsets { topic_id, next, skipped, gaps, lost }: v1::Offsets) -> Self {
        Self { topic_id, next, skipped, gaps, lost, ..Self::default() }
    }
}

impl Offsets {
    /// Returns the leader epochs in their stored form, or `None` if there are none.
    pub(crate) fn store_epochs(&self) -> Option<v2::LeaderEpochs> {
        (self.last_read.len() + self.truncated_after.len() > 0).then(|| v2::LeaderEpochs {
            last_read: self.last_read.clone().into_iter().collect(),
            truncated_after: self.truncated_after.clone().into_iter().collect(),
        })
    }

    pub(crate) fn load_epochs(&mut self, stored: v2::LeaderEpochs) {
        self.last_read.extend(stored.last_read);
        self.truncated_after.extend(stored.truncated_after);
    }
}

impl Entry {
    /// Appends the encoded entry to `out`, as the payload of a frame of the write-ahead log.
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let (entry, additions) = self.to_stored();
        bincode::serialize_into(&mut *out, &entry).expect("a Vec takes any bytes");
        out.extend(additions);
    }

    pub(crate) fn decode(bytes: &[u8]) -> io::Result<Self> {
        let (entry, additions) = decode_prefix(bytes)?;
        Self::from_stored(entry, additions)
    }

    /// Encodes the entry for the archive, with the number of events that each of its batches had.
    pub(crate) fn encode_command(&self, accepted: &[u64]) -> Vec<u8> {
        let (entry, additions) = self.to_stored();
        [encode(&v1::Command { entry, accepted: accepted.to_vec() }), additions].concat()
    }

    /// Decodes the output of [`Self::encode_command`] into the entry and the number of events in each batch.
    pub(crate) fn decode_command(bytes: &[u8]) -> io::Result<(Self, Vec<u64>)> {
        let (v1::Command { entry, accepted }, additions) = decode_prefix(bytes)?;
        Ok((Self::from_stored(entry, additions)?, accepted))
    }

    /// Returns the version-1 entry and the encoded additions of later versions, which are empty for most entries.
    fn to_stored(&self) -> (v1::Entry<'_>, Vec<u8>) {
        let (mut items, mut more, mut newest) = (Vec::new(), Vec::new(), Vec::new());
        for item in &self.items {
            let index = items.len() as u32;
            if let Item::Batch(Batch { sender: Some(sender), dead_letters, .. }) = item
                && !dead_letters.is_empty()
            {
                newest.push(v3::Item::Sender { item: index, sender: sender.clone() });
            }

            items.push(match item {
                Item::Batch(batch) => v1::Item::Batch(v1::Batch {
                    source: batch.source.clone(),
                    events: batch.events.iter().map(Into::into).collect(),
                    rejected: store_rejected(&batch.rejected),
                    dead_letters: batch.dead_letters.iter().map(Into::into).collect(),
                }),
                Item::Correct { id, correction } => {
                    v1::Item::Correct { id: id.clone(), correction: (&**correction).into() }
                }
                Item::Revert { id } => v1::Item::Revert { id: id.clone() },
                Item::File(mark) => v1::Item::File(mark.into()),
                Item::Rules { from, rules } => v1::Item::Rules { from: *from, rules: rules.into() },
                Item::Horizon(minute) => v1::Item::Horizon(*minute),
                Item::Offsets { source, offsets } => {
                    more.extend(
                        offsets.store_epochs().map(|epochs| v2::Item::LeaderEpochs { item: index, epochs }),
                    );
                    v1::Item::Offsets { source: source.clone(), offsets: offsets.into() }
                }
                Item::Incarnation(number) => v1::Item::Incarnation(*number),
                Item::Refused { source, rows } => v1::Item::Refused { source: source.clone(), rows: *rows },
                Item::Close { day, statement } => {
                    more.extend(
                        (!day.doubts.is_empty()).then(|| v2::Item::Doubts(store_warnings(&day.doubts))),
                    );
                    v1::Item::Close { day: day.into(), statement: serde_bytes::Bytes::new(&statement.0) }
                }
                Item::Budget { campaign_id, limits } => v1::Item::Budget {
                    campaign_id: campaign_id.clone(),
                    limits: limits.as_ref().map(Into::into),
                },
                Item::Warnings { source, warnings } => {
                    more.push(v2::Item::Warnings {
                        source: source.clone(),
                        warnings: store_warnings(warnings),
                    });
                    continue;
                }
                Item::Watched { id, file } => {
                    more.push(v2::Item::Watched { id: id.clone(), file: file.clone() });
                    continue;
                }
                Item::Catalog(_)
                | Item::ExtraRules { .. }
                | Item::Invoice(..)
                | Item::Erase(_)
                | Item::Erased { .. }
                | Item::By(_)
                | Item::BudgetCurrency { .. } => {
                    newest.extend(item.to_version_3());
                    continue;
                }
            });
        }
        let entry =
            v1::Entry { epoch: self.epoch, arrival_ms: self.arrival_ms, times: (&self.times).into(), items };
        let additions = match (more.is_empty(), newest.is_empty()) {
            (true, true) => Vec::new(),
            (false, true) => encode(&v2::EntryAdditions { items: more }),
            (_, false) => encode(&(v2::EntryAdditions { items: more }, newest)),
        };
        (entry, additions)
    }

    fn from_stored(entry: v1::Entry<'_>, additions: &[u8]) -> io::Result<Self> {
        let (additions, newest): (v2::EntryAdditions, Vec<v3::Item>) =
            if additions.is_empty() { Default::default() } else { decode(additions)? };
        let mut items: Vec<_> = entry.items.into_iter().map(Item::try_from).collect::<io::Result<_>>()?;
        for addition in additions.items {
            match addition {
                v2::Item::Warnings { source, warnings } => {
                    items.push(Item::Warnings { source, warnings: load_warnings(warnings)? });
                }
                v2::Item::Watched { id, file } => items.push(Item::Watched { id, file }),
                v2::Item::LeaderEpochs { item, epochs } => match items.get_mut(item as usize) {
                    Some(Item::Offsets { offsets, .. }) => offsets.load_epochs(epochs),
                    _ => return Err(io::Error::other("it has leader epochs without offsets")),
                },
                v2::Item::Doubts(doubts) => {
                    match items.iter_mut().find(|it| matches!(it, Item::Close { .. })) {
                        Some(Item::Close { day, .. }) => day.doubts = load_warnings(doubts)?,
                        _ => return Err(io::Error::other("it has the doubts of a day, and closes none")),
                    }
                }
            }
        }
        newest.into_iter().try_for_each(|item| add_from_version_3(&mut items, item))?;
        Ok(Self { epoch: entry.epoch, arrival_ms: entry.arrival_ms, times: entry.times.into(), items })
    }
}

impl Item {
    /// Returns the stored form of an item that version 3 has added.
    fn to_version_3(&self) -> Option<v3::Item> {
        Some(match self {
            Self::Catalog(patch) => v3::Item::Catalog(patch.bytes().to_vec().into()),
            Self::Invoice(invoice, body) => v3::Item::Invoice(invoice.into(), body.into()),
            Self::Erase(values) => v3::Item::Erase(values.iter().map(Into::into).collect()),
            &Self::Erased { epoch, remaining } => v3::Item::Erased { epoch, remaining },
            Self::ExtraRules { from, rules } => v3::Item::ExtraRules { from: *from, rules: rules.into() },
            Self::By(name) => v3::Item::By(name.clone()),
            Self::BudgetCurrency { campaign_id, currency } => {
                v3::Item::BudgetCurrency { campaign_id: campaign_id.clone(), currency: currency.clone() }
            }
            _ => return None,
        })
    }
}

/// Adds what version 3 has stored to the items of an entry.
fn add_from_version_3(items: &mut Vec<Item>, stored: v3::Item) -> io::Result<()> {
    let item = match stored {
        v3::Item::Catalog(bytes) => Item::Catalog(
            Catalog::from_bytes(bytes.into_vec())
                .ok_or_else(|| io::Error::other("its catalog is cut short"))?,
        ),
        v3::Item::Invoice(invoice, body) => Item::Invoice(invoice.into(), body.try_into()?),
        v3::Item::Erase(values) => Item::Erase(values.into_iter().map(Into::into).collect()),
        v3::Item::Erased { epoch, remaining } => Item::Erased { epoch, remaining },
        v3::Item::ExtraRules { from, rules } => Item::ExtraRules { from, rules: rules.into() },
        v3::Item::By(name) => Item::By(name),
        v3::Item::BudgetCurrency { campaign_id, currency } => Item::BudgetCurrency { campaign_id, currency },
        v3::Item::Sender { item, sender } => {
            let Some(Item::Batch(batch)) = items.get_mut(item as usize) else {
                return Err(io::Error::other("it has a sender without a batch"));
            };
            batch.sender = Some(sender);
            return Ok(());
        }
    };
    items.push(item);
    Ok(())
}

impl TryFrom<v1::Item<'_>> for Item {
    type Error = io::Error;

    fn try_from(item: v1::Item<'_>) -> io::Result<Self> {
        Ok(match item {
            v1::Item::Batch(batch) => Self::Batch(Batch {
                source: batch.source,
                events: batch.events.into_iter().map(Into::into).collect(),
                rejected: load_rejected(batch.rejected),
                dead_letters: batch.dead_letters.into_iter().map(Into::into).collect(),
                ..Batch::default()
            }),
            v1::Item::Correct { id, correction } => {
                Self::Correct { id, correction: Arc::new(correction.into()) }
            }
            v1::Item::Revert { id } => Self::Revert { id },
            v1::Item::File(mark) => Self::File(mark.into()),
            v1::Item::Rules { from, rules } => Self::Rules { from, rules: rules.into() },
            v1::Item::Horizon(minute) => Self::Horizon(minute),
            v1::Item::Offsets { source, offsets } => Self::Offsets { source, offsets: offsets.into() },
            v1::Item::Incarnation(number) => Self::Incarnation(number),
            v1::Item::Refused { source, rows } => Self::Refused { source, rows },
            v1::Item::Close { day, statement } => {
                Self::Close { day: day.into(), statement: Lines::decode(statement)? }
            }
            v1::Item::Budget { campaign_id, limits } => {
                Self::Budget { campaign_id, limits: limits.map(Into::into) }
            }
        })
    }
}

pub(crate) fn store_warnings(warnings: &Warnings) -> Vec<v2::Warning> {
    let store = |it: &clicktally_dataflow::Warning| v2::Warning {
        kind: it.kind.word().into(),
        column: it.column.clone(),
        count: it.count,
        examples: it.examples.clone(),
    };
    warnings.iter().map(store).collect()
}

pub(crate) fn load_warnings(stored: Vec<v2::Warning>) -> io::Result<Warnings> {
    let mut warnings = Warnings::default();
    for v2::Warning { kind, column, count, examples } in stored {
        let unknown = || io::Error::other(format!("{kind:?} is no kind of warning"));
        warnings.add_many(WarningKind::from_word(&kind).ok_or_else(unknown)?, &column, count, examples);
    }
    Ok(warnings)
}

pub(crate) fn store_rejected(rejected: &BTreeMap<Rejection, u64>) -> Vec<(v1::Rejection, u64)> {
    rejected.iter().map(|(&reason, &rows)| (reason.into(), rows)).collect()
}

pub(crate) fn load_rejected(stored: Vec<(v1::Rejection, u64)>) -> BTreeMap<Rejection, u64> {
    stored.into_iter().map(|(reason, rows)| (reason.into(), rows)).collect()
}

macro_rules! same_rejections {
    ($($reason:ident),+) => {
        impl From<Rejection> for v1::Rejection {
            fn from(reason: Rejection) -> Self {
                match reason { $(Rejection::$reason => Self::$reason),+ }
            }
        }

        impl From<v1::Rejection> for Rejection {
            fn from(reason: v1::Rejection) -> Self {
                match reason { $(v1::Rejection::$reason => Self::$reason),+ }
            }
        }
    };
}

same_rejections!(Malformed, MissingField, BadField, BadTimestamp, FutureTimestamp, Expired, TooLarge);

impl From<&DeadLetter> for v1::DeadLetter {
    fn from(letter: &DeadLetter) -> Self {
        let DeadLetter { line, reason, message, row } = letter.clone();
        Self { line, reason: reason.into(), message, row }
    }
}

impl From<v1::DeadLetter> for DeadLetter {
    fn from(v1::DeadLetter { line, reason, message, row }: v1::DeadLetter) -> Self {
        Self { line, reason: reason.into(), message, row }
    }
}

impl From<&Day> for v1::Day {
    fn from(day: &Day) -> Self {
        let Day { date, tz, minutes, currency, epoch, is_forced, doubts: _ } = day.clone();
        Self { date, tz, minutes, currency, epoch, is_forced }
    }
}

impl From<v1::Day> for Day {
    fn from(v1::Day { date, tz, minutes, currency, epoch, is_forced }: v1::Day) -> Self {
        Self { date, tz, minutes, currency, epoch, is_forced, doubts: Warnings::default() }
    }
}

impl From<&CampaignBudget> for v1::Limits {
    fn from(CampaignBudget { advertiser_id, daily, total }: &CampaignBudget) -> Self {
        Self {
            advertiser_id: advertiser_id.clone(),
            daily: daily.map(Money::nanos),
            total: total.map(Money::nanos),
        }
    }
}

impl From<v1::Limits> for CampaignBudget {
    fn from(v1::Limits { advertiser_id, daily, total }: v1::Limits) -> Self {
        Self { advertiser_id, daily: daily.map(Money::from_nanos), total: total.map(Money::from_nanos) }
    }
}
