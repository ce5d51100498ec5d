//! A connection between two processes: the handshake in which each proves the secret, and then frames.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::lsm::Stamp;

const MAX_FRAME_BYTES: u64 = 4 << 30;

/// What a connection is for. The numbers are sessions.
#[derive(Serialize, Deserialize)]
pub(super) enum Purpose {
    /// A member reports to the leader, with its fingerprint and checkpoints. Orders come back on it.
    Join(Vec<(String, [u8; 32])>, Vec<Stamp>),
    /// Timely's own.
    Data(u64),
    /// Signs of life.
    Pulse(u64),
    /// The leader reads a member's counts.
    Read(u64),
    /// A member passes on requests.
    Http,
}

pub(super) struct Wire(pub(super) TcpStream);

impl Wire {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true).map(|()| Self(stream))
    }

    pub(super) fn into_stream(self) -> TcpStream {
        self.0
    }

    /// Limits each later read.
    pub(super) fn wait_at_most(&self, patience: Option<Duration>) -> io::Result<()> {
        self.0.set_read_timeout(patience)
    }

    pub(super) fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_bytes(&bincode::serialize(message).map_err(io::Error::other)?)
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        bincode::deserialize(&self.receive_bytes()?).map_err(io::Error::other)
    }

    pub(super) fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(&[&(bytes.len() as u64).to_le_bytes(), bytes].concat())
    }

    pub(super) fn receive_bytes(&mut self) -> io::Result<Vec<u8>> {
        let mut length = [0; 8];
        self.0.read_exact(&mut length).map_err(closed)?;
        let length = Some(u64::from_le_bytes(length)).filter(|&length| length <= MAX_FRAME_BYTES);
        let mut bytes = vec![0; length.ok_or(io::ErrorKind::InvalidData)? as usize];
        self.0.read_exact(&mut bytes).map_err(closed).map(|()| bytes)
    }

    pub(super) fn read_by<const N: usize>(&mut self, deadline: Instant) -> io::Result<[u8; N]> {
        let (mut bytes, mut filled) = ([0; N], 0);
        while filled < N {
            // A time of zero is refused, which ends it too.
            self.wait_at_most(Some(deadline.saturating_duration_since(Instant::now())))?;
            match self.0.read(&mut bytes[filled..]).map_err(closed)? {
                0 => return Err(closed(io::ErrorKind::UnexpectedEof.into())),
                count => filled += count,
            }
        }
        Ok(bytes)
    }
}

/// Puts what the system says of a connection in a user's words.
pub(super) fn closed(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => io::Error::other("it closed the connection"),
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => io::Error::other("it does not answer"),
        _ => error,
    }
}
