//! The write-ahead log (WAL): one checksummed frame per epoch, in segment files. `docs/storage.md` has the format.
//!
//! Each frame is synced before the next is written, so a crash can tear only the last frame of the last segment.
//! Opening the log truncates such a frame, and fails on damage anywhere else.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::env::fs::{self, File, Mode};
use crate::env::{FileError, Format, PREAMBLE_BYTES, create_folder, numbered, write_whole};
use crate::format::frame::{self, Frame, HEADER_BYTES};
use crate::format::{Entry, Item};

const FORMAT: Format = Format {
    name: "log",
    magic: b"clicktally-L",
    version: 3,
    cure: "restore the data folder from a backup; or move its archive out of it, if it is inside, and make a new folder with `clicktally rebuild --archive ARCHIVE --data-dir NEW`",
};

pub(crate) enum AppendError {
    /// The entry was not written, for example because the disk is full. The log is intact, so the caller may retry.
    Refused(io::Error),
    /// The contents of the log on disk are unknown: after a failed fsync, the kernel may have dropped the dirty pages.
    Fatal(io::Error),
}

pub(crate) struct Log {
    folder: PathBuf,
    /// The open segment and its length in bytes. If this is `None`, the next append starts a new segment.
    segment: Option<(File, u64)>,
    /// The length at which a segment is closed.
    segment_bytes: u64,
    /// The epochs in the last segment. The end of the range is the next epoch to be appended.
    epochs: Range<u64>,
    /// The size of the last frame that the disk refused.
    refused_bytes: usize,
}

impl Log {
    /// Opens or creates the log, passes each entry later than epoch `after` to `replay`, and truncates a torn tail.
    pub(crate) fn open<E: From<FileError>>(
        folder: &Path,
        after: u64,
        segment_bytes: u64,
        mut replay: impl FnMut(Entry) -> Result<(), E>,
    ) -> Result<Self, E> {
        create_folder(folder)?;
        let all = segments(folder)?;
        let needed = &all[all.partition_point(|(first, _)| *first <= after + 1).saturating_sub(1)..];
        let first = needed.first().map_or(1, |(first, _)| (after + 1).min(*first));
        let (mut segment, mut epochs) = (None, first..first);
        for (first, path) in needed {
            if *first != epochs.end {
                return Err(FORMAT
                    .corrupt(path, 0, format!("epoch {first} stands where {} should", epochs.end))
                    .into());
            }
            epochs.start = *first;
            let file = File::open(path, Mode::Update).map_err(FileError::at(path))?;
            // The last entry is replayed only once it is durable, or a checkpoint could outlive it in a power cut.
            let mut held = None;
            let Contents { last_frame, is_torn } = read_segment(&file, path, *first..u64::MAX, |entry| {
                epochs.end += 1;
                if entry.epoch > after { held.replace(entry).map_or(Ok(()), &mut replay) } else { Ok(()) }
            })?;
            if Some(path) == needed.last().map(|(_, last)| last) {
                settle(&file, path, &last_frame, is_torn).map_err(FileError::at(path))?;
            } else if is_torn {
                return Err(FORMAT.corrupt(path, last_frame.end, MISMATCH).into());
            }
            held.map_or(Ok(()), &mut replay)?;
            // Never append to a segment of an older version, because its preamble would misdescribe the new entries.
            let version = FORMAT.check(file.reader(0), path)?;
            segment = (version == FORMAT.version).then_some((file, last_frame.end));
        }
        // The process before may have been killed after it created the last segment, and before it synced the name.
        fs::sync_folder(folder).map_err(FileError::at(folder))?;
        Ok(Self { folder: folder.to_owned(), segment, segment_bytes, epochs, refused_bytes: 0 })
    }

    /// Returns the last epoch that was logged, or 0 if there is none.
    pub(crate) fn last_epoch(&self) -> u64 {
        self.epochs.end - 1
    }

    /// Returns the first epoch of the open segment.
    pub(crate) fn open_from(&self) -> u64 {
        self.epochs.start
    }

    /// Appends an entry, and returns once it is durable.
    pub(crate) fn append(&mut self, entry: &Entry) -> Result<(), AppendError> {
        self.append_frame(&frame_of(entry).map_err(AppendError::Refused)?)
    }

    /// Appends an entry of the shared log, with its frame. An erasure starts a segment, so that all before it can go.
    pub(crate) fn append_shared(&mut self, entry: &Entry, frame: &[u8]) -> Result<(), AppendError> {
        if entry.items.iter().any(|item| matches!(item, Item::Erase(_))) {
            self.roll()?;
        }
        self.append_frame(frame)
    }

    fn append_frame(&mut self, frame: &[u8]) -> Result<(), AppendError> {
        let (file, length) = self.write(frame)?;
        file.sync().map_err(AppendError::Fatal)?;
        *length += frame.len() as u64;
        self.epochs.end += 1;
        Ok(())
    }

