//! Receives request bodies, and enforces the limits on their size, their time to arrive and their total memory.

use bytes::{Buf, BufMut};
use clicktally_connectors::Source;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::OwnedSemaphorePermit;
use warp::http::HeaderMap;
use warp::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, EXPECT};

use super::error::{ApiError, Code};
use super::state::ServerState;

pub(crate) type Body = BoxStream<'static, Result<bytes::Bytes, warp::Error>>;

/// A fully received body. It counts against the memory limit for bodies until it is dropped.
pub(crate) struct Received {
    /// The body as an input for the file readers, which decompress it up to the limit on unpacked bytes.
    pub(crate) source: Source,
    pub(crate) bytes: bytes::Bytes,
    _room: Option<OwnedSemaphorePermit>,
}

/// Reads a whole body into memory. Fails if its encoding is unknown, if it is too large, too slow or cut short, or if
/// the memory for bodies is used up.
pub(crate) async fn receive(
    server: &ServerState,
    headers: &HeaderMap,
    body: &mut Body,
) -> Result<Received, ApiError> {
    let limits = server.settings.limits;
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    // The header is only validated. The reader detects compression from the content, as it does for files.
    let is_known = |encoding: &str| {
        ["identity", "gzip", "x-gzip", "zstd"].iter().any(|it| it.eq_ignore_ascii_case(encoding))
    };
    if !header(CONTENT_ENCODING).is_none_or(is_known) {
        return Err(Code::BadEncoding.because("send the body plain, or as gzip or zstd"));
    }
    let too_large = || {
        Code::TooLarge.because(format!(
            "the body is over the limit of {} bytes; send it in smaller parts",
            limits.body_bytes
        ))
    };
    let declared: usize = header(CONTENT_LENGTH).and_then(|length| length.parse().ok()).unwrap_or(0);
    if declared > limits.body_bytes {
        return Err(too_large());
    }
    // Permits are taken as bytes arrive, so that a large `Content-Length` alone takes no memory from other requests.
    let (mut bytes, mut room) = (Vec::new(), None::<OwnedSemaphorePermit>);
    let receiving = async {
        while let Some(piece) = body.next().await {
            let piece =
                piece.map_err(|error| Code::BadBody.because(format!("the body was cut short: {error}")))?;
            if bytes.len() + piece.remaining() > limits.body_bytes {
                return Err(too_large());
            }
            let more = server.body_room.clone().try_acquire_many_owned(piece.remaining() as u32);
            let more = more
                .map_err(|_| Code::BodiesFull.because("too many bodies are being received; retry shortly"))?;
            match &mut room {
                Some(room) => room.merge(more),
                None => room = Some(more),
            }
            bytes.reserve(declared.min(1 << 20).saturating_sub(bytes.len()));
            bytes.put(piece);
        }
        Ok(())
    };
    let late = |_| {
        Code::Timeout
            .because(format!("the body took over {} s; send it in smaller parts", limits.timeout.as_secs()))
    };
    tokio::time::timeout(limits.timeout, receiving).await.map_err(late)??;
    let bytes = bytes::Bytes::from(bytes);
    Ok(Received {
        source: Source::memory("body", bytes.clone(), limits.unpacked_bytes as u64),
        bytes,
        _room: room,
    })
}

/// Reads and discards the rest of a refused request's body, within limits on time and size. Many clients read the
/// response only after they have sent everything, and would otherwise see a broken connection instead.
pub(crate) async fn drain(server: &ServerState, headers: &HeaderMap, mut body: Body) {
    let mut allowance = server.settings.limits.body_bytes.saturating_mul(4).max(64 << 20);
    let draining = async {
        while let Some(Ok(piece)) = body.next().await {
            let Some(left) = allowance.checked_sub(piece.len()) else { break };
            allowance = left;
        }
    };
    if !headers.contains_key(EXPECT) {
        let _ = tokio::time::timeout(std::time::Duration::from_secs(2), draining).await;
    }
}
