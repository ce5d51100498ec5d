//! The table of routes, and what answers each.

use std::sync::Arc;

use serde_json::json;
use warp::reply::Response;

use crate::access::{Need, Scope};
use crate::app::App;
use crate::body::{self, Body};
use crate::error::{ApiError, Code};
use crate::params::Params;
use crate::render::{json_response, response};
use crate::request::Request;
use crate::{audit, campaigns, changes, corrections, feeds, ingest, metrics, reads, status};

const OPENAPI: &str = include_str!("../openapi.json");
const RANGE: &[&str] = &["from", "to", "last", "tz"];
const FILTERS: &[&str] = &["ad_id", "campaign_id", "advertiser_id", "publisher_id", "country", "device"];
const EXPORT: &[&str] = &["as_of", "format", "raw_csv"];

#[derive(Clone, Copy)]
pub(crate) enum Handler {
    Ingest,
    Counts,
    Top,
    Values,
    Changes,
    Correct,
    Corrections,
    Revert,
    Status,
    Rejects,
    AcceptGap,
    Reconcile,
    Export,
    Lookup,
    Explain,
    Settling,
    Seams,
    Bridge,
    CloseDay,
    Days,
    Billing,
    Budgets,
    SetBudget,
    DeleteBudget,
    Attribution,
    Alerts,
    Health,
    Ready,
    Metrics,
    OpenApi,
}

/// The method, the path, what the caller needs, the parameters it takes, and what answers it.
pub(crate) struct Route(
    pub(crate) &'static str,
    pub(crate) &'static str,
    pub(crate) Need,
    pub(crate) &'static [&'static [&'static str]],
    pub(crate) Handler,
);

const READ: Need = Need::All(Scope::Read);
pub(crate) const ROUTES: &[Route] = &[
    Route("POST", "/v1/clicks", Need::All(Scope::Ingest), &[], Handler::Ingest),
    Route("POST", "/v1/events", Need::All(Scope::Ingest), &[], Handler::Ingest),
    Route(
        "GET",
        "/v1/counts",
        Need::OwnRows,
        &[RANGE, FILTERS, &["step", "by", "metrics", "fill"], EXPORT],
        Handler::Counts,
    ),
    Route("GET", "/v1/top", Need::OwnRows, &[RANGE, FILTERS, &["n", "by", "metric"], EXPORT], Handler::Top),
    Route(
        "GET",
        "/v1/values",
        Need::OwnRows,
        &[RANGE, FILTERS, &["field", "prefix", "after", "limit"]],
        Handler::Values,
    ),
    Route(
        "GET",
        "/v1/changes",
        Need::OwnRows,
        &[RANGE, FILTERS, &["step", "by", "metrics", "top", "metric"]],
        Handler::Changes,
    ),
    Route(
        "POST",
        "/v1/corrections",
        Need::All(Scope::Admin),
        &[&["id", "dry_run", "replaces", "expect", "tz"]],
        Handler::Correct,
    ),
    Route("GET", "/v1/corrections", READ, &[&["after", "limit"]], Handler::Corrections),
    Route("DELETE", "/v1/corrections/{id}", Need::All(Scope::Admin), &[], Handler::Revert),
    Route("GET", "/v1/status", READ, &[], Handler::Status),
    Route("GET", "/v1/rejects", READ, &[&["reason", "limit"]], Handler::Rejects),
    Route("POST", "/v1/gaps", Need::All(Scope::Admin), &[&["source"]], Handler::AcceptGap),
    Route("POST", "/v1/reconcile", Need::All(Scope::Admin), &[RANGE, &["apply"]], Handler::Reconcile),
    Route("GET", "/v1/export", READ, &[RANGE, FILTERS, &["of", "by", "step", "metrics"]], Handler::Export),
    Route("POST", "/v1/lookup", READ, &[], Handler::Lookup),
    Route(
        "GET",
        "/v1/explain",
        Need::OwnRows,
        &[RANGE, FILTERS, &["type", "click_id", "event_id", "limit", "cursor"]],
        Handler::Explain,
    ),
    Route(
        "GET",
        "/v1/settling",
        Need::OwnRows,
        &[RANGE, FILTERS, &["type", "expected", "recent"]],
        Handler::Settling,
    ),
    Route("GET", "/v1/seams", READ, &[RANGE], Handler::Seams),
    Route("GET", "/v1/bridge", READ, &[RANGE, FILTERS, &["type", "limit"]], Handler::Bridge),
    Route("POST", "/v1/days/{date}/close", Need::All(Scope::Admin), &[&["force"]], Handler::CloseDay),
    Route("GET", "/v1/days", Need::OwnRows, &[], Handler::Days),
    Route(
        "GET",
        "/v1/billing",
        Need::OwnRows,
        &[FILTERS.split_at(3).0, &["day", "of", "format", "raw_csv"]],
        Handler::Billing,
    ),
    Route("GET", "/v1/budgets", Need::OwnRows, &[&["campaign_id", "advertiser_id"]], Handler::Budgets),
    Route("PUT", "/v1/budgets/{campaign_id}", Need::All(Scope::Admin), &[], Handler::SetBudget),
    Route("DELETE", "/v1/budgets/{campaign_id}", Need::All(Scope::Admin), &[], Handler::DeleteBudget),
    Route(
        "GET",
        "/v1/attribution",
        Need::OwnRows,
        &[RANGE, FILTERS, &["window", "by", "limit"]],
        Handler::Attribution,
    ),
    Route("GET", "/v1/alerts", Need::OwnRows, &[&["campaign_id", "advertiser_id"]], Handler::Alerts),
    Route("GET", "/healthz", Need::Nothing, &[], Handler::Health),
    Route("GET", "/readyz", Need::Nothing, &[], Handler::Ready),
    Route("GET", "/metrics", READ, &[], Handler::Metrics),
    Route("GET", "/openapi.json", Need::Nothing, &[], Handler::OpenApi),
];

impl Route {
    /// `Some` if the path is this route's, with its `{…}` if it has one.
    pub(crate) fn matches<'a>(&self, path: &'a str) -> Option<&'a str> {
        match self.1.split_once('{').zip(self.1.split_once('}')) {
            Some(((before, _), (_, after))) => {
                path.strip_prefix(before)?.strip_suffix(after).filter(|it| !it.is_empty())
            }
            None => (path == self.1).then_some(""),
        }
    }
}