    /// Checks that the disk has room again for the last entry that it refused, and leaves the log as it was.
    pub(crate) fn probe(&mut self) -> Result<(), AppendError> {
        // After a crash, zeros are cut off like any torn write.
        let (file, length) = self.write(&vec![0; self.refused_bytes])?;
        truncate(file, *length).map_err(AppendError::Fatal)
    }

    /// Starts a new segment, which closes the last one. Does nothing if the open segment is still empty.
    pub(crate) fn roll(&mut self) -> Result<(), AppendError> {
        if self.segment.is_none() || !self.epochs.is_empty() {
            let path = self.folder.join(format!("{:020}.log", self.epochs.end));
            let file = write_whole(&path, &FORMAT.preamble()).map_err(AppendError::Refused)?;
            fs::sync_folder(&self.folder).map_err(AppendError::Fatal)?;
            (self.segment, self.epochs.start) = (Some((file, PREAMBLE_BYTES)), self.epochs.end);
        }
        Ok(())
    }

    /// Deletes every segment and restarts the log with `entry`. The archive must already hold that entry and all
    /// earlier ones.
    pub(crate) fn restart_at(&mut self, entry: &Entry) -> Result<(), FileError> {
        segments(&self.folder)?.iter().try_for_each(|(_, it)| delete(it).map_err(FileError::at(it)))?;
        (self.segment, self.epochs) = (None, entry.epoch..entry.epoch);
        let appended = self.append(entry).and_then(|()| self.roll());
        appended
            .map_err(|(AppendError::Refused(it) | AppendError::Fatal(it))| FileError::at(&self.folder)(it))
    }

    /// Writes `bytes` after the last entry, and returns the segment with its length before them. If the write fails,
    /// truncates the segment to that length.
    fn write(&mut self, bytes: &[u8]) -> Result<&mut (File, u64), AppendError> {
        if self.segment.as_ref().is_none_or(|(_, length)| *length >= self.segment_bytes) {
            self.roll()?;
        }
        let segment = self.segment.as_mut().expect("a roll opens a segment");
        if let Err(error) = segment.0.write_at(bytes, segment.1) {
            self.refused_bytes = bytes.len();
            truncate(&segment.0, segment.1).map_err(AppendError::Fatal)?;
            return Err(AppendError::Refused(error));
        }
        Ok(segment)
    }
}

pub(crate) fn frame_of(entry: &Entry) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; HEADER_BYTES];
    entry.encode(&mut frame);
    frame::write_header(&mut frame).map(|()| frame)
}

/// Truncates a segment durably. Otherwise the bytes could come back once the segment is closed, as damage.
fn truncate(file: &File, length: u64) -> io::Result<()> {
    file.set_size(length)?;
    file.sync()
}

/// Deletes the oldest segment. Each deletion is made durable before the next, so that a crash leaves no gap in the log.
pub(crate) fn delete(path: &Path) -> io::Result<()> {
    fs::remove(path)?;
    fs::sync_folder(path.parent().unwrap_or(path))
}

const MISMATCH: &str = "a checksum does not match";

/// Returns the first epoch and the path of each segment, oldest first. All but the last are closed.
pub(crate) fn segments(folder: &Path) -> Result<Vec<(u64, PathBuf)>, FileError> {
    numbered(folder, "log")
}

/// Reads all entries of a segment that is not being written. `first` is the segment's first epoch.
pub(crate) fn entries(first: u64, path: &Path) -> Result<Vec<Entry>, FileError> {
    let (file, mut entries) = (File::open(path, Mode::Read).map_err(FileError::at(path))?, Vec::new());
    let keep = |entry| {
        entries.push(entry);
        Ok::<(), FileError>(())
    };
    match read_segment(&file, path, first..u64::MAX, keep)? {
        Contents { last_frame, is_torn: true } => Err(FORMAT.corrupt(path, last_frame.end, MISMATCH)),
        _ => Ok(entries),
    }
}

/// Visits the entries of `epochs`, which must start the segment and be synced. Later entries may be appended to the
/// segment meanwhile.
pub(crate) fn visit<E: From<FileError>>(
    epochs: &Range<u64>,
    path: &Path,
    mut visit: impl FnMut(Entry) -> Result<(), E>,
) -> Result<(), E> {
    if epochs.is_empty() {
        return Ok(());
    }
    let (file, mut next) = (File::open(path, Mode::Read).map_err(FileError::at(path))?, epochs.start);
    let Contents { last_frame, .. } = read_segment(&file, path, epochs.clone(), |entry| {
        next += 1;
        visit(entry)
    })?;
    if next == epochs.end { Ok(()) } else { Err(FORMAT.corrupt(path, last_frame.end, MISMATCH).into()) }
}

