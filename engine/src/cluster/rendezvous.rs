//! Forms the cluster: the followers report to the leader, the leader chooses the checkpoint to start from, and then
//! every process connects to every other. After that, heartbeats detect a lost peer.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use clicktally_dataflow::{ClusterNetwork, Link};
use serde::{Deserialize, Serialize};

use super::followers::Followers;
use super::node::{Cluster, ClusterError, ClusterStatus};
use super::offer::Offer;
use super::start::{Move, Start};
use super::wire::{Purpose, Wire, closed};
use crate::lsm::{Disk, Stamp};

/// The interval between heartbeats.
const PULSE: Duration = Duration::from_millis(200);
/// How long a peer may go without a heartbeat before it counts as lost.
const SILENCE: Duration = Duration::from_secs(4);

/// What a process says that it waits for while the cluster changes its size.
const MOVING: &str = "sealed state is being moved between the processes";

/// The leader's message to a follower that has asked to join.
#[derive(Serialize, Deserialize)]
enum Invitation {
    Waiting(String),
    Refused(String),
    /// All processes are there, and the leader may take any time to choose a checkpoint.
    Gathered,
    /// Tells the follower to stage its part of a new checkpoint with this id, and to answer once it has.
    Move(Move, u64),
    /// Tells the follower to start, with the session id and the id of the checkpoint that all processes have, if any.
    Start(u64, Option<u64>),
}

/// The result of a successful rendezvous.
pub(crate) struct Joined<T> {
    pub(crate) mesh: ClusterNetwork,
    /// This process's checkpoint to start from.
    pub(crate) stamp: Option<Stamp>,
    /// The request connections: to the followers on the leader, and to the leader on a follower.
    pub(crate) orders: T,
}

/// The leader's connections to all followers, before they have been told where to start.
pub(crate) struct Gathering {
    cluster: Arc<Cluster>,
    wires: Vec<Wire>,
    /// The parts of checkpoints that each follower has.
    pub(crate) stamps: Vec<Vec<Stamp>>,
}

impl Gathering {
    /// Blocks until every follower has joined.
    pub(crate) fn gather(cluster: &Arc<Cluster>) -> Result<Self, ClusterError> {
        let (wires, stamps) = await_followers(cluster)?.into_iter().unzip();
        let mut gathering = Self { cluster: Arc::clone(cluster), wires, stamps };
        gathering.with_each(|wire| wire.send(&Invitation::Gathered).and_then(|()| wire.wait_at_most(None)));
        Ok(gathering)
    }

    /// Moves state if `start` says so, and then starts all processes. The leader's own parts are in the folder `state`,
    /// and those that it has been given are in the folders `given`.
    pub(crate) fn start(
        mut self,
        start: Option<Start>,
        state: &Path,
        given: Vec<PathBuf>,
    ) -> Result<Joined<Followers>, ClusterError> {
        let session = getrandom::u64().map_err(io::Error::other)?;
        let stamp = match start {
            Some(Start::Move(plan)) => {
                *self.cluster.offer.lock() = Offer::Folders([&[state.to_owned()], &given[..]].concat());
                self.with_each(|wire| wire.send(&Invitation::Move(plan.clone(), session)));
                self.cluster.standing.send_replace(ClusterStatus::Gathering(MOVING.into()));
                let stamp = plan.stage(session, state, given, Some(&self.cluster))?;
                self.with_each(Wire::receive::<()>);
                Some(stamp)
            }
            Some(Start::Resume(stamp)) => Some(stamp),
            None => None,
        };
        self.with_each(|wire| wire.send(&Invitation::Start(session, stamp.map(|it| it.id))));
        let Self { cluster, wires, .. } = self;
        Ok(Joined { mesh: connect(&cluster, session)?, stamp, orders: Followers::new(&cluster, wires) })
    }

    fn with_each(&mut self, exchange: impl Fn(&mut Wire) -> io::Result<()>) {
        for (process, wire) in (1..).zip(&mut self.wires) {
            exchange(wire).unwrap_or_else(|error| self.cluster.lose(process, &error));
        }
    }
}

