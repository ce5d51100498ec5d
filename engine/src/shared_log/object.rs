//! The stored form of the shared log's objects: a preamble, a frame with a record, and for an epoch the frame that a
//! local log would hold. The records are encoded by position, so a field may only be added at the end of one.

use std::path::Path;

use bytes::Bytes;
use clicktally_dataflow::format::{decode_prefix, encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::env::{FileError, Format, PREAMBLE_BYTES};
use crate::format::Entry;
use crate::format::frame::{self, Frame, HEADER_BYTES};

const FORMAT: Format = Format {
    name: "shared log",
    magic: b"clicktally-S",
    version: 1,
    cure: "put the object back from an earlier version in the bucket",
};

/// The place of an object in the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Position {
    /// The next epoch. A server thus finds its place from its own last epoch alone.
    pub(crate) epoch: u64,
    /// The number of objects since the last one that had an epoch.
    pub(crate) index: u64,
}

impl Position {
    pub(super) fn path(self) -> String {
        format!("log/{:020}-{:06}", self.epoch, self.index)
    }

    /// Returns the position that follows an object of this kind.
    pub(super) fn after(self, kind: Kind) -> Self {
        match kind {
            Kind::Epoch => Self { epoch: self.epoch + 1, index: 0 },
            _ => Self { index: self.index + 1, ..self },
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Epoch,
    /// The writer is alive. From another server than the last object's, this is a takeover.
    Heartbeat,
    /// The writer has shut down, so a standby need not wait.
    Resignation,
    /// The history goes on in one data folder, and nothing may follow here.
    End,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// A random number that identifies one start of a server or, at the end of the log, a data folder.
    pub(crate) writer: u64,
    /// The first epoch of this writer, which is larger than that of any earlier writer that logged one.
    pub(crate) term: u64,
    /// The host and port to which standbys pass writes.
    pub(crate) address: String,
    /// How long standbys wait for the next object before they take over.
    pub(crate) patience_ms: u64,
    /// The last epoch that the writer knows the archive to have.
    pub(crate) archived_epoch: u64,
    /// The epoch of the store's latest checkpoint, as far as the writer knows.
    pub(crate) checkpoint_epoch: u64,
}

/// An entry, with its frame.
pub(crate) struct Logged {
    pub(crate) entry: Entry,
    pub(crate) frame: Bytes,
}

pub(crate) struct Object {
    pub(crate) header: Header,
    pub(crate) logged: Option<Logged>,
    pub(super) size_bytes: usize,
}

impl Object {
    pub(super) fn decode(position: Position, bytes: &Bytes) -> Result<Self, FileError> {
        let (path, size_bytes) = (position.path(), bytes.len());
        let (header, frame): (Header, _) = unpack(&path, bytes)?;
        if header.kind != Kind::Epoch {
            return Ok(Self { header, logged: None, size_bytes });
        }
        let corrupt =
            |what: String| FORMAT.corrupt(Path::new(&path), (size_bytes - frame.len()) as u64, what);
        let entry = Entry::decode(&payload(&path, &mut &*frame)?)
            .map_err(|error| corrupt(format!("an entry that this release cannot read ({error})")))?;
        if entry.epoch != position.epoch {
            return Err(corrupt(format!("epoch {} stands where {} should", entry.epoch, position.epoch)));
        }
        Ok(Self { header, logged: Some(Logged { entry, frame: bytes.slice_ref(frame) }), size_bytes })
    }
}

/// Returns an object that has `record`, and then the bytes `rest`.
pub(super) fn pack(record: &impl Serialize, rest: &[u8]) -> Bytes {
    let mut frame = [vec![0; HEADER_BYTES], encode(record)].concat();
    frame::write_header(&mut frame).expect("a record is far below 4 GiB");
    [&FORMAT.preamble(), &frame, rest].concat().into()
}

/// Returns an object's record, and the bytes that follow it.
pub(super) fn unpack<'a, T: DeserializeOwned + Serialize>(
    path: &str,
    bytes: &'a [u8],
) -> Result<(T, &'a [u8]), FileError> {
    FORMAT.check(bytes, Path::new(path))?;
    let mut rest = &bytes[PREAMBLE_BYTES as usize..];
    let record = decode_prefix(&payload(path, &mut rest)?).map(|(record, _)| record);
    Ok((record.map_err(|error| FORMAT.corrupt(Path::new(path), PREAMBLE_BYTES, error))?, rest))
}

fn payload(path: &str, bytes: &mut &[u8]) -> Result<Vec<u8>, FileError> {
    let mut payload = Vec::new();
    match frame::read(bytes, &mut payload) {
        Ok(Frame::Whole) => Ok(payload),
        _ => Err(FORMAT.corrupt(Path::new(path), PREAMBLE_BYTES, "a checksum does not match")),
    }
}
