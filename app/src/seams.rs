//! Checks that the row counts of each source and hour add up at every hop, from receipt to the archive and the sinks.

use std::collections::BTreeMap;
use std::ops::Range;

use clicktally_connectors::format_minute;
use clicktally_dataflow::Minute;
use clicktally_engine::service::{AuditError, CheckedCounters, IngestCounters};
use serde::Serialize;
use utoipa::ToSchema;

use crate::state::App;

/// The number of rows that passed each hop of the pipeline, for one source and one hour of arrival.
#[derive(Serialize, ToSchema)]
#[expect(missing_docs, reason = "docs/auditing.md defines the hops")]
pub struct SeamRow {
    pub time: String,
    pub source: String,
    pub received: u64,
    pub refused: u64,
    pub rejected: u64,
    pub logged: u64,
    pub duplicate: u64,
    pub counted: u64,
    pub archived: u64,
    /// For each sink, the value of `counted` once the sink has all the hour's epochs, and null until then.
    pub delivered: BTreeMap<String, Option<u64>>,
    pub lost: u64,
    /// A message for each hop whose counts do not add up, or whose rows are waiting for a failing archive or sink.
    pub flags: Vec<String>,
}

/// Returns the latest epoch, and the counts at each hop for every source and hour that overlaps `minutes`.
pub fn check_seams(app: &App, minutes: Range<Minute>) -> Result<(u64, Vec<SeamRow>), AuditError> {
    let sinks = Vec::from_iter(app.feeds.sinks.iter().map(|sink| (&sink.settings.name, sink.status())));
    let ((epoch, hours), archive_problem) =
        (app.service.seams(minutes)?, app.service.storage().archive_problem);
    let row = |CheckedCounters { hour, source, seam, archived, is_due }| {
        let IngestCounters { refused, rejected, logged, counted, lost, epochs } = seam;
        let mut flags =
            Vec::from_iter((lost > 0).then(|| format!("Kafka → received: {lost} offsets were lost")));
        if archived > logged || (archived < logged && is_due) {
            flags.push(format!("logged → archived: the archive has {archived} of {logged} rows"));
        } else if archived < logged && archive_problem.is_some() {
            flags.push("logged → archived: rows wait, and the archive cannot be written".into());
        }
        let mut delivered = BTreeMap::new();
        for (name, sink) in &sinks {
            let has_all = epochs.is_none_or(|(_, last)| sink.epoch >= Some(last));
            delivered.insert(name.to_string(), has_all.then_some(counted));
            if !has_all && sink.problem.is_some() {
                flags.push(format!("counted → delivered: rows wait, and {name} cannot be written"));
            }
        }
        let (time, received, duplicate) =
            (format_minute(hour), refused + rejected + logged, logged - counted);
        SeamRow {
            time,
            source,
            received,
            refused,
            rejected,
            logged,
            duplicate,
            counted,
            archived,
            delivered,
            lost,
            flags,
        }
    };
    Ok((epoch, hours.into_iter().map(row).collect()))
}
