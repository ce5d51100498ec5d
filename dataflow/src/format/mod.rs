//! The stored forms of the dataflow's values, one module for each version of the format.
//!
//! Stored values are bincode, which is positional, so a live type that gained a field could no longer read what a
//! release wrote. Only the types in these modules reach a disk, and a released module never changes. A later
//! version appends its additions to the bytes of version 1, so a value shows by its length which version it is.

mod encoding;
pub mod v1;
pub(crate) mod v2;

pub use self::encoding::{decode, decode_prefix, encode};
