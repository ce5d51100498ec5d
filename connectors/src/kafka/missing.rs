//! Takes the place of the Kafka clients in a build without the feature `kafka`.
//!
//! [`Brokers`] has no values here, so asking for one fails with the cure, and no code that needs one can be reached.

use std::collections::BTreeMap;
use std::time::Duration;

use super::problem::KafkaProblem;

/// A Kafka cluster, which this build cannot reach.
#[derive(Debug, Clone, Copy)]
pub enum Brokers {}

impl Brokers {
    /// Fails, and names the feature to turn on.
    pub fn new(_servers: &str, _properties: BTreeMap<String, String>) -> Result<Self, KafkaProblem> {
        Err(KafkaProblem("this build has no Kafka; build it with --features kafka".into()))
    }
}

/// A producer, which this build cannot make.
pub enum Producer {}

#[expect(missing_docs, reason = "none of these can be called")]
impl Producer {
    pub fn connect(brokers: &Brokers, _topic: &str, _patience: Duration) -> Result<Self, KafkaProblem> {
        match *brokers {}
    }

    pub fn send(&self, _topic: &str, _value: &[u8]) -> Result<(), KafkaProblem> {
        match *self {}
    }

    pub fn flush(&self) -> Result<(), KafkaProblem> {
        match *self {}
    }
}
