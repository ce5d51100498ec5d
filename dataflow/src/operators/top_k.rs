//! Keeps the list of the most clicked ads in a window of time.
//!
//! The list is exact, because it is computed from every ad's total in the window. Ties are broken by the byte order of
//! the ad ids.

use differential_dataflow::lattice::Lattice;
use differential_dataflow::{AsCollection, VecCollection};
use timely::dataflow::operators::vec::Map;
use timely::progress::Timestamp;

use super::packed::Collection;
use crate::model::{Group, Kind, Labels, Minute, Ranking, Tally, TopK, leaders};

/// Returns a collection whose only element is the ranking's list. It is empty while the window has no clicks.
///
/// `clock` must have exactly one element: the current minute, which is the last minute of a sliding window.
///
/// ```
/// # use clicktally_dataflow::{differential_dataflow, timely};
/// use clicktally_dataflow::operators::{count, top_k};
/// use clicktally_dataflow::{Dimension, Event, Filter, Id, Labels, OwnedRecord, Ranking, Window};
/// use differential_dataflow::AsCollection;
/// use timely::dataflow::operators::ToStream;
///
/// timely::example(|scope| {
///     let clicks = [("c1", "shoes"), ("c2", "tents"), ("c3", "tents")]
///         .map(|(id, ad)| OwnedRecord::new(&Event::click(Id::Text(id), ad, 1000)).unwrap());
///     let verdicts = clicks.map(|click| ((click, None), 0, 1)).to_stream(scope).as_collection();
///     let ranking = Ranking { window: Window::Last(5), filter: Filter::default(), depth: 1 };
///     let clock = [(3, 0, 1)].to_stream(scope).as_collection();
///     top_k(count(verdicts, &[Dimension::AdId]), clock, ranking)
///         .assert_eq([(vec![(Labels::new(["tents"]), 2)], 0, 1)].to_stream(scope).as_collection());
/// });
/// ```
pub fn top_k<'scope, T: Timestamp + Lattice>(
    counts: VecCollection<'scope, T, Group, Tally>,
    clock: Collection<'scope, Minute, T>,
    ranking: Ranking,
) -> Collection<'scope, TopK, T> {
    let Ranking { window, filter, depth } = ranking;
    counts
        .filter(move |group| group.kind == Kind::Click && filter.passes(group.labels.parts()))
        .inner
        .map(|(group, time, tally)| {
            (((), (group.minute, Labels::new([group.labels.first()]))), time, tally.count)
        })
        .as_collection()
        .join(clock.map(|now| ((), now)))
        .flat_map(move |((), ((minute, ad), now))| window.at(now).contains(&minute).then_some(((), ad)))
        .reduce(move |(), ads, output| {
            output
                .push((leaders(ads.iter().map(|&(ad, clicks)| (ad.clone(), i128::from(clicks))), depth), 1));
        })
        .map(|((), list)| list)
}
