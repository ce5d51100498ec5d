//! One process's end of a cluster: its listener, its connections, and whether the cluster is whole.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use clicktally_dataflow::{Counts, DataflowError, EventSnapshot, Minute};
use crossbeam_channel::{Receiver, Sender, bounded};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, watch};

use super::offer::{Offer, answer};
use super::wire::{Purpose, Wire};
use crate::env::FileError;

/// The most incoming connections that may be in their handshake at once.
const MAX_HANDSHAKES: usize = 256;

/// The most authenticated connections that may wait in a queue to be picked up.
const MAX_CALLS: usize = 1024;

/// The configuration of one process in a cluster.
#[derive(Clone)]
pub struct Peers {
    /// The host and port at which each process accepts connections from the others.
    pub addresses: Vec<String>,
    /// The index of this process in `addresses`. Process 0 is the leader.
    pub process: usize,
    /// The shared secret that authenticates the processes. It is never sent.
    pub secret: String,
    /// The settings that must be equal in all processes, each as a name and a value. Values are only compared, so any
    /// text format will do.
    pub alike: Vec<(&'static str, String)>,
    /// How long to wait for the other processes to join, where `None` means forever.
    pub patience: Option<Duration>,
}

/// Whether a cluster can serve requests.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ClusterStatus {
    /// The processes are still joining. The text says what this one is waiting for.
    Gathering(String),
    /// All processes are connected.
    Whole,
    /// A peer was lost, for the given reason. The cluster cannot recover until its processes restart.
    Broken(String),
}

/// Why a cluster cannot be joined.
#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    /// This process cannot listen on its address.
    #[error("cannot listen for peers on {0}: {1}; is that this machine's place in --peers?")]
    Listen(String, io::Error),
    /// Another process did not join in time.
    #[error("gave up after {} s of {waiting}; check that it runs, with the same settings and --peers, and the network", patience.as_secs())]
    Missing {
        /// A description of what this process was waiting for.
        waiting: String,
        /// The time limit that ran out.
        patience: Duration,
    },
    /// The leader refused this process, because the two differ in their secret, build or settings.
    #[error("process 0 refuses this process: {0}")]
    Refused(String),
    /// A follower was given the leader's data folder, whose log it would ignore.
    #[error("{}: this data folder has a log, so it is process 0's; give each other process an empty one", .0.display())]
    HasLog(std::path::PathBuf),
    /// A follower's data folder cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// A follower's dataflow failed to start.
    #[error(transparent)]
    Dataflow(#[from] DataflowError),
    /// A local I/O operation failed.
    #[error("cannot join the cluster: {0}")]
    Io(#[from] io::Error),
}

/// One process's end of a cluster.
pub struct Cluster {
    pub(super) peers: Peers,
    /// The handshake key, which is derived from the secret.
    pub(super) key: [u8; 32],
    /// The name and keyed hash of each setting that must be equal in all processes, starting with the executable.
    pub(super) fingerprint: Vec<(String, [u8; 32])>,
    pub(super) standing: watch::Sender<ClusterStatus>,
    /// The random id of the current rendezvous, which tells its connections from those of an earlier one.
    pub(super) session: AtomicU64,
    /// Authenticated incoming connections for the rendezvous, each with the caller's process number.
    pub(super) calls: Receiver<(usize, Purpose, Wire)>,
    /// Authenticated incoming connections on which followers forward HTTP requests.
    requests: tokio::sync::Mutex<mpsc::Receiver<TcpStream>>,
    pub(super) held: Mutex<Held>,
    pub(super) offer: Mutex<Offer>,
    pub(super) horizon: AtomicU32,
    /// Whether the cluster is a standby of a shared log.
    pub(crate) is_standby: AtomicBool,
    pub(super) sent_bytes: AtomicU64,
    strays: AtomicU64,
}

impl std::fmt::Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "process {} of {:?}", self.peers.process, self.peers.addresses)
    }
}

impl Cluster {
    /// Binds this process's address, and starts a thread that accepts connections from the other processes.
    pub fn listen(peers: Peers) -> Result<Arc<Self>, ClusterError> {
        let address = &peers.addresses[peers.process];
        let listener =
            TcpListener::bind(address).map_err(|error| ClusterError::Listen(address.clone(), error))?;
        let build =
            blake3::Hasher::new().update_reader(std::fs::File::open(std::env::current_exe()?)?)?.finalize();
        let alike = [("the build of clicktally", build.to_string()), ("--peers", peers.addresses.join(","))];
        let key = blake3::derive_key("clicktally 1 cluster handshake", peers.secret.as_bytes());
        let hash = |(name, value): &(&str, String)| {
            (name.to_string(), blake3::keyed_hash(&key, value.as_bytes()).into())
        };
        let ((call, calls), (request, requests)) = (bounded(MAX_CALLS), mpsc::channel(MAX_CALLS));
        let cluster = Arc::new(Self {
            fingerprint: alike.iter().chain(&peers.alike).map(hash).collect(),
            peers,
            key,
            standing: watch::Sender::new(ClusterStatus::Gathering("starting".into())),
            session: 0.into(),
            calls,
            requests: requests.into(),
            held: Mutex::default(),
            offer: Mutex::new(Offer::Folders(Vec::new())),
            horizon: 0.into(),
            is_standby: false.into(),
            sent_bytes: 0.into(),
            strays: 0.into(),
        });
        let shared = Arc::clone(&cluster);
        crate::env::spawn("peers", move || shared.accept(&listener, &call, &request))?;
        Ok(cluster)
    }

