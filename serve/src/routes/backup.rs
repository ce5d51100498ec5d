//! `GET /v1/backup`: streams a consistent copy of the data folder as a tar file.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use bytes::Bytes;
use clicktally_engine::service::{AuditError, Service};
use futures_util::StreamExt;
use serde::Serialize;
use tokio::sync::mpsc;
use utoipa::ToSchema;
use warp::Reply as _;
use warp::http::HeaderValue;
use warp::http::header::CONTENT_TYPE;

use crate::http::{Answer, ApiError, Call, Code, NoParams, Reply};

/// The size of the pieces in which the file is sent. A few of them are in memory at a time.
const PIECE_BYTES: usize = 1 << 18;

/// A tar file of the data folder.
#[derive(Serialize, ToSchema)]
#[schema(value_type = String, format = Binary)]
pub(crate) struct Backup(Vec<u8>);

pub(crate) async fn get(Call { server, params, .. }: Call, _: NoParams) -> Answer<Backup> {
    if !params.caller.hidden.is_empty() {
        return Err(Code::Forbidden.because("a backup has every field, and the token hides some"));
    }
    let turn = Arc::clone(&server.backups).try_acquire_owned();
    let turn =
        turn.map_err(|_| Code::ReadsFull.because("another backup is under way; retry when it is done"))?;
    let (service, (pieces, mut queue)) = (Arc::clone(server.service()?), mpsc::channel(4));
    let epoch = *service.epochs().borrow();
    tokio::task::spawn_blocking(move || {
        // The builder ends the file when it is dropped, so an error is sent before that.
        let mut tar = tar::Builder::new(BufWriter::with_capacity(PIECE_BYTES, Pieces(&pieces)));
        if let Err(error) = write(&service, &mut tar) {
            tracing::warn!(%error, "a backup was not finished");
            let _ = pieces.blocking_send(Err(ApiError::from(error)));
        }
        drop(turn);
    });
    let first = queue.recv().await.transpose()?;
    // A later error breaks the connection off, so that a client cannot take part of a backup for all of it.
    let rest = futures_util::stream::poll_fn(move |context| queue.poll_recv(context));
    let body = futures_util::stream::iter(first.map(Ok))
        .chain(rest)
        .map(|piece| piece.map_err(|it| io::Error::other(it.message)));
    let mut response = warp::reply::stream(body).into_response();
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-tar"));
    Ok(Reply::file(response, epoch, &[]))
}

fn write(service: &Service, tar: &mut tar::Builder<impl Write>) -> Result<(), AuditError> {
    let seconds = jiff::Timestamp::now().as_second().unsigned_abs();
    service.back_up(|path, size_bytes, contents| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size_bytes);
        header.set_mode(0o600);
        header.set_mtime(seconds);
        tar.append_data(&mut header, path, contents)
    })?;
    Ok(tar.finish().and_then(|()| tar.get_mut().flush())?)
}

/// Sends what is written to the response, and fails once the client has hung up.
struct Pieces<'a>(&'a mpsc::Sender<Result<Bytes, ApiError>>);

impl Write for Pieces<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes))).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
