//! The `reconcile` command: compares a server's counts with its own raw records or with outside files, and can repair
//! the differences.

use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use clicktally_app::{Against, ReadingReport};
use clicktally_connectors::{
    Cell, Client, Column, Format, Parsed, QueryParams, ReadingFlags, ServerFields, Sheet, Source,
};
use clicktally_dataflow::{CURRENCY, Dimension, Extra, Metric, Warnings};
use serde_json::Value;

use crate::flags::{ReadingArgs, sources};
use crate::outcome::{Error, Finished, Outcome, say};
use crate::send::{ServerArgs, declare_as, warn};
use crate::summary::{Summary, count};

/// The approximate size of the parts in which a diff file is applied.
const PART_BYTES: usize = 8 << 20;

#[derive(clap::Args)]
#[command(after_help = crate::outcome::EXIT_CODES)]
pub(crate) struct Reconcile {
    #[command(flatten)]
    server: ServerArgs,
    /// Start of the range: a time, or a date in --tz
    #[arg(long, value_name = "TIME")]
    from: String,
    /// End of the range, exclusive
    #[arg(long, value_name = "TIME")]
    to: String,
    /// Time zone for dates, for the buckets of totals, and by default for the times in the files [default: UTC]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    tz: Option<String>,
    /// Take these files as the truth for the range: events, or totals with ad_id, time and clicks. Prints the diff file
    /// that would make the server agree with them
    #[arg(long, value_name = "FILE", num_args = 1..)]
    against: Vec<PathBuf>,
    /// Length of a bucket, if the --against files hold totals [default: 1m]
    #[arg(long, value_name = "DURATION", requires = "against")]
    step: Option<String>,
    /// The files are the truth only for this advertiser; can be repeated
    #[arg(long, value_name = "ID", requires = "against")]
    advertiser_id: Vec<String>,
    /// Apply the diff file that --against produces. Without --against, repair drift: the server rebuilds its state from
    /// all its raw records, and answers 503 meanwhile
    #[arg(long)]
    apply: bool,
    #[command(flatten)]
    reading: ReadingArgs,
}

impl Reconcile {
    pub(crate) fn run(self) -> Outcome {
        let advertisers: Vec<_> = self.advertiser_id.iter().map(|id| id.trim().to_owned()).collect();
        let step = self.step.or(Some("1m".into()));
        let words = QueryParams {
            from: Some(self.from),
            to: Some(self.to),
            tz: self.tz,
            step,
            filters: advertisers.iter().map(|id| (Dimension::AdvertiserId, id.clone())).collect(),
            ..QueryParams::default()
        };
        let (question, client) = (words.parse()?, self.server.client()?.unhurried());
        let given = [("from", &words.from), ("to", &words.to), ("tz", &words.tz), ("step", &words.step)];
        let mut range: Vec<_> =
            given.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?))).collect();
        let (step, mut flags) = (range.pop().unwrap_or_default().1, ReadingFlags::from(self.reading));
        flags.input_tz = flags.input_tz.or(words.tz.clone());
        range.extend(words.filters.iter().map(|(of, id)| (of.word(), id.as_str())));
        if self.against.is_empty() {
            return own(client, &range, self.apply);
        }
        let fields = declare_as(&client, &mut flags)?;
        let mut diff = BufWriter::new(tempfile::tempfile()?);
        let against = Against {
            client: &client,
            range: &range,
            step,
            query: question.at(0),
            flags,
            advertisers: &advertisers,
            currencies: &fields.currencies,
            warn: &warn,
        };
        let files = sources(&self.against)?;
        let (epoch, differences) =
            against.compare(&files, &mut diff, &mut Report(Some(Summary::new(None, &files)?)))?;
        let mut diff = diff.into_inner().map_err(io::Error::from)?;
        diff.rewind().and_then(|()| io::copy(&mut diff, &mut io::stdout())).and_then(|_| diff.rewind())?;
        let found: Vec<_> = differences.iter().map(|(cause, rows)| format!("{cause} {rows}")).collect();
        say(format_args!(
            "at epoch {epoch}: {}",
            if found.is_empty() { "no differences".into() } else { found.join(", ") }
        ));
        match (found.is_empty(), self.apply) {
            (true, _) => Ok(Finished::Clean),
            (false, false) => Ok(Finished::WithFindings),
            (false, true) => apply(&client, epoch, BufReader::new(diff)).map(|()| Finished::Clean),
        }
    }
}

