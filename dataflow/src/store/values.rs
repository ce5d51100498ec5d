//! Packs groups and tallies into the keys and values of the store.

use differential_dataflow::difference::{IsZero, Semigroup};

use crate::model::{Group, Kind, Labels, Minute, Money, Reason, Tally};

/// Appends a group's labels, kind and reason to `key`, which already holds the minute. The bytes sort as groups do.
#[inline]
pub(crate) fn pack_group(group: &Group, key: &mut Vec<u8>) {
    group.labels.put_terminated(6, key);
    key.extend([group.kind as u8, pack_reason(group.invalid)]);
}

#[inline]
pub(crate) fn unpack_group(minute: Minute, key: &[u8]) -> Group {
    let (labels, class) = key.split_at(key.len() - 2);
    let (kind, invalid) = (Kind::ALL[usize::from(class[0])], unpack_reason(class[1]));
    Group { minute, labels: Labels::from_joined(labels), kind, invalid }
}

pub(super) fn pack_reason(reason: Option<Reason>) -> u8 {
    reason.map_or(0, |reason| reason as u8 + 1)
}

#[inline]
pub(super) fn unpack_reason(byte: u8) -> Option<Reason> {
    byte.checked_sub(1).map(|index| Reason::ALL[usize::from(index)])
}

/// Encodes a tally into `value`, replacing its contents: the count and then the cost, each as a zigzag varint. Trailing
/// zeros are omitted, so a zero tally is an empty value.
#[inline]
pub(crate) fn pack(tally: &Tally, value: &mut Vec<u8>) {
    value.clear();
    let numbers = [tally.count.into(), tally.cost.nanos()];
    let length = if numbers[1] != 0 { 2 } else { usize::from(!tally.is_zero()) };
    for number in &numbers[..length] {
        let mut bits = (number << 1 ^ number >> 127).cast_unsigned();
        while bits >= 0x80 {
            value.push(bits as u8 | 0x80);
            bits >>= 7;
        }
        value.push(bits as u8);
    }
}

#[inline]
pub(crate) fn unpack(value: &[u8]) -> Tally {
    let mut numbers = value.split_inclusive(|&byte| byte < 0x80).map(|bytes| {
        let bits = bytes.iter().rfold(0u128, |bits, byte| bits << 7 | u128::from(byte & 0x7f));
        (bits >> 1).cast_signed() ^ -(bits & 1).cast_signed()
    });
    let count = numbers.next().unwrap_or(0) as i64;
    Tally { count, cost: Money::from_nanos(numbers.next().unwrap_or(0)) }
}

/// Adds the packed tally `other` to the packed tally in `value`.
#[inline]
pub(crate) fn add(value: &mut Vec<u8>, other: &[u8]) {
    let mut sum = unpack(value);
    sum.plus_equals(&unpack(other));
    pack(&sum, value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tallies_pack_at_every_size_and_sign() {
        let mut value = Vec::new();
        for count in [0, 1, -1, 64, i64::MAX, i64::MIN] {
            for nanos in [0, 63, -65, i128::MAX, i128::MIN] {
                let tally = Tally { count, cost: Money::from_nanos(nanos) };
                pack(&tally, &mut value);
                assert_eq!((unpack(&value), value.is_empty()), (tally, tally.is_zero()));
            }
        }
    }
}
