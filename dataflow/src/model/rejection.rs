//! The reasons for rejecting an input row, and the dead letter that records a rejected row.

use serde::{Deserialize, Serialize};

/// The reason that a row was rejected. Rejected rows are counted by reason.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rejection {
    /// The row cannot be parsed in its file's format.
    Malformed,
    /// The row has no id, `ad_id` or `ts`.
    MissingField,
    /// The value of one of the row's fields cannot be parsed.
    BadField,
    /// The row's time cannot be parsed, or is before the year 2000.
    BadTimestamp,
    /// The row's time is too far ahead of the wall clock.
    FutureTimestamp,
    /// The row's time is before the horizon, the minute before which ids are forgotten and counts are frozen.
    Expired,
    /// The row exceeds a limit on size or nesting depth.
    TooLarge,
}

impl Rejection {
    /// Every reason, in declaration order.
    pub const ALL: [Self; 7] = [
        Self::Malformed,
        Self::MissingField,
        Self::BadField,
        Self::BadTimestamp,
        Self::FutureTimestamp,
        Self::Expired,
        Self::TooLarge,
    ];

    /// Returns the message for an event that is [expired](Self::Expired).
    pub fn why_expired(horizon: super::time::Minute) -> String {
        format!(
            "its time is before {}, the horizon, behind which counts are frozen",
            super::time::minute_start(horizon)
        )
    }

    /// Returns the word by which users see this reason.
    pub fn word(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::MissingField => "missing_field",
            Self::BadField => "bad_field",
            Self::BadTimestamp => "bad_timestamp",
            Self::FutureTimestamp => "future_timestamp",
            Self::Expired => "expired",
            Self::TooLarge => "too_large",
        }
    }
}

/// A rejected row, with where it was and why it was rejected.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    /// The line that the row starts on, counted from 1. For Parquet this is the row's number, and for Kafka the
    /// message's offset. It is 0 if the row was rejected after it had been read.
    pub line: u64,
    /// The reason that the rejection is counted under.
    pub reason: Rejection,
    /// A message that tells the user what is wrong with the row.
    pub message: String,
    /// The row's text, cut to 4 KiB.
    pub row: String,
}
