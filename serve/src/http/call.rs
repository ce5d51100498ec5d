//! What a route's handler is given.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

use clicktally_dataflow::{Filter, Minute};

use super::body::Received;
use super::error::ApiError;
use super::params::Params;
use super::state::ServerState;

/// A request that has passed the access checks. A handler receives it along with the route's own typed parameters.
pub(crate) struct Call {
    pub(crate) server: Arc<ServerState>,
    /// The query string's parameters, which give a query its range, filters and columns.
    pub(crate) params: Params,
    /// The decoded part of the path that fills the route's `{…}` placeholder. It is empty if the route has none.
    pub(crate) name: String,
    /// The `Last-Event-ID` header: the event after which a stream of changes should resume.
    pub(crate) last_event_id: Option<String>,
    /// The address at the other end of the connection.
    pub(crate) peer: IpAddr,
    pub(crate) body: Option<Received>,
    /// The request as it came, if the route takes a signature.
    pub(crate) link: Option<super::visits::LinkRequest>,
}

impl Call {
    /// Takes the request's body. Panics if the route declares no body, or if it was already taken.
    pub(crate) fn take_body(&mut self) -> Received {
        self.body.take().expect("the route table says that this route has a body")
    }

    /// Returns the range and the filter that the request asks about. The default range is the last hour.
    pub(crate) fn selection(&self) -> Result<(Range<Minute>, Filter), ApiError> {
        let now = self.server.service()?.state().history.latest().snapshot.now;
        let query = self.params.question(&self.params.ranged_words())?.at(now);
        Ok((query.minutes, query.filter))
    }
}
