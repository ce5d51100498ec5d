//! Reads a catalog: a table of ads, with the campaign, advertiser, dimensions and price that each has from a time on.
//! Reading is all or nothing, so one invalid row fails the whole file.

use clicktally_dataflow::{Catalog, CatalogBuilder, CatalogRow, Rejection, WarningKind, Warnings, minute_of};

use super::error::{Fault, Problem, ReadError};
use super::events;
use super::field::{ALIASES, FIELDS, Field};
use super::fields::Fields;
use super::flags::Reading;
use super::layout::Layout;
use super::row::Header;
use super::source::Source;

/// The built-in fields that a catalog may have.
const CATALOG_FIELDS: [Field; 7] = [
    Field::AdId,
    Field::From,
    Field::To,
    Field::CampaignId,
    Field::AdvertiserId,
    Field::Price,
    Field::Pricing,
];
/// A `from` that is a number and earlier than this, the start of 1971, is a spreadsheet's day number or a year.
const EARLIEST_MS: i64 = 365 * 86_400_000;

/// The parsed contents of a catalog file.
#[derive(Debug, Default)]
pub struct CatalogFile {
    /// The rows.
    pub catalog: Catalog,
    /// The number of rows that `--where` skipped.
    pub skipped: u64,
    /// Warnings about suspicious values in the rows.
    pub warnings: Warnings,
    /// Warnings for the `from` dates that were read in UTC because no time zone was given. They are separate because they
    /// matter only if the billing time zone is not UTC.
    pub zoneless_dates: Warnings,
}

/// Reads `source` as a catalog, and fails at the first invalid row or once the rows take over `max_bytes`.
pub fn read_catalog(source: &Source, reading: &Reading, max_bytes: usize) -> Result<CatalogFile, ReadError> {
    read(source, &Reading { is_catalog: true, ..reading.clone() }, max_bytes)
        .map_err(|problem| source.error(problem))
}

fn read(source: &Source, reading: &Reading, max_bytes: usize) -> Result<CatalogFile, Problem> {
    let (context, mut chunks) = events::open(source, reading, true)?;
    let (mut file, mut rows) = (CatalogFile::default(), CatalogBuilder::default());
    let Header { mut columns, mut present, .. } = chunks.header.clone().unwrap_or_default();
    while let Some(chunk) = chunks.next(&context.layout)? {
        if columns.is_empty() {
            columns = chunk.columns();
        }
        let mut refusal = None;
        let seen = chunk.parse(&context.layout, |row| {
            let outcome =
                row.cells.and_then(|cells| match Fields::new(&context, cells, row.origin, &mut None) {
                    Some(fields) => add(&fields, row.line, &mut rows, &mut file),
                    None => {
                        file.skipped += 1;
                        Ok(())
                    }
                });
            if let Err(fault) = outcome {
                refusal.get_or_insert(Problem::Refused { line: row.line, message: fault.message });
            }
        });
        file.warnings.extend(seen.warnings.iter());
        present |= seen.present;
        refusal.map_or(Ok(()), Err)?;
        if rows.size_bytes() > max_bytes {
            let message = format!(
                "a catalog may take {max_bytes} bytes, which is a sixteenth of --memory; give more memory"
            );
            return Err(std::io::Error::new(std::io::ErrorKind::FileTooLarge, message).into());
        }
    }
    if let Some((flag, column)) = context.layout.absent(present).next().filter(|_| !columns.is_empty()) {
        return Err(Problem::Format(format!("no row has {column:?}, which --{flag} names")));
    }
    for column in columns.iter().filter(|column| !column.is_empty() && !is_read(&context.layout, column)) {
        file.warnings.add(WarningKind::UnreadColumn, "", column);
    }
    let catalog =
        rows.finish().map_err(|it| Problem::Refused { line: it.lines[1], message: it.to_string() })?;
    Ok(CatalogFile { catalog, ..file })
}

/// Returns whether a column has any effect on a catalog.
fn is_read(layout: &Layout<'_>, column: &str) -> bool {
    let is_used = |slot| {
        slot >= FIELDS.len() + ALIASES.len()
            || CATALOG_FIELDS.iter().any(|&it| layout.source_of(it) == slot)
            || layout.conditions.contains(&slot)
    };
    layout.slot(column).is_some_and(is_used) || layout.reaches_into(column)
}

fn add(
    fields: &Fields<'_>,
    line: u64,
    rows: &mut CatalogBuilder,
    file: &mut CatalogFile,
) -> Result<(), Fault> {
    let refuse = |message: &str| Err(Fault::new(Rejection::BadField, message));
    fields.check_sizes()?;
    let (price_micros, pricing) = (fields.price()?, fields.word(Field::Pricing)?);
    if fields[Field::AdId].is_empty() {
        return refuse("the row has no ad_id");
    } else if price_micros.is_some() && pricing.is_none() {
        return refuse(
            "the row has a price and no pricing, so its events would cost nothing; add a pricing column with cpc, cpm or cpa",
        );
    } else if !fields[Field::To].is_empty() {
        return refuse(
            "a row holds until its ad's next row, and has no `to`; to end it, add a row with only the ad_id and that time as `from`",
        );
    }
    let from_ms = if fields[Field::From].is_empty() { 0 } else { fields.edge(Field::From)? };
    if (1..EARLIEST_MS).contains(&from_ms) && fields[Field::From].replace(',', ".").parse::<f64>().is_ok() {
        let cause = "is a year or a spreadsheet's day number; write a date, as in 2026-06-01";
        return Err(Fault::value(Rejection::BadField, "from", &fields[Field::From], cause));
    }
    if pricing.is_some() && price_micros.is_none() {
        file.warnings.add(WarningKind::MissingPrice, "", &format!("on ad {}", &fields[Field::AdId]));
    }
    let from = minute_of(from_ms);
    let mut buffers = Default::default();
    let [extras, _] = fields.named().pack(&mut buffers)?;
    let (campaign_id, advertiser_id) = (&fields[Field::CampaignId], &fields[Field::AdvertiserId]);
    rows.push(
        &fields[Field::AdId],
        &CatalogRow { from, campaign_id, advertiser_id, price_micros, pricing, extras },
        line,
    )?;
    fields.warn(&mut file.warnings);
    fields.warn_of_zoneless(Field::From, WarningKind::CatalogDates, &mut file.zoneless_dates);
    Ok(())
}
