//! The table of all routes. One filter serves it, so every route gets the same checks of access and parameters.

use std::sync::LazyLock;

use super::openapi::document;
use super::route::{FILE, Place, Route, route};
use crate::http::{Answer, Call, CatalogRow, DiffRow, EventRow, Need, NoParams, Reply, Scope};
use crate::routes::{
    alerts, attribution, backup, billing, budgets, catalog, changes, clock, corrections, erasures, explain,
    export, fields, fraud, gaps, ingest, invoices, late, links, metrics, probes, reads, reconcile, rejects,
    reports, status, table,
};

const INGEST: Need = Need::All(Scope::Ingest);
const READ: Need = Need::All(Scope::Read);
const ADMIN: Need = Need::All(Scope::Admin);
const OWN: Need = Need::OwnRows;

/// The shared query parameters that select a time range.
const RANGE: &str = "from to last tz";
/// The shared query parameters that filter by a dimension.
const FILTERS: &str = "ad_id campaign_id advertiser_id publisher_id country device currency";
/// The filters by campaign and advertiser only.
const OWNERS: &str = "campaign_id advertiser_id";

const TABLE: &[&str] = &["application/json", "text/csv", "application/vnd.apache.parquet"];
const LINES: &[&str] = &["application/x-ndjson", "text/csv", "application/vnd.apache.parquet"];
const EVENTS: &[&str] = &["text/event-stream"];

