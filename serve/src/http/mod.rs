//! The code that all routes share: access control, request bodies, parameters, replies, errors and the server's state.

mod access;
pub(crate) mod body;
mod call;

mod error;
mod feed;
mod leader;
mod metrics;
mod params;
mod priority;
pub(crate) mod render;
mod reply;
mod room;
mod schemas;
mod settings;
mod state;
mod subscription;
mod unread;
mod visits;
mod writer;

pub(crate) use self::access::Need;
pub use self::access::{Access, BadAccess, Scope, Token};
pub(crate) use self::call::Call;

pub(crate) use self::error::ApiError;
pub(crate) use self::error::{Code, ErrorAnswer, ErrorDetail};
pub(crate) use self::feed::{SharedFeed, too_slow};
pub(crate) use self::leader::{Leader, lost, relay};
pub(crate) use self::metrics::RequestMetrics;
pub(crate) use self::params::{Params, parse_word};
pub(crate) use self::reply::{
    Answer, Heading, NoParams, Order, Output, Reply, Spliced, response, sheet_format, to_json,
};
pub(crate) use self::schemas::{CatalogRow, DiffRow, DimensionValues, EventRow, MetricValues, ResultRow};
pub use self::settings::{Limits, LinkSettings, Reloadable, Settings, standing_rankings};
pub(crate) use self::state::ServerState;
pub(crate) use self::state::in_turn;
pub(crate) use self::subscription::{ChangesEvent, Followed, event_id};
pub(crate) use self::unread::stream_file;
pub(crate) use self::visits::{LinkRequest, Outcome, Visit};
pub(crate) use self::writer::{PASSED_ON, is_standby, wait_for_epoch};
