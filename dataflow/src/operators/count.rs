//! Sums events by minute, dimensions, type and verdict.
//!
//! The sum is the collection's diff, so differential adds it up wherever updates meet, and the operator needs no state.

use differential_dataflow::VecCollection;
use timely::progress::Timestamp;

use super::packed::Collection;
use crate::model::{Dimension, Group, Grouper, OwnedRecord, Reason, Tally};

/// Returns a collection of groups, each with the [`Tally`] of its events as its diff. Dimensions that are not in
/// `dimensions` are ignored.
///
/// Differential's own `count` turns the diffs into `(group, tally)` rows. To query them instead, pass the collection to
/// [`arrange`](super::arrange).
///
/// ```
/// # use clicktally_dataflow::{differential_dataflow, timely};
/// use clicktally_dataflow::operators::count;
/// use clicktally_dataflow::{Dimension, Event, Id, OwnedRecord};
/// use differential_dataflow::AsCollection;
/// use timely::dataflow::operators::ToStream;
///
/// timely::example(|scope| {
///     let clicks = [("c1", "shoes"), ("c2", "shoes"), ("c3", "tents")]
///         .map(|(id, ad)| OwnedRecord::new(&Event::click(Id::Text(id), ad, 1000)).unwrap());
///     let verdicts = clicks.map(|click| ((click, None), 0, 1)).to_stream(scope).as_collection();
///     let rows = count(verdicts, &[Dimension::AdId]).count();
///     let expected = [("shoes", 2), ("tents", 1)].map(|(ad, clicks)| ((ad.to_owned(), clicks), 0, 1));
///     rows.map(|(group, tally)| (group.labels.first().to_owned(), tally.count))
///         .assert_eq(expected.to_stream(scope).as_collection());
/// });
/// ```
pub fn count<'scope, T: Timestamp>(
    verdicts: Collection<'scope, (OwnedRecord, Option<Reason>), T>,
    dimensions: &[Dimension],
) -> VecCollection<'scope, T, Group, Tally> {
    let mut grouper = Grouper::new(dimensions);
    verdicts.explode(move |(event, invalid)| Some(grouper.event(event.record(), invalid)))
}
