//! clicktally's HTTP API, on warp and tokio. `docs/http.md` describes it.

mod access;
mod app;
mod audit;
mod body;
mod campaigns;
mod changes;
mod connections;
mod corrections;
mod dashboard;
mod error;
mod feeds;
mod ingest;
mod leader;
mod listen;
mod metrics;
mod params;
mod reads;
mod rejoin;
mod render;
mod request;
mod routes;
mod status;

pub use self::access::{Access, BadAccess, Scope, Token};
pub use self::app::{Billing, Limits, Settings, standing_rankings};
pub use self::campaigns::Thresholds;
pub use self::listen::{ServeError, serve};
