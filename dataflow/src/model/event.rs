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
    pub fn new(text: &'a str) -> Self {
        parse_uuid(text.as_bytes()).map_or(Self::Text(text), Self::Uuid)
    }
}

/// The offset of each byte's pair of hex digits in a hyphenated UUID.
const PAIRS: [usize; 16] = [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34];

fn parse_uuid(text: &[u8]) -> Option<[u8; 16]> {
    // A lookup table is used because branches on random hex digits are mispredicted half the time.
    const DIGITS: [u8; 256] = {
        let mut digits = [0xff; 256];
        let mut byte = 0;
        while byte < 128 {
            if let Some(digit) = (byte as u8 as char).to_digit(16) {
                digits[byte] = digit as u8;
            }
            byte += 1;
        }
        digits
    };
    let text: &[u8; 36] = text.try_into().ok()?;
    let mut seen = 0;
    let mut bytes = [0; 16];
    for (byte, at) in bytes.iter_mut().zip(PAIRS) {
        let (high, low) = (DIGITS[usize::from(text[at])], DIGITS[usize::from(text[at + 1])]);
        seen |= high | low;
        *byte = high << 4 | low;
    }
    (seen < 16 && [8, 13, 18, 23].iter().all(|&at| text[at] == b'-')).then_some(bytes)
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
    pub fn new(text: &'a str) -> Self {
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
}
