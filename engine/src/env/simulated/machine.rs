//! The controls of a simulated machine: running a process, setting faults, cutting the power and damaging files.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::disk::{Backup, Node};
use super::process::Process;
use super::random::Random;
use super::servers::{Servers, environment};
use super::world::{Ending, Faults, World};
use crate::env::current::replace;

/// A machine with an empty disk and an empty object store. Paths on its disk must be absolute.
#[derive(Clone)]
pub struct Machine(Arc<Mutex<World>>);

impl Machine {
    /// Creates a machine whose time starts at `time`, since 1970. The syncs at `skipped_sync`, which is one of
    /// [`Self::sync_sites`], do nothing.
    pub fn new(seed: u64, time: Duration, skipped_sync: Option<String>) -> Self {
        let (faults, disk, objects, in_flight, sync_sites, trace) = Default::default();
        let world = World {
            random: Random(seed),
            time,
            faults,
            disk,
            objects,
            in_flight,
            sync_sites,
            skipped_sync,
            trace,
        };
        Self(Arc::new(Mutex::new(world)))
    }

    /// Runs `main` as a process, in which the engine uses this machine. When `main` returns, any other threads are
    /// killed. Fails if the process ends sooner.
    pub fn run<T>(&self, main: impl FnOnce() -> T) -> Result<T, Ending> {
        self.run_servers(|_| main())
    }

    /// Works like [`Self::run`], for a `main` that starts several servers, each of which has faults of its own.
    pub fn run_servers<T>(&self, main: impl FnOnce(Servers) -> T) -> Result<T, Ending> {
        let (process, mut result) = (Process::new(Arc::clone(&self.0)), None);
        let real = replace(environment(&process));
        let ending = process.run(|| result = Some(main(Servers(process.clone()))));
        replace(real);
        result.ok_or_else(|| ending.unwrap_or(Ending::Killed))
    }

    /// Changes the faults in force.
    pub fn set_faults(&self, change: impl FnOnce(&mut Faults)) {
        change(&mut self.0.lock().faults);
    }

    /// Returns the true time in Unix milliseconds.
    pub fn now_ms(&self) -> i64 {
        self.0.lock().time.as_millis() as i64
    }

    /// Lets the process's other threads run for `time`. Call this only inside [`Self::run`].
    pub fn sleep(&self, time: Duration) {
        crate::env::clock::sleep(time);
    }

    /// Advances the time at once, as if the machine had been suspended.
    pub fn skip(&self, time: Duration) {
        self.0.lock().time += time;
    }

    /// Loses a random part of what was not synced. Call this only between processes.
    pub fn cut_power(&self) {
        let world = &mut *self.0.lock();
        world.record("power cut", "");
        world.disk.cut_power(&mut world.random);
    }

    /// Copies the disk.
    pub fn back_up(&self) -> Backup {
        self.0.lock().disk.back_up()
    }

    /// Returns whether a file with this extension holds bytes that a power cut could still take away.
    pub fn has_unsynced(&self, extension: &str) -> bool {
        let disk = &self.0.lock().disk;
        let mut files =
            disk.names.iter().filter(|(path, _)| path.extension().is_some_and(|it| it == extension));
        files.any(
            |(_, node)| matches!(node, Node::File(it) if disk.inodes[*it].cached != disk.inodes[*it].durable),
        )
    }

    /// Replaces the disk's contents with a backup.
    pub fn restore(&self, backup: &Backup) {
        let mut world = self.0.lock();
        world.record("restore", "");
        world.disk.restore(backup);
    }

    /// Returns the path and the size of every file and object. The path of a file starts with `/`.
    pub fn files(&self) -> Vec<(String, usize)> {
        let world = self.0.lock();
        let files = world.disk.names.iter().filter_map(|(path, node)| match node {
            Node::File(inode) => Some((path.display().to_string(), world.disk.inodes[*inode].cached.len())),
            Node::Folder => None,
        });
        files.chain(world.objects.iter().map(|(path, bytes)| (path.clone(), bytes.len()))).collect()
    }

    /// Flips one bit of one of [`Self::files`], runs `trial`, and then mends the file unless it has been written anew.
    pub fn with_flipped_bit<T>(&self, path: &str, bit: usize, trial: impl FnOnce() -> T) -> T {
        let (flip, mut damaged) = (
            |bytes: &mut Vec<u8>| bytes.get_mut(bit / 8).into_iter().for_each(|it| *it ^= 1 << (bit % 8)),
            Vec::new(),
        );
        self.edit(path, |bytes| {
            flip(bytes);
            damaged.clone_from(bytes);
        });
        let outcome = trial();
        self.edit(path, |bytes| _ = bytes.starts_with(&damaged).then(|| flip(bytes)));
        outcome
    }

    /// Changes a file's cached and durable contents, or an object.
    fn edit(&self, path: &str, change: impl FnMut(&mut Vec<u8>)) {
        let world = &mut *self.0.lock();
        world.record("edit", path);
        match world.disk.names.get(Path::new(path)) {
            Some(Node::File(inode)) => {
                let inode = &mut world.disk.inodes[*inode];
                [&mut inode.durable, &mut inode.cached].into_iter().for_each(change);
            }
            _ => world.objects.get_mut(path).into_iter().for_each(change),
        }
    }

    /// Returns the places in the source, as `file:line`, that have asked for a sync so far.
    pub fn sync_sites(&self) -> BTreeSet<String> {
        self.0.lock().sync_sites.clone()
    }

    /// Returns a hash of everything that has happened to the disk and the store, and of when it happened.
    pub fn trace(&self) -> u64 {
        self.0.lock().trace.finish()
    }
}
