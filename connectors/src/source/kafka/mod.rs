//! Reads one Kafka topic as a source of events or of corrections, exactly once.
//!
//! Offsets are logged in the same epoch as the messages that they cover, and only the logged offsets are authoritative.
//! So every failure is handled alike: drop the consumer, and start a new one from the logged offsets.

#[cfg(feature = "kafka")]
mod corrections;
#[cfg(feature = "kafka")]
mod dead_letters;
#[cfg(feature = "kafka")]
mod framed;
#[cfg(feature = "kafka")]
mod gaps;
#[cfg(feature = "kafka")]
mod run;
#[cfg(feature = "kafka")]
mod session;
#[cfg(feature = "kafka")]
mod surveys;
mod topic;

pub use self::topic::{Gap, SourceStatus, Topic, TopicSource};