/// Posts a diff file in parts, each as its own correction. Their ids include the epoch, because a later run may need to
/// apply the same rows again.
fn apply(client: &Client, epoch: u64, mut diff: impl BufRead) -> Result<(), Error> {
    for part in 1.. {
        let mut body = Vec::new();
        while body.len() < PART_BYTES && diff.read_until(b'\n', &mut body)? > 0 {}
        if body.is_empty() {
            break;
        }
        let id = format!("reconcile-{epoch}-{part}");
        let answer = client.post("/v1/corrections", &[("id", &id)], &body, warn)?;
        say(format_args!("applied as {id}, which moved the clicks by {}", answer["moved"]["clicks"]));
        answer["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str).for_each(warn);
    }
    Ok(())
}

/// Reconciles the server against its own raw records. If that starts a rebuild, waits for it and checks again.
fn own(client: Client, range: &[(&str, &str)], apply: bool) -> Outcome {
    let query = [range, &[("apply", if apply { "true" } else { "false" })]].concat();
    let mut answer = client.post("/v1/reconcile", &query, b"", warn)?;
    print(&answer, &client.fields(warn)?)?;
    if answer["rebuilding"] == true {
        say("the server is making its state anew from its raw records");
        // Give the server time to stop taking requests. Until then it would only repeat the same answer.
        std::thread::sleep(Duration::from_millis(500));
        answer = client.with_patience(Duration::from_secs(30 * 86_400)).post(
            "/v1/reconcile",
            range,
            b"",
            |_| {},
        )?;
        summarize(&answer);
    }
    answer["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str).for_each(warn);
    Ok(if answer["drift_rows"] == 0 { Finished::Clean } else { Finished::WithFindings })
}

/// Prints the drift as CSV, with one line for each metric that differs in each row, and then the summary.
fn print(answer: &Value, fields: &ServerFields) -> Result<(), Error> {
    let declared = || {
        fields
            .dimensions
            .iter()
            .map(|name| Extra::new(name).name())
            .chain((fields.currencies.len() > 1).then_some(CURRENCY))
    };
    let names = || Dimension::ALL.iter().map(|it| it.word()).chain(declared()).chain(["time"]);
    let mut sheet = Sheet::new(
        io::stdout(),
        Format::Csv,
        names().chain(["metric", "served", "recounted", "cause"]).map(Column::Text).collect(),
    )?;
    let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
    for row in answer["rows"].as_array().into_iter().flatten() {
        for metric in
            Metric::ALL.iter().map(|it| it.word()).filter(|it| row["served"][it] != row["recounted"][it])
        {
            let numbers = [
                metric.into(),
                text(&row["served"][metric]),
                text(&row["recounted"][metric]),
                text(&row["cause"]),
            ];
            let cells: Vec<_> = names().map(|name| text(&row[name])).chain(numbers).collect();
            sheet.row(cells.iter().map(|cell| Cell::Text(cell.as_bytes())))?;
        }
    }
    sheet.finish().and_then(|()| io::stdout().flush())?;
    summarize(answer);
    Ok(())
}

fn summarize(answer: &Value) {
    let (rows, listed) =
        (answer["drift_rows"].as_u64().unwrap_or(0), answer["rows"].as_array().map_or(0, Vec::len) as u64);
    let drift = if rows == 0 {
        "no differences".into()
    } else {
        format!("drift in {}, by {} clicks", count(rows, "row"), answer["drift_clicks"])
    };
    let cut = if listed < rows { format!("; the first {listed} are listed") } else { String::new() };
    say(format_args!(
        "at epoch {}: the raw records give {} clicks; {drift}{cut}",
        answer["epoch"], answer["clicks"]
    ));
}

/// Prints the rejected rows, the warnings and the totals of the outside files, as other commands do.
struct Report(Option<Summary>);

impl ReadingReport for Report {
    fn rows(&mut self, file: &Source, parsed: &Parsed) -> io::Result<()> {
        self.0.iter_mut().try_for_each(|summary| summary.add(file, parsed)).map_err(io::Error::other)
    }

    fn warnings(&mut self, file: &Source, warnings: &Warnings) {
        self.0.iter_mut().for_each(|summary| summary.add_warnings(file.name(), warnings));
    }

    fn totals(&mut self, inside: u64, outside: u64) -> io::Result<()> {
        let totals = format!("in the range {inside} + outside it {outside}");
        self.0.take().map(|summary| summary.finish(&totals)).transpose().map(drop).map_err(io::Error::other)
    }
}
