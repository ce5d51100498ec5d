//! The dataflow's store, as files in a folder: layers, and a checkpoint that names them.
//!
//! Each seal adds a layer to the partitions that it touches and rewrites nothing. One thread writes it,
//! and another merges layers. Neither holds up a reader, who has a [`TableSet`] that never changes.

mod block;
mod checkpoint;
mod disk;
mod filter;
mod health;
mod merge;
mod seal;
mod shared;
mod sstable;
mod table_set;
mod writer;

pub(crate) use self::checkpoint::Stamp;
pub use self::disk::Disk;
pub use self::health::{Health, Usage};
pub(crate) use self::seal::Seal;
pub(crate) use self::table_set::TableSet;
