//! Runs timely's cluster mode over connections that the caller opens and monitors.

use std::io;
use std::net::Shutdown;
use std::sync::Arc;

use timely::communication::allocator::ProcessBuilder;
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::allocator::zero_copy::stream::Stream;
use timely::communication::{AllocatorBuilder, Hooks};

/// The processes that run one dataflow together. All must have the same options, and all must take every step.
#[derive(Debug, Clone)]
pub struct ClusterNetwork {
    /// The connection to each process, by process index. The entry for this process is `None`.
    pub links: Vec<Option<Arc<dyn Link>>>,
}

/// A connection to another process. Timely would panic on losing a peer, so when the connection fails, these methods
/// must report the failure by other means and never return.
pub trait Link: Send + Sync + std::fmt::Debug {
    /// Reads at least one byte into `buffer` and returns the number of bytes read.
    fn read(&self, buffer: &mut [u8]) -> usize;

    /// Writes all the bytes.
    fn write(&self, bytes: &[u8]);
}

impl ClusterNetwork {
    /// Starts timely's network threads and returns a channel allocator for each local worker.
    pub(crate) fn allocators(&self, workers: usize) -> Result<Vec<AllocatorBuilder>, String> {
        let (hooks, process) = (Hooks::default(), self.links.iter().position(Option::is_none).unwrap_or(0));
        let local = ProcessBuilder::new_typed_vector(workers, hooks.refill.clone(), hooks.spill.clone());
        let sockets = self.links.iter().map(|link| link.clone().map(Socket)).collect();
        let started = initialize_networking_from_sockets(local, sockets, process, workers, hooks);
        let (builders, threads) = started.map_err(|error| error.to_string())?;
        // Dropping this guard would block until every other process has ended.
        std::mem::forget(threads);
        Ok(builders.into_iter().map(AllocatorBuilder::Tcp).collect())
    }
}

/// Adapts a [`Link`] to the stream interface that timely expects.
struct Socket(Arc<dyn Link>);

impl io::Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.0.read(buffer))
    }
}

impl io::Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Socket {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(Arc::clone(&self.0)))
    }

    fn set_nonblocking(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn shutdown(&self, _: Shutdown) -> io::Result<()> {
        Ok(())
    }
}
