//! Reads a catalog: a table of ads, with the campaign, advertiser, dimensions and price that each has from a time on.
//! Reading is all or nothing, so one invalid row fails the whole file.

use clicktally_dataflow::{Catalog, CatalogBuilder, CatalogRow, Rejection, Warnings, minute_of};

use super::error::{Fault, Problem, ReadError};
use super::events;
use super::field::Field;
use super::fields::Fields;
use super::flags::Reading;
use super::source::Source;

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
    while let Some(chunk) = chunks.next(&context.layout)? {
        let mut refusal = None;
        let seen = chunk.parse(&context.layout, |row| {
            let outcome = row.cells.and_then(|cells| match Fields::new(&context, cells, row.origin) {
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
        refusal.map_or(Ok(()), Err)?;
        if rows.size_bytes() > max_bytes {
            let message = format!(
                "a catalog may take {max_bytes} bytes, which is a sixteenth of --memory; give more memory"
            );
            return Err(std::io::Error::new(std::io::ErrorKind::FileTooLarge, message).into());
        }
    }
    let catalog =
        rows.finish().map_err(|it| Problem::Refused { line: it.lines[1], message: it.to_string() })?;
    Ok(CatalogFile { catalog, ..file })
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
    let from = if fields[Field::From].is_empty() { 0 } else { minute_of(fields.edge(Field::From)?) };
    let mut buffers = Default::default();
    let [extras, _] = fields.named().pack(&mut buffers)?;
    let (campaign_id, advertiser_id) = (&fields[Field::CampaignId], &fields[Field::AdvertiserId]);
    rows.push(
        &fields[Field::AdId],
        &CatalogRow { from, campaign_id, advertiser_id, price_micros, pricing, extras },
        line,
    )?;
    fields.warn(&mut file.warnings);
    fields.warn_of_zoneless(
        Field::From,
        clicktally_dataflow::WarningKind::CatalogDates,
        &mut file.zoneless_dates,
    );
    Ok(())
}