#[rustfmt::skip]
pub(super) static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| vec![
    route("POST /v1/clicks", INGEST, ingest::post).body::<EventRow>(FILE).on(Place::Any)
        .named("postClicks", "Ingests events, and answers once they are durable and visible."),
    route("POST /v1/events", INGEST, ingest::post).body::<EventRow>(FILE).on(Place::Any)
        .named("postEvents", "Does the same as /v1/clicks."),
    route("GET /v1/redirect", Need::Signature, links::redirect).on(Place::Alone).answers_in(&[])
        .named("redirect", "Records the click of a signed link, and answers 302 to its landing page."),
    route("GET /v1/pixel", Need::Signature, links::pixel).on(Place::Alone).answers_in(&["image/gif"])
        .named("pixel", "Records the impression of a signed link."),
    route("GET /v1/counts", OWN, reads::counts)
        .query(&[RANGE, FILTERS, "step by metrics fill"]).answers_in(TABLE)
        .named("getCounts", "Returns metrics over a range."),
    route("GET /v1/top", OWN, reads::top).query(&[RANGE, FILTERS, "by per"]).answers_in(TABLE)
        .named("getTop", "Returns the exact top list, with ties in byte order."),
    route("GET /v1/table", OWN, table::get).query(&[RANGE, FILTERS, "by metrics"]).answers_in(TABLE)
        .named("getTable", "Returns a page of a range's rows, searched and sorted by any column."),
    route("GET /v1/moves", OWN, late::get).query(&[RANGE, FILTERS])
        .named("getMoves", "Lists what late events and corrections have lately changed, newest first."),
    route("GET /v1/values", OWN, reads::values).query(&[RANGE, FILTERS])
        .named("getValues", "Lists a dimension's values in byte order, by default of all time."),
    route("GET /v1/changes", OWN, changes::subscribe)
        .query(&[RANGE, FILTERS, "step by per metrics"]).answers_in(EVENTS)
        .named("getChanges", "Streams a query's rows and then each epoch's diffs. Last-Event-ID resumes."),
    route("POST /v1/corrections", ADMIN, corrections::post).body::<DiffRow>(FILE)
        .named("postCorrection", "Applies a diff file, whole and once."),
    route("GET /v1/corrections", READ, corrections::list)
        .named("getCorrections", "Lists the corrections, oldest first."),
    route("DELETE /v1/corrections/{id}", ADMIN, corrections::revert)
        .named("revertCorrection", "Reverts a correction. Its id stays used."),
    route("PUT /v1/catalog", ADMIN, catalog::put).body::<CatalogRow>(FILE)
        .named("putCatalog", "Replaces the catalog in one epoch. History follows, back to the horizon."),
    route("PATCH /v1/catalog", ADMIN, catalog::patch).body::<CatalogRow>(FILE)
        .named("patchCatalog", "Replaces the rows of only the ads that the body names."),
    route("GET /v1/catalog", OWN, catalog::list).query(&["ad_id", OWNERS]).answers_in(TABLE)
        .named("getCatalog", "Lists the catalog's rows, by ad."),
    route("GET /v1/fields", Need::AnyToken, fields::get)
        .named("getFields", "Lists the declared dimensions, the kept fields and the currencies."),
    route("GET /v1/context", Need::AnyToken, fields::context)
        .named("getContext", "Returns the fields, the latest epoch, the clock and what the caller may do."),
    route("GET /v1/status", READ, status::get)
        .named("getStatus", "Returns the totals, where received = counted + duplicates + rejected."),
    route("GET /v1/rejects", READ, rejects::list)
        .named("getRejects", "Lists the latest rejected rows, newest first."),
    route("POST /v1/gaps", ADMIN, gaps::accept)
        .named("acceptGap", "Lets a Kafka source that has stopped at a gap go on without what is missing."),
    route("POST /v1/clock", ADMIN, clock::confirm)
        .named("confirmClock", "Confirms a jump of the wall clock, or a long downtime, so that the server's clock follows."),
    route("POST /v1/reconcile", ADMIN, reconcile::post).query(&[RANGE]).reading()
        .named("reconcile", "Recounts a range from its raw events, and compares that with what is served."),
    route("GET /v1/export", READ, export::get).query(&[RANGE, FILTERS, "by step metrics"]).answers_in(LINES)
        .named("export", "Returns a range's events or counts, however many."),
    route("POST /v1/lookup", READ, export::lookup).body::<DiffRow>(FILE).reading()
        .named("lookup", "Returns the events that the rows of a diff file name, voided ones too."),
    route("GET /v1/explain", OWN, explain::get).query(&[RANGE, FILTERS])
        .named("explain", "Lists the events and adjustments behind a count."),
    route("GET /v1/networks", READ, fraud::networks).query(&[RANGE, FILTERS, "step"])
        .named("getNetworks", "Lists the subnets with the most invalid clicks."),
    route("GET /v1/model", READ, fraud::model)
        .named("getModel", "Says what the fraud model has scored."),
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
    route("POST /v1/invoices", ADMIN, invoices::issue).query(&["from to tz"]).answers_in(TABLE)
        .named("issueInvoice", "Freezes one advertiser's settled range, with what has moved in their earlier invoices."),
    route("GET /v1/invoices", OWN, invoices::list).query(&["advertiser_id"])
        .named("getInvoices", "Lists the invoices, oldest first."),
    route("GET /v1/invoices/{id}", OWN, invoices::get).answers_in(TABLE)
        .named("getInvoice", "Returns an invoice."),
    route("POST /v1/erasures", ADMIN, erasures::post).body::<erasures::NewErasure>(&["application/json"])
        .named("erase", "Erases a user_id or an ip from every file, and changes no count."),
    route("GET /v1/erasures", READ, erasures::list)
        .named("getErasures", "Lists the erasures, oldest first."),
    route("GET /v1/erasures/{id}", READ, erasures::get)
        .named("getErasure", "Says whether an erasure is done."),
    route("GET /v1/backup", ADMIN, backup::get).answers_in(&["application/x-tar"])
        .named("getBackup", "Returns a consistent copy of the data folder."),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_parameter_of_a_route_with_filters_can_be_declared_as_a_dimension() {
        let filtered = ROUTES.iter().filter(|route| route.known.iter().any(|name| name == "device"));
        let free: Vec<_> = filtered
            .flat_map(|route| &route.known)
            .filter(|it| !clicktally_connectors::is_reserved(it))
            .collect();
        assert_eq!(free, [""; 0]);
    }
}
