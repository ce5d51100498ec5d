//! The leader's connections to its followers, over which it broadcasts requests and reads their counts.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use clicktally_dataflow::{
    Counts, Diagnostic, Findings, Minute, Output, Records, Remote, RetentionBounds, Selection, Summary, TopK,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::node::Cluster;
use super::wire::{Purpose, Wire};
use crate::lsm::{Health, Stamp};
use crate::shard::Step;

/// A request that the leader sends to every follower. Each follower answers with a [`FollowerReply`].
#[derive(Serialize, Deserialize)]
pub(crate) enum LeaderRequest {
    /// Runs one step, given the current minute. The step has only what every worker must know.
    Step(Step, Minute),
    /// Frees sealed state while no steps are running, given the current minute.
    MakeRoom(Minute),
    /// Starts writing a checkpoint.
    Seal(Stamp, RetentionBounds),
    /// Takes a snapshot of the events, and holds it for the leader to scan.
    HoldEvents,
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
    /// The minutes that a change of the policy has yet to evaluate again.
    pub(super) unfinished: Option<Range<f64>>,
    /// The number that the follower holds a snapshot of the events under.
    pub(super) events: Option<u64>,
}

/// The combined replies of all followers to one request.
pub(crate) struct Replies {
    pub(crate) outputs: Vec<Output>,
    pub(crate) findings: Findings,
    pub(crate) minutes: BTreeSet<Minute>,
    pub(crate) unfinished: Vec<Range<f64>>,
    pub(crate) events: Vec<RemoteEvents>,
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

    pub(super) fn cluster(&self) -> Option<Arc<Cluster>> {
        self.0.first().map(|(follower, ..)| Arc::clone(&follower.cluster))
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
            wire.send(&(released, follower.cluster.is_standby(), order))
                .unwrap_or_else(|error| follower.lose(&error));
        }
        let (own, mut outputs, mut events) = (own()?, Vec::new(), Vec::new());
        let (mut minutes, mut findings, mut unfinished) = (BTreeSet::new(), Findings::default(), Vec::new());
        for (follower, wire, health) in &mut self.0 {
            let report: FollowerReply = wire.receive().unwrap_or_else(|error| follower.lose(&error));
            let remote = |(number, summary)| {
                Counts::remote(Arc::new(RemoteCounts(Handle(Arc::clone(follower), number))), summary)
            };
            let [counts, changes] = report.counts.map(|counts| counts.map(remote).unwrap_or_default());
            outputs.push(Output {
                counts,
                changes,
                leaders: report.leaders,
                notes: report.notes,
                unsealed_bytes: 0,
            });
            events.extend(report.events.map(|number| RemoteEvents(Handle(Arc::clone(follower), number))));
            unfinished.extend(report.unfinished);
            *health = report.health;
            minutes.extend(report.minutes);
            findings.merge(report.findings);
        }
        Ok((own, Replies { outputs, findings, minutes, unfinished, events }))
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

/// The number under which a follower holds something for the leader. The follower keeps it until the handle is dropped.
struct Handle(Arc<Follower>, u64);

/// A snapshot of the events that a follower holds.
pub(crate) struct RemoteEvents(Handle);

impl RemoteEvents {
    /// Starts a scan on the follower, and returns a function that waits for its result.
    pub(super) fn ask(
        &self,
        selection: &Selection,
        max_events: usize,
    ) -> impl FnOnce() -> io::Result<Option<Vec<Records>>> + use<'_> {
        let Handle(follower, number) = &self.0;
        let purpose = Purpose::Select(follower.cluster.session.load(Ordering::Relaxed));
        let wire = follower.cluster.dial(follower.process, purpose);
        let wire = wire.and_then(|mut wire| wire.send(&(number, selection, max_events)).map(|()| wire));
        move || {
            let answer = wire.and_then(|mut wire| wire.receive::<Result<_, String>>());
            answer.unwrap_or_else(|error| follower.lose(&error)).map_err(io::Error::other)
        }
    }
}

/// Counts that a follower holds.
struct RemoteCounts(Handle);

impl Remote for RemoteCounts {
    fn name(&self) -> (usize, u64) {
        (self.0.0.process, self.0.1)
    }

    fn ask(&self, request: &[u8], take: &mut dyn FnMut(&[u8]) -> bool) {
        let follower @ Follower { cluster, process, idle, .. } = &*self.0.0;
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
        read().unwrap_or_else(|error| follower.lose(&error));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.released.lock().push(self.1);
    }
}
