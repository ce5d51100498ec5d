//! Writes events and catalogs as tables, which the readers parse back into the same values.

use std::io::{self, Write};

use clicktally_dataflow::{CatalogRow, Dimension, FullEvent, Id, Kind, Money};

use super::cell::{Cell, Column, Format};
use super::sheet::Sheet;
use super::text::format_minute;
use crate::formats::read::Declarations;

/// The columns of text that every event has, in the order of [`EventTable::row`].
const TEXTS: [&str; 11] = [
    "type",
    "click_id",
    "event_id",
    "id_parts",
    "pricing",
    "user_id",
    "ip",
    "fraud_score",
    "exchange",
    "auction_id",
    "imp_id",
];

/// A CSV or Parquet file with a row for each event.
pub struct EventTable<W: Write + Send> {
    sheet: Sheet<W>,
    /// The columns of the currency, the declared dimensions and the kept fields.
    named: Vec<&'static str>,
}

impl<W: Write + Send> EventTable<W> {
    /// Starts a file.
    pub fn new(out: W, format: Format, declarations: &Declarations) -> io::Result<Self> {
        let named =
            Vec::from_iter(declarations.extras().iter().map(|it| it.name()).chain(declarations.kept.clone()));
        let texts =
            Dimension::ALL.iter().map(|it| it.word()).chain(TEXTS).chain(named.clone()).map(Column::Text);
        let columns = [Column::Instant("ts")]
            .into_iter()
            .chain(texts)
            .chain([Column::Decimal("price"), Column::Flag("bot")]);
        Ok(Self { sheet: Sheet::new(out, format, columns.collect())?, named })
    }

    /// Appends an event. The parts of a composite id are joined with NUL, as in the archive.
    pub fn row(&mut self, event: &FullEvent<'_>) -> io::Result<()> {
        let text = |value: Option<&dyn ToString>| value.map(ToString::to_string).unwrap_or_default();
        let (id, click) = (event.id.to_string(), text(event.click_id.as_ref().map(|it| it as _)));
        let ids = match (event.kind, event.id) {
            (_, Id::Tuple(parts)) => [&*click, "", parts],
            (Kind::Click, _) => [&*id, "", ""],
            _ => [&*click, &*id, ""],
        };
        let (ip, score) =
            (text(event.ip.as_ref().map(|it| it as _)), event.fraud_score.map(|it| it.value().to_string()));
        let others =
            [event.pricing.map_or("", |it| it.word()), event.user_id, &ip, score.as_deref().unwrap_or("")];
        let named = self.named.iter().map(|name| {
            Some(event.extras.get(name)).filter(|it| !it.is_empty()).unwrap_or(event.kept.get(name))
        });
        let texts = event.dimensions.into_iter().chain([event.kind.word()]).chain(ids).chain(others);
        let texts =
            texts.chain(event.auction.unwrap_or_default()).chain(named).map(|it| Cell::Text(it.as_bytes()));
        let last = [Cell::Price(event.price_micros.map(money)), Cell::Flag(event.bot)];
        self.sheet.row([Cell::Instant(event.ts_ms)].into_iter().chain(texts).chain(last))
    }

    /// Writes the remaining rows.
    pub fn finish(self) -> io::Result<()> {
        self.sheet.finish()
    }
}

fn money(micros: u64) -> Money {
    Money::from_nanos(i128::from(micros) * 1000)
}

/// Writes these rows, each with its ad. A row that holds from the start of time has an empty `from`.
pub fn write_catalog<'a>(
    out: impl Write + Send,
    format: Format,
    declarations: &Declarations,
    rows: impl Iterator<Item = (&'a str, CatalogRow<'a>)>,
) -> io::Result<()> {
    let names =
        Vec::from_iter(declarations.dimensions.iter().chain([&declarations.currency]).map(|it| it.name()));
    let (dimensions, currency) = names.split_at(names.len() - 1);
    let texts =
        ["ad_id", "from", "campaign_id", "advertiser_id"].iter().chain(dimensions).copied().map(Column::Text);
    let columns = texts.chain([Column::Decimal("price"), Column::Text("pricing"), Column::Text(currency[0])]);
    let mut sheet = Sheet::new(out, format, columns.collect())?;
    for (ad, row) in rows {
        let from = if row.from > 0 { format_minute(row.from) } else { String::new() };
        let texts = [ad, &from, row.campaign_id, row.advertiser_id]
            .into_iter()
            .chain(dimensions.iter().map(|it| row.extras.get(it)));
        let priced = [row.pricing.map_or("", |it| it.word()), row.extras.get(currency[0])]
            .map(|it| Cell::Text(it.as_bytes()));
        sheet.row(
            texts
                .map(|it| Cell::Text(it.as_bytes()))
                .chain([Cell::Price(row.price_micros.map(money))])
                .chain(priced),
        )?;
    }
    sheet.finish()
}
