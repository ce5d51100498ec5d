//! `GET /v1/redirect` and `/v1/pixel`: record the click or the impression of a signed link.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use clicktally_connectors::{Link, LinkKind};
use clicktally_dataflow::{Ip, Networks};
use serde::Deserialize;
use tokio::sync::oneshot;
use utoipa::{IntoParams, ToSchema};
use warp::http::{HeaderMap, HeaderValue, StatusCode, header};
use warp::reply::Response;

use crate::http::{Answer, ApiError, Call, Code, LinkRequest, Outcome, Visit, response};

/// The longest that a person waits for their click to be durable.
const PATIENCE: Duration = Duration::from_millis(100);
/// The length at which a user agent is cut.
const MAX_AGENT_BYTES: usize = 1000;
/// The headers by which browsers announce a prefetch or a preview.
const PURPOSES: [&str; 4] = ["sec-purpose", "purpose", "x-purpose", "x-moz"];
/// A transparent GIF of one pixel.
const GIF: &[u8] = b"GIF89a\x01\0\x01\0\x80\0\0\0\0\0\xff\xff\xff!\xf9\x04\x01\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";

/// The parameters of a link, besides the fields of its event. They are only described here, because the signature is
/// checked on the query as it came.
#[derive(Deserialize, IntoParams)]
#[expect(dead_code, reason = "the fields are for the OpenAPI document")]
pub(crate) struct LinkParams {
    /// The landing page of a redirect.
    to: Option<String>,
    /// The time, in Unix seconds, from which the link records nothing.
    expires: Option<String>,
    /// The HMAC-SHA-256 of the path and all other parameters, in hex.
    sig: Option<String>,
}

/// A redirect has no body, and a pixel is a GIF.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub(crate) struct LinkAnswer(#[expect(dead_code, reason = "it is only a schema")] Vec<u8>);

pub(crate) async fn redirect(call: Call, _: LinkParams) -> Answer<LinkAnswer> {
    let landing = follow(call, LinkKind::Redirect).await?.unwrap_or_default();
    let mut answer = Response::default();
    *answer.status_mut() = StatusCode::FOUND;
    answer
        .headers_mut()
        .insert(header::LOCATION, HeaderValue::from_str(&landing).map_err(|it| Code::BadLink.because(it))?);
    Ok(answer.into())
}

pub(crate) async fn pixel(call: Call, _: LinkParams) -> Answer<LinkAnswer> {
    follow(call, LinkKind::Pixel).await?;
    Ok(response("image/gif", GIF.to_vec()).into())
}

/// Verifies the link and records its event. Returns the landing page, whether or not the event could be recorded.
async fn follow(
    Call { server, link: request, peer, .. }: Call,
    kind: LinkKind,
) -> Result<Option<String>, ApiError> {
    let off = || Code::NotFound.because("this server has no --link-secret, so it takes no signed links");
    let (settings, request) = server.settings.links.as_ref().zip(request).ok_or_else(off)?;
    let mut link = settings.secrets.verify(kind, &request.query).map_err(|error| {
        server.visits.count(Outcome::Refused, 1);
        Code::BadLink.because(error)
    })?;
    let (landing, now) = (link.landing.take(), jiff::Timestamp::now());
    if link.expires.is_some_and(|expires| expires <= now.as_second()) {
        server.visits.count(Outcome::Expired, 1);
        return Ok(landing);
    }
    let ((logged, durable), ip) =
        (oneshot::channel(), visitor(peer, &request.headers, &settings.trusted_proxies));
    if ip == Some(peer) && request.headers.contains_key("x-forwarded-for") && is_private(peer) {
        server.visits.unnamed_proxy.call_once(|| {
            tracing::warn!(%peer, "a proxy passes links on, and its visitors all count as one address; name it with --trusted-proxy");
        });
    }
    match server.visits.queue.try_send(Visit { row: row(link, &request, ip, now), logged }) {
        Ok(()) => _ = tokio::time::timeout(PATIENCE, durable).await,
        Err(_) => server.visits.count(Outcome::Lost, 1),
    }
    Ok(landing)
}

/// Returns the event as a line of JSON. What the request says replaces what the link says.
fn row(
    Link { kind, mut fields, .. }: Link,
    request: &LinkRequest,
    ip: Option<IpAddr>,
    now: jiff::Timestamp,
) -> Vec<u8> {
    let text = |name: &str| {
        request.headers.get(name).map(|it| String::from_utf8_lossy(it.as_bytes())).unwrap_or_default()
    };
    let announces = |name: &&str| {
        ["prefetch", "prerender", "preview"].iter().any(|word| text(name).to_ascii_lowercase().contains(word))
    };
    let agent = text("user-agent");
    fields.remove("diff");
    let own = [
        ("type", if kind == LinkKind::Pixel { "impression" } else { "click" }.to_owned()),
        ("ts", now.as_millisecond().to_string()),
        ("ip", ip.map(|ip| ip.to_string()).unwrap_or_default()),
        ("user_agent", agent[..agent.floor_char_boundary(MAX_AGENT_BYTES)].to_owned()),
        ("prefetch", (request.is_head || PURPOSES.iter().any(announces)).to_string()),
    ];
    fields.extend(own.map(|(name, value)| (name.to_owned(), value)));
    let mut row = serde_json::to_vec(&fields).expect("a map of texts is JSON");
    row.push(b'\n');
    row
}

fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_loopback() || address.is_private(),
        IpAddr::V6(address) => address.is_loopback() || address.is_unique_local(),
    }
}

/// Returns the visitor's address: the last one on the way here that is no trusted proxy. Anybody can write the entries
/// before that one.
fn visitor(peer: IpAddr, headers: &HeaderMap, proxies: &Networks) -> Option<IpAddr> {
    let is_proxy = |address: IpAddr| {
        proxies.has(match address.to_canonical() {
            IpAddr::V4(address) => Ip::V4(address.octets()),
            IpAddr::V6(address) => Ip::V6(address.octets()),
        })
    };
    let lines = headers.get_all("x-forwarded-for").into_iter().rev().map(|line| line.as_bytes());
    let mut earlier = lines.flat_map(|line| line.rsplit(|&byte| byte == b','));
    let mut address = peer;
    while let Some(entry) = earlier.next().filter(|_| is_proxy(address)) {
        let text = str::from_utf8(entry).ok()?.trim();
        address = text.parse().or_else(|_| text.parse::<SocketAddr>().map(|it| it.ip())).ok()?;
    }
    Some(address)
}
