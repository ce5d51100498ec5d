//! Workloads, correctness scenarios and benchmarks. Everything random follows from a seed.

mod adapter;
mod auctions;
#[cfg(feature = "bench")]
pub mod bench;
mod corpus;
mod market;
mod random;
mod scenario;
mod score;
mod simulate;
mod state;
mod verify;
mod workload;

pub use self::adapter::{Adapter, AdapterError, Task, Trial, Verdict, run_adapter};
pub use self::auctions::write_auctions;
pub use self::corpus::{CORPUS_VERSION, Case, LogScenario, Size, ViewKind};
pub use self::market::Market;
pub use self::scenario::Scenario;
pub use self::score::{Score, ScoreError, score};
pub use self::simulate::{Simulated, simulate, simulate_failover};
pub use self::state::ErrorSpan;
pub use self::verify::{Failure, Wrong, verify};
pub use self::workload::Workload;
