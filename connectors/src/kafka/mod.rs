//! Kafka client code that the source and the sink share: cluster settings, a producer, and topic metadata.

#[cfg(feature = "kafka")]
mod brokers;
#[cfg(not(feature = "kafka"))]
mod missing;
mod problem;
#[cfg(feature = "kafka")]
mod producer;
#[cfg(feature = "kafka")]
mod survey;

#[cfg(feature = "kafka")]
pub use self::brokers::Brokers;
#[cfg(feature = "kafka")]
pub(crate) use self::brokers::{Context, PATIENCE};
#[cfg(not(feature = "kafka"))]
pub use self::missing::{Brokers, Producer};
pub use self::problem::KafkaProblem;
#[cfg(feature = "kafka")]
pub use self::producer::Producer;
#[cfg(feature = "kafka")]
pub(crate) use self::survey::{Edge, Survey, offsets, partitions};
