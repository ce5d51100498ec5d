//! Polls the watched folder, and decides which file to take next.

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

/// How long a file must be unchanged before it is taken.
const QUIET: Duration = Duration::from_secs(1);

/// What downloads and copies are called while they are written.
const UNFINISHED: [&str; 7] = [".tmp", ".temp", ".part", ".partial", ".crdownload", ".filepart", "~"];

/// A folder that is being watched, until this is dropped.
pub struct Watcher {
    problems: Problems,
    _stop: Sender<()>,
}

type Problems = Arc<Mutex<BTreeMap<String, String>>>;

struct Seen {
    stamp: Stamp,
    /// When the stamp was first seen, and how long after that the file is tried; `None` once it has been.
    since: Instant,
    wait: Option<Duration>,
}

impl Watcher {
    /// Starts a thread that watches `folder` and the folders in it.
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
        let mut watch = Watch { folder, reading, service, seen, problems: Arc::clone(&problems) };
        std::thread::spawn(move || {
            while stopped.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                watch.poll();
            }
        });
        Self { problems, _stop: stop }
    }

    /// The files that could not be applied, and why. Each is tried again when it changes.
    pub fn problems(&self) -> BTreeMap<String, String> {
        self.problems.lock().clone()
    }
}

struct Watch {
    folder: PathBuf,
    reading: Reading,
    service: Arc<Service>,
    seen: HashMap<PathBuf, Seen>,
    problems: Problems,
}

impl Watch {
    fn poll(&mut self) {
        let listing = files_in(&self.folder);
        self.report(".", listing.as_ref().err().map(ToString::to_string));
        let Ok(paths) = listing else { return };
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
        // Of two corrections to one id the later decides, so the older file goes first.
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
                    Unavailable::Full | Unavailable::Shed | Unavailable::Disk(_) | Unavailable::Closed,
                )) => return,
                Err(skip) => Some(skip.to_string()),
            };
            seen.wait = None;
            self.report(&name, problem);
        }
    }

    fn name(&self, path: &Path) -> String {
        path.strip_prefix(&self.folder).unwrap_or(path).display().to_string()
    }

    fn report(&self, file: &str, problem: Option<String>) {
        let mut problems = self.problems.lock();
        let Some(problem) = problem else { return drop(problems.remove(file)) };
        if problems.insert(file.to_owned(), problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!(file, problem, "a watched file was not applied");
        }
    }
}