fn await_followers(cluster: &Cluster) -> Result<Vec<(Wire, Vec<Stamp>)>, ClusterError> {
    let mut followers: Vec<Option<(Wire, Vec<Stamp>)>> =
        cluster.peers.addresses[1..].iter().map(|_| None).collect();
    let (start, mut refusal) = (Instant::now(), String::new());
    while followers.iter().any(Option::is_none) {
        let missing =
            (1..).zip(&followers).filter(|(_, it)| it.is_none()).map(|(process, _)| cluster.name(process));
        let waiting = format!("waiting for {}{refusal}", missing.collect::<Vec<_>>().join(" and "));
        wait(cluster, start, &waiting)?;
        let word = Invitation::Waiting(waiting);
        for follower in &mut followers {
            follower.take_if(|(wire, _)| wire.send(&word).and_then(|()| wire.receive::<()>()).is_err());
        }
        let Ok((process, Purpose::Join(fingerprint, stamps), mut wire)) = cluster.calls.recv_timeout(PULSE)
        else {
            continue;
        };
        let differs = cluster.fingerprint.iter().find(|setting| !fingerprint.contains(setting));
        match (differs, process.checked_sub(1).and_then(|index| followers.get_mut(index))) {
            (None, Some(follower)) => {
                *follower = wire.wait_at_most(Some(SILENCE / 2)).ok().map(|()| (wire, stamps))
            }
            (differs, _) => {
                let why = format!("the two differ in {}", differs.map_or("--peers", |(name, _)| name));
                refusal = format!("; process {process} was refused: {why}");
                let _ = wire.send(&Invitation::Refused(why));
            }
        }
    }
    Ok(followers.into_iter().flatten().collect())
}

/// Runs a follower's side of the rendezvous: reports to the leader, with retries, until the leader says to start.
///
/// `state` is the folder of its sealed state, if its plan has any.
pub(super) fn join(cluster: &Arc<Cluster>, state: Option<&Path>) -> Result<Joined<Wire>, ClusterError> {
    let (mut start, mut leader) = (Instant::now(), None::<Wire>);
    let mut own = state.map_or(Ok(Vec::new()), Disk::stamps)?;
    *cluster.offer.lock() = Offer::Folders(Vec::from_iter(state.map(Path::to_owned)));
    loop {
        let mut hear = || {
            let mut wire = match leader.take() {
                Some(wire) => wire,
                None => {
                    let wire = cluster.dial(0, Purpose::Join(cluster.fingerprint.clone(), own.clone()))?;
                    wire.wait_at_most(Some(SILENCE * 2)).map(|()| wire)?
                }
            };
            io::Result::Ok((wire.receive()?, wire))
        };
        match hear() {
            Ok((Invitation::Start(session, id), wire)) => {
                let stamp = own.iter().find(|stamp| Some(stamp.id) == id).copied();
                return Ok(Joined { mesh: connect(cluster, session)?, stamp, orders: wire });
            }
            Ok((Invitation::Waiting(waiting), mut wire)) => {
                wait(cluster, start, &waiting)?;
                leader = wire.send(&()).ok().map(|()| wire);
            }
            Ok((Invitation::Gathered, wire)) => leader = wire.wait_at_most(None).ok().map(|()| wire),
            Ok((Invitation::Move(plan, id), mut wire)) => {
                let state = state.ok_or_else(|| io::Error::other("this plan has no sealed state"))?;
                cluster.standing.send_replace(ClusterStatus::Gathering(MOVING.into()));
                plan.stage(id, state, Vec::new(), Some(cluster))?;
                (own, start, leader) =
                    (Disk::stamps(state)?, Instant::now(), wire.send(&()).ok().map(|()| wire));
            }
            Ok((Invitation::Refused(why), _)) => return Err(ClusterError::Refused(why)),
            Err(error)
                if error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none() =>
            {
                return Err(ClusterError::Refused(error.to_string()));
            }
            Err(error) => {
                wait(cluster, start, &format!("waiting for {}: {error}", cluster.name(0)))?;
                std::thread::sleep(PULSE);
            }
        }
    }
}

