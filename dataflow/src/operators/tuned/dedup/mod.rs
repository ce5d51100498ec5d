//! The tuned dedup operator and its state.

mod ids;
mod lookup;
mod memtable;
mod operator;
mod resend;
mod slots;
mod state;
mod winners;

pub(crate) use self::memtable::Memtable;
pub use self::operator::{Deduplicated, dedup};
pub use self::state::DedupState;
