//! Sinks, which keep a copy of the counts up to date in another system, called the target.
//!
//! Each sink is a thread that moves its target from the epoch recorded there to the latest epoch in one pass, called a
//! round. Rows carry absolute values, so writing one twice is harmless. Nothing queues up while a target is down,
//! because each round is computed from the counts themselves.

mod address;
#[cfg(feature = "databases")]
mod clickhouse;
mod grouping;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "kafka")]
mod kafka_log;
#[cfg(feature = "databases")]
mod mysql;
#[cfg(feature = "databases")]
mod postgres;
#[cfg(feature = "databases")]
mod redis;
#[cfg(feature = "databases")]
mod redis_nodes;
mod round;
mod runner;
#[cfg(feature = "databases")]
mod sql;
mod target;

pub use self::address::{Address, SinkSettings};
pub use self::runner::{Sink, SinkStatus};
pub use self::target::{Form, SinkError};
