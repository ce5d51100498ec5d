//! What a step found doubtful in its input, beside the [notes](Note) of its output.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Key, Note};

/// What one step found doubtful, in this process.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Findings {
    /// How many conflicts the step added. An id has one for each distinct combination of dimensions and price among
    /// its copies beyond the first, up to [`MAX_CONFLICTS`](crate::MAX_CONFLICTS).
    pub conflicts: u64,
    /// The ids that gained a conflict, each with the number that it has now.
    pub conflicting_ids: Vec<(Key, u32)>,
    /// The voided events that an assert brought back, each after the number of the assert's correction.
    pub revived: Vec<(u64, Key)>,
}

impl Findings {
    /// Adds the findings of another worker or process for the same step.
    pub fn merge(&mut self, other: Self) {
        self.conflicts += other.conflicts;
        self.conflicting_ids.extend(other.conflicting_ids);
        self.revived.extend(other.revived);
    }
}

/// An element of the collection that dedup produces beside its events.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Remark {
    Note(Note),
    /// An id, and how many conflicts it has.
    Conflicts(Key, u32),
    /// A correction's number, and the voided id that its assert brings back.
    Revived(u64, Key),
}

/// Sorts the changes that one step made to the remarks into notes and findings.
pub(crate) fn split(remarks: BTreeMap<Remark, i64>) -> (BTreeMap<Note, i64>, Findings) {
    let (mut notes, mut findings, mut conflicts) = (BTreeMap::new(), Findings::default(), 0);
    for (remark, diff) in remarks {
        match remark {
            Remark::Note(note) => _ = notes.insert(note, diff),
            Remark::Conflicts(key, count) => {
                conflicts += i64::from(count) * diff;
                findings.conflicting_ids.extend((diff > 0).then_some((key, count)));
            }
            Remark::Revived(number, key) => findings.revived.extend((diff > 0).then_some((number, key))),
        }
    }
    findings.conflicts = conflicts.try_into().expect("a conflict is never taken back");
    (notes, findings)
}
