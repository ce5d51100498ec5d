//! End-to-end tests that run the real binary. They form one test binary, to save the time of linking several.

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
