//! What a checkpoint keeps of the engine's latest snapshot.

use std::io;
use std::sync::Arc;

use clicktally_dataflow::format::{decode, decode_prefix, encode};

use super::snapshot::{Snapshot, Totals};
use crate::format::{v1, v2, v3};

/// Encodes what a checkpoint keeps of a snapshot, followed by the caller's own bytes.
pub(super) fn encode_notes(snapshot: &Snapshot, callers: &[u8]) -> Vec<u8> {
    let Snapshot { epoch, now, horizon, .. } = *snapshot;
    let Totals { counted, duplicates, late, unpriced, conflicts } = snapshot.totals;
    let notes = v1::Notes {
        epoch,
        now,
        horizon,
        totals: v1::Totals { counted, duplicates, late, unpriced },
        callers,
    };
    let worst_ids = snapshot.worst_ids.iter().map(|(key, count)| (key.into(), *count)).collect();
    let currencies = snapshot.currencies.iter().cloned().collect();
    encode(&(notes, v2::NotesAdditions { conflicts, worst_ids }, v3::NotesAdditions { currencies }))
}

pub(super) fn decode_notes(bytes: &[u8]) -> io::Result<(Snapshot, Vec<u8>)> {
    let (v1::Notes { epoch, now, horizon, totals, callers }, rest) = decode_prefix(bytes)?;
    let (v2::NotesAdditions { conflicts, worst_ids }, v3::NotesAdditions { currencies }) =
        if rest.is_empty() { Default::default() } else { decode(rest)? };
    let currencies = Arc::new(currencies.into_iter().collect());
    let v1::Totals { counted, duplicates, late, unpriced } = totals;
    let totals = Totals { counted, duplicates, late, unpriced, conflicts };
    let worst_ids = worst_ids.into_iter().map(|(key, count)| (key.into(), count)).collect();
    Ok((
        Snapshot { epoch, now, horizon, totals, worst_ids, currencies, ..Snapshot::default() },
        callers.to_vec(),
    ))
}

/// Returns the bytes that the caller gave to `Engine::seal`, out of what a leader's checkpoint holds besides SSTables.
pub(crate) fn sealed_notes(rest: &[u8]) -> io::Result<Vec<u8>> {
    if rest.is_empty() {
        return Ok(Vec::new());
    }
    Ok(decode_notes(decode_prefix::<v1::Rest>(rest)?.0.notes)?.1)
}
