//! `POST /v1/clock`: confirms that a jump of the wall clock is right, so that the server's clock follows it.

use clicktally_connectors::format_instant;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::{Answer, Call, Reply};

#[derive(Deserialize, IntoParams)]
pub(crate) struct ClockRequest {
    /// Today's date in UTC, such as 2026-05-28. Required. It must be the date that the server's machine has.
    date: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ClockConfirmed {
    epoch: u64,
    /// The server's time at that epoch.
    now: Option<String>,
}

pub(crate) async fn confirm(call: Call, ClockRequest { date }: ClockRequest) -> Answer<ClockConfirmed> {
    let at = call.server.service()?.confirm_clock(&date.unwrap_or_default())?.receipt().await?.published;
    Ok(Reply::json(&ClockConfirmed { epoch: at.snapshot.epoch, now: format_instant(at.times.clock_ms) }))
}
