//! The engine's access to its environment: files, threads, memory, the wall clock and the object store.

mod clock;
mod files;
mod memory;
mod objects;
mod threads;

pub(crate) use self::clock::wall_ms;
pub use self::files::FileError;
pub(crate) use self::files::{
    Format, PREAMBLE_BYTES, create_folder, lock_folder, numbered, sync_folder, write_whole,
};
pub use self::memory::MemoryBudget;
pub use self::objects::{ArchiveError, Location};
pub(crate) use self::objects::{Objects, delete_drafts};
pub(crate) use self::threads::fatal;
pub use self::threads::spawn;
