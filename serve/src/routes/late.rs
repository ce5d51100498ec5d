//! `GET /v1/moves`: lists the latest changes to counts that a reader may have taken as final.

use clicktally_connectors::{QueryParams, format_minute};
use clicktally_dataflow::{Kind, Query};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::{Answer, Call, Heading, Reply};

#[derive(Deserialize, IntoParams)]
pub(crate) struct MovesRequest {
    /// How many changes to list. The default is 100.
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Moves {
    #[serde(flatten)]
    heading: Heading,
    /// The epoch after which changes are still known.
    oldest_epoch: u64,
    more: bool,
    moves: Vec<Move>,
}

/// What one epoch has added to the clicks of one minute.
#[derive(Serialize, ToSchema)]
struct Move {
    epoch: u64,
    time: String,
    clicks: i64,
    billable_clicks: i64,
    /// `late events`, or a cause as in `/v1/changes`.
    cause: String,
}

pub(crate) async fn get(Call { server, params, .. }: Call, request: MovesRequest) -> Answer<Moves> {
    let question = params.question(&QueryParams { step: Some("1m".into()), ..params.ranged_words() })?;
    let (oldest_epoch, trail) = {
        let history = &server.service()?.state().history;
        (history.oldest(), history.since(history.oldest())?)
    };
    let read = server.read(move || {
        let (latest, limit, mut moves) = (&trail.latest().snapshot, request.limit.unwrap_or(100), Vec::new());
        let query = question.at(latest.now);
        for (index, step) in trail.steps().iter().enumerate().rev() {
            // Events may advance the watermark themselves, so it is that of the epoch before which makes them late.
            let open = trail.times_after(index).first_open(Kind::Click);
            let minutes =
                query.minutes.start..query.minutes.end.min(step.cause.as_ref().map_or(open, |_| u32::MAX));
            if moves.len() > limit {
                break;
            } else if !step.minutes.iter().any(|minute| minutes.contains(minute)) {
                continue;
            }
            let table = step.changes.table(&Query { minutes, ..query.clone() }, usize::MAX)?;
            let rows = Vec::from_iter(
                table.rows().filter(|it| (it.metrics.clicks, it.metrics.invalid_clicks) != (0, 0)),
            );
            moves.extend(rows.into_iter().rev().take(limit + 1).map(|row| Move {
                epoch: step.epoch,
                time: format_minute(row.time),
                clicks: row.metrics.clicks,
                billable_clicks: row.metrics.clicks - row.metrics.invalid_clicks,
                cause: step.cause.clone().unwrap_or("late events".into()),
            }));
        }
        let (heading, more) = (Heading::new(latest.epoch, &query.minutes), moves.len() > limit);
        moves.truncate(limit);
        Ok(Reply::json(&Moves { heading, oldest_epoch, more, moves }))
    });
    read.await
}
