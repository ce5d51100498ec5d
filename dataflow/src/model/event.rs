//! The unpacked form of an event, and the types of its fields.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::string_enum::string_enum;

string_enum! {
    /// The type of an event, as given in its `type` field.
    Kind, "type" {
        Click = "click",
        Impression = "impression",
        Delivery = "delivery",
        Conversion = "conversion",
        Win = "win",
        WinNotice = "win_notice",
    }
}

string_enum! {
    /// A field that counts are grouped and filtered by.
    Dimension, "dimension" {
        AdId = "ad_id",
        CampaignId = "campaign_id",
        AdvertiserId = "advertiser_id",
        PublisherId = "publisher_id",
        Country = "country",
        Device = "device",
    }
}

string_enum! {
    /// The pricing model: whether a price is paid per click, per thousand impressions or per conversion.
    Pricing, "pricing" {
        Cpc = "cpc",
        Cpm = "cpm",
        Cpa = "cpa",
    }
}

string_enum! {
    /// The reason that a click is invalid. A click that breaks several rules gets the first reason in this order.
    Reason, "reason" {
        Blocked = "blocked",
        Bot = "bot",
        Score = "score",
        IpRate = "ip_rate",
        SubnetRate = "subnet_rate",
        Repeat = "repeat",
        Prefetch = "prefetch",
        DataCenter = "data_center",
    }
}

/// The identifier that distinguishes events of the same kind. It is always the whole id, never a hash of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Id<'a> {
    /// A hyphenated UUID, whether it was written in upper or lower case.
    Uuid([u8; 16]),
    /// Any id that is not a hyphenated UUID, compared exactly.
    Text(&'a str),
    /// A composite id: several strings joined by NUL, which none of them may contain.
    Tuple(&'a str),
}

impl<'a> Id<'a> {
    /// Parses the text of a `click_id` or an `event_id`, as a UUID if it is one.
    #[inline(always)]
    pub fn new(text: &'a str) -> Self {
        parse_uuid(text.as_bytes()).map_or(Self::Text(text), Self::Uuid)
    }
}

/// The offset of each byte's pair of hex digits in a hyphenated UUID.
const PAIRS: [usize; 16] = [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34];

#[inline(always)]
fn parse_uuid(text: &[u8]) -> Option<[u8; 16]> {
    let text: &[u8; 36] = text.try_into().ok()?;
    let four =
        |at: usize| u64::from(u32::from_be_bytes([text[at], text[at + 1], text[at + 2], text[at + 3]]));
    let eight = |first, second| four(first) << 32 | four(second);
    let high = hex_digits(eight(0, 4))? << 32 | hex_digits(eight(9, 14))?;
    let low = hex_digits(eight(19, 24))? << 32 | hex_digits(eight(28, 32))?;
    ([text[8], text[13], text[18], text[23]] == [b'-'; 4])
        .then_some((u128::from(high) << 64 | u128::from(low)).to_be_bytes())
}

/// Returns the value of the eight hex digits in a word. They are handled together, because branches on random digits
/// are mispredicted half the time.
#[inline(always)]
fn hex_digits(word: u64) -> Option<u64> {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    // This sets the top bit of each ASCII byte that is from `low` to `high`.
    let within = |word: u64, low: u8, high: u8| {
        word.wrapping_add(ONES * u64::from(0x80 - low)) & !word.wrapping_add(ONES * u64::from(0x7f - high))
    };
    let letters = within(word | (ONES * 0x20), b'a', b'f') & ONES << 7;
    let nibbles = (word & (ONES * 0x0f)).wrapping_add((letters >> 7).wrapping_mul(9));
    let bytes = (nibbles | nibbles >> 4) & 0x00ff_00ff_00ff_00ff;
    let pairs = (bytes | bytes >> 8) & 0x0000_ffff_0000_ffff;
    ((within(word, b'0', b'9') | letters) & !word & ONES << 7 == ONES << 7)
        .then_some((pairs | pairs >> 16) & 0xffff_ffff)
}

impl fmt::Display for Id<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uuid(bytes) => {
                let mut text = [b'-'; 36];
                for (byte, at) in bytes.iter().zip(PAIRS) {
                    [text[at], text[at + 1]] =
                        [byte >> 4, byte & 15].map(|it| b"0123456789abcdef"[usize::from(it)]);
                }
                f.write_str(super::bytes::utf8(&text))
            }
            Self::Text(text) => f.write_str(text),
            Self::Tuple(parts) => write!(f, "({})", parts.replace('\0', ", ")),
        }
    }
}

