//! The sources that a server pulls its input from: a watched folder, and Kafka topics.

mod batch;
mod kafka;
mod watch;

pub use self::kafka::{Gap, SourceStatus, Topic, TopicSource};
pub use self::watch::Watcher;
