//! The steps that all requests share: routing, the checks of origin, token and cluster health, forwarding to the
//! leader, and error responses.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use bytes::Buf;

use futures_util::{Stream, StreamExt, TryStreamExt};
use warp::Filter;
use warp::http::header::{self, HeaderName};
use warp::http::{HeaderMap, HeaderValue, Method, StatusCode};
use warp::path::FullPath;
use warp::reply::Response;

use super::route::{MIN_EPOCH, Place, Route};
use super::table::ROUTES;
use crate::http::body::{self, Body, receive};
use crate::http::{
    ApiError, Call, Code, ErrorAnswer, Leader, LinkRequest, Need, PASSED_ON, Params, Reply, ServerState,
    is_standby, relay, wait_for_epoch,
};
use crate::routes::{collecting, dashboard, ingest};

/// Where a connection was accepted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Listener {
    Api,
    /// The address that serves only signed links.
    Links,
    /// The cluster's port, on which a follower has proved the cluster's secret.
    Cluster,
}

/// The head of an HTTP request: everything except its body.
pub(crate) struct Request {
    method: Method,
    pub(crate) path: FullPath,
    query: String,
    pub(crate) headers: HeaderMap,
    listener: Listener,
    peer: IpAddr,
}

/// Returns the one warp filter that takes all requests, so that every route treats access, parameters and errors alike.
pub(crate) fn filter(
    server: Arc<ServerState>,
    listener: Listener,
    peer: IpAddr,
) -> impl Filter<Extract = (Response,), Error = warp::Rejection> + Clone {
    fn boxed(body: impl Stream<Item = Result<impl Buf, warp::Error>> + Send + 'static) -> Body {
        body.map_ok(|mut piece| piece.copy_to_bytes(piece.remaining())).fuse().boxed()
    }
    let query = warp::query::raw().or(warp::any().map(String::new)).unify();
    let request = warp::method().and(warp::path::full()).and(query).and(warp::header::headers_cloned());
    request.and(warp::body::stream()).then(move |method, path, query, headers, body| {
        answer(Arc::clone(&server), Request { method, path, query, headers, listener, peer }, boxed(body))
    })
}

/// Routes a request, turns any error into a response, adds the common headers, and records the request's metrics.
async fn answer(server: Arc<ServerState>, request: Request, mut body: Body) -> Response {
    let start = Instant::now();
    let is_public = request.listener == Listener::Links;
    let is_served = |route: &&Route| !is_public || route.need == Need::Signature || route.path == "/healthz";
    let at_path =
        || ROUTES.iter().filter(is_served).filter(|route| route.matches(request.path.as_str()).is_some());
    let method = if request.method == Method::HEAD { "GET" } else { request.method.as_str() };
    let route = at_path().find(|route| route.method == method);
    let methods = || at_path().map(|route| route.method).collect::<Vec<_>>().join(", ");

    // Links are followed from any page and under any host name, and a signature stands in for these checks.
    let is_collected = request.path.as_str() == collecting::COLLECTED && !is_public;
    let is_signed = is_public || is_collected || route.is_some_and(|route| route.need == Need::Signature);
    let origin = if is_signed { Ok(None) } else { server.current().access.check_origin(&request.headers) };
    let (origin, outcome) = match (origin, route) {
        (Err(error), _) => (None, Err(error)),
        (Ok(origin), Some(route)) => (origin, dispatch(&server, route, &request, &mut body).await),
        (Ok(_), None)
            if request.listener == Listener::Cluster && request.path.as_str() == ingest::FROM_FOLLOWER =>
        {
            (None, while_whole(&server, ingest::from_follower(&server, &mut body)).await)
        }
        (Ok(_), None) if is_collected => {
            (None, collecting::from_peer(&server, &request.headers, &mut body).await)
        }
        (Ok(_), None)
            if method == "GET"
                && !is_public
                && let Some(file) = dashboard::file(request.path.as_str()) =>
        {
            (None, Ok(file))
        }
        (Ok(origin), None) if at_path().next().is_none() => {
            (origin, Err(Code::NotFound.because("no such route; /openapi.json lists them")))
        }
        (Ok(origin @ Some(_)), None) if method == "OPTIONS" => (origin, Ok(preflight(&methods()))),
        (Ok(origin), None) => {
            (origin, Err(Code::BadMethod.because(format!("this route takes {}", methods()))))
        }
    };
    let mut response = match outcome {
        Ok(response) => response,
        Err(error) => {
            tracing::debug!(
                method,
                path = request.path.as_str(),
                code = error.code.1,
                message = error.message,
                "refused a request"
            );
            server.metrics.refuse(error.code);
            body::drain(&server, &request.headers, body).await;
            refusal(&error, &methods())
        }
    };
    if let (true, Ok(service)) = (request.headers.contains_key(PASSED_ON), server.service()) {
        response.headers_mut().insert(PASSED_ON, (*service.epochs().borrow()).into());
    }
    set(&mut response, header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    set(&mut response, header::CACHE_CONTROL, "no-store");
    if let Some(origin) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        set(
            &mut response,
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            "retry-after, clicktally-epoch, clicktally-warning",
        );
        set(&mut response, header::VARY, "origin");
    }
    server.metrics.observe(route.map_or("other", |route| route.path), response.status(), start.elapsed());
    response
}

