//! The two forms of a collection: one update per element, or parcels that each pack many records into a buffer.

use differential_dataflow::{AsCollection, VecCollection};
use serde::{Deserialize, Serialize};
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use crate::model::{OwnedRecord, Records, Time};

/// An ordinary differential collection, with 64-bit diffs.
pub type Collection<'scope, D, T = Time> = VecCollection<'scope, T, D, i64>;

/// A collection that travels in parcels of many records. Every update in a parcel has the time of its message.
pub type Packed<'scope, Parcel> = differential_dataflow::Collection<'scope, Time, Vec<Parcel>>;

/// A parcel of updates to a collection of events.
#[derive(Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Changes {
    /// The events whose diff is +1.
    pub added: Records,
    /// The events whose diff is −1. Each was added in an earlier parcel or is added in this one.
    pub removed: Records,
}

impl Changes {
    pub(super) fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }

    #[inline]
    pub(super) fn push(&mut self, event: crate::model::Record<'_>, diff: i64) {
        (if diff > 0 { &mut self.added } else { &mut self.removed }).push_record(event);
    }
}

impl From<Records> for Changes {
    fn from(added: Records) -> Self {
        Self { added, removed: Records::default() }
    }
}

/// Turns parcels of [`Records`] or [`Changes`] into an ordinary collection, which stock operators can take.
pub fn unpack<Parcel: Into<Changes> + Clone>(parcels: Packed<'_, Parcel>) -> Collection<'_, OwnedRecord> {
    let updates = parcels.inner.unary(Pipeline, "Unpack", |_, _| {
        |input, output| {
            input.for_each(|capability, parcels: &mut Vec<Parcel>| {
                let time = *capability.least().expect("a message has a time");
                for Changes { added, removed } in parcels.drain(..).map(Into::into) {
                    for (records, diff) in [(added, 1), (removed, -1)] {
                        let updates = records.iter().map(|record| (record.to_owned(), time, diff));
                        output.session(&capability).give_iterator(updates);
                    }
                }
            });
        }
    });
    updates.as_collection()
}
