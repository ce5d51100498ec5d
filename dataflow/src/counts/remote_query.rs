//! The protocol for querying counts that another process holds.
//!
//! Remote counts are added and subtracted locally, without contacting their process. A read sends that process the
//! terms of the sum and the query, and receives rows that are already aggregated.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::remote::{Remote, Summary};
use super::sum::{Counts, Part};
use crate::model::{Entry, Minute, Query, QueryError};

#[derive(Serialize, Deserialize)]
struct Request {
    /// The terms of the sum. Each has the number of a held [`Counts`], the minutes to take from it, and +1 or −1.
    terms: Vec<(u64, Range<Minute>, i64)>,
    query: Query,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Entries(Vec<Entry>),
    TooFine { is_hours: bool, from: Minute },
    Failed(String),
}

impl Counts {
    /// Returns the summary that another process passes to [`Self::remote`], or `None` if this value has no parts.
    pub fn summary(&self) -> Option<Summary> {
        (!self.parts.is_empty()).then(|| Summary {
            entries: self.entries(),
            size_bytes: self.size_bytes(),

            last_minute: self.last_minute(),
            kept_from: self.kept_from(),
        })
    }

    /// Answers a request made through [`Remote::ask`], passing the reply to `send` in parts of up to about `max_bytes`.
    /// `held` looks up this process's counts by their number.
    pub fn answer(
        request: &[u8],
        held: impl Fn(u64) -> Option<Self>,
        max_bytes: usize,
        mut send: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let Request { terms, query } = bincode::deserialize(request).map_err(io::Error::other)?;
        let mut sum = Self::default();
        for (number, minutes, sign) in terms {
            sum.include(
                &held(number).ok_or_else(|| io::Error::other("the counts are not held"))?,
                minutes,
                sign,
            );
        }
        let mut send = |reply| send(&bincode::serialize(&reply).map_err(io::Error::other)?);
        let last = sum.entries_within(&query, max_bytes, &mut |entries| Ok(send(Reply::Entries(entries))?));
        send(match last {
            Ok(entries) => Reply::Entries(entries),
            Err(QueryError::TooFine { is_hours, from }) => Reply::TooFine { is_hours, from },
            Err(error) => Reply::Failed(error.to_string()),
        })
    }
}

/// Asks another process for the sum of `parts`, and passes the resulting entries to `take`. `parts` must not be empty,
/// and all of them must be held by the same process.
pub(crate) fn ask(
    parts: &[(&Part, &dyn Remote)],
    query: &Query,
    mut take: impl FnMut(Vec<Entry>) -> Result<(), QueryError>,
) -> Result<(), QueryError> {
    let terms =
        parts.iter().map(|(part, remote)| (remote.name().1, part.minutes.clone(), part.sign)).collect();
    let request = bincode::serialize(&Request { terms, query: query.clone() }).map_err(io::Error::other)?;
    let (remote, mut outcome) = (parts[0].1, Ok(()));
    remote.ask(&request, &mut |reply| {
        outcome = match bincode::deserialize(reply).unwrap_or_else(|error| Reply::Failed(error.to_string())) {
            Reply::Entries(entries) => take(entries),
            Reply::TooFine { is_hours, from } => Err(QueryError::TooFine { is_hours, from }),
            Reply::Failed(error) => {
                Err(io::Error::other(format!("process {}: {error}", remote.name().0)).into())
            }
        };
        outcome.is_ok()
    });
    outcome
}
