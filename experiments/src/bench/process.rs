//! Times a child process, and takes its peak memory from the kernel.

use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::time::Instant;

use super::options::BenchError;

/// The wall-clock time and peak resident memory of one run.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cost {
    pub(super) seconds: f64,
    pub(super) peak_mb: f64,
}

impl Cost {
    /// Returns the median time and the highest peak memory of several runs.
    pub(super) fn typical(mut costs: Vec<Self>) -> Self {
        costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Self {
            seconds: costs[costs.len() / 2].seconds,
            peak_mb: costs.iter().map(|cost| cost.peak_mb).fold(0.0, f64::max),
        }
    }
}

pub(super) fn measure(name: &str, command: &mut Command) -> Result<Cost, BenchError> {
    Ok(measure_with(name, command.stdin(Stdio::null()))?.0)
}

/// Measures a command like `measure`, but leaves its stdin as the caller set it, and also returns its stderr.
pub(super) fn measure_with(name: &str, command: &mut Command) -> Result<(Cost, String), BenchError> {
    let start = Instant::now();
    let mut child = command.stderr(Stdio::piped()).spawn()?;
    let mut stderr = String::new();
    child.stderr.take().map(|mut pipe| pipe.read_to_string(&mut stderr)).transpose()?;
    let (status, usage) = wait(child.id())?;
    if status != 0 {
        return Err(BenchError::Failed { name: name.to_owned(), stderr });
    }
    let unit_bytes = if cfg!(target_os = "macos") { 1.0 } else { 1024.0 };
    Ok((
        Cost { seconds: start.elapsed().as_secs_f64(), peak_mb: usage.ru_maxrss as f64 * unit_bytes / 1e6 },
        stderr,
    ))
}

#[allow(unsafe_code, reason = "the standard library does not give a child's resource usage")]
fn wait(pid: u32) -> io::Result<(i32, libc::rusage)> {
    // SAFETY: `rusage` is plain numbers, for which zero is valid.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed() });
    // SAFETY: both pointers are to live locals of the types that `wait4` writes.
    let waited = unsafe { libc::wait4(pid.cast_signed(), &raw mut status, 0, &raw mut usage) };
    if waited < 0 { Err(io::Error::last_os_error()) } else { Ok((status, usage)) }
}
