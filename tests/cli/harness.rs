//! Helpers that run the real binary in a temporary folder and check its output.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// How long a command may run before it is killed, so that a hang fails its test and does not hold up the suite.
const DEADLINE: Duration = Duration::from_secs(300);

/// A temporary folder in which commands run. It is deleted on drop.
pub(crate) struct Scratch(tempfile::TempDir);

/// The exit code and output of a finished command. `bytes` is its raw stdout.
#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) code: i32,
    pub(crate) bytes: Vec<u8>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Scratch {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
        self
    }

    pub(crate) fn copy(&self, from: impl AsRef<std::path::Path>, to: &str) {
        assert!(
            Command::new("cp")
                .arg("-R")
                .arg(self.0.path().join(from))
                .arg(self.path(to))
                .status()
                .unwrap()
                .success()
        );
    }

    pub(crate) fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Builds a `clicktally` command that runs in this folder. `args` is split at whitespace, and `␣` stands for a
    /// space within an argument.
    pub(crate) fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_clicktally"));
        command.args(args.split_whitespace().map(|arg| arg.replace('␣', " "))).current_dir(self.0.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn run(&self, args: &str) -> Run {
        self.pipe(args, b"")
    }

    /// Runs a command with this stdin. Fails the test if the command panics, hangs or is killed.
    pub(crate) fn pipe(&self, args: &str, stdin: &[u8]) -> Run {
        let mut child = self.command(args).spawn().unwrap();
        let mut pipe = child.stdin.take().unwrap();
        let (pid, (ends, ended)) = (child.id().to_string(), mpsc::channel::<()>());
        let output = std::thread::scope(|scope| {
            let _ends = ends;
            scope.spawn(move || {
                if ended.recv_timeout(DEADLINE) == Err(RecvTimeoutError::Timeout) {
                    Command::new("kill").args(["-KILL", &pid]).status().unwrap();
                }
            });
            // The command may rightly end without reading.
            scope.spawn(move || drop(pipe.write_all(stdin)));
            child.wait_with_output().unwrap()
        });
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        assert!(!stderr.contains("panicked"), "{args}: {stderr}");
        let code = output.status.code().unwrap_or_else(|| panic!("{args} hung or was killed: {stderr}"));
        Run { code, bytes: output.stdout, stdout, stderr }
    }
}

/// Runs `aggregate` on one file.
pub(crate) fn aggregate(content: impl AsRef<[u8]>, flags: &str) -> Run {
    Scratch::new().write("in", content).run(&format!("aggregate in {flags}"))
}

impl Run {
    /// Checks the exit code, and that stdout is these lines.
    #[track_caller]
    pub(crate) fn prints(self, code: i32, lines: &[&str]) -> Self {
        assert_eq!(
            (self.code, self.stdout.lines().collect::<Vec<_>>()),
            (code, lines.to_vec()),
            "{}",
            self.stderr
        );
        self
    }

    /// Checks that stderr contains `text`.
    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{text:?} is not in: {}", self.stderr);
        self
    }

    /// Checks that the command failed with this exit code and message, and printed nothing on stdout.
    #[track_caller]
    pub(crate) fn fails(self, code: i32, text: &str) -> Self {
        self.prints(code, &[]).says(text)
    }
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
