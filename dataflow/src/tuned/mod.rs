//! The reference plan with faster operators in place of the stock ones. Diffs still go in and come out,
//! and the counts are still an arrangement.
//!
//! ```text
//! events ──┐ by id                          by ad
//! rulings ─┴───────→ distinct → combine ─┬────────→ counts → top
//!                          adjustments ──┘
//! ```

mod combine;
mod distinct;
mod ids;
mod standings;
mod top;
mod winners;

use std::cell::RefCell;
use std::rc::Rc;

use crate::arrangement::arrange;
use crate::graph::{Products, Sources};
use crate::tally::Grouper;
use crate::{Options, Store};

pub(crate) fn build<'scope>(
    sources: Sources<'scope>,
    options: &Options,
    store: Box<dyn Store>,
) -> Products<'scope> {
    let ids = Rc::new(RefCell::new(ids::Ids::new(store)));
    let (changes, notes) = distinct::distinct(sources.events, sources.rulings, Rc::clone(&ids));
    let tallies = combine::combine(changes, Grouper::new(&options.dimensions));
    let counts = arrange(tallies.concat(sources.adjustments));
    let rankings = options.rankings.iter().cloned();
    let leaders = rankings.map(|ranking| top::top(counts.clone(), sources.clock.clone(), ranking)).collect();
    Products { counts, leaders, notes, state: ids }
}
