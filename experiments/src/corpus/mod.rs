//! The scenarios on which engines are scored through an adapter: a frozen corpus in three sizes, or a user's own log.
//! Their clicks have few fields, so that any engine can take them.

mod cases;
mod folder;
mod from_log;
mod view;

pub(crate) use self::cases::place_in_corpus;
pub use self::cases::{CORPUS_VERSION, Case, Size};
pub(crate) use self::folder::{Click, Manifest, checksum};
pub use self::from_log::LogScenario;
pub use self::view::ViewKind;
pub(crate) use self::view::{RULES, TOP_DEPTH};
