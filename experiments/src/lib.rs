//! Workloads, correctness scenarios and benchmarks. Everything random follows from a seed.

pub mod bench;
mod scenario;
mod verify;
mod workload;

pub use scenario::Scenario;
pub use verify::{Failure, verify};
pub use workload::Workload;

type Random = rand::rngs::Xoshiro256PlusPlus;
