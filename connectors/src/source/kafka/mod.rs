//! One topic of one cluster, as a source of events or of corrections.
//!
//! Where it has got to is logged in the epoch of the messages that this covers, and only that rules. So any
//! failure is met the same way: drop the consumer, and start another from what is logged.

#[cfg(feature = "kafka")]
mod corrections;
#[cfg(feature = "kafka")]
mod dead_letters;
#[cfg(feature = "kafka")]
mod run;
#[cfg(feature = "kafka")]
mod session;
mod topic;

pub use self::topic::{Gap, SourceStatus, Topic, TopicSource};
