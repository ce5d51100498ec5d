//! The stored form of a large cell: one ad's clicks in one minute, when they are too many to load at once.
//!
//! The cell's own key then holds only [`MARKER`]. Its clicks are entries under that key, ordered in the ways that the
//! rules look them up:
//!
//! | after the cell's key and a 0 | value |
//! |---|---|
//! | 0, the rate key, the address or subnet | how many clicks have it |
//! | 1, the subnet, the address, the click's order | the verdict and the record |
//! | 2, the user, 0, the click's order | the subnet and the address, which lead to the entry above |

use super::keys::Keyspace;
use super::values::{pack_reason, unpack_reason};
use crate::model::{Ip, Minute, RateKey, Reason, Record};

/// The value of a large cell's own key. No list of clicks is one byte long.
pub(crate) const MARKER: &[u8] = &[0xff];

/// The reason that a click is invalid, if it is, and whether it is a repeat.
pub(crate) type Verdict = (Option<Reason>, bool);

fn start(minute: Minute, click: Record<'_>, tag: u8) -> Vec<u8> {
    let mut key = Vec::with_capacity(64);
    Keyspace::Cells.start(minute, &mut key);
    key.extend_from_slice(click.ad());
    key.extend([0, tag]);
    key
}

/// Encodes an address or a subnet so that no encoding is the start of another.
pub(super) fn push_ip(key: &mut Vec<u8>, ip: Option<Ip<'_>>) {
    let (tag, bytes): (u8, &[u8]) = match &ip {
        None => (0, &[]),
        Some(Ip::V4(octets)) => (1, octets),
        Some(Ip::V6(octets)) => (2, octets),
        Some(Ip::Masked(octets)) => (3, octets),
        Some(Ip::Opaque(text)) => (4, text.as_bytes()),
    };
    key.push(tag);
    key.extend_from_slice(bytes);
    key.extend((tag == 4).then_some(0));
}

/// Returns the bytes that order a click within its minute: its milliseconds, and then its id.
pub(crate) fn order(click: Record<'_>) -> Vec<u8> {
    let (start, rest) = click.order_in_minute();
    [&start.to_be_bytes()[..], &rest].concat()
}

/// Returns a click's encoded subnet and address.
pub(crate) fn network(click: Record<'_>) -> Vec<u8> {
    let (mut bytes, ip) = (Vec::new(), click.visitor().ip);
    [RateKey::Subnet, RateKey::Address].iter().for_each(|it| push_ip(&mut bytes, it.of(ip)));
    bytes
}

/// Returns the key of the number of clicks that share a click's address or subnet, if it has one.
pub(crate) fn counter_key(click: Record<'_>, rate_key: RateKey) -> Option<Vec<u8>> {
    let (group, mut key) = (rate_key.of(click.visitor().ip)?, start(click.minute(), click, 0));
    key.push(rate_key as u8);
    push_ip(&mut key, Some(group));
    Some(key)
}

/// Returns the start of the keys of the clicks that share a click's address or subnet.
pub(crate) fn group_prefix(click: Record<'_>, rate_key: RateKey) -> Vec<u8> {
    let mut key = start(click.minute(), click, 1);
    match rate_key {
        RateKey::Subnet => push_ip(&mut key, rate_key.of(click.visitor().ip)),
        RateKey::Address => key.extend(network(click)),
    }
    key
}

/// Returns the key of a click's verdict and record.
pub(crate) fn click_key(click: Record<'_>) -> Vec<u8> {
    other_click_key(click.minute(), click, &network(click), &order(click))
}

/// Returns the key of the verdict and record of another click on the same ad as `click`.
pub(crate) fn other_click_key(minute: Minute, click: Record<'_>, network: &[u8], order: &[u8]) -> Vec<u8> {
    let mut key = start(minute, click, 1);
    key.extend_from_slice(network);
    key.extend_from_slice(order);
    key
}

/// Returns the start of the keys that order the clicks in `minute` by the same user on the same ad as `click`.
pub(crate) fn user_prefix(minute: Minute, click: Record<'_>) -> Vec<u8> {
    let mut key = start(minute, click, 2);
    key.extend_from_slice(click.visitor().user);
    key.push(0);
    key
}

pub(crate) fn pack_click(click: Record<'_>, (invalid, is_repeat): Verdict) -> Vec<u8> {
    [&[pack_reason(invalid) << 1 | u8::from(is_repeat)], click.0].concat()
}

pub(crate) fn unpack_click(value: &[u8]) -> (Record<'_>, Verdict) {
    (Record(&value[1..]), (unpack_reason(value[0] >> 1), value[0] & 1 == 1))
}

/// Encodes a counter. A counter of zero is a tombstone.
pub(crate) fn pack_count(count: u32) -> Vec<u8> {
    count.to_be_bytes()[count.leading_zeros() as usize / 8..].to_vec()
}

pub(crate) fn unpack_count(value: &[u8]) -> u32 {
    value.iter().fold(0, |count, byte| count << 8 | u32::from(*byte))
}
