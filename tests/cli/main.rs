//! End-to-end tests that run the real binary. They form one test binary, to save the time of linking several.

mod adapters;
mod aggregate;
mod broker;
mod certificates;
mod clickhouse;
mod corrections;
mod dashboard;
mod databases;
mod doubtful;
mod experiments;
mod formats;
mod harness;
mod inspect;
mod layers;
mod logs;
mod model;
mod nginx;
mod rejects;
mod sealing;
mod serve;
mod tools;
mod topics;
mod validity;
