//! A simulated process's calls to the disk, with the faults that they meet.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::MutexGuard;

use super::disk::{Change, Node};
use super::process::Process;
use super::world::World;
use crate::env::interfaces::{FileSystem, Mode, OpenFile, SyncSite};

/// The longest time that a sync takes. Other threads run meanwhile.
const SYNC_TIME: Duration = Duration::from_millis(4);

struct File {
    process: Process,
    inode: usize,
    name: String,
}

impl Process {
    /// Starts a change to the disk, which may fail before it has any effect.
    fn begin_write(&self, what: &str, name: &str) -> io::Result<MutexGuard<'_, World>> {
        let mut world = self.begin_change()?;
        world.record(what, name);
        let probability = world.faults.write_fails;
        if world.random.chance(probability) {
            Err(io::Error::other("simulated failure of a write"))
        } else {
            Ok(world)
        }
    }

    /// Waits as long as a sync takes, and then calls `finish` with whether it succeeds, unless it is left out.
    fn sync(&self, name: &str, site: SyncSite, finish: impl FnOnce(&mut World, bool)) -> io::Result<()> {
        self.take_time(SYNC_TIME, SYNC_TIME);
        let (mut world, site) = (self.begin_change()?, format!("{}:{}", site.file(), site.line()));
        world.record("sync", name);
        let probability = world.faults.sync_fails;
        let succeeds = !world.random.chance(probability);
        if world.skipped_sync.as_ref() != Some(&site) {
            finish(&mut world, succeeds);
        }
        world.sync_sites.insert(site);
        if succeeds { Ok(()) } else { Err(io::Error::other("simulated failure of a sync")) }
    }

    fn node(&self, path: &Path) -> io::Result<Node> {
        self.world.lock().disk.names.get(path).copied().ok_or(ErrorKind::NotFound.into())
    }

    /// Gives a name to a new file or folder.
    fn create(&self, path: &Path, node: impl FnOnce(&mut World) -> Node) -> io::Result<()> {
        let mut world = self.begin_write("create", &path.to_string_lossy())?;
        if !path.parent().is_some_and(|parent| world.disk.is_folder(parent)) {
            return Err(ErrorKind::NotFound.into());
        } else if world.faults.room_bytes == Some(0) {
            return Err(ErrorKind::StorageFull.into());
        }
        let node = node(&mut world);
        world.disk.rename(vec![(path.to_owned(), Some(node))]);
        Ok(())
    }
}

impl FileSystem for Process {
    fn open(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn OpenFile>> {
        if mode != Mode::Read && self.node(path).is_err() {
            self.create(path, |world| Node::File(world.disk.add_inode()))?;
        }
        let Node::File(inode) = self.node(path)? else { return Err(ErrorKind::IsADirectory.into()) };
        let file = File { process: self.clone(), inode, name: path.display().to_string() };
        if mode == Mode::Replace && file.size()? > 0 {
            file.set_size(0)?;
        }
        Ok(Box::new(file))
    }

    fn temporary(&self, _: &Path) -> io::Result<Box<dyn OpenFile>> {
        let inode = self.begin_write("create", "")?.disk.add_inode();
        Ok(Box::new(File { process: self.clone(), inode, name: String::new() }))
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        self.node(folder)?;
        Ok(self
            .world
            .lock()
            .disk
            .names
            .keys()
            .filter(|path| path.parent() == Some(folder))
            .cloned()
            .collect())
    }

    fn size(&self, path: &Path) -> io::Result<u64> {
        match path.parent().map_or(Ok(Node::Folder), |_| self.node(path))? {
            Node::File(inode) => Ok(self.world.lock().disk.inodes[inode].cached.len() as u64),
            Node::Folder => Ok(0),
        }
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let renaming = vec![(from.to_owned(), None), (to.to_owned(), Some(self.node(from)?))];
        self.begin_write("rename", &to.to_string_lossy()).map(|mut world| world.disk.rename(renaming))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let size = FileSystem::size(self, path)? as usize;
        let mut world = self.begin_write("remove", &path.to_string_lossy())?;
        world.disk.rename(vec![(path.to_owned(), None)]);
        world.faults.room_bytes.iter_mut().for_each(|room| *room += size);
        Ok(())
    }

    fn create_folder(&self, folder: &Path) -> io::Result<()> {
        if self.node(folder).is_ok() { Ok(()) } else { self.create(folder, |_| Node::Folder) }
    }

    fn sync_folder(&self, folder: &Path, site: SyncSite) -> io::Result<()> {
        let folder =
            if folder.ends_with("..") { folder.ancestors().nth(2).unwrap_or(folder) } else { folder };
        self.sync(&folder.to_string_lossy(), site, |world, succeeds| {
            if succeeds {
                world.disk.sync_folder(folder);
            }
        })
    }
}

impl OpenFile for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let world = self.process.world.lock();
        io::Read::read(
            &mut world.disk.inodes[self.inode].cached.get(offset as usize..).unwrap_or_default(),
            buffer,
        )
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (mut world, offset) = (self.process.begin_write("write", &self.name)?, offset as usize);
        let World { disk, faults, .. } = &mut *world;
        let inode = &mut disk.inodes[self.inode];
        let growth = (offset + bytes.len()).saturating_sub(inode.cached.len());
        let lacking = faults.room_bytes.map_or(0, |room| growth.saturating_sub(room));
        faults.room_bytes.iter_mut().for_each(|room| *room -= growth - lacking);
        inode.change(Change::Write(offset, bytes[..bytes.len().saturating_sub(lacking)].to_vec()));
        if lacking == 0 { Ok(()) } else { Err(ErrorKind::StorageFull.into()) }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.process.world.lock().disk.inodes[self.inode].cached.len() as u64)
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        let freed = self.size()?.saturating_sub(size) as usize;
        let mut world = self.process.begin_write("truncate", &self.name)?;
        world.disk.inodes[self.inode].change(Change::Resize(size as usize));
        world.faults.room_bytes.iter_mut().for_each(|room| *room += freed);
        Ok(())
    }

    fn sync(&self, site: SyncSite) -> io::Result<()> {
        self.process.sync(&self.name, site, |world, succeeds| {
            let inode = &mut world.disk.inodes[self.inode];
            inode.unsynced.retain(|change| succeeds || matches!(change, Change::Resize(_)));
            if succeeds {
                inode.sync();
            }
        })
    }

    fn try_lock(&self) -> io::Result<bool> {
        Ok(true)
    }

    fn identity(&self) -> io::Result<String> {
        Ok(self.inode.to_string())
    }
}
