//! Runs an adapter as a child process, feeds it, and reads its answers with the time at which they came.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::protocol::Reply;

const MAX_LINE_BYTES: u64 = 1 << 20;
/// The most bytes that an adapter may write in answer to one message.
const MAX_ANSWER_BYTES: usize = 2 << 30;

/// An adapter could not be scored.
#[derive(Debug, thiserror::Error)]
pub enum AdapterError {
    /// A file or a process could not be used.
    #[error("{0}")]
    Io(#[from] io::Error),
    /// The adapter has not kept to the protocol. Holds what it did, and the end of its stderr.
    #[error("the adapter {0}; docs/adapters.md has the protocol{1}")]
    Protocol(String, String),
}

/// How to run an adapter.
#[derive(Debug, Clone)]
pub struct Adapter {
    /// The command, for `sh`.
    pub command: String,
    /// The number of threads that the engine is asked to work with.
    pub workers: usize,
    /// The longest to wait for an answer.
    pub timeout: Duration,
}

/// A running adapter. Dropping it kills it and its children with SIGKILL.
pub(super) struct Process {
    child: Child,
    input: Sender<(Arc<[u8]>, Range<usize>)>,
    answers: Receiver<Result<(Instant, Vec<u8>), String>>,
    stderr: PathBuf,
    timeout: Duration,
}

impl Process {
    pub(super) fn spawn(adapter: &Adapter, scratch: &Path) -> io::Result<Self> {
        let (stderr, mut command) = (scratch.join("stderr"), Command::new("sh"));
        command.args(["-c", &adapter.command]).process_group(0).stderr(File::create(&stderr)?);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut stdin, stdout) =
            child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let ((input, inputs), (answer, answers)) = (channel::<(Arc<[u8]>, Range<usize>)>(), channel());
        std::thread::spawn(move || inputs.iter().try_for_each(|(bytes, part)| stdin.write_all(&bytes[part])));
        std::thread::spawn(move || {
            let mut stdout = BufReader::with_capacity(1 << 16, stdout);
            loop {
                let read = read_answer(&mut stdout).map(|lines| (Instant::now(), lines));
                if read.is_err() | answer.send(read).is_err() {
                    break;
                }
            }
        });
        Ok(Self { child, input, answers, stderr, timeout: adapter.timeout })
    }

    /// Queues a part of `bytes` for the adapter. If it has ended, the next answer says so.
    pub(super) fn send(&self, bytes: &Arc<[u8]>, part: Range<usize>) {
        let _ = self.input.send((Arc::clone(bytes), part));
    }

    /// Waits for a `hello`, a `ready` or a `done`, and returns it with its time. Passes the messages before it to `visit`.
    pub(super) fn answer(
        &self,
        due: &str,
        mut visit: impl FnMut(Reply) -> Result<(), String>,
    ) -> Result<(Instant, Reply), AdapterError> {
        let (time, lines) = match self.answers.recv_timeout(self.timeout) {
            Err(RecvTimeoutError::Timeout) => Err(format!(
                "is too slow for a --timeout of {:?}, or does not flush its output",
                self.timeout
            )),
            other => other.unwrap_or_else(|_| Err("has ended".into())),
        }
        .map_err(|what| self.fault(format!("{what}, where `{due}` was due")))?;
        for line in lines.split_inclusive(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty())
        {
            let quoted = || String::from_utf8_lossy(&line[..line.len().min(200)]).trim().to_owned();
            match serde_json::from_slice(line)
                .map_err(|error| self.fault(format!("wrote {:?}, which is no message ({error})", quoted())))?
            {
                reply @ (Reply::Set { .. } | Reply::Commit) => {
                    visit(reply).map_err(|why| self.fault(format!("wrote {:?}: {why}", quoted())))?
                }
                last => return Ok((time, last)),
            }
        }
        Err(self.fault(format!("has not sent `{due}`")))
    }

    pub(super) fn fault(&self, what: String) -> AdapterError {
        let stderr = std::fs::read(&self.stderr).unwrap_or_default();
        let end = String::from_utf8_lossy(&stderr[stderr.len().saturating_sub(2000)..]);
        AdapterError::Protocol(
            what,
            if end.is_empty() { String::new() } else { format!(". Its stderr ends:\n{}", end.trim_end()) },
        )
    }
}

/// Reads up to a line that is neither a `set` nor a `commit`. Lines are parsed later, so that it takes none of the engine's time.
fn read_answer(stdout: &mut BufReader<ChildStdout>) -> Result<Vec<u8>, String> {
    let mut lines = Vec::new();
    while lines.len() < MAX_ANSWER_BYTES {
        let start = lines.len();
        let length =
            stdout.take(MAX_LINE_BYTES).read_until(b'\n', &mut lines).map_err(|error| error.to_string())?;
        let line = String::from_utf8_lossy(&lines[start..]);
        match length as u64 {
            0 => return Err("has ended".into()),
            MAX_LINE_BYTES => return Err(format!("wrote a line of over {MAX_LINE_BYTES} bytes")),
            _ if line.contains(r#""set""#) || line.contains(r#""commit""#) || line.trim().is_empty() => {}
            _ => return Ok(lines),
        }
    }
    Err(format!("wrote over {MAX_ANSWER_BYTES} bytes"))
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGKILL);
        let _ = self.child.wait();
        // The adapter's children hold its stdout until they have died too, and only then are their locks free.
        while self.answers.recv_timeout(Duration::from_secs(5)).is_ok() {}
    }
}
