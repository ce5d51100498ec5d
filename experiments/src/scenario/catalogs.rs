//! Generates a scenario's random catalogs, and the declared dimensions and currencies of its events.

use clicktally_dataflow::{CURRENCY, Catalog, CatalogBuilder, CatalogRow, Pairs, Pricing};
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::script::{DIMENSIONS, FIRST_MINUTE};
use super::writer::{Writer, ad_name};

impl Writer {
    /// Returns random values, any of which may be missing. `creative` has none unless it is declared yet.
    pub(super) fn extras<'a>(
        &mut self,
        has_creative: bool,
        has_currency: bool,
        buffer: &'a mut Vec<u8>,
    ) -> Pairs<'a> {
        let mut pick = |is_present: bool, values: &[&'static str]| {
            values.choose(&mut self.random).copied().filter(|_| is_present).unwrap_or("")
        };
        let pairs = [
            (DIMENSIONS[0], pick(has_creative, &["", "red", "blue"])),
            (CURRENCY, pick(has_currency, &["", "EUR", "USD"])),
            (DIMENSIONS[1], pick(true, &["", "top", "top-left", "side"])),
        ];
        Pairs::pack(pairs, buffer).expect("the names are in order")
    }

    /// Returns a catalog in which some ads keep their rows from `before`, and the others get up to three new ones.
    pub(super) fn catalog_after(&mut self, before: &Catalog) -> Catalog {
        let (mut builder, mut buffer) = (CatalogBuilder::default(), Vec::new());
        let changed = *[0.1, 0.3, 1.0].choose(&mut self.random).unwrap_or(&1.0);
        for ad in (0..self.knobs.ads).map(ad_name) {
            let mut push = |row: CatalogRow<'_>| builder.push(&ad, &row, 0).expect("the row is small");
            if !self.random.random_bool(changed) {
                before.rows_of(ad.as_bytes()).iter().for_each(push);
                continue;
            }
            let mut from = *[0, FIRST_MINUTE + 1].choose(&mut self.random).unwrap_or(&0);
            for _ in 0..self.random.random_range(0..4) {
                let price_micros = [0, 7, 300_000].get(self.random.random_range(0..4)).copied();
                push(CatalogRow {
                    from,
                    campaign_id: ["", "c1", "c2"][self.random.random_range(0..3)],
                    advertiser_id: ["", "v1", "v3"][self.random.random_range(0..3)],
                    price_micros,
                    pricing: price_micros.and(Pricing::ALL.choose(&mut self.random).copied()),
                    extras: self.extras(true, price_micros.is_some(), &mut buffer),
                });
                from = from.max(FIRST_MINUTE) + self.random.random_range(1..=self.knobs.minutes / 2);
            }
        }
        builder.finish().expect("each row starts later than the one before")
    }
}
