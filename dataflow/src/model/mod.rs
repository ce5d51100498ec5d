//! The value types that the rest of the crate works on: events, corrections, validity rules, queries and result rows.
//!
//! This module runs no dataflow, does no I/O and reads no clock.

mod blocks;
mod bytes;
mod conflict;
mod correction;
mod event;
pub(crate) mod findings;
mod hash;
mod id_state;
mod labels;
mod metrics;
mod money;
mod packing;
mod policy;
mod query;
mod query_request;
mod record;
mod rejection;
mod selection;
mod string_enum;
mod tally;
mod time;
mod warning;

pub(crate) use self::blocks::BlockList;
pub use self::blocks::{Block, Target};
pub(crate) use self::bytes::LOOKAHEAD;
pub use self::conflict::MAX_CONFLICTS;
pub(crate) use self::conflict::Versions;
pub(crate) use self::correction::decide;
pub use self::correction::{Action, Adjustment, Correction, Ruling};
pub use self::event::{ARCHIVE_FORMAT_KEY, Dimension, Event, Id, Ip, Kind, Pricing, Reason, Score};
pub use self::findings::{Diagnostic, Finding, Findings};
pub(crate) use self::hash::{hash, owner};
pub(crate) use self::id_state::IdState;
pub use self::labels::Labels;
pub use self::metrics::{Metric, Metrics};
pub use self::money::Money;
pub use self::packing::InvalidEvent;
pub(crate) use self::packing::Reader;
pub(crate) use self::policy::RateKey;
pub use self::policy::{Policy, PolicyState, Revision, Rules, Schedule};
pub use self::query::{By, Filter, Query, QueryError, Ranking, Row, TopK, Window, leaders};
pub use self::query_request::QueryRequest;
pub(crate) use self::record::Visitor;
pub use self::record::{Key, OwnedRecord, Record, Records};
pub use self::rejection::{DeadLetter, Rejection};
pub(crate) use self::selection::Scan;
pub use self::selection::Selection;
pub use self::string_enum::UnknownWord;
pub(crate) use self::string_enum::string_enum;
pub(crate) use self::tally::{Entry, Grouper, consolidate};
pub use self::tally::{Group, Tally};
pub(crate) use self::time::overlap;
pub use self::time::{ALL_TIME, Buckets, DAY, Minute, Time, minute_of, minute_start};
pub use self::warning::{Warning, WarningKind, Warnings};
