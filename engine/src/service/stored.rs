//! Converts the service's state to and from its [stored form](crate::format), which a checkpoint holds.

use std::io;

use clicktally_dataflow::format::{decode, decode_prefix, encode};

use super::changed_minutes::ChangedMinutes;
use super::counters::{CountersByHour, IngestCounters};
use super::history::History;
use super::registry::Fingerprint;
use super::state::{
    Contents, Erasure, ListKey, ListedCorrection, ListedReject, ServiceState, SourceTotals, SourceWarnings,
};
use crate::billing::{ClosedDay, IssuedInvoice, LedgerFiles, PageFile};
use crate::format::convert::{load_rejected, load_warnings, store_rejected, store_warnings};
use crate::format::{same_fields, v1, v2, v3};
use crate::lsm::CallerRecords;

// The first byte of a record's key, for each of the lists that grow with a folder's age.
const CORRECTION: u8 = 1;
const WATCHED: u8 = 2;
const FILE: u8 = 3;
const INVOICE: u8 = 4;
const ERASURE: u8 = 5;
const AUTHOR: u8 = 6;

same_fields!(SourceTotals, v1::SourceTotals { received, rejected, arrival_ms });
same_fields!(Contents, v1::Contents { voids, asserts, scores, adjustments, blocks });
same_fields!(Fingerprint, v1::Fingerprint { digest, adjusted_clicks });
same_fields!(ChangedMinutes, v1::Touched { minutes, hours });
same_fields!(IngestCounters, v1::Seam { refused, rejected, logged, counted, lost, epochs });

impl ServiceState {
    /// Encodes the entries of the long lists that have changed, and forgets that they have. A checkpoint has only the
    /// rest of the state, so its cost does not grow with these lists.
    pub(super) fn take_records(&mut self) -> CallerRecords {
        let numbered = |list: u8, number: u64| [&[list][..], &number.to_be_bytes()].concat();
        let record = |key| match key {
            ListKey::Correction(number) => {
                (numbered(CORRECTION, number as u64), encode(&v1::Listed::from(&self.corrections[number])))
            }
            ListKey::Watched(id) => {
                ([&[WATCHED], id.as_bytes()].concat(), self.watched[&id].clone().into_bytes())
            }
            ListKey::File(hash) => {
                ([&[FILE][..], &hash].concat(), encode(&v1::FileMark::from(&self.files[&hash])))
            }
            ListKey::Invoice(index) => {
                let IssuedInvoice { ref invoice, epoch, arrival_ms, offset, movements_from } =
                    self.ledger.invoices[index];
                let stored =
                    v3::IssuedInvoice { invoice: invoice.into(), epoch, arrival_ms, offset, movements_from };
                (numbered(INVOICE, index as u64), encode(&stored))
            }
            ListKey::Erasure(index) => {
                let Erasure { epoch, arrival_ms, ref values, remaining } = self.erasures[index];
                let values = values.iter().map(Into::into).collect();
                (
                    numbered(ERASURE, index as u64),
                    encode(&v3::Erasure { epoch, arrival_ms, values, remaining }),
                )
            }
            ListKey::Author(epoch) => (numbered(AUTHOR, epoch), self.authors[&epoch].clone().into_bytes()),
        };
        std::mem::take(&mut self.unsealed).into_iter().map(record).collect()
    }

