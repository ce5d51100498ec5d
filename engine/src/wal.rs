//! The write-ahead log (WAL): one checksummed frame per epoch, in segment files. `docs/storage.md` has the format.
//!
//! Each frame is synced before the next is written, so a crash can tear only the last frame of the last segment.
//! Opening the log truncates such a frame, and fails on damage anywhere else.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::env::{FileError, Format, PREAMBLE_BYTES, create_folder, numbered, sync_folder, write_whole};
use crate::format::Entry;
use crate::format::frame::{self, Frame, HEADER_BYTES};

const FORMAT: Format = Format {
    name: "log",
    magic: b"clicktally-L",
    version: 2,
    cure: "restore the data folder from a backup, or make another with `clicktally rebuild`",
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
    buffer: Vec<u8>,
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
            let file = File::options().read(true).write(true).open(path).map_err(FileError::at(path))?;
            let (length, is_torn) = read_segment(&file, path, *first..u64::MAX, |entry| {
                epochs.end += 1;
                if entry.epoch > after { replay(entry) } else { Ok(()) }
            })?;
            if is_torn && Some(path) != needed.last().map(|(_, last)| last) {
                return Err(FORMAT.corrupt(path, length, MISMATCH).into());
            }
            // Sync even an intact segment: its last entry may never have been synced, and is about to be served.
            (if is_torn { cut_off(&file, path, length) } else { Ok(()) })
                .and_then(|()| file.sync_all())
                .map_err(FileError::at(path))?;
            // Never append to a segment of an older version, because its preamble would misdescribe the new entries.
            let version = FORMAT.check(File::open(path).map_err(FileError::at(path))?, path)?;
            segment = (version == FORMAT.version).then_some((file, length));
        }
        Ok(Self { folder: folder.to_owned(), segment, segment_bytes, epochs, buffer: Vec::new() })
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
        if self.segment.as_ref().is_none_or(|(_, length)| *length >= self.segment_bytes) {
            self.roll()?;
        }
        self.buffer.clear();
        self.buffer.resize(HEADER_BYTES, 0);
        entry.encode(&mut self.buffer);
        self.write_frame().map(|()| self.epochs.end += 1)
    }

    /// Starts a new segment, which closes the last one. Does nothing if the open segment is still empty.
    pub(crate) fn roll(&mut self) -> Result<(), AppendError> {
        if self.segment.is_none() || !self.epochs.is_empty() {
            let path = self.folder.join(format!("{:020}.log", self.epochs.end));
            let file = write_whole(&path, &FORMAT.preamble()).map_err(AppendError::Refused)?;
            sync_folder(&self.folder).map_err(AppendError::Fatal)?;
            (self.segment, self.epochs.start) = (Some((file, PREAMBLE_BYTES)), self.epochs.end);
        }
        Ok(())
    }

    /// Deletes every segment and restarts the log with `entry`. The archive must already hold that entry and all
    /// earlier ones.
    pub(crate) fn restart_at(&mut self, entry: &Entry) -> Result<(), FileError> {
        // Delete the oldest segments first, so that a crash leaves no gap in the epochs.
        segments(&self.folder)?
            .iter()
            .try_for_each(|(_, it)| fs::remove_file(it).map_err(FileError::at(it)))?;
        (self.segment, self.epochs) = (None, entry.epoch..entry.epoch);
        let appended = self.append(entry).and_then(|()| self.roll());
        appended
            .map_err(|(AppendError::Refused(it) | AppendError::Fatal(it))| FileError::at(&self.folder)(it))
    }

    /// Writes and syncs the frame in `buffer`. If the write fails, truncates the segment to its previous length.
    fn write_frame(&mut self) -> Result<(), AppendError> {
        let Some((file, length)) = &mut self.segment else { return Ok(()) };
        frame::write_header(&mut self.buffer).map_err(AppendError::Refused)?;
        if let Err(error) = file.write_all_at(&self.buffer, *length) {
            file.set_len(*length).and_then(|()| file.sync_all()).map_err(AppendError::Fatal)?;
            return Err(AppendError::Refused(error));
        }
        file.sync_data().map_err(AppendError::Fatal)?;
        *length += self.buffer.len() as u64;
        Ok(())
    }
}

const MISMATCH: &str = "a checksum does not match";

/// Returns the first epoch and the path of each segment, oldest first. All but the last are closed.
pub(crate) fn segments(folder: &Path) -> Result<Vec<(u64, PathBuf)>, FileError> {
    numbered(folder, "log")
}

/// Reads all entries of a segment that is not being written. `first` is the segment's first epoch.
pub(crate) fn entries(first: u64, path: &Path) -> Result<Vec<Entry>, FileError> {
    let (file, mut entries) = (File::open(path).map_err(FileError::at(path))?, Vec::new());
    let keep = |entry| {
        entries.push(entry);
        Ok::<(), FileError>(())
    };
    match read_segment(&file, path, first..u64::MAX, keep)? {
        (length, true) => Err(FORMAT.corrupt(path, length, MISMATCH)),
        (_, false) => Ok(entries),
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
    let (file, mut next) = (File::open(path).map_err(FileError::at(path))?, epochs.start);
    let (length, _) = read_segment(&file, path, epochs.clone(), |entry| {
        next += 1;
        visit(entry)
    })?;
    if next == epochs.end { Ok(()) } else { Err(FORMAT.corrupt(path, length, MISMATCH).into()) }
}

/// Visits a segment's entries for a range of epochs that starts with the segment's first. Returns the offset after the
/// last intact frame that was read, and whether a torn frame follows it.
fn read_segment<E: From<FileError>>(
    file: &File,
    path: &Path,
    Range { start: mut epoch, end }: Range<u64>,
    mut visit: impl FnMut(Entry) -> Result<(), E>,
) -> Result<(u64, bool), E> {
    let (mut reader, mut offset, mut payload) =
        (BufReader::with_capacity(1 << 16, file), PREAMBLE_BYTES, Vec::new());
    FORMAT.check(&mut reader, path)?;
    while epoch < end {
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
            Frame::End => return Ok((offset, false)),
            Frame::Torn => return Ok((offset, true)),
            Frame::Damaged => return Err(corrupt(MISMATCH.into()).into()),
        }
        offset += (HEADER_BYTES + payload.len()) as u64;
    }
    Ok((offset, false))
}

/// Truncates a segment at `offset`. The torn bytes are first copied to a `.torn` file, if the disk has room.
fn cut_off(mut file: &File, path: &Path, offset: u64) -> io::Result<()> {
    let kept = path.with_extension(format!("{offset}.torn"));
    let bytes = file.seek(SeekFrom::End(0))? - offset;
    file.seek(SeekFrom::Start(offset))?;
    let is_kept = File::create(&kept).and_then(|mut copy| io::copy(&mut file, &mut copy)).is_ok();
    tracing::warn!(file = %path.display(), offset, bytes, is_kept, "cut off a torn write at the end of the log");
    file.set_len(offset)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::{Item, Times};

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
        let frame_bytes = log.buffer.len();
        (folder, log, frame_bytes)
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
        fs::write(middle, [&FORMAT.magic[..], &[3, 0, 0, 0]].concat()).unwrap();
        assert!(error().contains("log format 3 is newer"));
        fs::remove_file(middle).unwrap();
        assert!(error().contains("epoch 3 stands where 2 should"));
    }
}
