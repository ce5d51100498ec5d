//! Chooses the checkpoint that all processes start from, and moves its state if it was written by other processes.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::node::Cluster;
use super::offer::Offer;
use super::parts::fetch;
use crate::env::FileError;
use crate::lsm::{Disk, Stamp, stage};

/// How the processes come to a common checkpoint.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Start {
    /// Each has its own part of this one.
    Resume(Stamp),
    Move(Move),
}

/// A checkpoint of which all parts are at hand, but not each with the process that needs it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Move {
    pub(crate) old: Stamp,
    /// For each old part, a process that has it.
    holders: Vec<usize>,
}

/// Chooses the latest of the leader's checkpoints that can be resumed, or else the latest that can be moved. `stamps` has
/// the parts in each process's own state, and `given` the other parts that the leader has.
pub(crate) fn choose(stamps: &[Vec<Stamp>], given: &[Stamp]) -> Option<Start> {
    let mut candidates = Vec::from_iter(stamps[0].iter().copied().filter(|stamp| stamp.process == 0));
    candidates.sort_by_key(|stamp| std::cmp::Reverse(stamp.epoch));
    let is_in_place = |first: &Stamp| {
        let part = |process| Stamp { process, processes: stamps.len(), ..*first };
        stamps.iter().enumerate().all(|(process, own)| own.contains(&part(process)))
    };
    let holder = |part: Stamp| {
        stamps.iter().position(|own| own.contains(&part)).or(given.contains(&part).then_some(0))
    };
    let movable = |&old: &Stamp| {
        let holders = (0..old.processes).map(|process| holder(Stamp { process, ..old }));
        Some(Start::Move(Move { old, holders: holders.collect::<Option<_>>()? }))
    };
    candidates
        .iter()
        .copied()
        .find(is_in_place)
        .map(Start::Resume)
        .or_else(|| candidates.iter().find_map(movable))
}

/// Returns the stamps of the parts in `folders`.
pub(crate) fn stamps_in(folders: &[PathBuf]) -> Result<Vec<Stamp>, FileError> {
    Ok(folders.iter().map(|folder| Disk::stamps(folder)).collect::<Result<Vec<_>, _>>()?.concat())
}

impl Move {
    /// Stages this process's part of the new checkpoint, which gets this `id`, in the folder `state`.
    pub(crate) fn stage(
        &self,
        id: u64,
        state: &Path,
        given: Vec<PathBuf>,
        cluster: Option<&Arc<Cluster>>,
    ) -> Result<Stamp, FileError> {
        let (process, processes) = cluster.map_or((0, 1), |it| (it.peers.process, it.peers.addresses.len()));
        let (new, given) = (Stamp { id, process, processes, ..self.old }, Offer::Folders(given));
        tracing::info!(
            epoch = new.epoch,
            from = self.old.processes,
            to = processes,
            "moving sealed state between processes"
        );
        let part = |stamp: Stamp| {
            let part = match (self.holders[stamp.process], cluster) {
                (holder, Some(cluster)) if holder != process => fetch(cluster, holder, stamp)?,
                _ => given.part(stamp)?,
            };
            part.ok_or_else(|| io::Error::other(format!("part {} of the checkpoint is gone", stamp.process)))
        };
        stage(state, self.old, new, part).map(|()| new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_counts_only_if_all_its_parts_are_at_hand() {
        let stamp = |id, process| Stamp { epoch: id * 10, id, process, processes: 2 };
        let leader = vec![stamp(1, 0), stamp(2, 0)];
        let with = |others: &[&[Stamp]], given: &[Stamp]| {
            choose(
                &Vec::from_iter([leader.clone()].into_iter().chain(others.iter().map(|it| it.to_vec()))),
                given,
            )
        };
        let moved =
            |id, holders: [usize; 2]| Some(Start::Move(Move { old: stamp(id, 0), holders: holders.into() }));
        assert_eq!(with(&[&[stamp(2, 1), stamp(1, 1)]], &[]), Some(Start::Resume(stamp(2, 0))));
        assert_eq!(with(&[&[stamp(1, 1)]], &[]), Some(Start::Resume(stamp(1, 0))));
        let other_history = Stamp { id: 9, ..stamp(2, 1) };
        for follower in [&[][..], &leader, &[other_history]] {
            assert_eq!(with(&[follower], &[]), None);
        }
        assert_eq!(with(&[], &[]), None);
        assert_eq!(with(&[], &[stamp(1, 1)]), moved(1, [0, 0]));
        assert_eq!(with(&[&[], &[stamp(1, 1), stamp(2, 1)]], &[]), moved(2, [0, 2]));
    }
}
