//! clicktally's HTTP API, on warp and tokio. `docs/http.md` describes it.

mod http;
mod routes;
mod server;

pub use self::http::{
    Access, BadAccess, Limits, LinkSettings, Reloadable, Scope, Settings, Token, standing_rankings,
};
pub use self::server::{ServeError, serve};
