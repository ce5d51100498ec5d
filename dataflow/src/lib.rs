//! The data model of clicktally and its differential dataflow. This crate does no I/O and reads no clock.
//!
//! Dataflow time is the step number; event time is only data. A late click is therefore an ordinary insert, and a
//! correction is a retraction and an insert that pass through the same operators.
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
//! | feed events and corrections | [`Dataflow::step`], with an [`Input`] of [`Records`] and [`Correction`]s |
//! | read the sums, or what a step changed | [`Counts::table`] on an [`Output`], with a [`Query`] |
//! | maintain a top-k list | a [`Ranking`] in the [`Options`] |
//! | detect invalid clicks | [`Rules`] in an [`Input`] |
//! | count by your own dimensions, or by currency | a [`FullEvent`], and an [`Extra`] in a [`Query`] |
//! | join events with a table of ads and prices | [`Dataflow::patch_catalog`], with a [`Catalog`] |
//! | fetch individual events | [`Dataflow::select`] |
//! | outgrow memory, or one process | a [`Store`], or a [`ClusterNetwork`]; `clicktally-engine` provides both |
//!
//! `examples/changes.rs` feeds a correction, and reads each step's changes.

mod counts;
pub mod format;
mod model;
pub mod operators;
mod plan;
mod runtime;
mod store;

pub use self::counts::{Counts, Piece, Remote, Summary, Table};
pub use self::model::{
    ALL_TIME, ARCHIVE_FORMAT_KEY, Action, AdRows, Adjustment, Block, Buckets, By, CURRENCY, Catalog,
    CatalogBuilder, CatalogRow, Correction, DAY, DeadLetter, Diagnostic, Dimension, ErasedValue, Eraser,
    Event, Extra, ExtraRules, Filter, Finding, Findings, FullEvent, Group, Id, InvalidEvent, Ip, Key, Kind,
    Labels, MAX_CONFLICTS, Measure, Metric, Metrics, Minute, Money, Networks, OwnedRecord, PREFETCH, Pairs,
    Policy, PolicyState, Pricing, Query, QueryError, QueryRequest, Ranking, Ratio, Reason, Record, Records,
    Rejection, RepeatedRow, Revision, Row, Rules, Ruling, Schedule, Score, Selection, Tally, Target, Time,
    TopK, UnknownWord, Warning, WarningKind, Warnings, Window, leaders, minute_of, minute_start,
};
pub use self::runtime::{
    ClusterNetwork, Dataflow, DataflowError, EventSnapshot, Frozen, Input, Link, Options, Output, Plan,
};
pub use self::store::{Cursor, Found, Keyspace, Partition, RetentionBounds, Store, id_prefix};

/// The differential dataflow that the [`operators`] are built on, so that a program can use the same version.
pub use differential_dataflow;
/// The timely dataflow that the [`operators`] run on, so that a program can use the same version.
pub use timely;

/// An alias of [`Diagnostic`], kept for compatibility.
pub use self::model::Diagnostic as Note;
/// An alias of [`PolicyState`], kept for compatibility.
pub use self::model::PolicyState as Memo;
/// An alias of [`QueryError`], kept for compatibility.
pub use self::model::QueryError as Unanswered;
/// An alias of [`TopK`], kept for compatibility.
pub use self::model::TopK as Leaders;
/// An alias of [`ClusterNetwork`], kept for compatibility.
pub use self::runtime::ClusterNetwork as Mesh;
/// An alias of [`DataflowError`], kept for compatibility.
pub use self::runtime::DataflowError as Stopped;
/// An alias of [`Keyspace`], kept for compatibility.
pub use self::store::Keyspace as Shelf;
/// An alias of [`RetentionBounds`], kept for compatibility.
pub use self::store::RetentionBounds as Kept;
