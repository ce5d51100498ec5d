//! The fields that a row can have, and how the names of columns are matched to them.

/// A field of a row. The variants from `Diff` on have a meaning only in diff files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    AdId,
    CampaignId,
    AdvertiserId,
    PublisherId,
    Country,
    Device,
    ClickId,
    EventId,
    Type,
    UserId,
    Ip,
    FraudScore,
    Price,
    Pricing,
    Exchange,
    AuctionId,
    ImpId,
    Ts,
    UserAgent,
    IdParts,
    Bot,
    Prefetch,
    Diff,
    Time,
    Cost,
    BlockIp,
    BlockUser,
    From,
    To,
}

/// Every field with its name, in the order of the enum so that a field can index it. The dimensions come first.
pub(super) const FIELDS: [(Field, &str); 29] = [
    (Field::AdId, "ad_id"),
    (Field::CampaignId, "campaign_id"),
    (Field::AdvertiserId, "advertiser_id"),
    (Field::PublisherId, "publisher_id"),
    (Field::Country, "country"),
    (Field::Device, "device"),
    (Field::ClickId, "click_id"),
    (Field::EventId, "event_id"),
    (Field::Type, "type"),
    (Field::UserId, "user_id"),
    (Field::Ip, "ip"),
    (Field::FraudScore, "fraud_score"),
    (Field::Price, "price"),
    (Field::Pricing, "pricing"),
    (Field::Exchange, "exchange"),
    (Field::AuctionId, "auction_id"),
    (Field::ImpId, "imp_id"),
    (Field::Ts, "ts"),
    (Field::UserAgent, "user_agent"),
    (Field::IdParts, "id_parts"),
    (Field::Bot, "bot"),
    (Field::Prefetch, clicktally_dataflow::PREFETCH),
    (Field::Diff, "diff"),
    (Field::Time, "time"),
    (Field::Cost, "cost"),
    (Field::BlockIp, "block_ip"),
    (Field::BlockUser, "block_user"),
    (Field::From, "from"),
    (Field::To, "to"),
];

impl Field {
    pub(super) fn named(name: &str) -> Option<Self> {
        let name = normalize_name(name);
        FIELDS.iter().chain(&ALIASES).find(|(_, word)| normalize_name(word) == name).map(|(field, _)| *field)
    }

    pub(super) fn word(self) -> &'static str {
        FIELDS[self as usize].1
    }

    /// Returns the field that a flag names, or a message that lists the fields.
    pub(super) fn parse(name: &str) -> Result<Self, String> {
        let list = || FIELDS.map(|(_, word)| word).join(", ");
        Self::named(name).ok_or_else(|| {
            format!("unknown field {name:?}; use one of {}, currency, or declare it with --dimension", list())
        })
    }
}

/// Returns a column name in the form used for matching, which ignores case, whitespace, hyphens,
/// underscores and byte-order marks.
pub(super) fn normalize_name(name: &str) -> String {
    let kept = name.chars().filter(|&c| !(c.is_whitespace() || matches!(c, '-' | '_' | '\u{feff}')));
    kept.flat_map(char::to_lowercase).collect()
}

/// Other names for a field, used in this order where the field's own column is missing.
pub(super) const ALIASES: [(Field, &str); 4] = [
    (Field::Ts, "timestamp"),
    (Field::Ts, "click_time"),
    (Field::Ts, "click_timestamp"),
    (Field::Time, "minute"),
];

/// Returns the columns that a name like `date+time` joins, or nothing for any other name.
pub(super) fn joined_parts(name: &str) -> Vec<&str> {
    let parts: Vec<_> = name.split('+').map(str::trim).collect();
    if parts.len() > 1 && !parts.contains(&"") { parts } else { Vec::new() }
}
