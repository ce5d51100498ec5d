//! The stored forms of log entries, checkpoints, layer footers and statements, one module for each version.
//!
//! Only these types reach a disk, and a released module never changes. A later version appends its additions to the
//! bytes of version 1. A value therefore shows by its length which version it is, and one file may hold both, as a
//! compacted file of the archive does. The code that owns a live type converts it. `docs/storage.md` has the layout.

#[cfg(test)]
mod tests;
pub(crate) mod v1;
pub(crate) mod v2;

pub(crate) use clicktally_dataflow::format::decode;
pub(crate) use clicktally_dataflow::format::decode_prefix;
pub(crate) use clicktally_dataflow::format::encode;

/// Implements `From` in both directions between a live struct and a stored one that have the same fields.
macro_rules! same_fields {
    ($live:ty, $stored:ty { $($field:ident),+ }) => {
        impl From<&$live> for $stored {
            fn from(live: &$live) -> Self {
                Self { $($field: Clone::clone(&live.$field)),+ }
            }
        }

        impl From<$stored> for $live {
            fn from(stored: $stored) -> Self {
                Self { $($field: stored.$field),+ }
            }
        }
    };
}

pub(crate) use same_fields;
