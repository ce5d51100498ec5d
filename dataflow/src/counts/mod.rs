//! The aggregated counts: their layout in memory, their sum with sealed (on-disk) and remote counts, and queries on
//! them.

mod directory;
mod pieces;
mod remote;
mod remote_query;
mod rollups;
mod run;
mod sum;
mod table;
mod write;

pub use self::pieces::Piece;
pub use self::remote::{Remote, Summary};
pub(crate) use self::run::{Batch, Run};
pub use self::sum::Counts;
pub(crate) use self::sum::Sealed;
pub use self::table::Table;
pub(crate) use self::write::write;
