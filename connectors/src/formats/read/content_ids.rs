//! Makes the ids of `--id-from content`: a hash of the row, and of how many equal rows came before it in the file.
//!
//! Stored events have these ids, so the way that they are made must never change.

use std::io;

use clicktally_dataflow::Id;
use foldhash::HashMap;

/// Returns the hash of a row that consists of these parts.
pub(super) fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u128 {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    u128::from_le_bytes(*hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

/// How often each row of one file has been seen.
#[derive(Default)]
pub(super) struct ContentIds {
    seen: HashMap<[u8; 16], u32>,
    /// The number of the current file among concatenated ones.
    file: u64,
}

impl ContentIds {
    /// Returns the id of the next row, which has the hash `row`. Fails if the file has over `max_rows` distinct rows.
    pub(super) fn next(&mut self, row: u128, file: u64, max_rows: usize) -> io::Result<Id<'static>> {
        if file != self.file {
            *self = Self { file, ..Self::default() };
        }
        let seen = self.seen.entry(row.to_le_bytes()).or_default();
        let id = hash([&row.to_le_bytes()[..], &seen.to_le_bytes()]);
        *seen = seen.saturating_add(1);
        if self.seen.len() > max_rows {
            let cure = "split the file where no row is repeated across the cut, or give more --memory";
            let message = format!("--id-from content takes {max_rows} different rows in a file; {cure}");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        Ok(Id::Uuid(id.to_le_bytes()))
    }
}
