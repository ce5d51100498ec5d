//! Polls the watched folder, and applies each file once it has stopped changing, oldest first.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clicktally_engine::service::{Service, Unavailable};
use crossbeam_channel::{RecvTimeoutError, Sender, bounded};
use parking_lot::Mutex;

use super::take::{Skip, Stamp, stamp, take};
use super::writers;
use crate::formats::{Reading, files_in};

const POLL: Duration = Duration::from_millis(250);

/// While nothing is known to have changed, all files are listed only so often that it takes this share of the time.
const IDLE_SHARE: f64 = 0.005;

/// How long a file must be unchanged before it is applied.
const QUIET: Duration = Duration::from_secs(1);

/// The longest pause before a file is tried again that the system failed to read. The pause doubles up to this.
const MAX_RETRY: Duration = Duration::from_secs(30);

/// The suffixes that tools give to downloads and copies in progress. Files with these suffixes are ignored.
const UNFINISHED: [&str; 7] = [".tmp", ".temp", ".part", ".partial", ".crdownload", ".filepart", "~"];

/// A handle to the thread that watches a folder. Dropping the handle stops the thread.
pub struct Watcher {
    problems: Problems,
    _stop: Sender<()>,
}

/// The error message of each file that could not be applied, by its path within the folder.
type Problems = Arc<Mutex<BTreeMap<String, String>>>;

/// What the watcher remembers about a file between polls.
struct Seen {
    stamp: Stamp,
    /// When this stamp was first seen.
    since: Instant,
    /// How long after `since` the file is due to be tried, or `None` once it has been tried.
    wait: Option<Duration>,
}

impl Watcher {
    /// Starts a thread that watches `folder` and its subfolders.
    pub fn start(folder: PathBuf, reading: Reading, service: Arc<Service>) -> Self {
        let (stop, stopped) = bounded(0);
        let problems = Problems::default();
        let since = Instant::now();
        let state = service.state();
        let done = state.files.values().filter(|mark| mark.is_done);
        let seen = done
            .map(|it| {
                (folder.join(&it.name), Seen { stamp: (it.size_bytes, it.modified_ns), since, wait: None })
            })
            .collect();
        drop(state);
        let mut watch = Watch {
            folder,
            reading,
            service,
            seen,
            problems: Arc::clone(&problems),
            folders: Vec::new(),
            unreadable: Vec::new(),
            list_at: since,
        };
        std::thread::spawn(move || {
            while stopped.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                if watch.may_have_changed() {
                    watch.poll();
                }
            }
        });
        Self { problems, _stop: stop }
    }

    /// Returns the files that could not be applied, each with the reason. A file is tried again when it changes,
    /// or after a pause if the fault was not in its contents.
    pub fn problems(&self) -> BTreeMap<String, String> {
        self.problems.lock().clone()
    }
}

/// The state of the watcher's thread.
struct Watch {
    folder: PathBuf,
    reading: Reading,
    service: Arc<Service>,
    seen: HashMap<PathBuf, Seen>,
    problems: Problems,
    /// The folders that had files at the last listing, each with its stamp from before that listing.
    folders: Vec<(PathBuf, Option<Stamp>)>,
    /// The names of the folders that could not be listed.
    unreadable: Vec<String>,
    /// When the files are listed again even if no folder has changed.
    list_at: Instant,
}

impl Watch {
    /// Returns whether to list the files. A file that is added or renamed changes its folder, which is cheap to see. One
    /// that is changed in place is found only by a listing.
    fn may_have_changed(&self) -> bool {
        self.list_at <= Instant::now()
            || self.folders.iter().any(|(folder, before)| folder_stamp(folder) != *before)
    }

