//! The stored forms of log entries, checkpoints, SSTable footers and billing statements, one module per version.
//!
//! Only these types reach a disk, and a released module never changes. A later version appends its additions to the
//! bytes of version 1, so a value's length shows its version, and one file (a compacted archive file, for example) may
//! mix versions. The module that owns an in-memory type converts it. `docs/storage.md` has the layout.

pub(crate) mod convert;
mod entry;
mod erase;
mod fields;
pub(crate) mod frame;
mod invoice;
mod statement;
#[cfg(test)]
mod tests;
pub(crate) mod v1;
pub(crate) mod v2;
pub(crate) mod v3;
pub(crate) mod v4;

pub use self::entry::{Arrival, Batch, CampaignBudget, FileMark, Mark, Offsets, Times};
pub(crate) use self::entry::{Entry, Item};
pub(crate) use self::erase::{erase_letter, erase_sender, erased};
pub(crate) use self::fields::same_fields;
pub use self::invoice::{Carried, Invoice, InvoiceBody};
pub use self::statement::{Day, Line, Lines};