/// Checks the caller's token and the parameter names, then handles the request here or forwards it to the leader.
async fn dispatch(
    server: &Arc<ServerState>,
    route: &Route,
    request: &Request,
    body: &mut Body,
) -> Result<Response, ApiError> {
    let params = Params::parse(
        if route.need == Need::Signature { "" } else { &request.query },
        &route.known,
        server.current().access.authorize(route.need, &request.headers)?,
        &server.settings.declarations,
    )?;
    if let Ok(service) = server.service() {
        if route.is_write && is_standby(service).await {
            let Request { method, path, query, headers, .. } = request;
            let (body, target) =
                (receive(server, headers, body).await?, format!("{}?{query}", path.as_str()));
            return server
                .writer
                .call(service, (method.clone(), &target, headers.clone()), body.bytes.clone())
                .await;
        }
        if let Some(epoch) = params.get(MIN_EPOCH) {
            let epoch = epoch
                .parse()
                .map_err(|_| Code::BadParameter.because("min_epoch: give the number of an epoch"))?;
            wait_for_epoch(service, epoch).await?;
        }
    }
    match (route.place, &server.leader) {
        (Place::Alone, _) => handle(server, route, request, params, body).await,
        // A standby's leader passes writes on to the writer, which takes them only as they were posted.
        (Place::Any, Some(leader)) if leader.cluster.is_standby() => {
            while_whole(server, pass_on(server, leader, request, body)).await
        }
        (Place::Any, _) | (_, None) => {
            while_whole(server, handle(server, route, request, params, body)).await
        }
        (Place::Leader, Some(leader)) => while_whole(server, pass_on(server, leader, request, body)).await,
    }
}

/// Receives the body, if the route takes one, and calls the route's handler.
async fn handle(
    server: &Arc<ServerState>,
    route: &Route,
    request: &Request,
    params: Params,
    body: &mut Body,
) -> Result<Response, ApiError> {
    let name = percent_encoding::percent_decode_str(route.matches(request.path.as_str()).unwrap_or_default());
    let name =
        name.decode_utf8().map_err(|_| Code::BadParameter.because("the path is not UTF-8"))?.into_owned();
    let last_event_id =
        request.headers.get("last-event-id").and_then(|id| id.to_str().ok()).map(String::from);
    let body = match route.body {
        Some(_) => Some(receive(server, &request.headers, body).await?),
        None => None,
    };
    let response = (route.handler)(Call {
        server: Arc::clone(server),
        params,
        name,
        last_event_id,
        peer: request.peer,
        body,
        link: (route.need == Need::Signature).then(|| LinkRequest {
            query: request.query.clone(),
            headers: request.headers.clone(),
            is_head: request.method == Method::HEAD,
        }),
    })?
    .await?;
    // The answer to a write is short, and is never refused, because the write has been carried out.
    if route.method == "GET" && route.need != Need::Signature {
        server.unread.admit(response).await
    } else {
        Ok(response)
    }
}

/// Awaits `answer`, but fails with `peer_missing` if the cluster is incomplete or breaks in the meantime. No response
/// is thus computed from part of the cluster, and none waits for a process that is gone.
async fn while_whole(
    server: &ServerState,
    answer: impl Future<Output = Result<Response, ApiError>>,
) -> Result<Response, ApiError> {
    server.check_cluster()?;
    tokio::select! {
        answer = answer => answer,
        why = server.broken() => Err(Code::PeerMissing.because(why)),
    }
}

/// Forwards a request to the leader and relays its response.
async fn pass_on(
    server: &ServerState,
    leader: &Leader,
    request: &Request,
    body: &mut Body,
) -> Result<Response, ApiError> {
    let Request { method, path, query, headers, .. } = request;
    let (body, target) = (body::receive(server, headers, body).await?, format!("{}?{query}", path.as_str()));
    leader.call(method.clone(), &target, headers.clone(), body.bytes.clone()).await.map(relay)
}

/// Builds the response for an error. `methods` is the value of the `Allow` header in a 405.
fn refusal(error: &ApiError, methods: &str) -> Response {
    let mut response = Reply::json(&ErrorAnswer { error: error.detail() }).0;
    *response.status_mut() = error.code.0;
    match error.code.0 {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            set(&mut response, header::RETRY_AFTER, "1")
        }
        StatusCode::UNAUTHORIZED => set(&mut response, header::WWW_AUTHENTICATE, "Bearer"),
        StatusCode::METHOD_NOT_ALLOWED => set(&mut response, header::ALLOW, methods),
        _ => {}
    }
    response
}

/// Builds the response to a CORS preflight request.
fn preflight(methods: &str) -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    set(&mut response, header::ACCESS_CONTROL_ALLOW_METHODS, methods);
    set(
        &mut response,
        header::ACCESS_CONTROL_ALLOW_HEADERS,
        "authorization, content-type, content-encoding, last-event-id",
    );
    set(&mut response, header::ACCESS_CONTROL_MAX_AGE, "600");
    response
}

fn set(response: &mut Response, name: HeaderName, value: &str) {
    response
        .headers_mut()
        .insert(name, HeaderValue::from_str(value).expect("our own header values are ASCII"));
}
