//! The error of everything that talks to Kafka.

/// Something that Kafka refused or did not answer. It never holds a secret.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct KafkaProblem(pub(crate) String);
