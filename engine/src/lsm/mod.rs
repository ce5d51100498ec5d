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
mod seal;
mod shared;
mod sstable;
mod table_set;
mod writer;

pub(crate) use self::checkpoint::Stamp;
pub use self::disk::Disk;
pub use self::health::{Health, Usage};
pub use self::seal::CallerRecords;
pub(crate) use self::seal::Seal;
pub(crate) use self::shared::Shared;
pub(crate) use self::table_set::TableSet;
