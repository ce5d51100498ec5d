//! Tests that the generated OpenAPI document describes the answers that the server really gives.

use serde_json::Value;

use super::{Server, T0};
use crate::harness::Scratch;

/// Returns the schemas that `schema` is made of, with references followed and `allOf` and `oneOf` opened.
fn parts<'a>(document: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    match (schema["$ref"].as_str(), schema["allOf"].as_array().or(schema["oneOf"].as_array())) {
        (Some(path), _) => {
            parts(document, document.pointer(&path[1..]).unwrap_or_else(|| panic!("{path} is missing")))
        }
        (_, Some(all)) => all.iter().flat_map(|part| parts(document, part)).collect(),
        _ => vec![schema],
    }
}

/// Checks that the schema names every member of `value`, at any depth, and gives each its type.
fn check(document: &Value, schema: &Value, value: &Value, at: &str) {
    let parts = parts(document, schema);
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let schema = parts.iter().find(|it| it["type"].to_string().contains(kind));
    let schema = schema.unwrap_or_else(|| panic!("{at} is {kind}, and not {parts:?}"));
    value.as_array().into_iter().flatten().for_each(|item| check(document, &schema["items"], item, at));
    for (name, member) in value.as_object().into_iter().flatten() {
        let described =
            parts.iter().find_map(|it| it["properties"].get(name).or(it.get("additionalProperties")));
        check(
            document,
            described.unwrap_or_else(|| panic!("{at} lacks {name}")),
            member,
            &format!("{at}.{name}"),
        );
    }
}

#[test]
fn every_json_answer_fits_its_schema() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--fraud");
    let (document, day) = (server.get("/openapi.json"), "from=2026-05-28&to=2026-05-29");
    let header = "click_id,event_id,type,ad_id,campaign_id,ts,exchange,auction_id,imp_id";
    let events = format!(
        "{header}\n1,,,a,c,{T0},,,\n1,,,7.0,c,{T0},,,\n1,e,conversion,,,{T0},,,\n,,win,a,c,{T0},x,1,1\nbad"
    );
    let confirm = format!("POST /v1/clock?date={}", jiff::Timestamp::now().strftime("%Y-%m-%d"));
    let adjustment = format!("ad_id,time,diff\na,{T0},3");
    for (request, body) in [
        ("POST /v1/clicks", &*events),
        ("POST /v1/corrections?id=fix", &adjustment),
        ("PUT /v1/budgets/c", r#"{"daily": 0}"#),
        ("POST /v1/days/2026-05-28/close", ""),
        ("POST /v1/reconcile?DAY", ""),
        ("POST /v1/lookup", "click_id,diff\n1,-1"),
        ("GET /v1/explain?DAY", ""),
        ("DELETE /v1/corrections/fix", ""),
        (&confirm, ""),
        ("PUT /v1/catalog", "ad_id,advertiser_id,price,pricing,currency\n7.0,acme,1,cpc,EUR"),
        ("PATCH /v1/catalog", "ad_id,campaign_id\nb,c"),
        ("GET /v1/catalog", ""),
        ("POST /v1/invoices?advertiser_id=acme&currency=EUR&from=2026-05-01&to=2026-06-01", ""),
        ("GET /v1/invoices", ""),
        ("POST /v1/erasures", r#"{"user_id": "u"}"#),
        ("GET /v1/erasures", ""),
        ("GET /v1/fields", ""),
        ("GET /v1/networks?DAY", ""),
        ("GET /v1/model", ""),
        ("GET /v1/context", ""),
        ("GET /v1/moves?DAY", ""),
        ("GET /v1/table?DAY&by=ad_id&metrics=cost,ctr", ""),
        ("POST /v1/days/2026-05-27/close?dry_run", ""),
    ]
    .into_iter()
    .chain(
        ["GET /v1/counts?DAY&by=ad_id&metrics=clicks,cost", "GET /v1/top?DAY", "GET /v1/values?field=ad_id"]
            .map(|it| (it, "")),
    )
    .chain(
        ["GET /v1/corrections", "GET /v1/status", "GET /v1/rejects", "GET /v1/settling?DAY&expected=9"]
            .map(|it| (it, "")),
    )
    .chain(
        ["GET /v1/seams", "GET /v1/bridge?DAY", "GET /v1/days", "GET /v1/billing?day=2026-05-28"]
            .map(|it| (it, "")),
    )
    .chain(
        ["GET /v1/budgets", "GET /v1/attribution?DAY", "GET /v1/alerts", "GET /healthz", "GET /readyz"]
            .map(|it| (it, "")),
    ) {
        let (method, target) = request.split_once(' ').unwrap();
        let answer = server.call(method, &target.replace("DAY", day), &[], body.as_bytes()).is(200).json;
        let path = target
            .split('?')
            .next()
            .unwrap()
            .replace("05-27", "05-28")
            .replace("2026-05-28", "{date}")
            .replace("/fix", "/{id}");
        let operation =
            &document["paths"][path.replace("budgets/c", "budgets/{campaign_id}")][method.to_lowercase()];
        check(
            &document,
            &operation["responses"]["200"]["content"]["application/json"]["schema"],
            &answer,
            request,
        );
    }
    let top = &document["paths"]["/v1/top"]["get"];
    let error = &top["responses"]["default"]["content"]["application/json"]["schema"];
    check(
        &document,
        error,
        &server
            .call("GET", "/v1/top?format=xml", &[], b"")
            .fails(400, "bad_parameter", "format: give json or csv")
            .json,
        "an error",
    );
    let depth = top["parameters"].as_array().unwrap().iter().find(|it| it["name"] == "n").unwrap();
    assert_eq!(
        (&depth["schema"]["maximum"], &top["security"][0]["token"][0]),
        (&10_000.into(), &"read".into())
    );
}
