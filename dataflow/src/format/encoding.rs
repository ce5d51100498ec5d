//! Encodes and decodes stored values as bincode.

use std::io;

use serde::{Deserialize, Serialize};

/// Encodes a value in the fixed-width bincode that stored values use.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    bincode::serialize(value).expect("stored types have known lengths, and a Vec takes any bytes")
}

/// Decodes the value at the start of `bytes`, and returns it with the bytes that follow it.
pub fn decode_prefix<'a, T: Deserialize<'a> + Serialize>(bytes: &'a [u8]) -> io::Result<(T, &'a [u8])> {
    let value = bincode::deserialize(bytes).map_err(io::Error::other)?;
    let length = bincode::serialized_size(&value).map_err(io::Error::other)?;
    Ok((value, &bytes[length as usize..]))
}

/// Decodes a version-1 value and the fields that later versions append to it. If nothing follows the value, those
/// fields get their defaults.
pub fn decode<'a, T, A>(bytes: &'a [u8]) -> io::Result<(T, A)>
where
    T: Deserialize<'a> + Serialize,
    A: Deserialize<'a> + Default,
{
    match decode_prefix(bytes)? {
        (value, []) => Ok((value, A::default())),
        (value, additions) => Ok((value, bincode::deserialize(additions).map_err(io::Error::other)?)),
    }
}
