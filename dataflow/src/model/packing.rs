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

/// The most bytes that a record has besides its texts and its pairs.
const FIXED_BYTES: usize = 96;

/// Appends the packed record of `event` and returns its length. On an error, `out` may hold part of the record.
///
/// This is inlined into the parsers, which then never build the event in memory.
#[inline(always)]
pub(crate) fn put_event(
    out: &mut Vec<u8>,
    event: &Event<'_>,
    [extras, kept]: [Pairs<'_>; 2],
) -> Result<u16, InvalidEvent> {
    if !(0..END_MS).contains(&event.ts_ms) {
        return Err(InvalidEvent::Time);
    }
    if event.price_micros > Some(Money::MAX_PRICE_MICROS) {
        return Err(InvalidEvent::Price);
    }
    let text_bytes = |id| if let Some(Id::Text(text) | Id::Tuple(text)) = id { text.len() } else { 0 };
    let ip_bytes = if let Some(Ip::Opaque(text)) = event.ip { text.len() } else { 0 };
    let [ad, campaign, advertiser, publisher, country, device] = event.dimensions;
    let dimension_bytes =
        ad.len() + campaign.len() + advertiser.len() + publisher.len() + country.len() + device.len();
    let auction_bytes = event.auction.map_or(0, |[a, b, c]| a.len() + b.len() + c.len());
    let id_bytes = text_bytes(Some(event.id)) + text_bytes(event.click_id) + auction_bytes;
    let (start, pair_bytes) = (out.len(), extras.0.len() + kept.0.len());
    out.resize(
        start + FIXED_BYTES + id_bytes + dimension_bytes + event.user_id.len() + ip_bytes + pair_bytes,
        0,
    );

    let mut writer = Writer { zeros: &mut out[start..], has_nul: false };
    let room = writer.zeros.len();
    writer.key(event.kind, event.id)?;
    writer.bytes(&event.ts_ms.to_be_bytes()[8 - TS_BYTES..]);
    // Each call has branches of its own, which the CPU predicts from the usual length of that dimension.
    writer.text(ad).text(campaign).text(advertiser).text(publisher).text(country).text(device);
    writer.number(event.price_micros).bytes(&[pricing_byte(event.pricing)]).text(event.user_id);
    match event.ip {
        None => writer.bytes(&[0]),
        Some(Ip::V4(octets)) => writer.bytes(&[1]).bytes(&octets),
        Some(Ip::V6(octets)) => writer.bytes(&[2]).bytes(&octets),
        Some(Ip::Masked(octets)) => writer.bytes(&[3]).bytes(&octets),
        Some(Ip::Opaque(text)) => writer.bytes(&[4]).text(text),
    };
    writer.bytes(&[event.bot.into()]).number(event.fraud_score.map(|score| score.0));
    writer.bytes(&[event.auction.is_some().into()]);
    for text in event.auction.into_iter().flatten() {
        writer.text(text);
    }
    match event.click_id {
        None => writer.bytes(&[0]),
        Some(Id::Uuid(bytes)) => writer.bytes(&[1]).bytes(&bytes),
        Some(Id::Text(text) | Id::Tuple(text)) => writer.bytes(&[2]).text(text),
    };
    if writer.has_nul {
        return Err(InvalidEvent::Nul);
    }
    if pair_bytes > 0 {
        writer.bytes(extras.0).bytes(kept.0);
    }
    let end = start + room - writer.zeros.len();
    out.truncate(end);
    put_trailer(out, [extras.0.len(), kept.0.len()], event.late, length(dimension_bytes + 6)?);
    length(out.len() - start)
}

/// Writes fields to the front of a slice of zeros that is long enough. Unlike a `Vec`, it stays in registers.
struct Writer<'a> {
    zeros: &'a mut [u8],
    /// Whether a text has had a NUL.
    has_nul: bool,
}

