//! All that dedup knows about one id.

use super::conflict::Versions;
use super::correction::Ruling;
use super::record::OwnedRecord;

/// All that is known of an id.
#[derive(Default)]
pub(crate) struct IdState {
    pub(crate) winner: Option<OwnedRecord>,
    /// `Some` for good once a correction has named the id. Its event is then not always its winner, so
    /// this whole value is stored under the id, and prevails over any place.
    pub(crate) rulings: Option<Vec<Ruling>>,
    /// `Some` for good once the id's copies have conflicted. The value is then stored under the id too.
    pub(crate) versions: Option<Versions>,
}