pub(crate) async fn handle(
    app: &Arc<App>,
    route: &Route,
    request: &Request,
    params: Params,
    body: &mut Body,
) -> Result<Response, ApiError> {
    let (headers, named) = (&request.headers, route.matches(request.path.as_str()).unwrap_or_default());
    let named = percent_encoding::percent_decode_str(named)
        .decode_utf8()
        .map_err(|_| Code::BadParameter.because("the path is not UTF-8"))?;
    match route.4 {
        Handler::Ingest => ingest::post(app, body::receive(app, headers, body).await?).await,
        Handler::Counts => reads::counts(app, params).await,
        Handler::Top => reads::top(app, params).await,
        Handler::Values => reads::values(app, params).await,
        Handler::Changes => changes::subscribe(app, params, headers).await,
        Handler::Correct => corrections::post(app, params, body::receive(app, headers, body).await?).await,
        Handler::Corrections => corrections::list(app, &params),
        Handler::Revert => corrections::revert(app, named.into_owned()).await,
        Handler::Status => status::status(app),
        Handler::Rejects => status::rejects(app, &params),
        Handler::AcceptGap => feeds::accept_gap(app, &params).await,
        Handler::Reconcile => audit::reconcile::post(app, params).await,
        Handler::Export => audit::export::get(app, params).await,
        Handler::Lookup => audit::export::lookup(app, body::receive(app, headers, body).await?).await,
        Handler::Explain => audit::explain::get(app, params).await,
        Handler::Settling => audit::reports::settling(app, params).await,
        Handler::Seams => audit::reports::seams(app, params).await,
        Handler::Bridge => audit::reports::bridge(app, params).await,
        Handler::CloseDay => audit::billing::close(app, &named, params).await,
        Handler::Days => audit::billing::list(app, &params),
        Handler::Billing => audit::billing::get(app, params).await,
        Handler::Budgets => campaigns::budgets::get(app, params).await,
        Handler::SetBudget => {
            campaigns::budgets::put(app, &named, &body::receive(app, headers, body).await?.bytes).await
        }
        Handler::DeleteBudget => campaigns::budgets::delete(app, &named).await,
        Handler::Attribution => campaigns::attribution::get(app, params).await,
        Handler::Alerts => campaigns::alerts::get(app, params).await,
        Handler::Health => Ok(json_response(&json!({"status": "ok"}))),
        Handler::Ready => status::ready(app),
        Handler::Metrics => metrics::scrape(app),
        Handler::OpenApi => Ok(response("application/json", OPENAPI.into())),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;

    use super::*;

    #[test]
    fn the_openapi_document_has_exactly_the_routes_with_their_parameters_and_scopes() {
        let document: Value = serde_json::from_str(OPENAPI).unwrap();
        let resolve = |item: &'_ Value| {
            item["$ref"].as_str().map_or(item, |path| document.pointer(&path[1..]).unwrap()).clone()
        };
        let mut described = BTreeSet::new();
        for (path, operations) in document["paths"].as_object().unwrap() {
            for (method, operation) in operations.as_object().unwrap() {
                let parameters = operation["parameters"].as_array().into_iter().flatten().map(resolve);
                let names = parameters
                    .filter(|it| it["in"] == "query")
                    .map(|it| it["name"].as_str().unwrap().to_owned());
                let scope = operation["security"][0]["token"][0].as_str().unwrap_or_default().to_owned();
                described.insert((
                    method.to_uppercase(),
                    path.clone(),
                    scope,
                    names.collect::<BTreeSet<_>>(),
                ));
            }
        }
        let routed = ROUTES.iter().map(|Route(method, path, need, known, _)| {
            let scope = match need {
                Need::Nothing => String::new(),
                Need::OwnRows => "read".into(),
                Need::All(scope) => format!("{scope:?}").to_lowercase(),
            };
            (
                method.to_string(),
                path.to_string(),
                scope,
                known.concat().into_iter().map(String::from).collect(),
            )
        });
        assert_eq!(described, routed.collect());
    }
}
