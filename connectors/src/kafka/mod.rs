//! Kafka client code that the source and the sink share: cluster settings, a producer, topic metadata, and
//! the schema registry.

#[cfg(feature = "kafka")]
mod brokers;
#[cfg(not(feature = "kafka"))]
mod missing;
#[cfg(feature = "kafka")]
mod oidc;
#[cfg(feature = "kafka")]
mod probe;
mod problem;
#[cfg(feature = "kafka")]
mod producer;
#[cfg(feature = "kafka")]
mod registry;
#[cfg(feature = "kafka")]
mod survey;

#[cfg(feature = "kafka")]
pub use self::brokers::Brokers;
#[cfg(feature = "kafka")]
pub(crate) use self::brokers::{Context, PATIENCE, authenticate};
#[cfg(not(feature = "kafka"))]
pub use self::missing::{Brokers, Producer};
#[cfg(feature = "kafka")]
pub(crate) use self::probe::{Probe, leader_epoch};
pub use self::problem::KafkaProblem;
#[cfg(feature = "kafka")]
pub use self::producer::Producer;
#[cfg(feature = "kafka")]
pub(crate) use self::registry::{Lookup, Registry};
#[cfg(feature = "kafka")]
pub(crate) use self::survey::{Edge, Survey, describe, offsets, partitions};