/// The network address that an event came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Ip<'a> {
    /// An IPv4 address, also when written as `::ffff:a.b.c.d`.
    V4([u8; 4]),
    /// An IPv6 address.
    V6([u8; 16]),
    /// An address written as `a.b.c.*`, which identifies a subnet but no single address.
    Masked([u8; 3]),
    /// Any other text, such as a hashed address. It identifies an address but no subnet, unless it is the pseudonym of
    /// an erased address.
    Opaque(&'a str),
}

/// The text that every pseudonym of an erased value starts with.
pub(crate) const PSEUDONYM: &str = "erased-";

impl<'a> Ip<'a> {
    /// If this is the pseudonym of an erased address, returns the network that is known to hold the address: its first
    /// address as IPv6, and its prefix length.
    #[inline]
    pub fn erased_network(self) -> Option<(u128, u8)> {
        let Self::Opaque(text) = self else { return None };
        let (start, bits) = text.strip_prefix(PSEUDONYM)?.split_once('-')?.1.split_once('-')?;
        u128::from_str_radix(start, 16).ok().zip(bits.parse().ok().filter(|bits| (48..128).contains(bits)))
    }

    /// Parses an `ip` field. This never fails: text that is not an address becomes [`Ip::Opaque`].
    #[inline(always)]
    pub fn new(text: &'a str) -> Self {
        parse_ipv4(text.as_bytes()).map_or_else(|| Self::uncommon(text), Self::V4)
    }

    fn uncommon(text: &'a str) -> Self {
        use std::net::{IpAddr, Ipv4Addr};
        match text.parse::<IpAddr>().map(|address| address.to_canonical()) {
            Ok(IpAddr::V4(address)) => Self::V4(address.octets()),
            Ok(IpAddr::V6(address)) => Self::V6(address.octets()),
            Err(_) => text
                .strip_suffix(".*")
                .and_then(|subnet| format!("{subnet}.0").parse::<Ipv4Addr>().ok())
                .map(|address| address.octets())
                .map_or(Self::Opaque(text), |[a, b, c, _]| Self::Masked([a, b, c])),
        }
    }
}

/// Parses what the standard library parses as IPv4, in a third of its time. No branch depends on an octet's length.
#[inline]
fn parse_ipv4(text: &[u8]) -> Option<[u8; 4]> {
    let ((head, tail), length) = (text.first_chunk::<8>().zip(text.last_chunk::<8>())?, text.len());
    let tail = u128::from(u64::from_le_bytes(*tail))
        .checked_shl((length as u32 - 8).checked_mul(8)?)
        .filter(|_| length < 16)?;
    let mut rest = u128::from(u64::from_le_bytes(*head)) | tail | u128::from(b'.') << (length * 8);
    let (mut address, mut is_valid, mut taken) = (0, true, 0);
    for _ in 0..4 {
        let word = rest as u32 ^ 0x3030_3030;
        // The top half of a byte is zero here only for a digit.
        let digits = (((word | word.wrapping_add(0x0606_0606)) & 0xf0f0_f0f0).trailing_zeros() / 8).min(3);
        let [hundreds, tens, ones, end] = (word << (24 - digits * 8)).to_le_bytes().map(u32::from);
        let octet = hundreds * 100 + tens * 10 + ones;
        is_valid &= (digits > 0)
            & (end == u32::from(b'.' ^ 0x30))
            & (octet < 256)
            & ((digits == 1) | (word as u8 != 0));
        (address, rest, taken) =
            (address << 8 | octet, rest >> (digits * 8 + 8), taken + digits as usize + 1);
    }
    (is_valid && taken == length + 1).then_some(address.to_be_bytes())
}

/// Formats the address so that [`Ip::new`] parses it back to the same value.
impl fmt::Display for Ip<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            // IPv4 is formatted by hand, because the archive formats every address and the standard library takes
            // several times as long.
            Self::V4(octets) => {
                let (mut text, mut length) = ([b'.'; 16], 0);
                for octet in octets {
                    for (digit, is_shown) in
                        [(octet / 100, octet > 99), (octet / 10 % 10, octet > 9), (octet % 10, true)]
                    {
                        text[length] = b'0' + digit;
                        length += usize::from(is_shown);
                    }
                    length += 1;
                }
                f.write_str(super::bytes::utf8(&text[..length - 1]))
            }
            Self::V6(octets) => std::net::Ipv6Addr::from(octets).fmt(f),
            Self::Masked([a, b, c]) => write!(f, "{a}.{b}.{c}.*"),
            Self::Opaque(text) => f.write_str(text),
        }
    }
}

/// A `fraud_score` from 0 to 1. It is held as the bits of an `f64`, which in this range sort as the numbers do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Score(pub(crate) u64);

