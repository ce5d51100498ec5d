//! Version 3 of the dataflow's stored values, which adds what is kept of an erased value.
//!
//! This version also gives records, counts and adjustments their extra dimensions, and adds the catalog. Those are
//! packed bytes, whose layout is in `docs/storage.md`.

use serde::{Deserialize, Serialize};

use crate::model as live;

/// The salted hash of an erased `user_id` or `ip`.
#[derive(Serialize, Deserialize)]
pub struct ErasedValue {
    is_ip: bool,
    length: u16,
    /// The low 16 bits of the value's XXH3-64.
    hint: u16,
    salt: [u8; 16],
    /// The first half of the BLAKE3 hash of the salt and the value.
    digest: [u8; 16],
    /// The first address, as IPv6, and the prefix length of a network that holds an erased address.
    network: Option<(u128, u8)>,
}

impl From<&live::ErasedValue> for ErasedValue {
    fn from(&live::ErasedValue { is_ip, length, hint, salt, digest, network }: &live::ErasedValue) -> Self {
        Self { is_ip, length, hint, salt, digest, network }
    }
}

impl From<ErasedValue> for live::ErasedValue {
    fn from(ErasedValue { is_ip, length, hint, salt, digest, network }: ErasedValue) -> Self {
        Self { is_ip, length, hint, salt, digest, network }
    }
}
