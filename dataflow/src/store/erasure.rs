//! Replaces erased values in the entries of the store.
//!
//! Each entry is mapped by itself and no two keys get the same new key, so each SSTable can be rewritten alone.

use std::io;

use super::events::{pack_cell, unpack_cell};
use super::keys::{APPENDED, HEAD_BYTES, Keyspace, Partition, RULED};
use super::large_cells::{MARKER, push_ip};
use crate::format::v2::{decode_id_state, encode_id_state};
use crate::model::{Eraser, OwnedRecord, RateKey, Reader, Record};

impl Partition {
    /// Returns the key and the value that an entry has without the erased values, or `None` if it holds none of them.
    /// The entries of [`Partition::Corrections`] are the caller's to rewrite.
    pub fn erase(self, eraser: &Eraser, key: &[u8], value: &[u8]) -> io::Result<Option<(Vec<u8>, Vec<u8>)>> {
        let value = match self {
            Self::Ids if key[8] == RULED => id_state(eraser, value)?,
            Self::Day(_) if key[0] == Keyspace::Events as u8 && !value.is_empty() => {
                let id = &key[HEAD_BYTES + 4..];
                eraser.record(Record(&[id, value].concat())).map(|it| it.record().0[id.len()..].to_vec())
            }
            Self::Day(_) if key[0] == Keyspace::Cells as u8 => match key[HEAD_BYTES..]
                .iter()
                .position(|&it| it == 0)
            {
                Some(ad_bytes) => return Ok(large_cell_entry(eraser, key, HEAD_BYTES + ad_bytes + 1, value)),
                None => cell(eraser, value),
            },
            _ => None,
        };
        Ok(value.map(|value| (key.to_vec(), value)))
    }
}

fn id_state(eraser: &Eraser, value: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let mut state = decode_id_state(value)?;
    let winner = state.winner.as_ref().and_then(|it| eraser.record(it.record()));
    let actions = state.rulings.iter_mut().flatten().map(|(_, action)| action);
    let is_changed = actions.fold(winner.is_some(), |any, action| eraser.action(action) | any);
    state.winner = winner.or(state.winner);
    Ok(is_changed.then(|| encode_id_state(&state)))
}

fn cell(eraser: &Eraser, value: &[u8]) -> Option<Vec<u8>> {
    if value == MARKER || unpack_cell(value).all(|(click, ..)| eraser.record(click).is_none()) {
        return None;
    }
    let (erased, mut packed): (Vec<_>, _) = (
        unpack_cell(value).map(|it| eraser.record(it.0)).collect(),
        Vec::from_iter((value[0] == APPENDED).then_some(APPENDED)),
    );
    let clicks = unpack_cell(value).zip(&erased).map(|((click, invalid, is_repeat), erased)| {
        (erased.as_ref().map_or(click, OwnedRecord::record), invalid, is_repeat)
    });
    pack_cell(clicks, &mut packed);
    Some(packed)
}

/// Maps an entry of a large cell, whose tag is at the index `tag` of its key. A tombstone's key is mapped too.
fn large_cell_entry(eraser: &Eraser, key: &[u8], tag: usize, value: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    // Copies `skipped` encoded subnets, then replaces the address after them.
    let address = |bytes: &[u8], start: usize, skipped: usize| {
        let mut reader = Reader(&bytes[start..]);
        (0..skipped).for_each(|_| _ = reader.ip());
        let mut out = bytes[..bytes.len() - reader.0.len()].to_vec();
        push_ip(&mut out, Some(eraser.ip(reader.ip())?));
        Some([&out, reader.0].concat())
    };
    let (new_key, new_value) = match key[tag] {
        0 if key[tag + 1] == RateKey::Address as u8 => (address(key, tag + 2, 0), None),
        1 => {
            let click = value.get(1..).and_then(|click| eraser.record(Record(click)));
            (address(key, tag + 1, 1), click.map(|click| [&value[..1], click.record().0].concat()))
        }
        2 => {
            let mut reader = Reader(&key[tag + 1..]);
            let user = eraser
                .user(reader.text_bytes())
                .map(|it| [&key[..=tag], it.as_bytes(), &[0], reader.0].concat());
            (user, (!value.is_empty()).then(|| address(value, 0, 1)).flatten())
        }
        _ => (None, None),
    };
    (new_key.is_some() || new_value.is_some())
        .then(|| (new_key.unwrap_or_else(|| key.to_vec()), new_value.unwrap_or_else(|| value.to_vec())))
}
