//! A route: its place in the API, who may call it, and its handler.
//!
//! A route takes its parameters and its answer from the types in its handler's signature, so the OpenAPI document cannot
//! differ from what is served.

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

/// Adds a type's schema, and those of its members, to a list, and returns a reference to it.
pub(super) type Describe = fn(&mut Vec<(String, RefOr<Schema>)>) -> Value;

/// The media types of a file of rows, which is told by its content.
pub(super) const FILE: &[&str] = &["application/json", "application/x-ndjson", "text/csv"];

/// Which process of a cluster answers a route.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    /// The leader, to which a follower passes the request on.
    Leader,
    /// The process that was asked, while the cluster is whole.
    Any,
    /// The process that was asked, even while the cluster is broken.
    Alone,
}

pub(super) struct Route {
    pub(super) method: &'static str,
    pub(super) path: &'static str,
    pub(super) need: Need,
    pub(super) place: Place,
    /// The operation's id and its summary.
    pub(super) names: (&'static str, &'static str),
    /// The names of all parameters: first those of a query, then the route's own.
    pub(super) known: Vec<String>,
    /// The OpenAPI descriptions of the route's own parameters.
    pub(super) parameters: Arc<[Value]>,
    /// The media types of the request's body, and its schema.
    pub(super) body: Option<(&'static [&'static str], Describe)>,
    /// The media types of the answer, and its schema.
    pub(super) answer: (&'static [&'static str], Describe),
    pub(super) handler: Box<Handler>,
}

/// Makes a route from `line`, such as `GET /v1/counts`, and its handler.
pub(super) fn route<P, T, F>(line: &'static str, need: Need, handler: fn(Call, P) -> F) -> Route
where
    P: DeserializeOwned + IntoParams + 'static,
    T: ToSchema + 'static,
    F: Future<Output = Answer<T>> + Send + 'static,
{
    let (method, path) = line.split_once(' ').expect("a route has a method and a path");
    let parameters: Arc<[Value]> =
        P::into_params(|| Some(ParameterIn::Query)).iter().map(|it| json!(it)).collect();
    let known = parameters.iter().filter_map(|it| it["name"].as_str()).map(String::from).collect();
    let described = Arc::clone(&parameters);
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
        names: ("", ""),
        known,
        parameters,
        body: None,
        answer,
        handler,
    }
}

impl Route {
    pub(super) fn named(self, id: &'static str, summary: &'static str) -> Self {
        Self { names: (id, summary), ..self }
    }

    /// Also takes these parameters of a query. Each text has names between spaces.
    pub(super) fn query(mut self, names: &[&str]) -> Self {
        self.known.splice(..0, names.iter().flat_map(|names| names.split(' ')).map(String::from));
        self
    }

    pub(super) fn body<T: ToSchema>(self, types: &'static [&'static str]) -> Self {
        Self { body: Some((types, describe::<T>)), ..self }
    }

    pub(super) fn answers_in(self, types: &'static [&'static str]) -> Self {
        Self { answer: (types, self.answer.1), ..self }
    }

    pub(super) fn on(self, place: Place) -> Self {
        Self { place, ..self }
    }

    /// If `path` is this route's, returns the part of it that stands for the `{…}`, which is empty if there is none.
    pub(super) fn matches<'a>(&self, path: &'a str) -> Option<&'a str> {
        match self.path.split_once('{').zip(self.path.split_once('}')) {
            Some(((before, _), (_, after))) => {
                path.strip_prefix(before)?.strip_suffix(after).filter(|it| !it.is_empty())
            }
            None => (path == self.path).then_some(""),
        }
    }
}

pub(super) fn describe<T: ToSchema>(schemas: &mut Vec<(String, RefOr<Schema>)>) -> Value {
    T::schemas(schemas);
    schemas.push((T::name().into(), T::schema()));
    json!({"$ref": format!("#/components/schemas/{}", T::name())})
}
