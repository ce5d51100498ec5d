//! End to end, through the real binary. One test binary, because each one has to be linked.

mod aggregate;
mod broker;
mod corrections;
mod dashboard;
mod databases;
mod doubtful;
mod experiments;
mod formats;
mod harness;
mod layers;
mod rejects;
mod serve;
mod tools;
mod topics;
mod validity;
