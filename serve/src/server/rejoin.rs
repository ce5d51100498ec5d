//! Handles stop signals, and restarts the process in place with `exec`, which keeps its PID and its HTTP socket.
//!
//! Timely's threads cannot be stopped once a peer is gone, so the whole process restarts. Recovery from a peer's crash
//! thus runs the same code as recovery from the process's own crash.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, mpsc};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::sync::{Notify, oneshot};

/// The environment variable that marks a process as restarted in place. Its standard input is then the HTTP socket.
const MARK: &str = "CLICKTALLY_REJOINING";

/// Returns whether this process has restarted in place.
pub(crate) fn is_rejoining() -> bool {
    std::env::var_os(MARK).is_some()
}

/// Returns the socket that the process listened on before its restart. Clients have been waiting in its backlog.
pub(crate) fn inherited() -> io::Result<TcpListener> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// A handle to the thread that receives signals, which are blocked in every thread.
///
/// The signal thread also performs the restart. A stop signal therefore cannot be lost: it is either received before
/// the `exec` or still pending after it.
pub(crate) struct Signals {
    again: mpsc::SyncSender<TcpListener>,
    stopped: oneshot::Receiver<io::Result<()>>,
    /// This is notified of each SIGHUP.
    pub(crate) hangups: Arc<Notify>,
}

impl Signals {
    /// Blocks the signals and spawns the thread that waits for them. Call this before any other thread is spawned, so
    /// that every thread inherits the signal mask.
    pub(crate) fn take() -> io::Result<Self> {
        let signals = Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP | Signal::SIGUSR1;
        // SIGXFSZ would end the process at a limit on a file's size. While it is blocked, the write fails instead.
        (signals | Signal::SIGXFSZ).thread_block()?;
        let ((again, listeners), (stop, stopped)) = (mpsc::sync_channel(1), oneshot::channel());
        let hangups = Arc::new(Notify::new());
        let hung_up = Arc::clone(&hangups);
        let wait = move || {
            loop {
                match signals.wait()? {
                    Signal::SIGUSR1 => listeners.try_recv().map_or(Ok(()), execute)?,
                    Signal::SIGHUP => hung_up.notify_one(),
                    _ => return Ok(()),
                }
            }
        };
        std::thread::Builder::new().name("signals".into()).spawn(move || stop.send(wait()))?;
        Ok(Self { again, stopped, hangups })
    }

    /// Waits for SIGTERM or SIGINT.
    pub(crate) async fn stopped(&mut self) -> io::Result<()> {
        (&mut self.stopped).await.map_err(io::Error::other)?
    }

    /// Restarts the process in place, handing it `listener`. Returns only if that fails or a stop signal came first.
    pub(crate) async fn start_again(mut self, listener: TcpListener) -> io::Result<()> {
        let _ = self.again.try_send(listener);
        kill(Pid::this(), Signal::SIGUSR1)?;
        self.stopped().await
    }
}

/// Replaces this process with a new run of the same program and arguments, with `listener` as its standard input.
fn execute(listener: TcpListener) -> io::Result<()> {
    let (mut program, mut arguments) = (Command::new(std::env::current_exe()?), std::env::args_os());
    let name = arguments.next().unwrap_or_default();
    // Linux refuses to start a thread while `exec` is under way, so a request in flight may panic. The panic is no
    // fault, and must not end the process before it is replaced, so such a thread only waits for its end.
    std::panic::set_hook(Box::new(|_| {
        loop {
            std::thread::park();
        }
    }));
    let error = program.arg0(name).args(arguments).env(MARK, "1").stdin(OwnedFd::from(listener)).exec();
    drop(std::panic::take_hook());
    Err(error)
}
