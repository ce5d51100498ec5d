//! Kafka: topics as a source, and what all clients share.

mod brokers;
mod problem;
mod producer;
mod survey;

pub use self::brokers::Brokers;
pub(crate) use self::brokers::{Context, PATIENCE};
pub use self::problem::KafkaProblem;
pub use self::producer::Producer;
pub(crate) use self::survey::{Edge, Survey, offsets, partitions};
