//! The leader's connections to its followers, over which it broadcasts requests and reads their counts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use clicktally_dataflow::{
    Counts, Diagnostic, Findings, Input, Minute, Output, Records, Remote, RetentionBounds, Selection,
    Summary, TopK,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::node::Cluster;
use super::wire::{Purpose, Wire};
use crate::lsm::{Health, Stamp};

/// A request that the leader sends to every follower. Each follower answers with a [`FollowerReply`].
#[derive(Serialize, Deserialize)]
pub(crate) enum LeaderRequest {
    /// Runs one step, given its input and the current minute. The input has only what every worker must know.
    Step(Input, Minute),
    /// Frees sealed state while no steps are running, given the current minute.
    MakeRoom(Minute),
    /// Starts writing a checkpoint.
    Seal(Stamp, RetentionBounds),
    /// Returns the selected events, unless there are more than the given limit.
    Select(Selection, usize),
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct FollowerReply {
    pub(super) health: Option<Health>,
    /// Summaries of a step's counts and of its changes, each with the number that the follower holds the data under.
    pub(super) counts: [Option<(u64, Summary)>; 2],
    /// The minutes whose counts the step changed.
    pub(super) minutes: BTreeSet<Minute>,
    pub(super) leaders: Vec<TopK>,
    pub(super) notes: BTreeMap<Diagnostic, i64>,
    pub(super) findings: Findings,
    pub(super) events: Option<Vec<Records>>,
}

/// The combined replies of all followers to one request.
pub(crate) struct Replies {
    pub(crate) outputs: Vec<Output>,
    pub(crate) findings: Findings,
    pub(crate) minutes: BTreeSet<Minute>,
    /// The selected events, or `None` if any follower had too many.
    pub(crate) events: Option<Vec<Records>>,
}

/// Each follower, with its request connection and its last reported health. The list is empty outside a cluster.
#[derive(Default)]
pub(crate) struct Followers(Vec<(Arc<Follower>, Wire, Option<Health>)>);

/// The state of one follower that the leader shares with the threads that read its counts.
struct Follower {
    cluster: Arc<Cluster>,
    process: usize,
    /// The numbers of the counts that the follower may drop. They are sent with the next request.
    released: Mutex<Vec<u64>>,
    /// A pool of idle connections for reads. It grows to at most the peak number of concurrent reads.
    idle: Mutex<Vec<Wire>>,
}

impl Followers {
    pub(super) fn new(cluster: &Arc<Cluster>, wires: Vec<Wire>) -> Self {
        let follower = |process| Follower {
            cluster: Arc::clone(cluster),
            process,
            released: Mutex::default(),
            idle: Mutex::default(),
        };
        Self((1..).zip(wires).map(|(process, wire)| (Arc::new(follower(process)), wire, None)).collect())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Sends a request to all followers, runs the leader's `own` part meanwhile, and waits for every reply.
    pub(crate) fn broadcast<T, E>(
        &mut self,
        order: &LeaderRequest,
        own: impl FnOnce() -> Result<T, E>,
    ) -> Result<(T, Replies), E> {
        for (follower, wire, _) in &mut self.0 {
            let released = std::mem::take(&mut *follower.released.lock());
            wire.send(&(released, order)).unwrap_or_else(|error| follower.lose(&error));
        }
        let (own, mut outputs, mut events) = (own()?, Vec::new(), Some(Vec::new()));
        let (mut minutes, mut findings) = (BTreeSet::new(), Findings::default());
        for (follower, wire, health) in &mut self.0 {
            let report: FollowerReply = wire.receive().unwrap_or_else(|error| follower.lose(&error));
            let lease = |(number, summary)| {
                Counts::remote(Arc::new(RemoteCounts(Arc::clone(follower), number)), summary)
            };
            let [counts, changes] = report.counts.map(|counts| counts.map(lease).unwrap_or_default());
            outputs.push(Output {
                counts,
                changes,
                leaders: report.leaders,
                notes: report.notes,
                unsealed_bytes: 0,
            });
            events = events.zip(report.events).map(|(all, more)| [all, more].into_iter().flatten().collect());
            *health = report.health;
            minutes.extend(report.minutes);
            findings.merge(report.findings);
        }
        Ok((own, Replies { outputs, findings, minutes, events }))
    }

    /// Combines the leader's `own` health with what each follower reported in its last reply.
    pub(crate) fn health(&self, own: Health) -> Health {
        let all =
            self.0.iter().filter_map(|(follower, _, health)| Some((follower.process, health.as_ref()?)));
        all.fold(own, |all, (process, health)| all.and(process, health))
    }
}

impl Follower {
    fn lose(&self, cause: &std::io::Error) -> ! {
        self.cluster.lose(self.process, cause)
    }
}

/// A handle to counts that a follower holds under a number. The follower keeps them until the handle is dropped.
struct RemoteCounts(Arc<Follower>, u64);

impl Remote for RemoteCounts {
    fn name(&self) -> (usize, u64) {
        (self.0.process, self.1)
    }

    fn ask(&self, request: &[u8], take: &mut dyn FnMut(&[u8]) -> bool) {
        let Follower { cluster, process, idle, .. } = &*self.0;
        let mut read = || {
            let (wire, session) = (idle.lock().pop(), cluster.session.load(Ordering::Relaxed));
            let mut wire = wire.map_or_else(|| cluster.dial(*process, Purpose::Read(session)), Ok)?;
            wire.send_bytes(request)?;
            loop {
                match wire.receive_bytes()? {
                    end if end.is_empty() => break idle.lock().push(wire),
                    part if take(&part) => {}
                    // Dropping the connection stops the follower from sending the remaining parts.
                    _ => break,
                }
            }
            Ok(())
        };
        read().unwrap_or_else(|error| self.0.lose(&error));
    }
}

impl Drop for RemoteCounts {
    fn drop(&mut self) {
        self.0.released.lock().push(self.1);
    }
}
