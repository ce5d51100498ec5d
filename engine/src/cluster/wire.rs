//! A TCP connection between two processes, which carries length-prefixed frames once the handshake is done.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::lsm::Stamp;

const MAX_FRAME_BYTES: u64 = 4 << 30;

/// What a connection is for. Each `u64` is the session id of the rendezvous that the connection belongs to.
#[derive(Serialize, Deserialize)]
pub(super) enum Purpose {
    /// A follower joins the leader, with its settings fingerprint and its checkpoints. The leader then sends its
    /// requests on this connection.
    Join(Vec<(String, [u8; 32])>, Vec<Stamp>),
    /// Timely exchanges data between workers.
    Data(u64),
    /// Two processes exchange heartbeats.
    Pulse(u64),
    /// The leader reads a follower's counts.
    Read(u64),
    /// The leader scans a follower's events, once.
    Select(u64),
    /// A process reads another's part of a checkpoint.
    Part(Stamp),
    /// A follower forwards HTTP requests to the leader.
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

    /// Sets the timeout for each later read, where `None` means no timeout.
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

    /// Reads exactly `N` unframed bytes, and fails if that takes past `deadline`.
    pub(super) fn read_by<const N: usize>(&mut self, deadline: Instant) -> io::Result<[u8; N]> {
        let (mut bytes, mut filled) = ([0; N], 0);
        while filled < N {
            // Once the deadline has passed, the timeout is zero. The socket rejects that, which also ends the loop.
            self.wait_at_most(Some(deadline.saturating_duration_since(Instant::now())))?;
            match self.0.read(&mut bytes[filled..]).map_err(closed)? {
                0 => return Err(closed(io::ErrorKind::UnexpectedEof.into())),
                count => filled += count,
            }
        }
        Ok(bytes)
    }
}

/// Rewords an end-of-file or timeout error as a message about the peer that a user can understand.
pub(super) fn closed(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => io::Error::other("it closed the connection"),
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => io::Error::other("it does not answer"),
        _ => error,
    }
}