/// Publishes what this process is waiting for, and fails once the time limit for joining has passed.
fn wait(cluster: &Cluster, start: Instant, waiting: &str) -> Result<(), ClusterError> {
    let standing = ClusterStatus::Gathering(waiting.to_owned());
    if cluster.standing.send_replace(standing.clone()) != standing {
        tracing::info!("{waiting}");
    }
    let patience = cluster.peers.patience.filter(|&patience| start.elapsed() > patience);
    patience.map_or(Ok(()), |patience| Err(ClusterError::Missing { waiting: waiting.to_owned(), patience }))
}

/// Connects to each lower-numbered process, and accepts connections from each higher-numbered one. From this point on,
/// any failure breaks the cluster.
fn connect(cluster: &Arc<Cluster>, session: u64) -> Result<ClusterNetwork, ClusterError> {
    cluster.session.store(session, Ordering::Relaxed);
    let (own, deadline) = (cluster.peers.process, Instant::now() + SILENCE * 2);
    let mut streams: Vec<[Option<TcpStream>; 2]> =
        cluster.peers.addresses.iter().map(|_| [None, None]).collect();
    for (process, pair) in streams[..own].iter_mut().enumerate() {
        *pair = [Purpose::Data(session), Purpose::Pulse(session)].map(|purpose| {
            Some(
                cluster
                    .dial(process, purpose)
                    .unwrap_or_else(|error| cluster.lose(process, &error))
                    .into_stream(),
            )
        });
    }
    while let Some(missing) = (own + 1..streams.len()).find(|&it| streams[it].iter().any(Option::is_none)) {
        match cluster.calls.recv_deadline(deadline) {
            Ok((process, Purpose::Data(it), wire)) if it == session => {
                streams[process][0] = Some(wire.into_stream())
            }
            Ok((process, Purpose::Pulse(it), wire)) if it == session => {
                streams[process][1] = Some(wire.into_stream())
            }
            Ok(_) => {}
            Err(_) => cluster.lose(missing, &"it did not connect"),
        }
    }
    let mut links = Vec::new();
    for (process, [data, pulse]) in streams.into_iter().enumerate() {
        let line = |stream| Line { cluster: Arc::clone(cluster), process, stream };
        pulse.map(line).map(|line| crate::env::spawn("pulse", move || line.pulse())).transpose()?;
        links.push(data.map(|stream| Arc::new(line(stream)) as Arc<dyn Link>));
    }
    cluster.standing.send_if_modified(|it| {
        !matches!(it, ClusterStatus::Broken(_))
            && std::mem::replace(it, ClusterStatus::Whole) != ClusterStatus::Whole
    });
    tracing::info!(process = own, of = links.len(), "the cluster is whole");
    Ok(ClusterNetwork { links })
}

/// A connection whose failure breaks the cluster.
#[derive(Debug)]
struct Line {
    cluster: Arc<Cluster>,
    process: usize,
    stream: TcpStream,
}

impl Line {
    /// Exchanges heartbeats until the peer is lost. A frozen process or a cut cable closes no socket, so only missing
    /// heartbeats reveal it.
    fn pulse(&self) {
        let beat = || {
            self.stream.set_read_timeout(Some(SILENCE))?;
            (&self.stream).write_all(&[0])?;
            self.read(&mut [0; 64]);
            std::thread::sleep(PULSE);
            io::Result::Ok(())
        };
        loop {
            beat().unwrap_or_else(|error| self.cluster.lose(self.process, &error));
        }
    }
}

impl Link for Line {
    fn read(&self, buffer: &mut [u8]) -> usize {
        loop {
            match (&self.stream).read(buffer) {
                Ok(0) => self.cluster.lose(self.process, &closed(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) => return count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => self.cluster.lose(self.process, &closed(error)),
            }
        }
    }

    fn write(&self, bytes: &[u8]) {
        self.cluster.sent_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        (&self.stream).write_all(bytes).unwrap_or_else(|error| self.cluster.lose(self.process, &error));
    }
}
