//! The `invoice` command: issues an advertiser's invoice on a server, or prints those that it has.

use std::io::{self, Write};

use clicktally_connectors::{Cell, Client, Column, Format, Sheet};
use serde_json::Value;

use crate::outcome::{Finished, Outcome, say};
use crate::send::{ServerArgs, warn};

const COLUMNS: [&str; 9] = [
    "invoice",
    "cause",
    "campaign_id",
    "ad_id",
    "currency",
    "clicks",
    "invalid_clicks",
    "billable_clicks",
    "cost",
];

#[derive(clap::Args)]
pub(crate) struct Invoice {
    #[command(flatten)]
    server: ServerArgs,
    /// The advertiser to bill
    #[arg(long, value_name = "ID", required_unless_present_any = ["list", "id"])]
    advertiser_id: Option<String>,
    /// Start of the range: a date in --tz, or a time
    #[arg(long, value_name = "TIME", required_unless_present_any = ["list", "id"])]
    from: Option<String>,
    /// End of the range, exclusive, such as the first day of the next month
    #[arg(long, value_name = "TIME", required_unless_present_any = ["list", "id"])]
    to: Option<String>,
    /// The advertiser's time zone [default: the server's billing zone]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    tz: Option<String>,
    /// The currency to bill in, if the advertiser has several
    #[arg(long, value_name = "CODE")]
    currency: Option<String>,
    /// Print what the invoice would be, without issuing it
    #[arg(long)]
    dry_run: bool,
    /// Print the invoice with this id instead
    #[arg(long, value_name = "ID", conflicts_with_all = ["advertiser_id", "from", "to", "tz", "currency", "dry_run"])]
    id: Option<String>,
    /// List the invoices instead, one JSON line each
    #[arg(long, conflicts_with_all = ["id", "from", "to", "tz", "currency", "dry_run", "output"])]
    list: bool,
    /// Format of the invoice
    #[arg(long, value_enum, default_value_t = Output::Json, value_name = "FORMAT")]
    output: Output,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Json,
    Csv,
}

impl Invoice {
    pub(crate) fn run(self) -> Outcome {
        let (client, dry_run) = (self.server.client()?.unhurried(), self.dry_run.then(|| "true".to_owned()));
        let given = [
            ("advertiser_id", &self.advertiser_id),
            ("from", &self.from),
            ("to", &self.to),
            ("tz", &self.tz),
            ("currency", &self.currency),
            ("dry_run", &dry_run),
        ];
        let query: Vec<_> =
            given.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?))).collect();
        let answer = match &self.id {
            _ if self.list => return list(&client, &query),
            Some(id) => client.get_one("/v1/invoices", id, warn)?,
            None => client.post("/v1/invoices", &query, b"", warn)?,
        };
        match self.output {
            Output::Json => writeln!(io::stdout(), "{answer:#}")?,
            Output::Csv => print_csv(&answer)?,
        }
        answer["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str).for_each(warn);
        let [advertiser, cost, currency] =
            [&answer["advertiser_id"], &answer["total"]["cost"], &answer["currency"]].map(text);
        let (id, clicks) =
            (answer["id"].as_str().unwrap_or("a dry run"), &answer["total"]["billable_clicks"]);
        say(format_args!("{id}: {advertiser} owes {cost} {currency}; billable clicks: {clicks}"));
        Ok(Finished::Clean)
    }
}

fn text(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| if value.is_null() { String::new() } else { value.to_string() }, str::to_owned)
}

/// Prints the lines and then what is carried, as the server's own CSV has them.
fn print_csv(invoice: &Value) -> io::Result<()> {
    let mut sheet = Sheet::new(io::stdout(), Format::Csv, COLUMNS.map(Column::Text).into())?;
    for row in ["lines", "carried"].iter().flat_map(|list| invoice[list].as_array().into_iter().flatten()) {
        let cells = COLUMNS.map(|name| {
            text(row.get(name).unwrap_or(if name == "invoice" { &invoice["id"] } else { &Value::Null }))
        });
        sheet.row(cells.iter().map(|cell| Cell::Text(cell.as_bytes())))?;
    }
    sheet.finish()
}

fn list(client: &Client, query: &[(&str, &str)]) -> Outcome {
    let mut after = None::<String>;
    loop {
        let page = client.get(
            "/v1/invoices",
            &[query, after.as_deref().map(|id| ("after", id)).as_slice()].concat(),
            warn,
        )?;
        for invoice in page["invoices"].as_array().into_iter().flatten() {
            writeln!(io::stdout(), "{invoice}")?;
            after = invoice["id"].as_str().map(str::to_owned);
        }
        if page["more"] != true {
            return Ok(Finished::Clean);
        }
    }
}
