//! What an event is, field by field.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::string_enum::string_enum;

string_enum! {
    /// An event's `type`.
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
    /// Which event a price is paid for.
    Pricing, "pricing" {
        Cpc = "cpc",
        Cpm = "cpm",
        Cpa = "cpa",
    }
}

string_enum! {
    /// Why a click is invalid. A click keeps the first that fits, in this order.
    Reason, "reason" {
        Blocked = "blocked",
        Bot = "bot",
        Score = "score",
        IpRate = "ip_rate",
        SubnetRate = "subnet_rate",
        Repeat = "repeat",
    }
}

/// What tells one event from another of its kind. Always the whole id, never a hash of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Id<'a> {
    /// A hyphenated UUID, in either case.
    Uuid([u8; 16]),
    /// Any other text.
    Text(&'a str),
    /// Several texts, joined by NUL, which none of them may contain.
    Tuple(&'a str),
}

impl<'a> Id<'a> {
    /// The id that the text of a `click_id` or an `event_id` names.
    pub fn new(text: &'a str) -> Self {
        parse_uuid(text.as_bytes()).map_or(Self::Text(text), Self::Uuid)
    }
}

/// Where each byte's two digits stand in a hyphenated UUID.
const PAIRS: [usize; 16] = [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34];

fn parse_uuid(text: &[u8]) -> Option<[u8; 16]> {
    // A table, because branches on random hex digits are mispredicted half the time.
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

/// Where an event came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Ip<'a> {
    /// An IPv4 address, also when written as `::ffff:a.b.c.d`.
    V4([u8; 4]),
    /// An IPv6 address.
    V6([u8; 16]),
    /// `a.b.c.*`, which names a subnet and no address.
    Masked([u8; 3]),
    /// Anything else, such as a hashed address: it names an address and no subnet.
    Opaque(&'a str),
}

impl<'a> Ip<'a> {
    /// Reads an `ip` field. No text is refused.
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

/// As [`Ip::new`] reads it back.
impl fmt::Display for Ip<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            // By hand, since the archive spells every address and the usual way takes several times as long.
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

/// A `fraud_score`, from 0 to 1. Held as the float's bits, which sort as the numbers do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Score(pub(crate) u64);

impl Score {
    /// `None` unless the value is from 0 to 1.
    pub fn new(value: f64) -> Option<Self> {
        (0.0..=1.0).contains(&value).then(|| Self(value.abs().to_bits()))
    }

    /// The score as a number.
    pub fn value(self) -> f64 {
        f64::from_bits(self.0)
    }
}

/// One version of an event.
///
/// The order of the fields is the winner rule: of the versions with one `kind` and `id`, the least
/// is the event. A missing text is empty, and a missing value sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Event<'a> {
    /// With `id`, the event's identity.
    pub kind: Kind,
    /// With `kind`, the event's identity.
    pub id: Id<'a>,
    /// When it happened, in Unix milliseconds.
    pub ts_ms: i64,
    /// The values of [`Dimension::ALL`].
    pub dimensions: [&'a str; 6],
    /// The price, in millionths.
    pub price_micros: Option<u64>,
    /// What the price is paid for.
    pub pricing: Option<Pricing>,
    /// Who did it.
    pub user_id: &'a str,
    /// From where.
    pub ip: Option<Ip<'a>>,
    /// Whether the user agent is a declared bot.
    pub bot: bool,
    /// An outside model's verdict.
    pub fraud_score: Option<Score>,
    /// The auction key: `exchange`, `auction_id` and `imp_id`.
    pub auction: Option<[&'a str; 3]>,
    /// The click that a conversion refers to.
    pub click_id: Option<Id<'a>>,
    /// Whether this version arrived after its minute had settled.
    pub late: bool,
}

impl<'a> Event<'a> {
    /// A click with only the required fields.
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

/// The key of the metadata that marks a Parquet file as the archive's. Its value is the version of the format.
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
