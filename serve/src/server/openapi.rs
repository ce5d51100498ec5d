//! Generates the OpenAPI document from the routes.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::route::{Describe, FILE, Route, describe};
use crate::http::{ErrorAnswer, Need};

pub(super) fn document(routes: &[Route]) -> Value {
    let (mut paths, mut schemas) = (json!({}), Vec::new());
    let mut content = |(types, describe): (&[&str], Describe)| {
        let schema = describe(&mut schemas);
        let of = |media: &str| match media {
            "application/json" if types == FILE => {
                json!({"oneOf": [schema, {"type": "array", "items": schema}]})
            }
            "application/json" | "application/x-ndjson" | "text/event-stream" => schema.clone(),
            _ => json!({"type": "string"}),
        };
        Value::from_iter(types.iter().map(|&media| (media, json!({"schema": of(media)}))))
    };
    let error = json!({"description": "An error.", "content": content((&["application/json"], describe::<ErrorAnswer>))});
    for route in routes {
        let words = route.known[..route.known.len() - route.parameters.len()]
            .iter()
            .map(|name| query_parameter(name));
        let named = route.path.split(['{', '}']).nth(1);
        let named = named
            .map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
        let operation = &mut paths[route.path][route.method.to_lowercase()];
        *operation = json!({
            "operationId": route.names.0,
            "summary": route.names.1,
            "parameters": Value::from_iter(named.into_iter().chain(words).chain(route.parameters.iter().cloned())),
            "responses": {(if route.answer.0.is_empty() { "302" } else { "200" }): {"description": "Done.", "content": content(route.answer)}, "default": error},
        });
        if let Some(body) = route.body {
            operation["requestBody"] = json!({"required": true, "content": content(body)});
        }
        // The empty requirement makes the token optional, because a server without configured tokens asks for none.
        match route.need {
            Need::Nothing | Need::Signature => {}
            Need::AnyToken => operation["security"] = json!([{"token": []}, {}]),
            Need::OwnRows => operation["security"] = json!([{"token": ["read"]}, {}]),
            Need::All(scope) => {
                operation["security"] = json!([{"token": [format!("{scope:?}").to_lowercase()]}, {}])
            }
        }
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "clicktally",
            "version": "1",
            "description": "Exact ad click counts. Every answer is whole as of one epoch. An unknown parameter is a 400. A route that filters by `device` also filters by each declared dimension.",
            "license": {"name": "MIT", "identifier": "MIT"},
        },
        "paths": paths,
        "components": {"schemas": BTreeMap::from_iter(schemas), "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    })
}

/// Describes a shared query parameter. These are parsed from text by the same code as the command line's flags, so no
/// request type describes them.
fn query_parameter(name: &str) -> Value {
    let mut schema = json!({"type": "string"});
    let description = match name {
        "from" => "The start of the range: a time, or a date in `tz`. It rounds down to a minute.",
        "to" => "The end of the range, which is not in it. It rounds up to a minute.",
        "last" => {
            "In place of `from` and `to`, a duration that ends with the current minute. The default is `1h`."
        }
        "tz" => "The IANA zone that buckets and dates follow. The default is UTC.",
        "step" => "The length of a bucket, such as `5m`, `1h`, `1d`, `1w` or `1mo`, or `all`.",
        "by" => "Dimensions or `reason`, between commas; or `none`.",
        "per" => "A dimension, for each of whose values there is a top list.",
        "metrics" => "Metrics, between commas. The default is `clicks`.",
        "fill" => "`zero` gives each series a row for every bucket.",
        _ => {
            schema = json!({"type": "array", "items": schema});
            "Keeps only the rows that have one of these values."
        }
    };
    json!({"name": name, "in": "query", "description": description, "schema": schema})
}
