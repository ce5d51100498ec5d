//! Works out the diff file that makes a server agree with outside files. They decide only what they speak of: the
//! types of event and the fields that occur in them.

mod events;
mod files;
mod totals;

pub use self::files::{Against, AgainstError, Differences, ReadingReport};
