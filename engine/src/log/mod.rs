//! The log of epochs: checksummed frames in segment files. `docs/storage.md` has the format.

mod entry;
mod frame;

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub use entry::{Batch, DeadLetter, FileMark, Times};
pub(crate) use entry::{Entry, Item};

use self::frame::{Frame, HEADER_BYTES};

const MAGIC: &[u8; 12] = b"clicktally-L";
const VERSION: u32 = 1;
const PREAMBLE_BYTES: u64 = 16;
/// A segment is closed once it is this long.
const SEGMENT_BYTES: u64 = 64 << 20;

/// A log that cannot be opened.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// The system refused.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// Going on would lose what was acknowledged.
    #[error("{}: corrupt at offset {offset}: {what}; restore the data folder from a backup", path.display())]
    Corrupt {
        /// The segment.
        path: PathBuf,
        /// Where the frame at fault starts.
        offset: u64,
        /// What is wrong with it.
        what: String,
    },
    /// A later release wrote it.
    #[error("{}: log format {version} is newer than this release reads; upgrade clicktally", path.display())]
    Version {
        /// The segment.
        path: PathBuf,
        /// Its format.
        version: u32,
    },
}

impl LogError {
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }
}

pub(crate) enum AppendError {
    /// Nothing was written, as when the disk is full. The log is as it was.
    Refused(io::Error),
    /// What is on disk is unknown: after a failed fsync, the kernel may have dropped the pages.
    Fatal(io::Error),
}

pub(crate) struct Log {
    folder: PathBuf,
    /// The last segment and its length, unless the next entry starts a new one.
    segment: Option<(File, u64)>,
    segment_bytes: u64,
    buffer: Vec<u8>,
}

impl Log {
    /// Opens or creates the log, hands each entry to `replay`, and cuts off a torn end.
    pub(crate) fn open<E: From<LogError>>(
        folder: &Path,
        mut replay: impl FnMut(Entry) -> Result<(), E>,
    ) -> Result<Self, E> {
        create_folder(folder)?;
        let paths = segments(folder).map_err(LogError::at(folder))?;
        let (mut segment, mut next_epoch, mut payload) = (None, 1, Vec::new());
        for path in &paths {
            let corrupt = |offset, what: String| LogError::Corrupt { path: path.clone(), offset, what };
            let file = File::options().read(true).write(true).open(path).map_err(LogError::at(path))?;
            let mut reader = BufReader::with_capacity(1 << 20, &file);
            check_preamble(&mut reader, path)?;
            let mut offset = PREAMBLE_BYTES;
            loop {
                match frame::read(&mut reader, &mut payload).map_err(LogError::at(path))? {
                    Frame::Whole if payload.is_empty() => {}
                    Frame::Whole => {
                        let entry: Entry = bincode::deserialize(&payload).map_err(|error| {
                            corrupt(offset, format!("an entry that this release cannot read ({error})"))
                        })?;
                        if entry.epoch != next_epoch {
                            return Err(corrupt(
                                offset,
                                format!("epoch {} stands where {next_epoch} should", entry.epoch),
                            )
                            .into());
                        }
                        next_epoch += 1;
                        replay(entry)?;
                    }
                    Frame::End => break,
                    Frame::Torn if Some(path) == paths.last() => {
                        cut_off(&file, path, offset).map_err(LogError::at(path))?;
                        break;
                    }
                    Frame::Torn | Frame::Damaged => {
                        return Err(corrupt(offset, "a checksum does not match".into()).into());
                    }
                }
                offset += (HEADER_BYTES + payload.len()) as u64;
            }
            // What was written and never synced is about to be served.
            file.sync_all().map_err(LogError::at(path))?;
            segment = Some((file, offset));
        }
        Ok(Self { folder: folder.to_owned(), segment, segment_bytes: SEGMENT_BYTES, buffer: Vec::new() })
    }

    /// Returns once the entry is durable.
    pub(crate) fn append(&mut self, entry: &Entry) -> Result<(), AppendError> {
        if self.segment.as_ref().is_none_or(|(_, length)| *length >= self.segment_bytes) {
            self.segment = Some((create_segment(&self.folder, entry.epoch)?, PREAMBLE_BYTES));
        }
        self.buffer.clear();
        self.buffer.resize(HEADER_BYTES, 0);
        bincode::serialize_into(&mut self.buffer, entry)
            .map_err(|error| AppendError::Refused(io::Error::other(error)))?;
        self.write_frame()
    }

    /// Ends with an empty frame, so that damage to the last entry cannot pass for a torn write.
    pub(crate) fn close(mut self) -> Result<(), AppendError> {
        self.buffer = vec![0; HEADER_BYTES];
        self.write_frame()
    }

