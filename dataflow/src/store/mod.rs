//! The layout of state that has been sealed from memory to disk, as sorted keys and values in SSTables.
//!
//! This module defines what the bytes mean and how values combine across SSTables; the implementer of [`Store`] owns
//! the files. An answer never depends on whether state is in memory or in the store. `docs/storage.md` has the layout.

mod cursor;
mod erasure;
pub(crate) mod events;
mod keys;
pub(crate) mod large_cells;
mod values;

pub use self::cursor::{Cursor, Found, Store};
pub(crate) use self::cursor::{Put, walk};
pub(crate) use self::keys::{APPENDED, Place, minute_of_key};
pub use self::keys::{Keyspace, Partition, RetentionBounds, id_prefix};
pub(crate) use self::values::{pack, pack_group, unpack, unpack_group};
