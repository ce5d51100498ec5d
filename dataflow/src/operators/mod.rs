//! Dedup, the join with the catalog, validity, count and top-k, as functions from collections to a collection.
//!
//! ```text
//! copies ──┐
//! rulings ─┴→ dedup → catalog → events → validity → verdicts → count → counts → top_k
//!                  ads ─┘          policy ─┘                             └→ arrange
//! ```
//!
//! The five operators here are built on differential's stock `reduce` and `join`. Each keeps its own arrangements, and
//! works with any timestamp and any number of times in flight. Put them in your own timely scope, and mix them with
//! stock operators; `examples/teams.rs` does. [`tuned`] has faster ones for programs that feed one time at a time.
//!
//! Event time is data, so no operator waits for a watermark. A late click is an insert at the current dataflow time,
//! and a correction is a retraction and an insert.

mod arrangement;
mod catalog;
mod count;
mod dedup;
mod packed;
mod reader;
mod top_k;
pub mod tuned;
mod validity;

pub(crate) use self::arrangement::Tallies;
pub use self::arrangement::{ArrangedCounts, arrange};
pub use self::catalog::catalog;
pub use self::count::count;
pub use self::dedup::dedup;
pub use self::packed::{Changes, Collection, Packed, unpack};
pub use self::reader::CountsReader;
pub use self::top_k::top_k;
pub use self::validity::validity;
