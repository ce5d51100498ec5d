//! Helpers that generate traffic, post it to a server, and check the server's counts against the batch oracle.

use clicktally_batch::Truth;
use clicktally_connectors::{
    Epochs, Format, QueryParams, ReadError, ReadingFlags, Sheet, Source, query_cells, query_columns,
    read_diff, read_events,
};
use clicktally_dataflow::{Rules, Schedule};

use super::Server;
use crate::harness::Scratch;

pub(super) const FRAUD: &str = "--prices --agents --others 0.2 --farms 0.2 --bots 0.02 --doubles 0.05";
const BY: &str = "ad_id,country,reason";
const METRICS: &str = "clicks,invalid_clicks,impressions,conversions,cost";
/// The (step, time zone) pairs to query. Together they read every rollup.
const STEPS: [(&str, &str); 4] = [("1m", "UTC"), ("1h", "UTC"), ("1d", "UTC"), ("1d", "Asia/Kolkata")];

pub(super) struct Traffic {
    pub(super) batches: Vec<String>,
    pub(super) corrections: Vec<String>,
}

impl Traffic {
    /// Generates batches of 40 rows, with copies, conflicts and late events, and 20 corrections.
    pub(super) fn generate(scratch: &Scratch, flags: &str) -> Self {
        let knobs = "--ads 30 --copies 0.1 --conflicts 0.1 --late 0.2 --corrections 150 --diff-out fix";
        let run = scratch.run(&format!("generate {knobs} {flags}"));
        assert_eq!(run.code, 0, "{}", run.stderr);
        let bodies = |text: &str, rows| {
            text.lines().collect::<Vec<_>>().chunks(rows).map(|it| it.join("\n")).collect()
        };
        Self { batches: bodies(&run.stdout, 40), corrections: bodies(&scratch.read("fix"), 10) }
    }

    /// Posts all the batches, with the corrections spread evenly among them.
    pub(super) fn post(&self, server: &Server) {
        let mut corrections = self.corrections.iter().enumerate().peekable();
        for (index, bodies) in self.batches.chunks(5).enumerate() {
            server.post("/v1/clicks", bodies.join("\n")).is(200);
            let due = (index + 1) * 5 * self.corrections.len() / self.batches.len();
            while let Some((id, body)) = corrections.next_if(|(id, _)| *id < due) {
                server.post(&format!("/v1/corrections?id={id}"), body).is(200);
            }
        }
    }

    /// Checks a server that has received all of this traffic against the batch oracle.
    #[track_caller]
    pub(super) fn check(&self, server: &Server, rules: Rules) {
        self.with_truth(rules, |truth| {
            for (step, tz) in STEPS {
                let words =
                    format!("from=2000-01-01&step={step}&tz={tz}&by={BY}&metrics={METRICS}&format=csv");
                let served = server.call("GET", &format!("/v1/counts?{words}"), &[], b"").is(200).text;
                assert_eq!(served, csv(truth, step, tz), "{step} in {tz}");
            }
            assert_eq!(server.totals()[1], truth.distinct() as u64);
        });
    }

    /// Calls `then` with the batch oracle's result for this traffic under `rules`.
    pub(super) fn with_truth<T>(&self, rules: Rules, then: impl FnOnce(&Truth<'_>) -> T) -> T {
        let mut schedule = Schedule::default();
        schedule.set(0, rules);
        let reading = ReadingFlags::default().parse().unwrap();
        let source = |text: &str| Source::memory("test", text.to_owned().into(), u64::MAX);
        let mut batches = Vec::new();
        let read =
            read_events::<ReadError>(&source(&self.batches.join("\n")), &reading, Epochs::ONE, 0, |parsed| {
                batches.extend(parsed.events);
                Ok(())
            });
        read.unwrap();
        let rows = |text: &String| read_diff(&source(text), &reading).unwrap().corrections.into_values();
        let corrections: Vec<_> = self.corrections.iter().flat_map(rows).collect();
        let copies = batches.iter().flat_map(|(_, records)| records.iter()).map(|record| record.event());
        then(&Truth::new(copies, &corrections, &schedule))
    }
}

fn csv(truth: &Truth<'_>, step: &str, tz: &str) -> String {
    let [by, step, tz, metrics] = [BY, step, tz, METRICS].map(|word| Some(word.to_owned()));
    let question = QueryParams { by, step, tz, metrics, ..QueryParams::default() }.parse().unwrap();
    let mut csv = Vec::new();
    let mut sheet = Sheet::new(&mut csv, Format::Csv, query_columns(&question).collect()).unwrap();
    for row in truth.rows(&question.at(0)).iter().filter(|row| !row.metrics.is_zero(&question.metrics)) {
        sheet.row(query_cells(&question, row)).unwrap();
    }
    sheet.finish().unwrap();
    String::from_utf8(csv).unwrap()
}
