//! Starts the processes of a cluster on loopback.

use super::Server;
use crate::harness::Scratch;
use crate::tools::Port;

/// Slots for up to three cluster processes, each with its own data folder, internal port and HTTP port.
pub(super) struct Machines {
    pub(super) scratch: Scratch,
    pub(super) internal: [Port; 3],
    pub(super) http: [Port; 3],
    pub(super) archive: String,
    pub(super) flags: String,
}

impl Machines {
    pub(super) fn new(flags: &str) -> Self {
        let ports = || [(); 3].map(|()| Port::free());
        Self {
            scratch: Scratch::new(),
            internal: ports(),
            http: ports(),
            archive: "archive".into(),
            flags: flags.into(),
        }
    }

    /// Builds the command for process number `process` in a cluster of `of` processes, with `more` flags.
    pub(super) fn command(&self, process: usize, of: usize, more: &str) -> std::process::Command {
        let peers: Vec<_> = self.internal[..of].iter().map(Port::to_string).collect();
        let place =
            format!("--data-dir data{process} --listen {} --peers {}", self.http[process], peers.join(","));
        self.scratch.command(&format!(
            "serve {place} --process {process} --archive {} {} {more}",
            self.archive, self.flags
        ))
    }

    pub(super) fn start(&self, process: usize, of: usize, more: &str) -> Server {
        Server::launch(self.command(process, of, more))
    }

    pub(super) fn start_all(&self, of: usize, more: &str) -> Vec<Server> {
        let servers: Vec<_> = (0..of).rev().map(|process| self.start(process, of, more)).collect();
        servers.iter().for_each(Server::wait_until_ready);
        servers.into_iter().rev().collect()
    }
}
