//! Stubs that replace the Kafka clients in a build without the `kafka` feature.
//!
//! [`Brokers`] is an empty enum here. Its constructor fails and names the feature, so code that needs a `Brokers` value
//! is unreachable.

use std::collections::BTreeMap;
use std::time::Duration;

use super::problem::KafkaProblem;

/// A stub for a Kafka cluster. It has no values, because this build has no Kafka support.
#[derive(Debug, Clone, Copy)]
pub enum Brokers {}

impl Brokers {
    /// Always fails, with a message that names the feature to enable.
    pub fn new(_servers: &str, _properties: BTreeMap<String, String>) -> Result<Self, KafkaProblem> {
        Err(KafkaProblem("this build has no Kafka; build it with --features kafka".into()))
    }

    /// Cannot be called, since there is no value to call it on.
    pub fn with_registry(self, _url: &str) -> Result<Self, KafkaProblem> {
        match self {}
    }
}

/// A stub for a Kafka producer. It has no values, because this build has no Kafka support.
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
