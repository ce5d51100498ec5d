//! The challenge-response handshake in which two processes prove that they know the cluster secret without sending it.

use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::node::Cluster;
use super::wire::{Purpose, Wire};

const MAGIC: &[u8; 16] = b"clicktally-peer1";

/// The time limit for a whole handshake, so that a caller cannot hold a handshake slot by sending slowly.
const HANDSHAKE: Duration = Duration::from_secs(3);

impl Cluster {
    /// Connects to `process`, authenticates, and states the connection's purpose. Fails with
    /// [`io::ErrorKind::PermissionDenied`] if the secrets differ.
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

    /// Authenticates an incoming connection, and returns the caller's process number and purpose. Nothing that the
    /// caller sends is deserialized before it has proved that it knows the secret.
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

    /// Returns the keyed hash of both nonces that `side` must send: 0 is the caller, and 1 the called process.
    /// Comparing a `blake3::Hash` takes constant time.
    fn proof(&self, side: u8, caller: &[u8; 32], called: &[u8; 32]) -> blake3::Hash {
        blake3::keyed_hash(&self.key, &[&[side][..], caller, called].concat())
    }
}

fn nonce() -> io::Result<[u8; 32]> {
    let mut nonce = [0; 32];
    getrandom::fill(&mut nonce).map(|()| nonce).map_err(io::Error::other)
}
