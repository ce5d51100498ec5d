//! The state that deduplication keeps for one id, in the form that is sealed to the store and read back.

use super::conflict::Versions;
use super::correction::Ruling;
use super::record::OwnedRecord;

/// An id's winning copy, the corrections on it and its conflicting versions.
#[derive(Default)]
pub(crate) struct IdState {
    /// The copy that wins deduplication, before corrections. It is `None` if no copy has arrived.
    pub(crate) winner: Option<OwnedRecord>,
    /// The actions in force on the id. This stays `Some` forever once a correction has named the id. The event that
    /// counts may then differ from the winner, so the whole `IdState` is stored under the id, and takes precedence over
    /// any `Place` (a pointer to a stored event).
    pub(crate) rulings: Option<Vec<Ruling>>,
    /// The distinct versions among the id's copies. This stays `Some` forever once the copies have conflicted, and the
    /// whole `IdState` is then stored under the id, as it is with `rulings`.
    pub(crate) versions: Option<Versions>,
}