    fn write_frame(&mut self) -> Result<(), AppendError> {
        let Some((file, length)) = &mut self.segment else { return Ok(()) };
        frame::seal(&mut self.buffer).map_err(AppendError::Refused)?;
        if let Err(error) = file.write_all_at(&self.buffer, *length) {
            file.set_len(*length).and_then(|()| file.sync_all()).map_err(AppendError::Fatal)?;
            return Err(AppendError::Refused(error));
        }
        file.sync_data().map_err(AppendError::Fatal)?;
        *length += self.buffer.len() as u64;
        Ok(())
    }
}

fn segments(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    paths.sort();
    Ok(paths)
}

/// A segment gets its name only with its preamble, so none is ever found without one.
fn create_segment(folder: &Path, first_epoch: u64) -> Result<File, AppendError> {
    let draft = folder.join("next.tmp");
    let mut file = File::create(&draft).map_err(AppendError::Refused)?;
    let written =
        file.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat()).and_then(|()| file.sync_all());
    written
        .and_then(|()| fs::rename(&draft, folder.join(format!("{first_epoch:020}.log"))))
        .map_err(AppendError::Refused)?;
    sync_folder(folder).map_err(AppendError::Fatal)?;
    Ok(file)
}

fn check_preamble(reader: &mut impl Read, path: &Path) -> Result<(), LogError> {
    let mut preamble = Vec::new();
    reader.take(PREAMBLE_BYTES).read_to_end(&mut preamble).map_err(LogError::at(path))?;
    let path = path.to_owned();
    match preamble.strip_prefix(MAGIC).and_then(|version| version.try_into().ok()).map(u32::from_le_bytes) {
        Some(VERSION) => Ok(()),
        Some(version) => Err(LogError::Version { path, version }),
        None => {
            Err(LogError::Corrupt { path, offset: 0, what: "it does not start as a log segment does".into() })
        }
    }
}

/// Truncates a torn end, and keeps its bytes beside the segment if there is room.
fn cut_off(mut file: &File, path: &Path, offset: u64) -> io::Result<()> {
    let kept = path.with_extension(format!("{offset}.torn"));
    let bytes = file.seek(SeekFrom::End(0))? - offset;
    file.seek(SeekFrom::Start(offset))?;
    let is_kept = File::create(&kept).and_then(|mut copy| io::copy(&mut file, &mut copy)).is_ok();
    tracing::warn!(file = %path.display(), offset, bytes, is_kept, "cut off a torn write at the end of the log");
    file.set_len(offset)
}

/// Creates a folder if need be, and makes its name durable.
pub(crate) fn create_folder(folder: &Path) -> Result<(), LogError> {
    fs::create_dir_all(folder).and_then(|()| sync_folder(&folder.join(".."))).map_err(LogError::at(folder))
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(epoch: u64) -> Entry {
        Entry {
            epoch,
            arrival_ms: 7,
            times: Times::default(),
            items: vec![Item::Revert { id: format!("fix-{epoch}") }],
        }
    }

    fn open(folder: &Path) -> Result<(Log, Vec<Entry>), LogError> {
        let mut entries = Vec::new();
        let log = Log::open::<LogError>(folder, |entry| {
            entries.push(entry);
            Ok(())
        });
        Ok((log?, entries))
    }

    /// A folder with a log of three epochs, and the length of one's frame.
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
        let path = &segments(folder.path()).unwrap()[0];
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
        let (folder, log, frame_bytes) = written(SEGMENT_BYTES);
        assert!(log.close().is_ok());
        let path = &segments(folder.path()).unwrap()[0];
        let whole = fs::read(path).unwrap();
        for at in 0..3 * frame_bytes {
            let mut damaged = whole.clone();
            damaged[16 + at] ^= 0x10;
            fs::write(path, &damaged).unwrap();
            let expected = (16 + at - at % frame_bytes) as u64;
            assert!(
                matches!(open(folder.path()), Err(LogError::Corrupt { offset, .. }) if offset == expected),
                "byte {at}"
            );
            assert_eq!(fs::read(path).unwrap(), damaged);
        }
    }

    #[test]
    fn a_missing_or_short_or_newer_segment_is_refused() {
        let (folder, ..) = written(1);
        assert_eq!(open(folder.path()).unwrap().1.len(), 3);
        let middle = &segments(folder.path()).unwrap()[1];
        let whole = fs::read(middle).unwrap();
        let error = || open(folder.path()).err().unwrap().to_string();
        fs::write(middle, &whole[..whole.len() - 1]).unwrap();
        assert!(error().contains("00000000000000000002.log: corrupt at offset 16"));
        fs::write(middle, [&MAGIC[..], &[2, 0, 0, 0]].concat()).unwrap();
        assert!(error().contains("log format 2 is newer"));
        fs::remove_file(middle).unwrap();
        assert!(error().contains("epoch 3 stands where 2 should"));
    }
}
