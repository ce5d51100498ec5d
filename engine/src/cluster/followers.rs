//! The leader's hold on the members: it gives each the same orders, and reads their counts.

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

/// A member answers each with a [`FollowerReply`].
#[derive(Serialize, Deserialize)]
pub(crate) enum LeaderRequest {
    /// Its part of a step: the input has only what every worker must know. With the current minute.
    Step(Input, Minute),
    /// Lets go of what has been sealed, though no step comes.
    MakeRoom(Minute),
    Seal(Stamp, RetentionBounds),
    /// The events that are selected, if they are at most so many.
    Select(Selection, usize),
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct FollowerReply {
    pub(super) health: Option<Health>,
    /// A step's counts and changes, each behind the number that it is held under.
    pub(super) counts: [Option<(u64, Summary)>; 2],
    /// The minutes of those changes.
    pub(super) minutes: BTreeSet<Minute>,
    pub(super) leaders: Vec<TopK>,
    pub(super) notes: BTreeMap<Diagnostic, i64>,
    pub(super) findings: Findings,
    pub(super) events: Option<Vec<Records>>,
}

/// What the members gave for an order.
pub(crate) struct Replies {
    pub(crate) outputs: Vec<Output>,
    pub(crate) findings: Findings,
    pub(crate) minutes: BTreeSet<Minute>,
    /// `None` if any had too many.
    pub(crate) events: Option<Vec<Records>>,
}

/// All members; none, outside a cluster.
#[derive(Default)]
pub(crate) struct Followers(Vec<(Arc<Member>, Wire, Option<Health>)>);

struct Member {
    cluster: Arc<Cluster>,
    process: usize,
    /// The numbers of the counts that it need hold no longer. They go with the next order.
    released: Mutex<Vec<u64>>,
    /// Connections for reads. There are at most as many as there have been reads at once.
    idle: Mutex<Vec<Wire>>,
}

impl Followers {
    pub(super) fn new(cluster: &Arc<Cluster>, wires: Vec<Wire>) -> Self {
        let member = |process| Member {
            cluster: Arc::clone(cluster),
            process,
            released: Mutex::default(),
            idle: Mutex::default(),
        };
        Self((1..).zip(wires).map(|(process, wire)| (Arc::new(member(process)), wire, None)).collect())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Gives the order, does `own` part of it meanwhile, and waits for all.
    pub(crate) fn order<T, E>(
        &mut self,
        order: &LeaderRequest,
        own: impl FnOnce() -> Result<T, E>,
    ) -> Result<(T, Replies), E> {
        for (member, wire, _) in &mut self.0 {
            let released = std::mem::take(&mut *member.released.lock());
            wire.send(&(released, order)).unwrap_or_else(|error| member.lose(&error));
        }
        let (own, mut outputs, mut events) = (own()?, Vec::new(), Some(Vec::new()));
        let (mut minutes, mut findings) = (BTreeSet::new(), Findings::default());
        for (member, wire, health) in &mut self.0 {
            let report: FollowerReply = wire.receive().unwrap_or_else(|error| member.lose(&error));
            let lease = |(number, summary)| {
                Counts::remote(Arc::new(RemoteCounts(Arc::clone(member), number)), summary)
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

    /// That of the whole cluster, as of the last order.
    pub(crate) fn health(&self, own: Health) -> Health {
        let all = self.0.iter().filter_map(|(member, _, health)| Some((member.process, health.as_ref()?)));
        all.fold(own, |all, (process, health)| all.and(process, health))
    }
}

impl Member {
    fn lose(&self, cause: &std::io::Error) -> ! {
        self.cluster.lose(self.process, cause)
    }
}

/// Counts that a member holds for as long as this lives.
struct RemoteCounts(Arc<Member>, u64);

impl Remote for RemoteCounts {
    fn name(&self) -> (usize, u64) {
        (self.0.process, self.1)
    }

    fn ask(&self, request: &[u8], take: &mut dyn FnMut(&[u8]) -> bool) {
        let Member { cluster, process, idle, .. } = &*self.0;
        let mut read = || {
            let (wire, session) = (idle.lock().pop(), cluster.session.load(Ordering::Relaxed));
            let mut wire = wire.map_or_else(|| cluster.dial(*process, Purpose::Read(session)), Ok)?;
            wire.send_bytes(request)?;
            loop {
                match wire.receive_bytes()? {
                    end if end.is_empty() => break idle.lock().push(wire),
                    part if take(&part) => {}
                    // Hanging up stops the rest.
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
