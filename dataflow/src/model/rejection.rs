//! Why a row is not counted.

use serde::{Deserialize, Serialize};

/// The reason that a rejected row is counted under.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rejection {
    /// It is not a row of its file's format.
    Malformed,
    /// It has no id, `ad_id` or `ts`.
    MissingField,
    /// A field's value cannot be read.
    BadField,
    /// Its time cannot be read, or is before 2000.
    BadTimestamp,
    /// Its time is too far ahead of the wall clock.
    FutureTimestamp,
    /// Its time is behind the horizon.
    Expired,
    /// It is over a limit on size or depth.
    TooLarge,
}

impl Rejection {
    /// Every reason.
    pub const ALL: [Self; 7] = [
        Self::Malformed,
        Self::MissingField,
        Self::BadField,
        Self::BadTimestamp,
        Self::FutureTimestamp,
        Self::Expired,
        Self::TooLarge,
    ];

    /// The message for an event that is [expired](Self::Expired).
    pub fn why_expired(horizon: super::time::Minute) -> String {
        format!(
            "its time is before {}, the horizon, behind which counts are frozen",
            super::time::minute_start(horizon)
        )
    }

    /// The reason as users see it.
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

/// A row that was not counted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    /// The line it starts on, from 1; in Parquet, the row's number; in Kafka, its offset. 0 if it was
    /// rejected after it was read.
    pub line: u64,
    /// The counter it goes under.
    pub reason: Rejection,
    /// What is wrong with it.
    pub message: String,
    /// Its text, up to 4 KiB.
    pub row: String,
}
