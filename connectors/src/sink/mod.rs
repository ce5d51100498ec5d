//! Keeps another system's copy of the counts right.
//!
//! Each sink is a thread that moves its target from the epoch that the target has recorded to the latest, in
//! one round. Rows carry absolute metrics, so writing one again does no harm; and nothing queues up for a
//! target that is away, since a round is worked out from the counts themselves.

mod address;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "databases")]
mod mysql;
#[cfg(feature = "databases")]
mod postgres;
#[cfg(feature = "databases")]
mod redis;
mod round;
mod runner;
#[cfg(feature = "databases")]
mod sql;
mod target;

pub use self::address::{Address, SinkSettings};
pub use self::runner::{Sink, SinkStatus};
pub use self::target::{Form, SinkError};
