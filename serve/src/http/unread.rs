//! Bounds the answers that clients have yet to read. They wait in memory while there is room, then in temporary files,
//! and beyond that a read is refused.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;

use http_body_util::BodyExt;
use hyper::body::Body as _;
use warp::Reply as _;
use warp::http::header::CONTENT_LENGTH;
use warp::reply::Response;

use super::error::{ApiError, Code};
use super::room::{Room, SMALL_BYTES, Share};

/// The most answers that may wait in files.
const MAX_FILES: usize = 128;

pub(crate) struct Unread {
    memory: Room,
    /// Each file takes an equal part of this room, or more if it is larger.
    disk: Room,
    disk_bytes: usize,
    folder: PathBuf,
}

impl Unread {
    pub(crate) fn new(memory_bytes: usize, disk_bytes: usize, folder: PathBuf) -> Self {
        Self { memory: Room::new(memory_bytes), disk: Room::new(disk_bytes), disk_bytes, folder }
    }

    /// Finds a place for a large body that is in memory. A stream, or a small body, is returned as it is.
    pub(crate) async fn admit(&self, response: Response) -> Result<Response, ApiError> {
        if response.body().size_hint().exact().is_none_or(|bytes| bytes < SMALL_BYTES as u64) {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let bytes = body.collect().await.map_err(|error| Code::Internal.because(error))?.to_bytes();
        let bytes = match self.memory.hold(bytes.into()) {
            Ok(held) => return Ok(Response::from_parts(head, held.into())),
            Err(bytes) => bytes,
        };
        let (share, folder) = (self.take_file(bytes.len())?, self.folder.clone());
        // Writing on this thread keeps further answers from piling up in memory while they wait for another.
        let file = tokio::task::block_in_place(|| {
            tempfile::tempfile_in(folder).and_then(|mut file| file.write_all(&bytes).map(|()| file))
        });
        let mut response = stream_file(file.map_err(|_| full())?, share)?;
        response.headers_mut().extend(head.headers);
        *response.status_mut() = head.status;
        Ok(response)
    }

    /// Takes room for one file, or fails with `answers_full`.
    pub(crate) fn take_file(&self, bytes: usize) -> Result<Share, ApiError> {
        self.disk.take(bytes.max(self.disk_bytes / MAX_FILES)).ok_or_else(full)
    }
}

fn full() -> ApiError {
    Code::AnswersFull.because("too many large answers are waiting to be read; retry shortly")
}

/// Returns a response that streams a file from its start to its position, and holds `share` until it is done.
pub(crate) fn stream_file(mut file: File, share: Share) -> io::Result<Response> {
    let length = file.stream_position().and_then(|length| file.rewind().map(|()| length))?;
    let pieces = futures_util::stream::try_unfold((file, share), async |(mut file, share)| {
        let read = tokio::task::spawn_blocking(move || {
            let mut piece = Vec::with_capacity(1 << 16);
            (&mut file)
                .take(1 << 16)
                .read_to_end(&mut piece)
                .map(|count| (count > 0).then_some((piece, (file, share))))
        });
        read.await.map_err(io::Error::other)?
    });
    let mut response = warp::reply::stream(pieces).into_response();
    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    Ok(response)
}