impl<'a> Writer<'a> {
    #[inline(always)]
    fn take(&mut self, count: usize) -> &'a mut [u8] {
        self.zeros.split_off_mut(..count).expect("the room was counted")
    }

    #[inline(always)]
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.take(bytes.len()).copy_from_slice(bytes);
        self
    }

    #[inline(always)]
    fn number(&mut self, number: Option<u64>) -> &mut Self {
        match number {
            None => self.bytes(&[0]),
            Some(number) => self.bytes(&[1]).bytes(&number.to_be_bytes()),
        }
    }

    /// Writes a text and its NUL. A short text is copied as two overlapping words, one from each end, which needs
    /// neither a loop nor a call.
    #[inline(always)]
    fn text(&mut self, text: &str) -> &mut Self {
        #[inline(always)]
        fn copy_ends<const N: usize>(from: &[u8], to: &mut [u8]) -> bool {
            const ONES: u64 = u64::from_ne_bytes([1; 8]);
            let mut nuls = 0;
            for at in [0, from.len() - N] {
                let mut word = [1; 8];
                word[..N].copy_from_slice(&from[at..at + N]);
                to[at..at + N].copy_from_slice(&word[..N]);
                nuls |= u64::from_ne_bytes(word).wrapping_sub(ONES) & !u64::from_ne_bytes(word);
            }
            nuls & ONES << 7 != 0
        }
        let (from, to) = (text.as_bytes(), self.take(text.len() + 1));
        self.has_nul |= match from.len() {
            0 => false,
            2..4 => copy_ends::<2>(from, to),
            4..8 => copy_ends::<4>(from, to),
            8..=16 => copy_ends::<8>(from, to),
            length => {
                to[..length].copy_from_slice(from);
                from.contains(&0)
            }
        };
        self
    }

    /// Writes the kind, a tag for the id's variant, and either a UUID's 16 bytes or a 16-bit length and the id's text.
    #[inline(always)]
    fn key(&mut self, kind: Kind, id: Id<'_>) -> Result<(), InvalidEvent> {
        match id {
            Id::Uuid(bytes) => self.bytes(&[kind as u8, 0]).bytes(&bytes),
            Id::Text(text) | Id::Tuple(text) => self
                .bytes(&[kind as u8, if matches!(id, Id::Text(_)) { 1 } else { 2 }])
                .bytes(&length(text.len())?.to_be_bytes())
                .bytes(text.as_bytes()),
        };
        Ok(())
    }
}

/// The bit of a record's flags that says that the copy arrived late.
pub(crate) const LATE: u8 = 1;
/// The bit of a record's flags that says that it has extra dimensions or kept fields.
pub(crate) const HAS_PAIRS: u8 = 2;

/// Appends the end of a record: the lengths of its two lists of pairs unless both are empty, its flags, and the length
/// of its built-in dimensions.
#[inline(always)]
pub(crate) fn put_trailer(out: &mut Vec<u8>, pair_bytes: [usize; 2], late: bool, dimensions_length: u16) {
    let has_pairs = pair_bytes != [0, 0];
    if has_pairs {
        out.extend(pair_bytes.into_iter().flat_map(|bytes| (bytes as u16).to_be_bytes()));
    }
    let [high, low] = dimensions_length.to_be_bytes();
    out.extend_from_slice(&[(u8::from(has_pairs) * HAS_PAIRS) | u8::from(late), high, low]);
}

#[inline]
pub(crate) fn put_price(out: &mut Vec<u8>, micros: Option<u64>, pricing: Option<Pricing>) {
    out.push(micros.is_some().into());
    micros.iter().for_each(|micros| out.extend_from_slice(&micros.to_be_bytes()));
    out.push(pricing_byte(pricing));
}

#[inline]
fn pricing_byte(pricing: Option<Pricing>) -> u8 {
    pricing.map_or(0, |pricing| pricing as u8 + 1)
}

/// Returns the packed key of an event.
pub(crate) fn pack_key(kind: Kind, id: Id<'_>) -> Result<Box<[u8]>, InvalidEvent> {
    let mut zeros = vec![0; if let Id::Text(text) | Id::Tuple(text) = id { 4 + text.len() } else { 18 }];
    Writer { zeros: &mut zeros, has_nul: false }.key(kind, id)?;
    Ok(zeros.into())
}

#[inline]
fn length(bytes: usize) -> Result<u16, InvalidEvent> {
    u16::try_from(bytes).map_err(|_| InvalidEvent::TooLarge)
}

pub(crate) fn put_texts(out: &mut Vec<u8>, texts: &[&str]) -> Result<(), InvalidEvent> {
    for text in texts {
        if text.contains('\0') {
            return Err(InvalidEvent::Nul);
        }
        out.extend_from_slice(text.as_bytes());
        out.push(0);
    }
    Ok(())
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

    #[inline]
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
