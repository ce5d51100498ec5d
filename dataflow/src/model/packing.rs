//! Encodes an event as a packed [record](super::Record), and decodes the record's fields.
//!
//! The bytes are part of the stored format, whose layout is in `docs/storage.md`.

use super::bytes::{first_nul, utf8};
use super::event::{Event, Id, Ip, Kind, Pricing};
use super::extras::Pairs;
use super::money::Money;
use super::time::END_MS;

/// The size of a packed timestamp, which is 48 bits of Unix milliseconds.
pub(crate) const TS_BYTES: usize = 6;

/// Appends the packed record of `event` and returns its length. On an error, `out` may hold part of the record.
pub(crate) fn put_event(
    out: &mut Vec<u8>,
    event: &Event<'_>,
    more: [Pairs<'_>; 2],
) -> Result<u16, InvalidEvent> {
    if !(0..END_MS).contains(&event.ts_ms) {
        return Err(InvalidEvent::Time);
    }
    if event.price_micros > Some(Money::MAX_PRICE_MICROS) {
        return Err(InvalidEvent::Price);
    }
    let start = out.len();
    put_key(out, event.kind, event.id)?;
    out.extend_from_slice(&event.ts_ms.to_be_bytes()[8 - TS_BYTES..]);
    let dimensions_start = out.len();
    put_texts(out, &event.dimensions)?;
    let dimensions_length = length(out.len() - dimensions_start)?;
    put_price(out, event.price_micros, event.pricing);
    put_texts(out, &[event.user_id])?;
    match event.ip {
        None => out.push(0),
        Some(Ip::V4(octets)) => put_tagged(out, 1, &octets),
        Some(Ip::V6(octets)) => put_tagged(out, 2, &octets),
        Some(Ip::Masked(octets)) => put_tagged(out, 3, &octets),
        Some(Ip::Opaque(text)) => {
            out.push(4);
            put_texts(out, &[text])?;
        }
    }
    out.push(event.bot.into());
    put_number(out, event.fraud_score.map(|score| score.0));
    out.push(event.auction.is_some().into());
    if let Some(auction) = &event.auction {
        put_texts(out, auction)?;
    }
    match event.click_id {
        None => out.push(0),
        Some(Id::Uuid(bytes)) => put_tagged(out, 1, &bytes),
        Some(Id::Text(text) | Id::Tuple(text)) => {
            out.push(2);
            put_texts(out, &[text])?;
        }
    }
    more.iter().for_each(|pairs| out.extend_from_slice(pairs.0));
    put_trailer(out, more.map(|pairs| pairs.0.len()), event.late, dimensions_length);
    length(out.len() - start)
}

/// The bit of a record's flags that says that the copy arrived late.
pub(crate) const LATE: u8 = 1;
/// The bit of a record's flags that says that it has extra dimensions or kept fields.
pub(crate) const HAS_PAIRS: u8 = 2;

/// Appends the end of a record: the lengths of its two lists of pairs unless both are empty, its flags, and the length
/// of its built-in dimensions.
#[inline]
pub(crate) fn put_trailer(out: &mut Vec<u8>, pair_bytes: [usize; 2], late: bool, dimensions_length: u16) {
    let has_pairs = pair_bytes != [0, 0];
    if has_pairs {
        out.extend(pair_bytes.into_iter().flat_map(|bytes| (bytes as u16).to_be_bytes()));
    }
    put_tagged(out, (u8::from(has_pairs) * HAS_PAIRS) | u8::from(late), &dimensions_length.to_be_bytes());
}

#[inline]
pub(crate) fn put_price(out: &mut Vec<u8>, micros: Option<u64>, pricing: Option<Pricing>) {
    put_number(out, micros);
    out.push(pricing.map_or(0, |pricing| pricing as u8 + 1));
}

/// Appends a packed key: the kind, a tag for the id's variant, and either a UUID's 16 bytes or a 16-bit length and the
/// id's text.
pub(crate) fn put_key(out: &mut Vec<u8>, kind: Kind, id: Id<'_>) -> Result<(), InvalidEvent> {
    out.push(kind as u8);
    match id {
        Id::Uuid(bytes) => put_tagged(out, 0, &bytes),
        Id::Text(text) | Id::Tuple(text) => {
            put_tagged(
                out,
                if matches!(id, Id::Text(_)) { 1 } else { 2 },
                &length(text.len())?.to_be_bytes(),
            );
            out.extend_from_slice(text.as_bytes());
        }
    }
    Ok(())
}

fn length(bytes: usize) -> Result<u16, InvalidEvent> {
    u16::try_from(bytes).map_err(|_| InvalidEvent::TooLarge)
}

#[inline]
fn put_tagged(out: &mut Vec<u8>, tag: u8, bytes: &[u8]) {
    out.push(tag);
    out.extend_from_slice(bytes);
}

#[inline]
fn put_number(out: &mut Vec<u8>, number: Option<u64>) {
    match number {
        None => out.push(0),
        Some(number) => put_tagged(out, 1, &number.to_be_bytes()),
    }
}

#[inline]
pub(crate) fn put_texts(out: &mut Vec<u8>, texts: &[&str]) -> Result<(), InvalidEvent> {
    for text in texts {
        if !text.is_empty() {
            if has_nul(text.as_bytes()) {
                return Err(InvalidEvent::Nul);
            }
            out.extend_from_slice(text.as_bytes());
        }
        out.push(0);
    }
    Ok(())
}

/// Returns whether `text` contains a NUL. Text of 4 to 16 bytes is tested as two overlapping words, one from each end,
/// because a loop over its bytes would cost a branch misprediction for each text.
#[inline]
fn has_nul(text: &[u8]) -> bool {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let in_word = |word: u64| word.wrapping_sub(ONES) & !word & ONES << 7 != 0;
    match (text.len(), text.first_chunk().zip(text.last_chunk()), text.first_chunk().zip(text.last_chunk())) {
        (..=16, Some((first, last)), _) => {
            in_word(u64::from_ne_bytes(*first)) | in_word(u64::from_ne_bytes(*last))
        }
        (..8, _, Some((first, last))) => {
            in_word(u64::from(u32::from_ne_bytes(*first)) << 32 | u64::from(u32::from_ne_bytes(*last)))
        }
        _ => text.contains(&0),
    }
}

/// A cursor that reads fields from the front of packed bytes. It trusts that they are well formed, and may panic if
/// they are not.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn take(&mut self, count: usize) -> &'a [u8] {
        let (front, rest) = self.0.split_at(count);
        self.0 = rest;
        front
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> [u8; N] {
        self.take(N).try_into().expect("N bytes were taken")
    }

    #[inline]
    pub(crate) fn byte(&mut self) -> u8 {
        self.take(1)[0]
    }

    #[inline]
    pub(crate) fn flag(&mut self) -> bool {
        self.byte() != 0
    }

    /// Reads an optional number: a presence byte, followed by eight big-endian bytes if it is set.
    #[inline]
    pub(crate) fn number(&mut self) -> Option<u64> {
        self.flag().then(|| u64::from_be_bytes(self.array()))
    }

    #[inline]
    pub(crate) fn text_bytes(&mut self) -> &'a [u8] {
        // Most strings end within 16 bytes, where the NUL can be found without a loop.
        let near = self.0.first_chunk().and_then(|bytes| first_nul(*bytes));
        let length =
            near.or_else(|| self.0.iter().position(|&byte| byte == 0)).expect("a packed text ends in NUL");
        &self.take(length + 1)[..length]
    }

    pub(crate) fn text(&mut self) -> &'a str {
        utf8(self.text_bytes())
    }

    pub(crate) fn key(&mut self) -> (Kind, Id<'a>) {
        let kind = Kind::ALL[usize::from(self.byte())];
        let tag = self.byte();
        if tag == 0 {
            return (kind, Id::Uuid(self.array()));
        }
        let length = u16::from_be_bytes(self.array());
        let text = utf8(self.take(length.into()));
        (kind, if tag == 1 { Id::Text(text) } else { Id::Tuple(text) })
    }

    #[inline]
    pub(crate) fn price(&mut self) -> (Option<u64>, Option<Pricing>) {
        (self.number(), self.byte().checked_sub(1).map(|index| Pricing::ALL[usize::from(index)]))
    }

    #[inline]
    pub(crate) fn ip(&mut self) -> Option<Ip<'a>> {
        match self.byte() {
            0 => None,
            1 => Some(Ip::V4(self.array())),
            2 => Some(Ip::V6(self.array())),
            3 => Some(Ip::Masked(self.array())),
            _ => Some(Ip::Opaque(self.text())),
        }
    }
}

