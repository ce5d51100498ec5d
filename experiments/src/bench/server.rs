//! Starts a `clicktally serve` process for a benchmark, and reads its metrics and its use of CPU and memory.

use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::http::Connection;
use super::options::{Bench, BenchError};

/// A running server process. Dropping it kills the process with SIGKILL.
pub(super) struct Server {
    child: Child,
    pub(super) address: SocketAddr,
}

impl Server {
    /// Starts a server on a free loopback port, and waits until it is ready.
    pub(super) fn start(
        bench: &Bench,
        clicktally: &Path,
        data_dir: &Path,
        flags: &[&str],
    ) -> Result<Self, BenchError> {
        Self::start_with(bench, clicktally, data_dir, flags, [])
    }

    /// Works like [`Self::start`], with these environment variables.
    pub(super) fn start_with(
        bench: &Bench,
        clicktally: &Path,
        data_dir: &Path,
        flags: &[&str],
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, BenchError> {
        let mut command = Command::new(clicktally);
        command
            .args(["serve", "--listen", "127.0.0.1:0", "--workers", &bench.workers.to_string()])
            .args(flags);
        let mut child = command
            .arg("--data-dir")
            .arg(data_dir)
            .env_clear()
            .envs(variables)
            .stderr(Stdio::piped())
            .spawn()?;
        let mut stderr = String::new();
        let mut lines = child
            .stderr
            .take()
            .into_iter()
            .flat_map(|pipe| BufReader::new(pipe).lines())
            .map_while(Result::ok);
        let address = lines.find_map(|line| {
            stderr += &line;
            line.split_once("http://")?.1.parse().ok()
        });
        let mut server = Self { child, address: address.unwrap_or(([127, 0, 0, 1], 0).into()) };
        while address.is_none() || server.get("/readyz").is_err() {
            if server.child.try_wait()?.is_some() {
                stderr.extend(lines);
                return Err(BenchError::Failed { name: "the server".into(), stderr });
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(server)
    }

    pub(super) fn get(&self, path: &str) -> io::Result<serde_json::Value> {
        Ok(serde_json::from_slice(&self.body(path)?)?)
    }

    pub(super) fn post(&self, path: &str) -> io::Result<serde_json::Value> {
        let mut connection = Connection::open(self.address)?;
        connection.call(path, b"\n")?;
        Ok(serde_json::from_slice(&connection.body)?)
    }

    pub(super) fn metric(&self, name: &str) -> io::Result<f64> {
        let (body, name) = (self.body("/metrics")?, format!("clicktally_{name} "));
        let value =
            String::from_utf8_lossy(&body).lines().find_map(|it| it.strip_prefix(&name)?.parse().ok());
        value.ok_or_else(|| io::Error::other(format!("there is no metric {name}")))
    }

    /// Returns the server's peak resident memory so far, or `None` on a system without Linux's `/proc`.
    pub(super) fn peak_bytes(&self) -> Option<u64> {
        self.memory_bytes("VmHWM:")
    }

    /// Returns the server's present resident memory, or `None` on a system without Linux's `/proc`.
    pub(super) fn resident_bytes(&self) -> Option<u64> {
        self.memory_bytes("VmRSS:")
    }

    fn memory_bytes(&self, field: &str) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        Some(status.split_once(field)?.1.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    }

    /// Sleeps for `time`, and returns the fraction of one core that the server used meanwhile.
    pub(super) fn idle_share(&self, time: Duration) -> Option<f64> {
        let busy = || busy_seconds(&std::fs::read_to_string(format!("/proc/{}/stat", self.child.id())).ok()?);
        let before = busy()?;
        std::thread::sleep(time);
        Some((busy()? - before) / time.as_secs_f64())
    }

    /// Waits until sealing, compaction, compression and archiving have caught up, and returns the seconds that this took.
    pub(super) fn settle(&self) -> f64 {
        // Compression starts three seconds after the last seal.
        let is_idle =
            || (0..4).all(|_| self.idle_share(Duration::from_secs(1)).is_none_or(|share| share < 0.1));
        let start = Instant::now();
        (0..1000).find(|_| is_idle());
        start.elapsed().as_secs_f64()
    }

    /// Returns the total CPU seconds of the server's threads whose name starts with `name`.
    pub(super) fn busy_seconds(&self, name: &str) -> f64 {
        let threads =
            std::fs::read_dir(format!("/proc/{}/task", self.child.id())).into_iter().flatten().flatten();
        let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("stat")).ok());
        stats.filter(|stat| stat.contains(&format!("({name}"))).filter_map(|stat| busy_seconds(&stat)).sum()
    }

    pub(super) fn body(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut connection = Connection::open(self.address)?;
        connection.call(path, b"").map(|()| connection.body)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub(super) fn joined<T>(thread: std::thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Returns the user plus system CPU seconds in a Linux `stat` file, which counts hundredths of a second.
fn busy_seconds(stat: &str) -> Option<f64> {
    let ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    ticks.map(|ticks| Some(ticks.parse::<f64>().ok()? / 100.0)).sum()
}
