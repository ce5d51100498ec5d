//! Version 2 of the dataflow's stored values. It extends the state of an id whose copies conflict with the hashes of
//! their versions. An id without conflicts keeps the bytes of version 1. Version 3 appends the hashes of
//! their extra dimensions, if they have any.

use std::io;

use serde_bytes::ByteBuf;

use super::encoding::{decode, decode_prefix, encode};
use super::v1;
use crate::model::{IdState, Record, Versions};

/// Encodes an id's state as a `v1::Known`, followed by the hashes of its versions if it has conflicts.
pub(crate) fn encode_id_state(IdState { winner, rulings, versions }: &IdState) -> Vec<u8> {
    let mut bytes = encode(&v1::Known {
        winner: winner.as_ref().map(|winner| ByteBuf::from(winner.record().0)),
        rulings: rulings.as_ref().map(|all| all.iter().map(|(number, it)| (*number, it.into())).collect()),
    });
    if let Some(Versions { built_in, extras }) = versions {
        bytes.extend(encode(&Some(built_in)));
        bytes.extend(if extras.is_empty() { Vec::new() } else { encode(extras) });
    }
    bytes
}

/// Decodes an id's state that was written in any version.
pub(crate) fn decode_id_state(bytes: &[u8]) -> io::Result<IdState> {
    let (v1::Known { winner, rulings }, rest) = decode_prefix(bytes)?;
    let (hashes, extras): (Option<Vec<u64>>, _) =
        if rest.is_empty() { Default::default() } else { decode(rest)? };
    Ok(IdState {
        winner: winner.map(|winner| Record(&winner).to_owned()),
        rulings: rulings.map(|all| all.into_iter().map(|(number, it)| (number, it.into())).collect()),
        versions: hashes.map(|built_in| Versions { built_in, extras }),
    })
}