/// The reason that an event cannot be packed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum InvalidEvent {
    /// A field contains NUL, which is reserved for ending packed strings.
    #[error("a field holds a NUL character")]
    Nul,
    /// The id or the whole record is too long for a 16-bit length.
    #[error("the fields are over 64 KiB together")]
    TooLarge,
    /// The time is before 1970 or after 8999.
    #[error("the time is out of range")]
    Time,
    /// The price is over 10^12.
    #[error("the price is over 10^12")]
    Price,
}

#[cfg(test)]
mod tests {
    use crate::model::event::{Event, Id, Ip, Pricing, Score};
    use crate::model::packing::InvalidEvent;
    use crate::model::record::{OwnedRecord, Records};

    /// Versions of one click that differ in every field, by turns.
    fn versions() -> Vec<Event<'static>> {
        let changes: [fn(&mut Event<'static>); 16] = [
            |event| event.ts_ms += 256,
            |event| event.dimensions[0] = "a",
            |event| event.dimensions[0] = "ab\u{1}",
            |event| event.dimensions[5] = "é",
            |event| event.price_micros = Some(0),
            |event| event.price_micros = Some(256),
            |event| event.pricing = Some(Pricing::Cpc),
            |event| event.user_id = "u",
            |event| event.ip = Some(Ip::new("1.2.3.*")),
            |event| event.ip = Some(Ip::new("::1")),
            |event| event.ip = Some(Ip::new("hashed")),
            |event| event.bot = true,
            |event| event.fraud_score = Score::new(0.25),
            |event| event.auction = Some(["x", "y", "z"]),
            |event| event.click_id = Some(Id::Text("c")),
            |event| event.late = true,
        ];
        let mut versions = Vec::new();
        for first in changes {
            for second in changes {
                let mut event = Event::click(Id::Tuple("a\0b"), "ab", 1_780_000_000_001);
                first(&mut event);
                second(&mut event);
                versions.push(event);
            }
        }
        versions
    }

    #[test]
    fn records_unpack_and_sort_as_their_events() {
        let packed: Vec<_> = versions().into_iter().map(|it| (OwnedRecord::new(&it).unwrap(), it)).collect();
        for (record, event) in &packed {
            assert_eq!(record.record().event(), *event);
            for (other_record, other_event) in &packed {
                assert_eq!(record.cmp(other_record), event.cmp(other_event));
            }
        }
    }

    #[test]
    fn a_refused_event_leaves_no_bytes_behind() {
        let mut records = Records::default();
        for (before, after) in (0..20).flat_map(|before| (0..20).map(move |after| (before, after))) {
            let ad = "a".repeat(before) + "\0" + &"a".repeat(after);
            assert_eq!(records.push(&Event::click(Id::Text("c"), &ad, 1)), Err(InvalidEvent::Nul));
        }
        assert_eq!(records.push(&Event::click(Id::Text("c"), "a", -1)), Err(InvalidEvent::Time));
        assert_eq!(
            records.push(&Event::click(Id::Text("c"), &"a".repeat(65_530), 1)),
            Err(InvalidEvent::TooLarge)
        );
        assert_eq!(records, Records::default());
    }
}
