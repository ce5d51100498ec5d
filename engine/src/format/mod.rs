//! The stored forms of log entries, checkpoints, layer footers and statements, one module for each version.
//!
//! Only these types reach a disk, and a released module never changes. A later version appends its additions to the
//! bytes of version 1. A value therefore shows by its length which version it is, and one file may hold both, as a
//! compacted file of the archive does. The code that owns a live type converts it. `docs/storage.md` has the layout.

pub(crate) mod convert;
mod entry;
mod fields;
pub(crate) mod frame;
mod statement;
#[cfg(test)]
mod tests;
pub(crate) mod v1;
pub(crate) mod v2;

pub use self::entry::{Arrival, Batch, CampaignBudget, FileMark, Mark, Offsets, Times};
pub(crate) use self::entry::{Entry, Item};
pub(crate) use self::fields::same_fields;
pub use self::statement::{Day, Line, Lines};
