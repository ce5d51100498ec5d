//! The handshake in which two processes each prove the cluster's secret without sending it.

use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::node::Cluster;
use super::wire::{Purpose, Wire};

const MAGIC: &[u8; 16] = b"clicktally-peer1";

/// For all of a handshake, so that a caller cannot keep its seat by sending slowly.
const HANDSHAKE: Duration = Duration::from_secs(3);

impl Cluster {
    /// A wrong secret is [`io::ErrorKind::PermissionDenied`].
    pub(super) fn dial(&self, process: usize, purpose: Purpose) -> io::Result<Wire> {
        let mut stream = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in self.peers.addresses[process].to_socket_addrs()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, HANDSHAKE));
        }
        let (mut wire, deadline, ours) = (Wire::new(stream?)?, Instant::now() + HANDSHAKE, nonce()?);
        wire.0.write_all(MAGIC)?;
        if wire.read_by(deadline)? != *MAGIC {
            return Err(io::Error::other("what listens there is not clicktally's cluster port"));
        }
        let theirs = wire.read_by(deadline)?;
        wire.0.write_all(&[ours, *self.proof(0, &ours, &theirs).as_bytes()].concat())?;
        if self.proof(1, &ours, &theirs) != wire.read_by::<32>(deadline)? {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "its cluster secret is another"));
        }
        wire.send(&(self.peers.process, purpose))?;
        wire.wait_at_most(None).map(|()| wire)
    }

    /// Gives the caller's process and purpose. Nothing of a caller's is parsed before it has proved the secret.
    pub(super) fn greet(&self, stream: TcpStream) -> io::Result<(usize, Purpose, Wire)> {
        let (mut wire, deadline, ours) = (Wire::new(stream)?, Instant::now() + HANDSHAKE, nonce()?);
        if wire.read_by(deadline)? != *MAGIC {
            return Err(io::ErrorKind::InvalidData.into());
        }
        wire.0.write_all(&[&MAGIC[..], &ours].concat())?;
        let theirs = wire.read_by(deadline)?;
        if self.proof(0, &theirs, &ours) != wire.read_by::<32>(deadline)? {
            wire.0.write_all(&[0; 32])?;
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        wire.0.write_all(self.proof(1, &theirs, &ours).as_bytes())?;
        let (process, purpose) = wire.receive()?;
        wire.wait_at_most(None).map(|()| (process, purpose, wire))
    }

    /// Comparing it takes constant time.
    fn proof(&self, side: u8, caller: &[u8; 32], called: &[u8; 32]) -> blake3::Hash {
        blake3::keyed_hash(&self.key, &[&[side][..], caller, called].concat())
    }
}

fn nonce() -> io::Result<[u8; 32]> {
    let mut nonce = [0; 32];
    getrandom::fill(&mut nonce).map(|()| nonce).map_err(io::Error::other)
}
