//! Where state goes when it leaves memory: sorted keys and values, in layers that somebody else keeps.
//!
//! This module says what the bytes mean and how layers combine. Whether a thing is in memory or in the
//! store never changes an answer. `docs/storage.md` has the layout.

mod cursor;
pub(crate) mod events;
mod keys;
mod values;

pub use self::cursor::{Cursor, Found, Store};
pub(crate) use self::cursor::{Put, walk};
pub(crate) use self::keys::Place;
pub use self::keys::{Keyspace, Partition, RetentionBounds};
pub(crate) use self::values::{pack, pack_group, unpack, unpack_group};
