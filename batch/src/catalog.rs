//! The oracle's implementation of the join with the catalog, which follows `docs/catalog.md` directly.

use std::collections::BTreeMap;

use clicktally_dataflow::{Adjustment, CURRENCY, Catalog, CatalogRow, FullEvent, Minute, Pairs, Pricing};

/// What an event or an adjustment is counted under, once the catalog has filled in what it lacks.
pub(crate) struct Filled<'a> {
    pub(crate) minute: Minute,
    pub(crate) dimensions: [&'a str; 6],
    pub(crate) extras: BTreeMap<&'a str, &'a str>,
    pub(crate) price_micros: Option<u64>,
    pub(crate) pricing: Option<Pricing>,
}

impl<'a> Filled<'a> {
    pub(crate) fn event(event: &FullEvent<'a>, catalog: &'a Catalog) -> Self {
        let (mut filled, row) =
            Self::new((event.ts_ms / 60_000) as Minute, event.dimensions, event.extras, catalog);
        let offered = (row.price_micros, row.pricing, row.extras.get(CURRENCY));
        let own = (event.price_micros, event.pricing, event.extras.get(CURRENCY));
        let currency;
        (filled.price_micros, filled.pricing, currency) =
            if event.price_micros.is_none() && offered != (None, None, "") { offered } else { own };
        _ = if currency.is_empty() {
            filled.extras.remove(CURRENCY)
        } else {
            filled.extras.insert(CURRENCY, currency)
        };
        filled
    }

    pub(crate) fn adjustment(adjustment: &'a Adjustment, catalog: &'a Catalog) -> Self {
        Self::new(adjustment.minute, adjustment.values(), adjustment.extras(), catalog).0
    }

    /// Fills in the dimensions. Also returns the row that holds, which is empty if there is none.
    fn new(
        minute: Minute,
        own: [&'a str; 6],
        extras: Pairs<'a>,
        catalog: &'a Catalog,
    ) -> (Self, CatalogRow<'a>) {
        let started = catalog.rows_of(own[0].as_bytes()).iter().filter(|row| row.from <= minute);
        let row = started.max_by_key(|row| row.from).unwrap_or_default();
        let offered = ["", row.campaign_id, row.advertiser_id, "", "", ""];
        let dimensions =
            std::array::from_fn(|index| if own[index].is_empty() { offered[index] } else { own[index] });
        let extras = row.extras.iter().chain(extras.iter()).collect();
        (Self { minute, dimensions, extras, price_micros: None, pricing: None }, row)
    }
}
