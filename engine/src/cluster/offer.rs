//! Lets other processes read this process's parts of checkpoints.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Weak;

use super::wire::Wire;
use crate::env::FileError;
use crate::lsm::{Part, READ_BYTES, Shared, Stamp};

/// Where a process finds the parts that others ask for.
#[derive(Clone)]
pub(super) enum Offer {
    Folders(Vec<PathBuf>),
    Running(Weak<Shared>),
}

impl Offer {
    pub(super) fn part(&self, stamp: Stamp) -> Result<Option<Part>, FileError> {
        match self {
            Self::Folders(all) => {
                all.iter().find_map(|it| Part::in_folder(it, stamp).transpose()).transpose()
            }
            Self::Running(shared) => {
                let parts = shared.upgrade().map_or(Ok(Vec::new()), |shared| shared.parts())?;
                Ok(parts.into_iter().find(|part| part.contents.stamp == stamp))
            }
        }
    }
}

/// Answers another process's requests for a part, until it hangs up.
pub(super) fn answer(offer: &Offer, stamp: Stamp, mut wire: Wire) -> io::Result<()> {
    let part = offer.part(stamp).map_err(|error| error.to_string());
    wire.send(&part.as_ref().map(|part| part.as_ref().map(|part| &part.contents)))?;
    let (Ok(Some(mut part)), mut buffer) = (part, Vec::new()) else { return Ok(()) };
    loop {
        let (number, offset, length): (u64, u64, usize) = wire.receive()?;
        buffer.resize(length.min(READ_BYTES), 0);
        let read = (part.read_at)(number, offset, &mut buffer).map_err(|error| error.to_string());
        wire.send(&read.as_ref().map(|()| crc32fast::hash(&buffer)))?;
        if read.is_ok() {
            wire.0.write_all(&buffer)?;
        }
    }
}
