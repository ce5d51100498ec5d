//! The engine's access to its environment: the disk, the clock, threads and the object store.
//!
//! The rest of the engine reaches these only through this module, so that it can also run on [`simulated`] ones. The
//! exceptions are the cluster's network, and `aggregate`'s reading of archive files.

mod cancel;
mod clock;
mod current;
mod files;
pub(crate) mod fs;
mod interfaces;
mod location;
mod memory;
mod object_client;
mod objects;
mod real;
pub mod simulated;
mod threads;

pub use self::cancel::Cancellation;
pub(crate) use self::clock::{block_on, channel, elapsed, lock, now, random, receive, send, sleep, wall_ms};
pub use self::files::FileError;
pub(crate) use self::files::{FolderLock, Format, PREAMBLE_BYTES, create_folder, numbered, write_whole};
pub use self::location::{ArchiveError, Location};
pub use self::memory::MemoryBudget;
pub(crate) use self::objects::Objects;
pub(crate) use self::threads::fatal;
pub use self::threads::{Thread, spawn};
