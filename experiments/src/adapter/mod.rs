//! Scores any engine through an adapter, which is a program that speaks JSON lines on stdin and stdout.
//! `docs/adapters.md` specifies the protocol.

mod own;
mod process;
mod protocol;
mod task;
mod trial;

pub use self::own::run_adapter;
pub use self::process::{Adapter, AdapterError};
pub use self::task::Task;
pub use self::trial::{Trial, Verdict};
