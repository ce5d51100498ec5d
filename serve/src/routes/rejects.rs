//! `GET /v1/rejects`: lists the most recently rejected rows (the dead letters), newest first.

use clicktally_app::HIDDEN;
use clicktally_connectors::format_instant;
use clicktally_dataflow::Rejection;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::{Answer, Call, Code, Reply};

#[derive(Deserialize, IntoParams)]
pub(crate) struct RejectsRequest {
    /// Lists only the rows that were rejected for this reason.
    reason: Option<String>,
    /// How many rows to list. The default is 100.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Rejects {
    epoch: u64,
    total: u64,
    kept: usize,
    rejects: Vec<Reject>,
}

#[derive(Serialize, ToSchema)]
struct Reject {
    reason: &'static str,
    message: String,
    row: String,
    line: u64,
    partition: Option<i32>,
    offset: Option<u64>,
    source: String,
    file: Option<String>,
    epoch: u64,
    arrived: Option<String>,
}

pub(crate) async fn list(call: Call, RejectsRequest { reason, limit }: RejectsRequest) -> Answer<Rejects> {
    let (reason, reasons) = (reason.as_deref(), Rejection::ALL.map(Rejection::word));
    if reason.is_some_and(|reason| !reasons.contains(&reason)) {
        return Err(Code::BadParameter.because(format!("reason: give one of {}", reasons.join(", "))));
    }
    let state = call.server.service()?.state();
    let wanted = state
        .dead_letters
        .iter()
        .rev()
        .filter(|it| reason.is_none_or(|reason| it.letter.reason.word() == reason));
    // A rejected row could have a hidden field anywhere in its text.
    let show = |text: &str| if call.params.caller.hidden.is_empty() { text } else { HIDDEN }.to_owned();
    let rejects = wanted.take(limit.unwrap_or(100)).map(|it| Reject {
        reason: it.letter.reason.word(),
        message: show(&it.letter.message),
        row: show(&it.letter.row),
        line: it.letter.line,
        partition: it.partition,
        offset: it.partition.map(|_| it.letter.line),
        source: it.source.clone(),
        file: it.file.clone(),
        epoch: it.epoch,
        arrived: format_instant(it.arrival_ms),
    });
    let (epoch, total) = (state.history.latest().snapshot.epoch, state.rejected.values().sum());
    Ok(Reply::json(&Rejects { epoch, total, kept: state.dead_letters.len(), rejects: rejects.collect() }))
}
