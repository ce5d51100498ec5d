//! `POST /v1/gaps`: lets a Kafka source that has stopped at missing offsets give them up and continue.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::{Answer, Call, Code, Reply, in_turn};

#[derive(Deserialize, IntoParams)]
pub(crate) struct GapRequest {
    /// The name of the source, as `/v1/status` lists it. Required.
    source: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct GapAccepted {
    source: String,
    lost: u64,
    epoch: u64,
}

pub(crate) async fn accept(Call { server, .. }: Call, request: GapRequest) -> Answer<GapAccepted> {
    let app = server.app()?;
    let source =
        request.source.ok_or_else(|| Code::BadParameter.because("source: name one that /v1/status lists"))?;
    let topic = app.feeds.topics.iter().find(|topic| topic.name() == source).cloned();
    let topic = topic.ok_or_else(|| {
        Code::NotFound.because(format!("no source {source:?} is being read; /v1/status lists them"))
    })?;
    let lost = in_turn(&server.parsers, move || {
        topic.accept_gap().map_err(|problem| Code::KafkaFailing.because(problem))
    });
    let lost = lost.await?.ok_or_else(|| Code::Conflict.because("this source has not stopped at a gap"))?;
    Ok(Reply::json(&GapAccepted { source, lost, epoch: *app.service.epochs().borrow() }))
}
