//! The stored forms of the dataflow's values, one module for each version of the format.
//!
//! Stored values are bincode, which is positional, so an in-memory type that gained a field could not read what an
//! earlier release wrote. Therefore only the types in these modules reach a disk, and a released module never changes.
//! A later version appends its fields to the bytes of version 1, so a value's length shows its version.

mod encoding;
pub mod v1;
pub(crate) mod v2;
pub mod v3;
pub mod v4;

pub use self::encoding::{decode, decode_prefix, encode};
