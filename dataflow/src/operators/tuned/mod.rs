//! Dedup, validity, count and top-k, written directly on timely for speed. They produce the same collections as the
//! stock [operators](crate::operators) at every timestamp.
//!
//! Events travel [packed](super::Packed), and each operator has its own state, which the runtime can freeze and write
//! to disk. In exchange, only one timestamp may be in flight: feed one, and step the worker until a probe on every
//! output has passed it, before you feed the next. An operator that sees two at once panics rather than miscount.
//!
//! ```text
//! copies ──┐ by id       ┌─────── unchecked ───────┐          by ad
//! rulings ─┴─────→ dedup ┴─ checked ─→ validity ───┴→ count ────────→ arrange → top_k
//!                              by ad
//! ```
//!
//! ```
//! # use clicktally_dataflow::{differential_dataflow, timely};
//! use clicktally_dataflow::operators::tuned::{Shared, count, dedup, top_k, validity};
//! use clicktally_dataflow::operators::arrange;
//! use clicktally_dataflow::{Dimension, Event, Filter, Id, Key, Labels, Policy, Query, Ranking};
//! use clicktally_dataflow::{Records, Revision, Rules, Ruling, Window};
//! use differential_dataflow::AsCollection;
//! use timely::dataflow::ProbeHandle;
//! use timely::dataflow::operators::ToStream;
//!
//! let mut copies = Records::default();
//! for (id, ts_ms) in [("c1", 1000), ("c1", 1000), ("c2", 3000)] {
//!     copies.push(&Event { user_id: "ann", ..Event::click(Id::Text(id), "shoes", ts_ms) })?;
//! }
//! let counts = timely::execute_directly(move |worker| {
//!     let probe = ProbeHandle::new();
//!     let mut reader = worker.dataflow(|scope| {
//!         let revisions = [Revision::from(Policy::from(Rules::ALL))].to_stream(scope);
//!         let (copies, rulings) = ([copies].to_stream(scope), Vec::<((Key, Ruling), _, _)>::new().to_stream(scope));
//!         let events = dedup(copies.as_collection(), rulings.as_collection(), revisions.clone(), &Shared::default());
//!         let verdicts = validity(events.checked, revisions, &Shared::default()).concat(events.unchecked);
//!         let counts = arrange(count(verdicts, &[Dimension::AdId]));
//!
//!         let ranking = Ranking { window: Window::Last(5), filter: Filter::default(), depth: 1 };
//!         top_k(counts.clone(), [(3, 0, 1)].to_stream(scope).as_collection(), ranking, &Shared::default())
//!             .assert_eq([(vec![(Labels::new(["shoes"]), 2)], 0, 1)].to_stream(scope).as_collection());
//!         counts.reader(&probe)
//!     });
//!     worker.step_while(|| probe.less_equal(&0));
//!     reader.read(0)
//! });
//! let total = counts.table(&Query::default(), 1)?.rows().next().unwrap().metrics;
//! assert_eq!((total.clicks, total.invalid_clicks), (2, 1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cold;
mod count;
mod dedup;
mod paged;
mod route;
mod shared;
mod top_k;
mod top_k_index;
mod validity;

pub use self::count::count;
pub(crate) use self::dedup::Memtable;
pub use self::dedup::{DedupState, Deduplicated, dedup};
pub use self::paged::PagedChanges;
pub use self::shared::Shared;
pub use self::top_k::{TopKState, top_k};
pub(crate) use self::validity::{Cell, Cells};
pub use self::validity::{ValidityState, validity};
