//! Several servers in one simulation. They share the time and the object store, and each can fail on its own.

use std::sync::Arc;
use std::time::Duration;

use super::process::Process;
use crate::env::current::{Environment, replace};
use crate::env::threads::spawn;

pub(super) fn environment(process: &Process) -> Arc<Environment> {
    let process = Arc::new(process.clone());
    Arc::new(Environment { files: process.clone(), clock: process.clone(), objects: Some(process) })
}

/// Starts servers. They use one disk, so each needs a folder of its own.
pub struct Servers(pub(super) Process);

/// The threads of one start of a server.
pub struct Server(Process);

impl Servers {
    /// Runs `main` on a thread of a new server.
    pub fn start(&self, main: impl FnOnce() + Send + 'static) -> std::io::Result<Server> {
        let server = self.0.another_server();
        let own = replace(environment(&server));
        let started = spawn("server", main);
        replace(own);
        started.map(|_| Server(server))
    }
}

impl Server {
    /// Ends the server's threads wherever they are.
    pub fn kill(self) {
        self.0.kill_server();
    }

    /// Keeps the server's threads from running for `time`, as SIGSTOP does.
    pub fn freeze(&self, time: Duration) {
        let now = self.0.world.lock().time;
        let until = &mut self.0.server.lock().frozen_until;
        *until = (now + time).max(*until);
    }

    /// Cuts the server off from the object store for `time`.
    pub fn cut_off(&self, time: Duration) {
        self.0.server.lock().cut_off_until = self.0.world.lock().time + time;
    }

    /// Returns why the server has exited on purpose, if it has. It must still be killed.
    pub fn exit_cause(&self) -> Option<String> {
        self.0.server.lock().exit_cause.clone()
    }
}