/// Returns how many bytes of a segment hold `epochs`, which must start the segment and be synced.
pub(crate) fn length_of(epochs: Range<u64>, path: &Path) -> Result<u64, FileError> {
    let file = File::open(path, Mode::Read).map_err(FileError::at(path))?;
    Ok(read_segment(&file, path, epochs, |_| Ok::<(), FileError>(()))?.last_frame.end)
}

/// Verifies every entry of a segment, and returns the epoch after its last. `expected` is the epoch that the segment
/// should start with, if that is known. Only the last segment may end in a torn write.
pub(crate) fn verify(
    first: u64,
    path: &Path,
    expected: Option<u64>,
    is_last: bool,
) -> Result<u64, FileError> {
    if let Some(expected) = expected.filter(|expected| *expected != first) {
        return Err(FORMAT.corrupt(path, 0, format!("epoch {first} stands where {expected} should")));
    }
    let (file, mut next) = (File::open(path, Mode::Read).map_err(FileError::at(path))?, first);
    let count = |_| {
        next += 1;
        Ok::<(), FileError>(())
    };
    match read_segment(&file, path, first..u64::MAX, count)? {
        Contents { last_frame, is_torn: true } if !is_last => {
            Err(FORMAT.corrupt(path, last_frame.end, MISMATCH))
        }
        _ => Ok(next),
    }
}

/// Where the intact part of a segment ends.
struct Contents {
    /// The bytes of the last intact frame that was read. The range is empty if there was none.
    last_frame: Range<u64>,
    /// Whether a torn frame follows that one.
    is_torn: bool,
}

/// Visits a segment's entries for a range of epochs that starts with the segment's first.
fn read_segment<E: From<FileError>>(
    file: &File,
    path: &Path,
    Range { start: mut epoch, end }: Range<u64>,
    mut visit: impl FnMut(Entry) -> Result<(), E>,
) -> Result<Contents, E> {
    let (mut reader, mut payload) = (BufReader::with_capacity(1 << 16, file.reader(0)), Vec::new());
    let mut last_frame = PREAMBLE_BYTES..PREAMBLE_BYTES;
    FORMAT.check(&mut reader, path)?;
    while epoch < end {
        let offset = last_frame.end;
        let corrupt = |what: String| FORMAT.corrupt(path, offset, what);
        match frame::read(&mut reader, &mut payload).map_err(FileError::at(path))? {
            Frame::Whole if payload.is_empty() => {}
            Frame::Whole => {
                let entry = Entry::decode(&payload)
                    .map_err(|error| corrupt(format!("an entry that this release cannot read ({error})")))?;
                if entry.epoch != epoch {
                    return Err(corrupt(format!("epoch {} stands where {epoch} should", entry.epoch)).into());
                }
                epoch += 1;
                visit(entry)?;
            }
            Frame::End => break,
            Frame::Torn => return Ok(Contents { last_frame, is_torn: true }),
            Frame::Damaged => return Err(corrupt(MISMATCH.into()).into()),
        }
        last_frame = offset..offset + (HEADER_BYTES + payload.len()) as u64;
    }
    Ok(Contents { last_frame, is_torn: false })
}

