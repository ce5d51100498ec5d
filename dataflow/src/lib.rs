//! The vocabulary of clicktally and its differential dataflow. No I/O and no clock.
//!
//! Dataflow time is the step; event time is only data. A late click is therefore an ordinary insert,
//! and a correction is a retraction and an insert, through the same operators.
//!
//! ```
//! use clicktally_dataflow::{Dataflow, Event, Id, Input, Options, Query, Records};
//!
//! let mut click = Event::click(Id::Text("c1"), "ad-7", 1_780_000_000_000);
//! let mut records = Records::default();
//! records.push(&click)?;
//! click.ts_ms += 5; // a retry, stamped a little later
//! records.push(&click)?;
//!
//! let mut dataflow = Dataflow::start(Options::default())?;
//! let output = dataflow.step(Input { events: vec![records], ..Input::default() })?;
//! let max_rows = 100;
//! let table = output.counts.table(&Query::default(), max_rows)?;
//! assert_eq!(table.rows().map(|row| row.metrics.clicks).sum::<i64>(), 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | feed it | [`Dataflow::step`], with an [`Input`] of [`Records`] and [`Correction`]s |
//! | read the sums, or what a step changed | [`Counts::table`] on an [`Output`], with a [`Query`] |
//! | keep a top list | a [`Ranking`] in the [`Options`] |
//! | judge clicks | [`Rules`] in an [`Input`] |
//! | get single events | [`Dataflow::select`] |
//! | go beyond memory, or one process | a [`Store`], and a [`Mesh`]; `clicktally-engine` has both |
//!
//! `examples/changes.rs` feeds a correction, and reads each step's changes.

mod arrangement;
mod blocks;
mod conflict;
mod correction;
mod counts;
mod directory;
mod event;
mod findings;
pub mod format;
mod graph;
mod labels;
mod mesh;
mod metrics;
mod money;
mod packing;
mod policy;
mod query;
mod record;
mod reference;
mod remote;
mod run;
mod select;
mod step;
mod store;
mod table;
mod tally;
mod time;
mod tuned;
mod words;
mod workers;

pub use blocks::{Block, Target};
pub use conflict::MAX_CONFLICTS;
pub use correction::{Action, Adjustment, Correction};
pub use counts::Counts;
pub use event::{Dimension, Event, Id, Ip, Kind, Pricing, Reason, Score};
pub use findings::Findings;
pub use labels::Labels;
pub use mesh::{Link, Mesh};
pub use metrics::{Metric, Metrics};
pub use money::Money;
pub use policy::{Rules, Schedule};
pub use query::{By, Filter, Leaders, Query, Ranking, Window, leaders};
pub use record::{InvalidEvent, Key, OwnedRecord, Record, Records};
pub use remote::{Remote, Summary};
pub use select::Selection;
pub use step::{Input, Options, Output, Plan};
pub use store::{Cursor, DAY, Found, Frozen, Kept, Partition, Shelf, Store};
pub use table::{Row, Table, Unanswered};
pub use tally::Note;
pub use time::{ALL_TIME, Buckets, Minute, minute_of};
pub use words::UnknownWord;
pub use workers::{Dataflow, Memo, Stopped};

/// How many scattered places are read ahead of the work on them, so that their cache misses overlap.
const LOOKAHEAD: usize = 64;
