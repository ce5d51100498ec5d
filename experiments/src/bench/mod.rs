//! Benchmarks of the real binary. Because machines are noisy, each benchmark also measures a baseline in the same run,
//! and repeated runs alternate between the programs.

mod aggregate;
mod broker;
mod catalog;
mod cluster;
mod history;
mod http;
mod kafka;
mod limits;
mod load;
mod options;
mod process;
mod research;
mod run;
mod serve;
mod server;
mod validity;

pub use self::broker::KafkaBroker;
pub use self::options::{Bench, BenchError};