/// Makes the last segment durable as it was read. Any torn bytes are cut off, and kept in a `.torn` file if the disk has
/// room.
fn settle(file: &File, path: &Path, last_frame: &Range<u64>, is_torn: bool) -> io::Result<()> {
    let mut bytes = Vec::new();
    file.reader(last_frame.start).read_to_end(&mut bytes)?;
    let ((frame, torn), offset) =
        (bytes.split_at((last_frame.end - last_frame.start) as usize), last_frame.end);
    if is_torn {
        let copy = File::open(&path.with_extension(format!("{offset}.torn")), Mode::Replace);
        let (bytes, is_kept) = (torn.len(), copy.and_then(|copy| copy.write_at(torn, 0)).is_ok());
        tracing::warn!(file = %path.display(), offset, bytes, is_kept, "cut off a torn write at the end of the log");
        file.set_size(offset)?;
    }
    // If the last frame's sync failed, the frame is still readable from the cache, but no later sync would save it. A
    // copy-on-write file system that is full cannot write it again, and the server must start all the same.
    match file.write_at(frame, last_frame.start) {
        Err(error) if error.kind() != io::ErrorKind::StorageFull => Err(error),
        _ => file.sync(),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::env::simulated::Machine;
    use crate::format::Times;

    const SEGMENT_BYTES: u64 = 1 << 20;

    fn entry(epoch: u64) -> Entry {
        Entry {
            epoch,
            arrival_ms: 7,
            times: Times::default(),
            items: vec![Item::Revert { id: format!("fix-{epoch}") }],
        }
    }

    fn open(folder: &Path) -> Result<(Log, Vec<Entry>), FileError> {
        let mut entries = Vec::new();
        let log = Log::open::<FileError>(folder, 0, SEGMENT_BYTES, |entry| {
            entries.push(entry);
            Ok(())
        });
        Ok((log?, entries))
    }

    /// Writes a log of three epochs. Returns its folder, the log, and the length of each frame.
    fn written(segment_bytes: u64) -> (tempfile::TempDir, Log, usize) {
        let folder = tempfile::tempdir().unwrap();
        let mut log = Log { segment_bytes, ..open(folder.path()).unwrap().0 };
        assert!((1..=3).all(|epoch| log.append(&entry(epoch)).is_ok()));
        let mut frame = vec![0; HEADER_BYTES];
        entry(1).encode(&mut frame);
        (folder, log, frame.len())
    }

    /// Kills a process at each step of making a segment, appends in the next process, and cuts the power. Random seeds
    /// seldom do just that.
    #[test]
    fn the_name_of_a_segment_that_a_killed_process_made_is_synced_before_it_is_used() {
        let run = |skipped_sync: Option<&String>| {
            let (folder, mut lost, mut sites) = (Path::new("/log"), 0, Vec::new());
            for (seed, step) in (0..8).flat_map(|seed| (0..10).map(move |step| (seed, step))) {
                let machine = Machine::new(seed, Default::default(), skipped_sync.cloned());
                machine.set_faults(|it| it.crash_after = Some(step));
                let _ = machine.run(|| open(folder).map(|(mut log, _)| log.roll()).is_ok());
                machine.set_faults(|it| it.crash_after = None);
                assert!(matches!(
                    machine.run(|| open(folder).unwrap().0.append(&entry(1)).is_ok()),
                    Ok(true)
                ));
                machine.cut_power();
                let is_kept = machine.run(|| open(folder).is_ok_and(|(_, entries)| entries.len() == 1));
                lost += usize::from(!matches!(is_kept, Ok(true)));
                sites.extend(machine.sync_sites().into_iter().filter(|it| it.contains("wal.rs")));
            }
            (lost, sites)
        };
        let (lost, mut sites) = run(None);
        assert_eq!(lost, 0);
        // The first sync in this file is that of the folder in `open`. Without it, an entry must be lost.
        sites.sort_by_key(|it| (it.len(), it.clone()));
        assert!(run(sites.first()).0 > 0, "{}", sites[0]);
    }

    #[test]
    fn a_write_torn_at_any_byte_is_cut_off_and_the_log_goes_on() {
        let (folder, _, frame_bytes) = written(SEGMENT_BYTES);
        let path = &segments(folder.path()).unwrap()[0].1;
        let whole = fs::read(path).unwrap();
        for (lost, padding) in
            (4..=frame_bytes).step_by(5).flat_map(|lost| [(lost, 0), (lost, lost), (lost, 4096)])
        {
            fs::write(path, [&whole[..whole.len() - lost], &vec![0; padding]].concat()).unwrap();
            let (mut log, entries) = open(folder.path()).unwrap();
            assert_eq!(entries, [entry(1), entry(2)]);
            assert!(log.append(&entry(3)).is_ok());
            assert_eq!(fs::read(path).unwrap(), whole);
        }
    }

    #[test]
    fn damage_to_any_byte_of_a_closed_log_is_refused_with_its_frame() {
        let (folder, mut log, frame_bytes) = written(SEGMENT_BYTES);
        assert!(log.roll().is_ok());
        let path = &segments(folder.path()).unwrap()[0].1;
        let whole = fs::read(path).unwrap();
        for at in 0..3 * frame_bytes {
            let mut damaged = whole.clone();
            damaged[16 + at] ^= 0x10;
            fs::write(path, &damaged).unwrap();
            let expected = (16 + at - at % frame_bytes) as u64;
            assert!(
                matches!(open(folder.path()), Err(FileError::Corrupt { offset, .. }) if offset == expected),
                "byte {at}"
            );
            assert_eq!(fs::read(path).unwrap(), damaged);
        }
    }

    #[test]
    fn a_missing_or_short_or_newer_segment_is_refused() {
        let (folder, ..) = written(1);
        assert_eq!(open(folder.path()).unwrap().1.len(), 3);
        let middle = &segments(folder.path()).unwrap()[1].1;
        let whole = fs::read(middle).unwrap();
        let error = || open(folder.path()).err().unwrap().to_string();
        fs::write(middle, &whole[..whole.len() - 1]).unwrap();
        assert!(error().contains("00000000000000000002.log: corrupt at offset 16"));
        fs::write(middle, [&FORMAT.magic[..], &[99, 0, 0, 0]].concat()).unwrap();
        assert!(error().contains("log format 99 is newer"));
        fs::remove_file(middle).unwrap();
        assert!(error().contains("epoch 3 stands where 2 should"));
    }
}
