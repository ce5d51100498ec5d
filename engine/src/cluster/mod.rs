//! Runs one engine across several processes.
//!
//! Process 0, the leader, owns the log and numbers the epochs, so no consensus is needed. Every other process is a
//! follower, which holds a shard of the state and runs each step that the leader sends. Timely cannot survive the loss
//! of a peer, so any failure breaks the cluster for good, and every process restarts as after a crash.

mod checks;
mod command;
mod engine;
mod events;
mod follow;
mod followers;
mod handshake;
mod node;
mod notes;
mod offer;
mod parts;
mod rendezvous;
mod snapshot;
mod start;
mod steps;
mod wire;

pub use self::checks::{AdsWithoutRows, ads_without_rows, check_currency};
pub use self::command::Command;
pub use self::engine::Engine;
pub(crate) use self::events::ClusterEvents;
pub use self::follow::follow;
pub(crate) use self::followers::Followers;
pub use self::node::{Cluster, ClusterError, ClusterStatus, Peers};
pub(crate) use self::notes::sealed_notes;
pub(crate) use self::parts::{SealedState, delete_given_parts, given_parts};
pub(crate) use self::rendezvous::{Gathering, Joined};
pub use self::snapshot::{Snapshot, Totals, WORST_IDS, conflict_warning, sort_worst_first};
pub(crate) use self::start::{Start, choose, stamps_in};
