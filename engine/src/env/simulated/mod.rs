//! A simulated machine for the real engine: a disk that loses what was not synced, a clock, and an object store.
//!
//! One seed decides every fault and the order in which the engine's threads run, so a run can be replayed exactly. Time
//! passes only while all threads wait, so a simulated minute takes a few milliseconds.

mod disk;
mod files;
mod machine;
mod objects;
mod process;
mod random;
mod servers;
mod world;

pub use self::disk::Backup;
pub use self::machine::Machine;
pub use self::servers::{Server, Servers};
pub use self::world::{Ending, Faults};
