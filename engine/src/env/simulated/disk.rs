//! The contents of the simulated disk: what processes see, what is durable, and what a power cut makes of the rest.
//!
//! The model promises only what POSIX does. Each change that was not synced may survive or not, whatever happens to the
//! others, and a write may survive in part.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::random::Random;

/// The unit in which a torn write survives. It is far smaller than a real sector, so that small writes tear too.
const SECTOR_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Node {
    Folder,
    /// A file, by its index in [`Disk::inodes`].
    File(usize),
}

#[derive(Default)]
pub(super) struct Inode {
    /// The contents that a read gives.
    pub(super) cached: Vec<u8>,
    pub(super) durable: Vec<u8>,
    pub(super) unsynced: Vec<Change>,
}

pub(super) enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Change {
    fn apply(&self, contents: &mut Vec<u8>) {
        match self {
            Self::Resize(size) => contents.resize(*size, 0),
            Self::Write(offset, bytes) => {
                contents.resize(contents.len().max(offset + bytes.len()), 0);
                contents[*offset..][..bytes.len()].copy_from_slice(bytes);
            }
        }
    }
}

impl Inode {
    pub(super) fn change(&mut self, change: Change) {
        change.apply(&mut self.cached);
        self.unsynced.push(change);
    }

    pub(super) fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|change| change.apply(&mut self.durable));
    }

    fn cut_power(&mut self, random: &mut Random) {
        for change in self.unsynced.drain(..) {
            match (random.below(3), change) {
                (0, _) => {}
                (1, Change::Write(offset, bytes)) => {
                    let sectors = (offset..).step_by(SECTOR_BYTES).zip(bytes.chunks(SECTOR_BYTES));
                    for (offset, sector) in sectors.filter(|_| random.chance(0.7)) {
                        Change::Write(offset, sector.to_vec()).apply(&mut self.durable);
                    }
                }
                (_, change) => change.apply(&mut self.durable),
            }
        }
        self.cached.clone_from(&self.durable);
    }
}

/// Changes to the names of one folder that happen together or not at all. `None` removes a name.
type Renaming = Vec<(PathBuf, Option<Node>)>;

#[derive(Default)]
pub(super) struct Disk {
    pub(super) inodes: Vec<Inode>,
    /// The names that processes see. The root folder is implied.
    pub(super) names: BTreeMap<PathBuf, Node>,
    durable_names: BTreeMap<PathBuf, Node>,
    unsynced_names: Vec<Renaming>,
}

/// A copy of all files and folders of a simulated disk.
pub struct Backup(Vec<(PathBuf, Option<Vec<u8>>)>);

fn apply(renaming: &Renaming, names: &mut BTreeMap<PathBuf, Node>) {
    for (path, node) in renaming {
        match node {
            Some(node) => names.insert(path.clone(), *node),
            None => names.remove(path),
        };
    }
}

impl Disk {
    pub(super) fn is_folder(&self, path: &Path) -> bool {
        path.parent().is_none() || self.names.get(path) == Some(&Node::Folder)
    }

    pub(super) fn add_inode(&mut self) -> usize {
        self.inodes.push(Inode::default());
        self.inodes.len() - 1
    }

    pub(super) fn rename(&mut self, renaming: Renaming) {
        apply(&renaming, &mut self.names);
        self.unsynced_names.push(renaming);
    }

    pub(super) fn sync_folder(&mut self, folder: &Path) {
        let ours = self.unsynced_names.extract_if(.., |renaming| renaming[0].0.parent() == Some(folder));
        ours.for_each(|renaming| apply(&renaming, &mut self.durable_names));
    }

    pub(super) fn cut_power(&mut self, random: &mut Random) {
        let survivors = self.unsynced_names.drain(..).filter(|_| random.chance(0.5));
        survivors.for_each(|renaming| apply(&renaming, &mut self.durable_names));
        self.names.clear();
        // A folder sorts before its contents, so the contents of a lost folder are lost with it.
        for (path, node) in &self.durable_names {
            if path.parent().is_some_and(|parent| self.is_folder(parent)) {
                self.names.insert(path.clone(), *node);
            }
        }
        self.durable_names.clone_from(&self.names);
        self.inodes.iter_mut().for_each(|inode| inode.cut_power(random));
    }

    pub(super) fn back_up(&self) -> Backup {
        let contents =
            |node| if let Node::File(it) = node { Some(self.inodes[it].cached.clone()) } else { None };
        Backup(self.names.iter().map(|(path, node)| (path.clone(), contents(*node))).collect())
    }

    /// Replaces everything with durable copies of a backup's files.
    pub(super) fn restore(&mut self, backup: &Backup) {
        (self.names, self.unsynced_names) = Default::default();
        for (path, contents) in &backup.0 {
            let node = contents.clone().map_or(Node::Folder, |cached| {
                self.inodes.push(Inode { durable: cached.clone(), cached, unsynced: Vec::new() });
                Node::File(self.inodes.len() - 1)
            });
            self.names.insert(path.clone(), node);
        }
        self.durable_names.clone_from(&self.names);
    }
}
