//! How the process ends: on a signal, or by starting again in place, with its id and its HTTP socket.
//!
//! Timely's threads cannot be ended once a peer is gone. This way, recovering from a peer's crash is the
//! same code as recovering from one's own.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::sync::oneshot;

/// Set for a process that has started again. Its standard input is then the socket.
const MARK: &str = "CLICKTALLY_REJOINING";

pub(crate) fn is_rejoining() -> bool {
    std::env::var_os(MARK).is_some()
}

/// The socket that the process listened on before. Callers have been waiting in its queue.
pub(crate) fn inherited() -> io::Result<TcpListener> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Every thread blocks the signals to stop, and one waits for them. That one also starts the program again,
/// so a signal is either taken before that, or still pending after it.
pub(crate) struct Signals {
    again: mpsc::SyncSender<TcpListener>,
    stopped: oneshot::Receiver<io::Result<()>>,
}

impl Signals {
    /// Call it before any other thread is made.
    pub(crate) fn take() -> io::Result<Self> {
        let signals = Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP | Signal::SIGUSR1;
        signals.thread_block()?;
        let ((again, listeners), (stop, stopped)) = (mpsc::sync_channel(1), oneshot::channel());
        let wait = move || {
            loop {
                match signals.wait()? {
                    Signal::SIGUSR1 => listeners.try_recv().map_or(Ok(()), execute)?,
                    Signal::SIGHUP => {
                        tracing::info!("SIGHUP is ignored; restart the server to change its settings")
                    }
                    _ => return Ok(()),
                }
            }
        };
        std::thread::Builder::new().name("signals".into()).spawn(move || stop.send(wait()))?;
        Ok(Self { again, stopped })
    }

    /// Returns on SIGTERM or SIGINT.
    pub(crate) async fn stopped(&mut self) -> io::Result<()> {
        (&mut self.stopped).await.map_err(io::Error::other)?
    }

    /// Returns only if it fails, or a signal to stop came first.
    pub(crate) async fn start_again(mut self, listener: TcpListener) -> io::Result<()> {
        let _ = self.again.try_send(listener);
        kill(Pid::this(), Signal::SIGUSR1)?;
        self.stopped().await
    }
}

fn execute(listener: TcpListener) -> io::Result<()> {
    let (mut program, mut arguments) = (Command::new(std::env::current_exe()?), std::env::args_os());
    let name = arguments.next().unwrap_or_default();
    Err(program.arg0(name).args(arguments).env(MARK, "1").stdin(OwnedFd::from(listener)).exec())
}
