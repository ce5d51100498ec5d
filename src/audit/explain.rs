//! The `explain` command: fetches every page of a server's `/v1/explain` and prints the events as CSV.

use std::io;

use clicktally_connectors::{Cell, Column, Format, QueryParams, Sheet};
use clicktally_dataflow::{CURRENCY, Extra};
use serde_json::Value;

use crate::flags::QueryArgs;
use crate::outcome::{Error, Finished, Outcome, say};
use crate::send::{ServerArgs, warn};

/// The output's columns. `counts` is what a row adds to the explained count, so that column sums to the count.
const COLUMNS: [&str; 22] = [
    "status",
    "counts",
    "click_id",
    "event_id",
    "ts",
    "ad_id",
    "campaign_id",
    "advertiser_id",
    "publisher_id",
    "country",
    "device",
    "user_id",
    "ip",
    "price",
    "pricing",
    "cost",
    "copies",
    "arrived",
    "source",
    "late",
    "reason",
    "correction",
];

#[derive(clap::Args)]
#[command(mut_arg("step", |it| it.hide(true)), mut_arg("by", |it| it.hide(true)))]
#[command(mut_arg("metrics", |it| it.hide(true)), mut_arg("fill", |it| it.hide(true)))]
#[command(mut_arg("last", |it| it.help("The range that ends with the server's current minute [default: 1h]")))]
pub(crate) struct Explain {
    #[command(flatten)]
    server: ServerArgs,
    /// Only the event with this id, whenever it happened
    #[arg(long, value_name = "ID", visible_alias = "event-id")]
    click_id: Option<String>,
    /// The type of event [default: click]
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    #[command(flatten)]
    query: QueryArgs,
}

impl Explain {
    pub(crate) fn run(self) -> Outcome {
        let QueryParams {
            from,
            to,
            last,
            tz,
            filters,
            named_filters,
            step: None,
            by: None,
            metrics: None,
            fill: None,
            ..
        } = self.query.into()
        else {
            return Err(Error::Usage(
                "explain takes a range and filters, and no --step, --by, --metrics or --fill".into(),
            ));
        };
        let given = [
            ("from", from),
            ("to", to),
            ("last", last),
            ("tz", tz),
            ("click_id", self.click_id),
            ("type", self.kind),
            ("limit", Some("10000".into())),
        ];
        let words: Vec<_> = given
            .into_iter()
            .filter_map(|(name, it)| Some((name, it?)))
            .chain(filters.into_iter().map(|(of, it)| (of.word(), it)))
            .chain(named_filters.iter().map(|(name, it)| (name.as_str(), it.clone())))
            .collect();
        let (client, mut cursor) = (self.server.client()?.unhurried(), None::<String>);
        let (fields, mut output, mut sum) = (client.fields(warn)?, None, 0);
        loop {
            let query: Vec<_> = words
                .iter()
                .map(|(name, it)| (*name, it.as_str()))
                .chain(cursor.as_deref().map(|it| ("cursor", it)))
                .collect();
            let mut page = client.get("/v1/explain", &query, warn)?;
            let [events, adjustments] = ["events", "adjustments"]
                .map(|name| page[name].as_array_mut().map(std::mem::take).unwrap_or_default());
            let (columns, sheet): &mut (Vec<_>, _) = match &mut output {
                Some(output) => output,
                none => {
                    // The server's own fields follow the others, and the currency only if there is a need for it.
                    let has_currency =
                        fields.currencies.len() > 1 || events.iter().any(|it| it[CURRENCY].is_string());
                    let named =
                        fields.dimensions.iter().chain(&fields.keep).map(|name| Extra::new(name).name());
                    let columns = Vec::from_iter(
                        COLUMNS.into_iter().chain(has_currency.then_some(CURRENCY)).chain(named),
                    );
                    let sheet = Sheet::new(
                        io::stdout(),
                        Format::Csv,
                        columns.iter().copied().map(Column::Text).collect(),
                    )?;
                    none.insert((columns, sheet))
                }
            };
            // Each copy that lost a conflict gets a row under its event.
            let with_lost = |mut event: Value| {
                let mut lost = event["lost"].as_array_mut().map(std::mem::take).unwrap_or_default();
                lost.iter_mut().for_each(|copy| (copy["status"], copy["clicks"]) = ("lost".into(), 0.into()));
                [event].into_iter().chain(lost)
            };
            for mut row in adjustments.into_iter().chain(events.into_iter().flat_map(with_lost)) {
                row["counts"] = row["clicks"].as_i64().unwrap_or((row["status"] != "voided").into()).into();
                if row["status"].is_null() {
                    (row["status"], row["ts"]) = ("adjustment".into(), row["time"].take());
                }
                sum += row["counts"].as_i64().unwrap_or(0);
                let text = |value: &Value| {
                    value.as_str().map_or_else(
                        || if value.is_null() { String::new() } else { value.to_string() },
                        str::to_owned,
                    )
                };
                sheet.row(
                    Vec::from_iter(columns.iter().map(|name| text(&row[name])))
                        .iter()
                        .map(|cell| Cell::Text(cell.as_bytes())),
                )?;
            }
            cursor = page["cursor"].as_str().map(str::to_owned);
            if cursor.is_none() {
                sheet.flush()?;
                let [counted, invalid, adjusted] =
                    ["counted", "invalid", "adjustments"].map(|it| page["made_of"][it].as_i64().unwrap_or(0));
                let (epoch, total) = (&page["epoch"], counted + invalid + adjusted);
                say(format_args!(
                    "at epoch {epoch}: {total} = counted {counted} + invalid {invalid} + adjustments {adjusted}; voided {}",
                    page["voided"]
                ));
                if let Some(id) = words
                    .iter()
                    .find(|(name, _)| *name == "click_id")
                    .filter(|_| total == 0 && page["voided"] == 0)
                {
                    say(format_args!("no event has the id {:?}", id.1));
                }
                let moved = (sum != total).then_some("the count moved between the pages; ask again");
                let warnings: Vec<_> = page["warnings"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(Value::as_str)
                    .chain(moved)
                    .collect();
                warnings.iter().copied().for_each(warn);
                return Ok(if warnings.is_empty() { Finished::Clean } else { Finished::WithFindings });
            }
        }
    }
}