    fn poll(&mut self) {
        // Only the writer reads files, and only while its state says for certain how far each has been read.
        if let Err(Unavailable::SharedLog(_)) = self.service.check_writable() {
            return;
        }
        let start = Instant::now();
        let parents = self.seen.keys().filter_map(|path| path.parent()).chain([self.folder.as_path()]);
        let parents: std::collections::HashSet<_> = parents.collect();
        self.folders = parents.into_iter().map(|folder| (folder.to_owned(), folder_stamp(folder))).collect();
        let (paths, errors) = files_in(&self.folder);
        let unreadable: BTreeMap<_, _> =
            errors.iter().map(|it| (self.name(it.file.as_ref()), it.to_string())).collect();
        let readable_again = self.unreadable.iter().filter(|name| !unreadable.contains_key(*name));
        readable_again.for_each(|name| self.report(name, None));
        unreadable.iter().for_each(|(name, problem)| self.report(name, Some(problem.clone())));
        self.unreadable = unreadable.into_keys().collect();
        if self.unreadable.iter().any(|name| name == ".") {
            return;
        }
        let mut before = std::mem::take(&mut self.seen);
        let mut due = Vec::new();
        for path in paths {
            let is_unfinished = UNFINISHED
                .iter()
                .any(|suffix| path.as_os_str().as_encoded_bytes().ends_with(suffix.as_bytes()));
            let Some(stamp) = stamp(&path).filter(|(size_bytes, _)| *size_bytes > 0 && !is_unfinished) else {
                continue;
            };
            let seen = before.remove(&path).filter(|seen| seen.stamp == stamp);
            let seen = seen.unwrap_or(Seen { stamp, since: Instant::now(), wait: Some(QUIET) });
            due.extend(
                seen.wait
                    .filter(|&wait| seen.since.elapsed() >= wait)
                    .map(|wait| (stamp.1, path.clone(), wait)),
            );
            self.seen.insert(path, seen);
        }
        before.keys().for_each(|gone| self.report(&self.name(gone), None));
        let next_due = self.seen.values().filter_map(|seen| Some(seen.since + seen.wait?));
        self.list_at = next_due.fold(Instant::now() + start.elapsed().div_f64(IDLE_SHARE), Instant::min);
        // Of two corrections to one id the later one wins, so files are applied in order of modification time.
        due.sort();
        let open = if due.is_empty() { Default::default() } else { writers::open_for_writing() };
        for (_, path, waited) in due {
            if path.canonicalize().is_ok_and(|path| open.contains(&path)) {
                continue;
            }
            let name = self.name(&path);
            let Some(seen) = self.seen.get_mut(&path) else { continue };
            let problem = match take(&path, &name, seen.stamp, waited, &self.reading, &self.service) {
                Ok(()) => None,
                Err(Skip::Cut(wait)) => {
                    seen.wait = Some(wait);
                    continue;
                }
                Err(Skip::Changed) => continue,
                Err(Skip::Service(
                    Unavailable::Full
                    | Unavailable::Shed
                    | Unavailable::Disk(_)
                    | Unavailable::SharedLog(_)
                    | Unavailable::Closed,
                )) => return,
                Err(skip) if skip.may_pass() => {
                    let age = seen.since.elapsed();
                    seen.wait = Some(age + age.min(MAX_RETRY));
                    self.report(&name, Some(format!("{skip}; it is tried again")));
                    continue;
                }
                Err(skip) => Some(skip.to_string()),
            };
            seen.wait = None;
            self.report(&name, problem);
        }
    }

    fn name(&self, path: &Path) -> String {
        let name = path.strip_prefix(&self.folder).unwrap_or(path).display().to_string();
        if name.is_empty() { ".".into() } else { name }
    }

    /// Sets or clears a file's problem, and logs a warning if the problem is new.
    fn report(&self, file: &str, problem: Option<String>) {
        let mut problems = self.problems.lock();
        let Some(problem) = problem else { return drop(problems.remove(file)) };
        if problems.insert(file.to_owned(), problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!(file, problem, "a watched file was not applied");
        }
    }
}

fn folder_stamp(folder: &Path) -> Option<Stamp> {
    let metadata = folder.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_nanos()))
}
