//! `GET /v1/status`, `/v1/rejects` and `/readyz`.

use clicktally_dataflow::{Minute, Rejection, Rules, Score, WarningKind};
use clicktally_engine::service::{ListedReject, Published, ServiceState};
use serde_json::{Value, json};
use warp::reply::Response;

use crate::app::App;
use crate::error::{ApiError, Code};
use crate::params::Params;
use crate::render::{format_instant, json_response};

/// How many of the watched files that could not be applied are listed.
const LISTED_PROBLEMS: usize = 100;

pub(crate) fn status(app: &App) -> Result<Response, ApiError> {
    let service = app.service()?;
    let problems = app.watcher.get().map(|watcher| watcher.problems()).unwrap_or_default();
    let problems = problems
        .iter()
        .take(LISTED_PROBLEMS)
        .map(|(file, problem)| json!({"file": file, "problem": problem}));
    let storage = service.storage();
    let state = service.state();
    let Published { snapshot, times } = state.history.latest();
    let feeds = app.feeds.get();
    Ok(json_response(&json!({
        "epoch": snapshot.epoch,
        "oldest_epoch": state.history.oldest(),
        "watermark": format_instant(service.watermark_ms(times)),
        "horizon": format_instant(i64::from(snapshot.horizon) * 60_000),
        "received": state.sources.values().map(|source| source.received).sum::<u64>(),
        "counted": snapshot.totals.counted,
        "duplicates": snapshot.totals.duplicates,
        "late": snapshot.totals.late,
        "rejected": state.rejected,
        "unpriced": snapshot.totals.unpriced,
        "conflicts": snapshot.totals.conflicts,
        "warnings": warnings(&state),
        "sources": feeds.map(|feeds| feeds.sources(&state)),
        "sinks": feeds.map(|feeds| feeds.sinks()),
        "rules": state.schedule.changes().iter().map(format_rules).collect::<Value>(),
        "unapplied_files": problems.collect::<Value>(),
        "storage": {
            "checkpoint_epoch": storage.state.checkpoint_epoch,
            "archived_epoch": storage.archived_epoch,
            "log_bytes": storage.log_bytes,
            "state_bytes": storage.state.usage.disk_bytes,
            "filter_bytes": storage.state.usage.filter_bytes,
            "loaded_filter_bytes": storage.state.usage.loaded_filter_bytes,
            "state_problem": storage.state.problem,
            "archive_problem": storage.archive_problem,
        },
        "reconciliation": app.audits.last().reconciliation,
        "peers": app.cluster().map(|cluster| cluster.place().1),
        "clock": app.settings.service.clock.follow,
        "version": env!("CARGO_PKG_VERSION"),
    })))
}

/// Returns the text of each source's warnings. Conflicts come once for all sources, since copies may come from several.
fn warnings(state: &ServiceState) -> Vec<String> {
    let of_sources = state.warnings.iter().flat_map(|(source, it)| {
        let own = it.warnings.iter().filter(|warning| warning.kind != WarningKind::Conflict);
        own.map(move |warning| format!("{source}: {warning}"))
    });
    state.history.latest().snapshot.conflict_warning().messages().into_iter().chain(of_sources).collect()
}

/// A rule that is off is null or false.
fn format_rules((from, rules): &(Minute, Rules)) -> Value {
    let Rules { blocked, bot, score, ip_rate, subnet_rate, repeat_ms } = rules;
    json!({
        "from": format_instant(i64::from(*from) * 60_000), "blocked": blocked, "bot": bot, "score": score.map(Score::value),
        "ip_rate": ip_rate, "subnet_rate": subnet_rate, "repeat_ms": repeat_ms,
    })
}

pub(crate) fn rejects(app: &App, params: &Params) -> Result<Response, ApiError> {
    let limit = params.number("limit", 1..=1000)?.unwrap_or(100) as usize;
    let reason = params.get("reason");
    let reasons = Rejection::ALL.map(Rejection::word);
    if reason.is_some_and(|reason| !reasons.contains(&reason)) {
        return Err(Code::BadParameter.because(format!("reason: give one of {}", reasons.join(", "))));
    }
    let state = app.service()?.state();
    let wanted = state
        .dead_letters
        .iter()
        .rev()
        .filter(|kept| reason.is_none_or(|reason| kept.letter.reason.word() == reason));
    let rejects =
        wanted.take(limit).map(|ListedReject { letter, source, file, partition, epoch, arrival_ms }| {
            json!({
                "reason": letter.reason, "message": letter.message, "row": letter.row, "line": letter.line,
                "partition": partition, "offset": partition.map(|_| letter.line),
                "source": source, "file": file, "epoch": epoch, "arrived": format_instant(*arrival_ms),
            })
        });
    Ok(json_response(&json!({
        "epoch": state.history.latest().snapshot.epoch,
        "total": state.rejected.values().sum::<u64>(),
        "kept": state.dead_letters.len(),
        "rejects": rejects.collect::<Value>(),
    })))
}

pub(crate) fn ready(app: &App) -> Result<Response, ApiError> {
    if app.service()?.meters().log_failing.get() != 0 {
        return Err(Code::LogUnwritable.because("the last write to the log failed; free some disk space"));
    }
    Ok(json_response(&json!({"status": "ready"})))
}