    /// Adds a record of [`Self::take_records`] to its list. Records must come in the order of their keys.
    pub(super) fn load_record(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).map_err(io::Error::other);
        match key {
            [CORRECTION, ..] => self.corrections.push(decode_prefix::<v1::Listed>(value)?.0.into()),
            [WATCHED, id @ ..] => _ = self.watched.insert(text(id)?, text(value)?),
            [FILE, ..] => {
                let mark: v1::FileMark = decode_prefix(value)?.0;
                self.files.insert(mark.hash, mark.into());
            }
            [INVOICE, ..] => {
                let v3::IssuedInvoice { invoice, epoch, arrival_ms, offset, movements_from } =
                    decode_prefix(value)?.0;
                self.ledger.push(IssuedInvoice {
                    invoice: invoice.into(),
                    epoch,
                    arrival_ms,
                    offset,
                    movements_from,
                });
            }
            [ERASURE, ..] => {
                let v3::Erasure { epoch, arrival_ms, values, remaining } = decode_prefix(value)?.0;
                self.erasures.push(Erasure {
                    epoch,
                    arrival_ms,
                    values: values.into_iter().map(Into::into).collect(),
                    remaining,
                });
            }
            [AUTHOR, epoch @ ..] if let Ok(epoch) = epoch.try_into() => {
                self.authors.insert(u64::from_be_bytes(epoch), text(value)?);
            }
            _ => return Err(io::Error::other("a sealed record is of an unknown kind")),
        }
        Ok(())
    }

    /// Encodes the state for a checkpoint, without the lists that [`Self::take_records`] gives.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let state = v1::Books {
            rejected: store_rejected(&self.rejected),
            sources: store_pairs(&self.sources),
            dead_letters: self.dead_letters.iter().map(Into::into).collect(),
            corrections: Vec::new(),
            files: Vec::new(),
            schedule: (&self.schedule).into(),
            offsets: store_pairs(&self.offsets),
            changed_minutes: (&self.changed_minutes).into(),
            days: store_pairs(&self.days),
            budgets: store_pairs(&self.budgets),
            seams: store_pairs(&self.seams.0),
            origin: self.origin,
            incarnations: self.incarnations.iter().copied().collect(),
            arrival_ms: self.arrival_ms,
            times: (&self.times).into(),
        };
        let warnings = self.warnings.iter().map(|(source, it)| v2::SourceWarnings {
            source: source.clone(),
            arrival_ms: it.arrival_ms,
            warnings: store_warnings(&it.warnings),
        });
        let days = self.days.values().map(|ClosedDay { day, epoch, .. }| v2::Closed {
            date: day.date.clone(),
            epoch: *epoch,
            doubts: store_warnings(&day.doubts),
        });
        let watched = Some(Vec::new());
        let mut bytes = encode(&(
            state,
            v2::BooksAdditions { warnings: warnings.collect(), watched, days: days.collect() },
        ));
        let epochs: Vec<_> =
            self.offsets.iter().filter_map(|(source, it)| Some((source, it.store_epochs()?))).collect();
        let (files, budget_epochs) = (&self.ledger.files, self.budget_epochs.clone().into_iter().collect());
        let ledger = [files.invoices.length, files.movements.length, files.last_invoice_at];
        bytes.extend(encode(&(
            epochs,
            v3::BooksAdditions {
                ledger,
                catalog_epoch: self.catalog_epoch,
                budget_epochs,
                budget_currencies: self.budget_currencies.clone().into_iter().collect(),
            },
        )));
        bytes
    }

    /// Decodes the state in a checkpoint. A folder without a checkpoint has no bytes, and gives the empty state.
    pub(crate) fn decode(bytes: &[u8]) -> io::Result<Self> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let (stored, rest): (v1::Books, _) = decode_prefix(bytes)?;
        let (additions, rest): (v2::BooksAdditions, _) =
            if rest.is_empty() { Default::default() } else { decode_prefix(rest)? };
        let (epochs, newest): (Vec<(String, v2::LeaderEpochs)>, v3::BooksAdditions) =
            if rest.is_empty() { Default::default() } else { decode(rest)? };
        let mut state = Self {
            history: History::default(),
            unsealed: Default::default(),
            rejected: load_rejected(stored.rejected),
            sources: load_pairs(stored.sources),
            warnings: Default::default(),
            dead_letters: stored.dead_letters.into_iter().map(Into::into).collect(),
            corrections: stored.corrections.into_iter().map(Into::into).collect(),
            watched: Default::default(),
            files: load_pairs(stored.files),
            schedule: stored.schedule.into(),
            offsets: load_pairs(stored.offsets),
            changed_minutes: stored.changed_minutes.into(),
            days: load_pairs(stored.days),
            budgets: load_pairs(stored.budgets),
            budget_currencies: newest.budget_currencies.into_iter().collect(),
            budget_epochs: newest.budget_epochs.into_iter().collect(),
            catalog_epoch: newest.catalog_epoch,
            ledger: Default::default(),
            erasures: Vec::new(),
            authors: Default::default(),
            seams: CountersByHour(load_pairs(stored.seams)),
            origin: stored.origin,
            incarnations: stored.incarnations.into(),
            arrival_ms: stored.arrival_ms,
            times: stored.times.into(),
        };
        state.ledger.files = LedgerFiles::new(newest.ledger);
        for (source, epochs) in epochs {
            state.offsets.entry(source).or_default().load_epochs(epochs);
        }
        for v2::SourceWarnings { source, arrival_ms, warnings } in additions.warnings {
            state.warnings.insert(source, SourceWarnings { warnings: load_warnings(warnings)?, arrival_ms });
        }
        for v2::Closed { date, epoch, doubts } in additions.days {
            let closed = state
                .days
                .get_mut(&date)
                .ok_or_else(|| io::Error::other("a day with doubts is not closed"))?;
            (closed.epoch, closed.day.doubts) = (epoch, load_warnings(doubts)?);
        }
        state.watched = additions.watched.unwrap_or_else(|| state.infer_watched()).into_iter().collect();
        // An older checkpoint holds the lists itself, and the next seal moves them into the SSTables.
        state.unsealed.extend((0..state.corrections.len()).map(ListKey::Correction));
        state.unsealed.extend(state.watched.keys().cloned().map(ListKey::Watched));
        state.unsealed.extend(state.files.keys().copied().map(ListKey::File));
        Ok(state)
    }

    /// Infers which corrections came from watched files, which format version 1 did not record. A correction qualifies
    /// if its id is its hash and a finished file has the same number of rows.
    fn infer_watched(&self) -> Vec<(String, String)> {
        let unnamed = self.corrections.iter().filter(|it| it.id == it.rows.id());
        let with_file = unnamed.filter_map(|it| {
            let files =
                self.files.values().filter(|file| file.is_done && file.rows == it.contents.rows() as u64);
            Some((it.id.clone(), files.map(|file| &file.name).min()?.clone()))
        });
        with_file.collect()
    }
}