    /// Returns the number of this process and the addresses of all processes.
    pub fn place(&self) -> (usize, &[String]) {
        (self.peers.process, &self.peers.addresses)
    }

    /// Returns a channel that holds the cluster's current status.
    pub fn standing(&self) -> watch::Receiver<ClusterStatus> {
        self.standing.subscribe()
    }

    /// Opens a connection from a follower to the leader's HTTP API.
    pub fn call_leader(&self) -> io::Result<TcpStream> {
        self.dial(0, Purpose::Http).map(Wire::into_stream)
    }

    /// Waits, on the leader, for the next connection that a follower opens with [`Self::call_leader`].
    pub async fn next_call(&self) -> Option<TcpStream> {
        self.requests.lock().await.recv().await
    }

    /// Returns, on a follower, the horizon as of the latest step.
    pub fn horizon(&self) -> Minute {
        self.horizon.load(Ordering::Relaxed)
    }

    /// Returns, on a follower, whether the cluster was a standby of a shared log as of the latest step.
    pub fn is_standby(&self) -> bool {
        self.is_standby.load(Ordering::Relaxed)
    }

    /// Returns how many bytes this process's workers have sent to the workers of other processes.
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes.load(Ordering::Relaxed)
    }

    /// Returns how many incoming connections were dropped without completing the handshake.
    pub fn strays(&self) -> u64 {
        self.strays.load(Ordering::Relaxed)
    }

    /// Accepts connections forever, authenticates each on a thread of its own, and routes it by its purpose.
    fn accept(
        self: &Arc<Self>,
        listener: &TcpListener,
        calls: &Sender<(usize, Purpose, Wire)>,
        requests: &mpsc::Sender<TcpStream>,
    ) {
        let seats = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        for stream in listener.incoming() {
            let (cluster, calls, requests) = (Arc::clone(self), calls.clone(), requests.clone());
            let take = |(stream, seat)| {
                crate::env::spawn("peer", move || match (cluster.greet(stream), drop(seat)).0 {
                    Ok((_, Purpose::Http, wire)) => drop(requests.try_send(wire.into_stream())),
                    Ok((_, Purpose::Read(session), wire)) => answer_reads(&cluster, session, wire),
                    Ok((_, Purpose::Select(session), wire)) => drop(answer_select(&cluster, session, wire)),
                    Ok((_, Purpose::Part(stamp), wire)) => {
                        let offer = cluster.offer.lock().clone();
                        drop(answer(&offer, stamp, wire));
                    }
                    Ok(call) => drop(calls.try_send(call)),
                    Err(_) => _ = cluster.strays.fetch_add(1, Ordering::Relaxed),
                })
            };
            if stream
                .ok()
                .zip(Arc::clone(&seats).try_acquire_owned().ok())
                .map(take)
                .is_none_or(|it| it.is_err())
            {
                self.strays.fetch_add(1, Ordering::Relaxed);
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }

    pub(super) fn name(&self, process: usize) -> String {
        format!("process {process} ({})", self.peers.addresses[process])
    }

    /// Marks the cluster as broken by the loss of `process`, and parks the calling thread until this process restarts.
    pub(super) fn lose(&self, process: usize, cause: &dyn Display) -> ! {
        self.standing.send_if_modified(|standing| {
            let is_first = !matches!(standing, ClusterStatus::Broken(_));
            if is_first {
                *standing = ClusterStatus::Broken(format!("lost {}: {cause}", self.name(process)));
            }
            is_first
        });
        loop {
            std::thread::park();
        }
    }
}

/// The counts and the events that a follower holds for the leader to read, by their number.
#[derive(Default)]
pub(super) struct Held {
    pub(super) counts: HashMap<u64, Counts>,
    pub(super) events: HashMap<u64, Arc<EventSnapshot>>,
    /// The number that was given out last.
    pub(super) next: u64,
    /// The memory limit for the rows of one read.
    pub(super) max_bytes: usize,
}

/// Answers the leader's reads, one after another, until it hangs up.
pub(super) fn answer_reads(cluster: &Cluster, session: u64, mut wire: Wire) {
    while session == cluster.session.load(Ordering::Relaxed)
        && let Ok(request) = wire.receive_bytes()
    {
        let (held, max_bytes) =
            (|number| cluster.held.lock().counts.get(&number).cloned(), cluster.held.lock().max_bytes);
        if Counts::answer(&request, held, max_bytes, |part| wire.send_bytes(part))
            .and_then(|()| wire.send_bytes(&[]))
            .is_err()
        {
            return;
        }
    }
}

/// Answers one scan of the events that this follower holds.
fn answer_select(cluster: &Cluster, session: u64, mut wire: Wire) -> io::Result<()> {
    let (number, selection, max_events): (u64, _, _) = wire.receive()?;
    let held = cluster.held.lock().events.get(&number).cloned();
    let events =
        held.filter(|_| session == cluster.session.load(Ordering::Relaxed)).ok_or(io::ErrorKind::NotFound)?;
    wire.send(&events.select(&selection, max_events, &false.into()).map_err(|error| error.to_string()))
}
