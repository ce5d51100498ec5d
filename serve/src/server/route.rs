//! Defines a route: its method and path, who may call it, and its handler.
//!
//! A route's parameters and response schema come from the types in its handler's signature, so the OpenAPI document
//! cannot differ from what is served.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use utoipa::openapi::path::ParameterIn;
use utoipa::openapi::{RefOr, Schema};
use utoipa::{IntoParams, ToSchema};
use warp::reply::Response;

use crate::http::{Answer, ApiError, Call, Need};

type Handler = dyn Fn(Call) -> Result<BoxFuture<'static, Result<Response, ApiError>>, ApiError> + Send + Sync;

/// A function that adds the schemas of a type and of its fields to a list, and returns a `$ref` to the type's schema.
pub(super) type Describe = fn(&mut Vec<(String, RefOr<Schema>)>) -> Value;

/// The media types of an uploaded file of rows. The server detects the actual format from the content.
pub(super) const FILE: &[&str] = &["application/json", "application/x-ndjson", "text/csv"];

/// The parameter with which any read waits for an epoch.
pub(super) const MIN_EPOCH: &str = "min_epoch";

/// Which process of a cluster answers a route.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    /// The leader answers. A follower forwards the request to it.
    Leader,
    /// The process that received the request answers, provided that all processes of the cluster are connected.
    Any,
    /// The process that received the request answers, even while the cluster is broken.
    Alone,
}

/// One endpoint of the API, with all that is needed to serve it and to describe it in OpenAPI.
pub(super) struct Route {
    pub(super) method: &'static str,
    pub(super) path: &'static str,
    pub(super) need: Need,
    pub(super) place: Place,
    /// Whether the route can change anything, so that a standby passes it on to the writer.
    pub(super) is_write: bool,
    /// The OpenAPI `operationId` and `summary`.
    pub(super) names: (&'static str, &'static str),
    /// The names of all accepted parameters: first the shared query parameters, then the route's own.
    pub(super) known: Vec<String>,
    /// The OpenAPI descriptions of the route's own parameters.
    pub(super) parameters: Arc<[Value]>,
    /// The media types and the schema of the request body, if the route takes one.
    pub(super) body: Option<(&'static [&'static str], Describe)>,
    /// The media types and the schema of the response.
    pub(super) answer: (&'static [&'static str], Describe),
    pub(super) handler: Box<Handler>,
}

/// Creates a route from `line`, such as `GET /v1/counts`, and a handler. By default the leader answers it, in JSON.
pub(super) fn route<P, T, F>(line: &'static str, need: Need, handler: fn(Call, P) -> F) -> Route
where
    P: DeserializeOwned + IntoParams + 'static,
    T: ToSchema + 'static,
    F: Future<Output = Answer<T>> + Send + 'static,
{
    let (method, path) = line.split_once(' ').expect("a route has a method and a path");
    let described =
        Vec::from_iter(P::into_params(|| Some(ParameterIn::Query)).iter().map(|it| without_null(json!(it))));
    let min_epoch = (method == "GET" && path.starts_with("/v1/") && need != Need::Signature).then(|| {
        let description = "Waits up to 5 s for this epoch, and otherwise answers 503.";
        json!({"name": MIN_EPOCH, "in": "query", "description": description, "schema": {"type": "integer", "minimum": 0}})
    });
    let parameters: Arc<[Value]> = described.iter().cloned().chain(min_epoch).collect();
    let known = parameters.iter().filter_map(|it| it["name"].as_str()).map(String::from).collect();
    let handler: Box<Handler> = Box::new(move |call| {
        let request = call.params.typed(&described)?;
        let answer = handler(call, request);
        Ok(Box::pin(async { answer.await.map(|reply| reply.0) }))
    });
    let answer = (&["application/json"][..], describe::<T> as Describe);
    Route {
        method,
        path,
        need,
        place: Place::Leader,
        is_write: method != "GET",
        names: ("", ""),
        known,
        parameters,
        body: None,
        answer,
        handler,
    }
}

impl Route {
    /// Sets the OpenAPI `operationId` and `summary`.
    pub(super) fn named(self, id: &'static str, summary: &'static str) -> Self {
        Self { names: (id, summary), ..self }
    }

    /// Makes the route accept these shared query parameters too. Each string holds names separated by spaces.
    pub(super) fn query(mut self, names: &[&str]) -> Self {
        self.known.splice(..0, names.iter().flat_map(|names| names.split(' ')).map(String::from));
        self
    }

    /// Declares that the route takes a request body with these media types and the schema of `T`.
    pub(super) fn body<T: ToSchema>(self, types: &'static [&'static str]) -> Self {
        Self { body: Some((types, describe::<T>)), ..self }
    }

    /// Sets the media types of the response.
    pub(super) fn answers_in(self, types: &'static [&'static str]) -> Self {
        Self { answer: (types, self.answer.1), ..self }
    }

    /// Declares that the route only reads, whatever its method.
    pub(super) fn reading(self) -> Self {
        Self { is_write: false, ..self }
    }

    /// Sets which process of a cluster answers the route.
    pub(super) fn on(self, place: Place) -> Self {
        Self { place, ..self }
    }

    /// Matches `path` against the route. Returns the text that fills the route's `{…}` placeholder, an empty string if
    /// the route has no placeholder, or `None` if the path does not match.
    pub(super) fn matches<'a>(&self, path: &'a str) -> Option<&'a str> {
        // Every request is tried against many routes, and most differ from it within a few bytes.
        let common = self
            .path
            .bytes()
            .zip(path.bytes())
            .take_while(|(own, given)| own == given && *own != b'{')
            .count();
        match self.path[common..].strip_prefix('{') {
            Some(rest) => path[common..].strip_suffix(rest.split_once('}')?.1).filter(|it| !it.is_empty()),
            None => (path == self.path).then_some(""),
        }
    }
}

/// Adds the schemas of `T` and of its fields to `schemas`, and returns a `$ref` to the schema of `T`.
pub(super) fn describe<T: ToSchema>(schemas: &mut Vec<(String, RefOr<Schema>)>) -> Value {
    T::schemas(schemas);
    schemas.push((T::name().into(), T::schema()));
    json!({"$ref": format!("#/components/schemas/{}", T::name())})
}

/// Removes `null` from the schema of an optional parameter. A query string can omit a parameter, but has no null.
fn without_null(mut parameter: Value) -> Value {
    let schema = &mut parameter["schema"];
    if let Some(name) = schema["type"].get(0).cloned() {
        schema["type"] = name;
    } else if let Some(choices) = schema["oneOf"].as_array() {
        *schema = choices.iter().find(|it| it["type"] != "null").cloned().unwrap_or_default();
    }
    parameter
}
