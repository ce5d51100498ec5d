//! Forms the cluster: the followers report to the leader, the leader chooses the checkpoint to start from, and then
//! every process connects to every other. After that, heartbeats detect a lost peer.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use clicktally_dataflow::{ClusterNetwork, Link};
use serde::{Deserialize, Serialize};

use super::followers::Followers;
use super::node::{Cluster, ClusterError, ClusterStatus};
use super::wire::{Purpose, Wire, closed};
use crate::lsm::Stamp;

/// The interval between heartbeats.
const PULSE: Duration = Duration::from_millis(200);
/// How long a peer may go without a heartbeat before it counts as lost.
const SILENCE: Duration = Duration::from_secs(4);

/// The leader's message to a follower that has asked to join.
#[derive(Serialize, Deserialize)]
enum Invitation {
    Waiting(String),
    Refused(String),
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

/// Returns the leader's latest checkpoint of which every process has its own part. `stamps` is indexed by process.
pub(crate) fn common(stamps: &[&[Stamp]]) -> Option<Stamp> {
    let is_whole = |first: &&Stamp| {
        let part = |process| Stamp { process, processes: stamps.len(), ..**first };
        stamps.iter().enumerate().all(|(process, own)| own.contains(&part(process)))
    };
    stamps[0].iter().filter(is_whole).max_by_key(|stamp| stamp.epoch).copied()
}

/// Runs the leader's side of the rendezvous, and blocks until every follower has joined.
///
/// If the processes have no checkpoint in common, `may_start_over` can veto the start by returning an error. Its
/// argument says whether any follower has a checkpoint.
pub(crate) fn lead<E: From<ClusterError>>(
    cluster: &Arc<Cluster>,
    own: &[Stamp],
    may_start_over: impl FnOnce(bool) -> Result<(), E>,
) -> Result<Joined<Followers>, E> {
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
    let (mut wires, stamps): (Vec<_>, Vec<_>) = followers.into_iter().flatten().unzip();
    let stamp = common(&[own].into_iter().chain(stamps.iter().map(Vec::as_slice)).collect::<Vec<_>>());
    if stamp.is_none() {
        may_start_over(stamps.iter().any(|stamps| !stamps.is_empty()))?;
    }
    let session = getrandom::u64().map_err(|error| ClusterError::Io(io::Error::other(error)))?;
    for (process, wire) in (1..).zip(&mut wires) {
        let sent = wire
            .send(&Invitation::Start(session, stamp.map(|it| it.id)))
            .and_then(|()| wire.wait_at_most(None));
        sent.unwrap_or_else(|error| cluster.lose(process, &error));
    }
    Ok(Joined { mesh: connect(cluster, session)?, stamp, orders: Followers::new(cluster, wires) })
}

/// Runs a follower's side of the rendezvous: reports to the leader, with retries, until the leader says to start.
pub(super) fn join(cluster: &Arc<Cluster>, own: &[Stamp]) -> Result<Joined<Wire>, ClusterError> {
    let (start, mut leader) = (Instant::now(), None::<Wire>);
    loop {
        let mut hear = || {
            let mut wire = match leader.take() {
                Some(wire) => wire,
                None => cluster.dial(0, Purpose::Join(cluster.fingerprint.clone(), own.to_vec()))?,
            };
            wire.wait_at_most(Some(SILENCE * 2))?;
            io::Result::Ok((wire.receive()?, wire))
        };
        match hear() {
            Ok((Invitation::Start(session, id), wire)) => {
                let stamp = own.iter().find(|stamp| Some(stamp.id) == id).copied();
                wire.wait_at_most(None)?;
                return Ok(Joined { mesh: connect(cluster, session)?, stamp, orders: wire });
            }
            Ok((Invitation::Waiting(waiting), mut wire)) => {
                wait(cluster, start, &waiting)?;
                leader = wire.send(&()).ok().map(|()| wire);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_counts_only_if_each_process_has_its_own_part() {
        let stamp = |id, process| Stamp { epoch: id * 10, id, process, processes: 2 };
        let leader = [stamp(1, 0), stamp(2, 0)];
        assert_eq!(common(&[&leader, &[stamp(2, 1), stamp(1, 1)]]), Some(stamp(2, 0)));
        assert_eq!(common(&[&leader, &[stamp(1, 1)]]), Some(stamp(1, 0)));
        let other_history = Stamp { id: 9, ..stamp(2, 1) };
        for follower in [&[][..], &leader, &[other_history]] {
            assert_eq!(common(&[&leader, follower]), None);
        }
        assert_eq!(common(&[&leader]), None);
    }
}
