//! Several processes as one engine.
//!
//! Process 0, the leader, has the log and the epochs, so nothing needs a vote. Each of the others, a member,
//! has a share of the state, and takes each step that the leader orders. Timely cannot lose a peer and go
//! on, so a cluster is either whole or broken for good: each process then starts again, as after a crash.

mod engine;
mod followers;
mod handshake;
mod member;
mod node;
mod rendezvous;
mod snapshot;
mod wire;

pub use self::engine::{Command, Engine};
pub(crate) use self::followers::Followers;
pub use self::member::follow;
pub use self::node::{Cluster, ClusterError, ClusterStatus, Peers};
pub(crate) use self::rendezvous::{Joined, common, lead};
pub use self::snapshot::{Snapshot, Totals, WORST_IDS, conflict_warning, sort_worst_first};
