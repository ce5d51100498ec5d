//! The LSM tree that stores the dataflow's sealed state: a folder of SSTables, and a checkpoint that lists them.
//!
//! A seal flushes the frozen memtables as one new SSTable for each partition that they touch, and rewrites nothing. One
//! thread writes seals and another compacts. Neither blocks a reader, which holds an immutable [`TableSet`]. File names
//! and messages call an SSTable a "layer".

mod block;
mod block_reader;
mod checkpoint;
mod compression;
mod disk;
mod erase;
mod filter;
mod health;
mod merge;
mod merged;
mod part;
mod seal;
mod share;
mod shared;
mod sstable;
mod staging;
mod table_set;
mod writer;

pub(crate) use self::checkpoint::Stamp;
pub use self::disk::Disk;
pub use self::health::{Health, Usage};
pub(crate) use self::part::{Contents, Part, PutFile, READ_BYTES};
pub use self::seal::CallerRecords;
pub(crate) use self::seal::Seal;
pub(crate) use self::shared::Shared;
pub(crate) use self::staging::stage;
pub(crate) use self::table_set::TableSet;
