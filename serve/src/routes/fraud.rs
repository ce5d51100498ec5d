//! `GET /v1/networks` and `/v1/model`: where invalid clicks come from, and what the model has scored.

use std::collections::BTreeMap;

use clicktally_app::invalid_networks;
use clicktally_connectors::format_minute;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::{Answer, Call, Code, Heading, NoParams, Reply};

#[derive(Deserialize, IntoParams)]
pub(crate) struct NetworksRequest {
    /// How many networks to list. The default is 20.
    #[param(minimum = 1, maximum = 1000)]
    n: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct NetworksAnswer {
    #[serde(flatten)]
    heading: Heading,
    rows: Vec<NetworkRow>,
}

/// The clicks from one /24 of IPv4, one /48 of IPv6, or one hashed address.
#[derive(Serialize, ToSchema)]
struct NetworkRow {
    network: String,
    clicks: u64,
    invalid_clicks: u64,
    /// The invalid clicks for each reason.
    reasons: BTreeMap<String, u64>,
    /// The invalid clicks in each bucket of `step` that has any, by its start.
    times: BTreeMap<String, u64>,
}

pub(crate) async fn networks(
    Call { server, params, .. }: Call,
    request: NetworksRequest,
) -> Answer<NetworksAnswer> {
    if params.caller.hidden.names.iter().any(|name| name == "ip") {
        return Err(Code::Forbidden.because("this lists addresses, and the token hides them"));
    }
    let query =
        params.question(&params.ranged_words())?.at(server.service()?.state().history.latest().snapshot.now);
    let report = server.report(move |app| {
        let (epoch, found) = invalid_networks(app, &query, request.n.unwrap_or(20))?;
        let rows = found.into_iter().map(|it| NetworkRow {
            clicks: it.clicks,
            invalid_clicks: it.invalid_clicks(),
            reasons: it.reasons.iter().map(|(reason, clicks)| (reason.to_string(), *clicks)).collect(),
            times: it.buckets.iter().map(|(start, clicks)| (format_minute(*start), *clicks)).collect(),
            network: it.network,
        });
        Ok(Reply::json(&NetworksAnswer {
            heading: Heading::new(epoch, &query.minutes),
            rows: rows.collect(),
        }))
    });
    report.await
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ModelAnswer {
    epoch: u64,
    /// The server's model, or null if it has none.
    model: Option<ModelStatus>,
}

/// A model, and what it has scored since the server started.
#[derive(Serialize, ToSchema)]
struct ModelStatus {
    name: String,
    shadow: bool,
    scored_until: String,
    scored: u64,
    /// The number of clicks in each tenth of the range of scores.
    tenths: Vec<u64>,
    threshold: f64,
    /// How many of the scores are at or over the threshold.
    flagged: u64,
    /// How many minutes had too many clicks to be scored.
    skipped_minutes: u64,
    /// How many addresses, users and the like were forgotten within the hour, because there were too many.
    forgotten_keys: u64,
    problem: Option<String>,
}

pub(crate) async fn model(Call { server, .. }: Call, _: NoParams) -> Answer<ModelAnswer> {
    let model = server.app()?.scoring.as_ref().map(|scoring| {
        let (settings, status) = (&scoring.settings, scoring.status.lock());
        ModelStatus {
            name: settings.model.name().into(),
            shadow: settings.is_shadow,
            scored_until: format_minute(status.scored_until),
            scored: status.tenths.iter().sum(),
            tenths: status.tenths.into(),
            threshold: settings.threshold,
            flagged: status.flagged,
            skipped_minutes: status.skipped_minutes,
            forgotten_keys: status.forgotten_keys,
            problem: status.problem.clone(),
        }
    });
    Ok(Reply::json(&ModelAnswer { epoch: *server.service()?.epochs().borrow(), model }))
}