fn store_pairs<'a, K: Clone + 'a, V: 'a, S: From<&'a V>>(
    map: impl IntoIterator<Item = (&'a K, &'a V)>,
) -> Vec<(K, S)> {
    map.into_iter().map(|(key, value)| (key.clone(), value.into())).collect()
}

fn load_pairs<K, S, V: From<S>, M: FromIterator<(K, V)> + IntoIterator<Item = (K, V)>>(
    pairs: Vec<(K, S)>,
) -> M {
    pairs.into_iter().map(|(key, value)| (key, value.into())).collect()
}

impl From<&ListedReject> for v1::KeptLetter {
    fn from(kept: &ListedReject) -> Self {
        let ListedReject { letter, source, sender: file, partition, epoch, arrival_ms } = kept.clone();
        Self { letter: (&letter).into(), source, file, partition, epoch, arrival_ms }
    }
}

impl From<v1::KeptLetter> for ListedReject {
    fn from(v1::KeptLetter { letter, source, file, partition, epoch, arrival_ms }: v1::KeptLetter) -> Self {
        Self { letter: letter.into(), source, sender: file, partition, epoch, arrival_ms }
    }
}

impl From<&ListedCorrection> for v1::Listed {
    fn from(listed: &ListedCorrection) -> Self {
        let ListedCorrection { id, epoch, arrival_ms, reverted_epoch, contents, rows, reaches } =
            listed.clone();
        Self {
            id,
            epoch,
            arrival_ms,
            reverted_epoch,
            contents: (&contents).into(),
            rows: (&rows).into(),
            reaches,
        }
    }
}

impl From<v1::Listed> for ListedCorrection {
    fn from(
        v1::Listed { id, epoch, arrival_ms, reverted_epoch, contents, rows, reaches }: v1::Listed,
    ) -> Self {
        let contents = Contents::from(contents);
        // Version 1 counted adjustments toward `reaches`, but an adjustment may be reverted behind the horizon.
        let reaches = reaches.filter(|_| contents.names_ids());
        Self { id, epoch, arrival_ms, reverted_epoch, contents, rows: rows.into(), reaches }
    }
}

impl From<&ClosedDay> for v1::Closed {
    fn from(&ClosedDay { ref day, arrival_ms, restatements, ref file, .. }: &ClosedDay) -> Self {
        Self { day: day.into(), arrival_ms, restatements, length: file.length }
    }
}

impl From<v1::Closed> for ClosedDay {
    fn from(v1::Closed { day, arrival_ms, restatements, length }: v1::Closed) -> Self {
        // Version 1 stores only the epoch of the statement's counts. The day was closed in the next epoch at the
        // earliest.
        Self {
            epoch: day.epoch + 1,
            file: PageFile::new(&day.date, length),
            day: day.into(),
            arrival_ms,
            restatements,
        }
    }
}