impl Score {
    /// Returns the score, or `None` unless `value` is from 0 to 1.
    pub fn new(value: f64) -> Option<Self> {
        (0.0..=1.0).contains(&value).then(|| Self(value.abs().to_bits()))
    }

    /// Returns the score as a float.
    pub fn value(self) -> f64 {
        f64::from_bits(self.0)
    }
}

/// One version of an event, with its fields unpacked.
///
/// The order of the fields decides deduplication: of the versions with the same `kind` and `id`, the one that sorts
/// first wins. A missing string is empty, and a missing value sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Event<'a> {
    /// The event's type. Together with `id`, it identifies the event.
    pub kind: Kind,
    /// The event's id. Together with `kind`, it identifies the event.
    pub id: Id<'a>,
    /// The event time, in Unix milliseconds.
    pub ts_ms: i64,
    /// The values of the dimensions, in the order of [`Dimension::ALL`].
    pub dimensions: [&'a str; 6],
    /// The price, in millionths of the currency's unit.
    pub price_micros: Option<u64>,
    /// The pricing model, which says what the price is paid for.
    pub pricing: Option<Pricing>,
    /// The user who caused the event, or empty if unknown.
    pub user_id: &'a str,
    /// The address that the event came from.
    pub ip: Option<Ip<'a>>,
    /// Whether the user agent is a declared bot.
    pub bot: bool,
    /// The fraud score that an external model gave the event.
    pub fraud_score: Option<Score>,
    /// The auction key: `exchange`, `auction_id` and `imp_id`.
    pub auction: Option<[&'a str; 3]>,
    /// The click that a conversion refers to.
    pub click_id: Option<Id<'a>>,
    /// Whether this version arrived after its minute had settled, that is, after the watermark had passed it.
    pub late: bool,
}

impl<'a> Event<'a> {
    /// Returns a click with only the required fields set.
    pub fn click(id: Id<'a>, ad_id: &'a str, ts_ms: i64) -> Self {
        Self {
            kind: Kind::Click,
            id,
            ts_ms,
            dimensions: [ad_id, "", "", "", "", ""],
            price_micros: None,
            pricing: None,
            user_id: "",
            ip: None,
            bot: false,
            fraud_score: None,
            auction: None,
            click_id: None,
            late: false,
        }
    }
}

/// The metadata key that marks a Parquet file as part of the archive. Its value is the format version.
pub const ARCHIVE_FORMAT_KEY: &str = "clicktally.format";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hyphenated_uuids_lose_their_case() {
        let lower = "0f8fad5b-d9cb-469f-a165-70867728950e";
        assert_eq!(Id::new(&lower.to_uppercase()), Id::new(lower));
        assert_eq!(Id::new(&lower.to_uppercase()).to_string(), lower);
        for text in ["0F8FAD5BD9CB469FA16570867728950E", "0f8fad5b-d9cb-469f-a165-70867728950g"] {
            assert_eq!(Id::new(text), Id::Text(text));
        }
    }

    #[test]
    fn addresses() {
        assert_eq!(Ip::new("::ffff:10.0.0.1"), Ip::V4([10, 0, 0, 1]));
        assert_eq!(Ip::new("2001:DB8::1"), Ip::new("2001:db8:0:0:0:0:0:1"));
        assert_eq!(Ip::new("10.0.7.*"), Ip::Masked([10, 0, 7]));
        assert_eq!(Ip::new("87540"), Ip::Opaque("87540"));
        for text in ["0.9.10.99", "100.105.200.255", "2001:db8::1", "10.0.7.*", "hashed"] {
            assert_eq!(Ip::new(text).to_string(), text);
        }
    }

    #[test]
    fn uuids_and_addresses_are_read_as_the_standard_library_reads_them() {
        let uuid = *b"0f8FAD5b-d9cb-469f-a165-70867728950e";
        for (at, byte) in (0..36).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
            let mut text = uuid;
            text[at] = byte;
            let is_valid = if uuid[at] == b'-' { byte == b'-' } else { byte.is_ascii_hexdigit() };
            let number =
                || u128::from_str_radix(&String::from_utf8_lossy(&text).replace('-', ""), 16).unwrap();
            assert_eq!(parse_uuid(&text), is_valid.then(|| number().to_be_bytes()));
        }
        let parts =
            ["", "0", "00", "07", "9", "10", "99", "199", "255", "256", "1000", "1:", "/", "é", "1.", "\0"];
        for index in 0..1 << 16 {
            let text = [0, 4, 8, 12].map(|shift| parts[index >> shift & 15]).join(".");
            let expected = text.parse().ok().map(|address: std::net::Ipv4Addr| address.octets());
            assert_eq!(parse_ipv4(text.as_bytes()), expected.filter(|_| text.len() >= 8), "{text}");
        }
    }
}
