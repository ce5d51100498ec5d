//! Benchmarks of the real binary. The machine is noisy, so each figure stands beside a peer's from the
//! same run, and the contestants take turns.

mod aggregate;
mod cluster;
mod history;
mod http;
mod kafka;
mod options;
mod process;
mod research;
mod run;
mod serve;
mod server;
mod validity;

pub use self::options::{Bench, BenchError};
