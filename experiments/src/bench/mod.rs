//! Benchmarks of the real binary. Because machines are noisy, each benchmark also measures a baseline in the same run,
//! and repeated runs alternate between the programs.

mod aggregate;
mod avro;
mod broker;
mod catalog;
mod cluster;
mod duckdb;
mod farms;
mod formats;
mod history;
mod http;
mod kafka;
mod kafka_streams;
mod limits;
mod links;
mod load;
mod model;
mod options;
mod process;
mod research;
mod resize;
mod run;
mod scorecard;
mod serve;
mod server;
mod shared_log;
mod stages;
mod validity;

pub use self::broker::KafkaBroker;
pub use self::options::{Bench, BenchError};
pub use self::scorecard::Scorecard;
