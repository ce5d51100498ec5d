//! The shared log: the write-ahead log as objects in a store that several servers use. See `docs/failover.md`.
//!
//! The store creates an object only if it is absent, and each object has exactly one successor's name. Whoever creates
//! that successor is the writer, so there is no other election. Clocks decide only when a standby tries.

mod checkpoints;
mod error;
mod member;
mod membership;
mod object;
mod reader;
mod store;

pub(crate) use self::checkpoints::{Uploader, download};
pub use self::error::SharedLogError;
pub(crate) use self::member::{Member, WriteError};
pub use self::member::{Role, SharedLogStatus};
pub(crate) use self::membership::{MEMBERSHIP, Membership};
pub(crate) use self::object::{Header, Kind, Logged, Object};
pub(crate) use self::reader::Reader;
pub(crate) use self::store::{Origin, Store};
