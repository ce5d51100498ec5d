//! Runs a plan on timely workers, one step at a time, and freezes its state for the store.

mod events;
mod frozen;
mod graph;
mod network;
mod step;
mod workers;

pub use self::events::EventSnapshot;
pub use self::frozen::Frozen;
pub use self::network::{ClusterNetwork, Link};
pub use self::step::{Input, Options, Output, Plan};
pub use self::workers::{Dataflow, DataflowError};
