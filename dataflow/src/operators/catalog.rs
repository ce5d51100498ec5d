//! Joins each event with the catalog's rows for its ad, which fill in what the event lacks.
//!
//! The join comes after dedup, so a change of the catalog never changes which copy wins, and a void stays a void.

use differential_dataflow::lattice::Lattice;
use timely::progress::Timestamp;

use super::packed::Collection;
use crate::model::{AdRows, OwnedRecord};

/// Returns the events with what they lack filled in. An event whose ad has no row for its minute stays as it is.
///
/// `ads` has at most one element for each ad: its id, and the [bytes](AdRows::bytes) of its rows.
///
/// ```
/// # use clicktally_dataflow::{differential_dataflow, timely};
/// use clicktally_dataflow::operators::catalog;
/// use clicktally_dataflow::{CatalogBuilder, CatalogRow, Event, Id, OwnedRecord};
/// use differential_dataflow::AsCollection;
/// use timely::dataflow::operators::ToStream;
///
/// timely::example(|scope| {
///     let mut rows = CatalogBuilder::default();
///     rows.push("shoes", &CatalogRow { campaign_id: "spring", ..CatalogRow::default() }, 1).unwrap();
///     let rows = rows.finish().unwrap();
///     let ads = Vec::from_iter(rows.ads().map(|(ad, rows)| ((ad.into(), rows.bytes().into()), 0, 1)));
///     let clicks = [("c1", "shoes"), ("c2", "tents")]
///         .map(|(id, ad)| (OwnedRecord::new(&Event::click(Id::Text(id), ad, 1000)).unwrap(), 0, 1));
///     catalog(clicks.to_stream(scope).as_collection(), ads.to_stream(scope).as_collection())
///         .map(|click| click.record().event().dimensions[1].to_owned())
///         .assert_eq(["spring", ""].map(|it| (it.to_owned(), 0, 1)).to_stream(scope).as_collection());
/// });
/// ```
pub fn catalog<'scope, T: Timestamp + Lattice>(
    events: Collection<'scope, OwnedRecord, T>,
    ads: Collection<'scope, (Vec<u8>, Vec<u8>), T>,
) -> Collection<'scope, OwnedRecord, T> {
    let by_ad = events.clone().map(|event| (event.record().ad().to_vec(), event));
    // Each event that a row holds for is retracted, and added again as the row fills it in.
    let replaced = by_ad.join(ads).explode(|(_, (event, rows))| {
        let filled = AdRows(&rows).at(event.record().minute()).map(|row| row.fill(event.record()));
        filled.into_iter().zip(Some(event)).flat_map(|(filled, event)| [(event, -1i64), (filled, 1)])
    });
    events.concat(replaced)
}
