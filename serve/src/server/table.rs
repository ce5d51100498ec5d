//! The table of all routes. One filter serves it, so every route gets the same checks of access and parameters.

use std::sync::LazyLock;

use super::openapi::document;
use super::route::{FILE, Place, Route, route};
use crate::http::{Answer, Call, DiffRow, EventRow, Need, NoParams, Reply, Scope};
use crate::routes::{
    alerts, attribution, billing, budgets, changes, clock, corrections, explain, export, gaps, ingest,
    metrics, probes, reads, reconcile, rejects, reports, status,
};

const INGEST: Need = Need::All(Scope::Ingest);
const READ: Need = Need::All(Scope::Read);
const ADMIN: Need = Need::All(Scope::Admin);
const OWN: Need = Need::OwnRows;

/// The shared query parameters that select a time range.
const RANGE: &str = "from to last tz";
/// The shared query parameters that filter by a dimension.
const FILTERS: &str = "ad_id campaign_id advertiser_id publisher_id country device";
/// The filters by campaign and advertiser only.
const OWNERS: &str = "campaign_id advertiser_id";

const TABLE: &[&str] = &["application/json", "text/csv"];
const LINES: &[&str] = &["application/x-ndjson"];
const EVENTS: &[&str] = &["text/event-stream"];

#[rustfmt::skip]
pub(super) static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| vec![
    route("POST /v1/clicks", INGEST, ingest::post).body::<EventRow>(FILE).on(Place::Any)
        .named("postClicks", "Ingests events, and answers once they are durable and visible."),
    route("POST /v1/events", INGEST, ingest::post).body::<EventRow>(FILE).on(Place::Any)
        .named("postEvents", "Does the same as /v1/clicks."),
    route("GET /v1/counts", OWN, reads::counts)
        .query(&[RANGE, FILTERS, "step by metrics fill"]).answers_in(TABLE)
        .named("getCounts", "Returns metrics over a range."),
    route("GET /v1/top", OWN, reads::top).query(&[RANGE, FILTERS, "by"]).answers_in(TABLE)
        .named("getTop", "Returns the exact top list, with ties in byte order."),
    route("GET /v1/values", OWN, reads::values).query(&[RANGE, FILTERS])
        .named("getValues", "Lists a dimension's values in byte order, by default of all time."),
    route("GET /v1/changes", OWN, changes::subscribe)
        .query(&[RANGE, FILTERS, "step by metrics"]).answers_in(EVENTS)
        .named("getChanges", "Streams a query's rows and then each epoch's diffs. Last-Event-ID resumes."),
    route("POST /v1/corrections", ADMIN, corrections::post).body::<DiffRow>(FILE)
        .named("postCorrection", "Applies a diff file, whole and once."),
    route("GET /v1/corrections", READ, corrections::list)
        .named("getCorrections", "Lists the corrections, oldest first."),
    route("DELETE /v1/corrections/{id}", ADMIN, corrections::revert)
        .named("revertCorrection", "Reverts a correction. Its id stays used."),
    route("GET /v1/status", READ, status::get)
        .named("getStatus", "Returns the totals, where received = counted + duplicates + rejected."),
    route("GET /v1/rejects", READ, rejects::list)
        .named("getRejects", "Lists the latest rejected rows, newest first."),
    route("POST /v1/gaps", ADMIN, gaps::accept)
        .named("acceptGap", "Lets a Kafka source that has stopped at a gap go on without what is missing."),
    route("POST /v1/clock", ADMIN, clock::confirm)
        .named("confirmClock", "Confirms a jump of the wall clock, or a long downtime, so that the server's clock follows."),
    route("POST /v1/reconcile", ADMIN, reconcile::post).query(&[RANGE])
        .named("reconcile", "Recounts a range from its raw events, and compares that with what is served."),
    route("GET /v1/export", READ, export::get).query(&[RANGE, FILTERS, "by step metrics"]).answers_in(LINES)
        .named("export", "Returns a range's events or counts, however many."),
    route("POST /v1/lookup", READ, export::lookup).body::<DiffRow>(FILE)
        .named("lookup", "Returns the events that the rows of a diff file name, voided ones too."),
    route("GET /v1/explain", OWN, explain::get).query(&[RANGE, FILTERS])
        .named("explain", "Lists the events and adjustments behind a count."),
    route("GET /v1/settling", OWN, reports::settling).query(&[RANGE, FILTERS])
        .named("getSettling", "Says how soon a range's events became known."),
    route("GET /v1/seams", READ, reports::seams).query(&[RANGE])
        .named("getSeams", "Counts the rows that passed each hop, by source and hour of arrival."),
    route("GET /v1/bridge", READ, reports::bridge).query(&[RANGE, FILTERS])
        .named("getBridge", "Accounts for each difference from auctions won to beacons billed."),
    route("POST /v1/days/{date}/close", ADMIN, billing::close)
        .named("closeDay", "Freezes a day's statement, once the day has settled and reconciles."),
    route("GET /v1/days", OWN, billing::list)
        .named("getDays", "Lists the closed days."),
    route("GET /v1/billing", OWN, billing::get).query(&["ad_id", OWNERS]).answers_in(TABLE)
        .named("getBilling", "Returns a closed day's statement and restatements."),
    route("GET /v1/budgets", OWN, budgets::get).query(&[OWNERS])
        .named("getBudgets", "Says how each campaign with a budget stands today."),
    route("PUT /v1/budgets/{campaign_id}", ADMIN, budgets::put)
        .body::<budgets::NewBudget>(&["application/json"])
        .named("setBudget", "Sets a campaign's budget."),
    route("DELETE /v1/budgets/{campaign_id}", ADMIN, budgets::delete)
        .named("deleteBudget", "Takes a campaign's budget away."),
    route("GET /v1/attribution", OWN, attribution::get).query(&[RANGE, FILTERS, "by"])
        .named("getAttribution", "Credits a range's conversions to clicks."),
    route("GET /v1/alerts", OWN, alerts::get).query(&[OWNERS])
        .named("getAlerts", "Lists the alerts that hold now."),
    route("GET /healthz", Need::Nothing, probes::health).on(Place::Alone)
        .named("getHealth", "Says that the process is alive."),
    route("GET /readyz", Need::Nothing, probes::ready)
        .named("getReady", "Says whether the log is replayed and can be written."),
    route("GET /metrics", READ, metrics::scrape)
        .on(Place::Alone).answers_in(&["application/openmetrics-text"])
        .named("getMetrics", "Returns the metrics for Prometheus."),
    route("GET /openapi.json", Need::Nothing, openapi).on(Place::Alone)
        .named("getOpenApi", "Returns this document."),
]);

/// An OpenAPI 3.1 document.
#[derive(serde::Serialize, utoipa::ToSchema)]
struct Document(serde_json::Value);

async fn openapi(_: Call, _: NoParams) -> Answer<Document> {
    Ok(Reply::json(&Document(document(&ROUTES))))
}
