//! The error type of all Kafka operations.

/// A Kafka operation that was refused or not answered. The message never contains a secret.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct KafkaProblem(pub(crate) String);
