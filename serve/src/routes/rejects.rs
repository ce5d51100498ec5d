//! `GET /v1/rejects`: lists the most recently rejected rows (the dead letters), newest first.

use std::collections::BTreeMap;

use clicktally_app::HIDDEN;
use clicktally_connectors::format_instant;
use clicktally_dataflow::Rejection;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::ingest;
use crate::http::{Answer, Call, Code, Reply};

#[derive(Deserialize, IntoParams)]
pub(crate) struct RejectsRequest {
    /// Lists only the rows that were rejected for this reason.
    reason: Option<String>,
    /// How many rows to list. The default is 100.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
    /// The `cursor` of the previous response, to get the next page.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Rejects {
    epoch: u64,
    total: u64,
    kept: usize,
    /// The number of rows that have been rejected for each reason, kept or not.
    reasons: BTreeMap<&'static str, u64>,
    /// Where the next page starts, or null if this is the last.
    cursor: Option<String>,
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
    /// For a posted row, the name of the token if it has one, and the address that the request came from.
    sender: Option<String>,
    epoch: u64,
    arrived: Option<String>,
}

pub(crate) async fn list(call: Call, request: RejectsRequest) -> Answer<Rejects> {
    let (reason, reasons) = (request.reason.as_deref(), Rejection::ALL.map(Rejection::word));
    if reason.is_some_and(|reason| !reasons.contains(&reason)) {
        return Err(Code::BadParameter.because(format!("reason: give one of {}", reasons.join(", "))));
    }
    // A cursor is an epoch and how many of its rows have been listed, so newer rows do not shift the pages.
    let parse = |text: String| {
        text.split_once('-').and_then(|(epoch, rows)| epoch.parse().ok().zip(rows.parse().ok()))
    };
    let (from, listed): (u64, usize) = request
        .cursor
        .map_or(Some((u64::MAX, 0)), parse)
        .ok_or_else(|| Code::BadParameter.because("cursor: give the one that the page before ended with"))?;
    let state = call.server.service()?.state();
    let newest_first = state.dead_letters.iter().rev().skip_while(|it| it.epoch > from);
    let mut wanted =
        newest_first.filter(|it| reason.is_none_or(|reason| it.letter.reason.word() == reason)).skip(listed);
    let page = Vec::from_iter(wanted.by_ref().take(request.limit.unwrap_or(100)));
    let cursor = wanted.next().map(|next| {
        let of_epoch = page.iter().filter(|it| it.epoch == next.epoch).count();
        format!("{}-{}", next.epoch, of_epoch + if next.epoch == from { listed } else { 0 })
    });
    // A rejected row could have a hidden field anywhere in its text.
    let show = |text: &str| if call.params.caller.hidden.is_empty() { text } else { HIDDEN }.to_owned();
    let rejects = page.into_iter().map(|it| Reject {
        reason: it.letter.reason.word(),
        message: show(&it.letter.message),
        row: show(&it.letter.row),
        line: it.letter.line,
        partition: it.partition,
        offset: it.partition.map(|_| it.letter.line),
        source: it.source.clone(),
        file: it.sender.clone().filter(|_| it.source != ingest::SOURCE),
        sender: it.sender.as_deref().filter(|_| it.source == ingest::SOURCE).map(show),
        epoch: it.epoch,
        arrived: format_instant(it.arrival_ms),
    });
    let (epoch, total) = (state.history.latest().snapshot.epoch, state.rejected.values().sum());
    let reasons = state.rejected.iter().map(|(reason, rows)| (reason.word(), *rows)).collect();
    Ok(Reply::json(&Rejects {
        epoch,
        total,
        kept: state.dead_letters.len(),
        reasons,
        cursor,
        rejects: rejects.collect(),
    }))
}
