//! The two plans, each a short function that composes the operators into the whole computation.
//!
//! Both plans give the same output at every step, and `clicktally verify` checks them against a batch recount.

mod interface;
pub(crate) mod reference;
mod select;
pub(crate) mod tuned;

pub(crate) use self::interface::{Base, Products, Sources, State};
pub(crate) use self::select::{Events, select};
