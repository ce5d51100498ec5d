//! Takes erased values out of a log entry.

use std::sync::Arc;

use clicktally_dataflow::{Correction, DeadLetter, Eraser, OwnedRecord, Records};

use super::entry::{Entry, Item};

/// What a dead letter says in place of a row that held an erased value.
const ERASED: &str = "(erased)";

impl Entry {
    /// Gives the events and the corrections their pseudonyms, and takes the values out of the dead letters and the
    /// warnings. Returns whether the entry had any.
    pub(crate) fn erase(&mut self, eraser: &Eraser) -> bool {
        let erase_item = |item: &mut Item| match item {
            Item::Batch(batch) => {
                let events = batch.events.iter_mut().map(|records| erase_records(eraser, records));
                events
                    .chain(batch.dead_letters.iter_mut().map(|it| erase_letter(eraser, it)))
                    .fold(erase_sender(eraser, &mut batch.sender), |a, b| a | b)
            }
            Item::Correct { correction, .. } => {
                erased(eraser, correction).map(|it| *correction = Arc::new(it)).is_some()
            }
            Item::Warnings { warnings, .. } => warnings.drop_examples(|example| eraser.is_in(example)),
            Item::Close { day, .. } => day.doubts.drop_examples(|example| eraser.is_in(example)),
            _ => false,
        };
        !eraser.is_empty() && self.items.iter_mut().map(erase_item).fold(false, |a, b| a | b)
    }
}

/// Returns the correction under its pseudonyms, or `None` if it has no erased value.
pub(crate) fn erased(eraser: &Eraser, correction: &Correction) -> Option<Correction> {
    let mut correction = (!eraser.is_empty()).then(|| correction.clone())?;
    eraser.correction(&mut correction).then_some(correction)
}

fn erase_records(eraser: &Eraser, records: &mut Records) -> bool {
    let has_any = records.iter().any(|record| eraser.record(record).is_some());
    if has_any {
        for record in std::mem::take(records).iter() {
            records.push_record(eraser.record(record).as_ref().map_or(record, OwnedRecord::record));
        }
    }
    has_any
}

/// Blanks a dead letter that has an erased value, since the rest of its row is about the same person.
pub(crate) fn erase_letter(eraser: &Eraser, letter: &mut DeadLetter) -> bool {
    let has_any = eraser.is_in(&letter.row) || eraser.is_in(&letter.message);
    if has_any {
        (letter.row, letter.message) = (ERASED.into(), ERASED.into());
    }
    has_any
}

/// Forgets who sent some dead letters, if that names an erased address.
pub(crate) fn erase_sender(eraser: &Eraser, sender: &mut Option<String>) -> bool {
    sender.take_if(|sender| eraser.is_in(sender)).is_some()
}
