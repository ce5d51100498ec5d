//! A follower process, which carries out the leader's requests and holds its counts for the leader to read.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use clicktally_dataflow::{DataflowError, Options, Plan};

use super::followers::{FollowerReply, LeaderRequest};
use super::node::{Cluster, ClusterError};
use super::offer::Offer;
use super::rendezvous::{Joined, join};
use crate::env::{FolderLock, MemoryBudget, create_folder, fatal, spawn};
use crate::lsm::{Disk, Stamp};
use crate::shard::{Shard, Step};

/// Joins the cluster as a follower with this data folder, and then starts a thread that serves the leader's requests.
pub fn follow(
    folder: &Path,
    options: &Options,
    budget: MemoryBudget,
    cluster: &Arc<Cluster>,
) -> Result<(), ClusterError> {
    create_folder(folder)?;
    let (folder_lock, state) = (FolderLock::take(folder)?, folder.join("state"));
    if folder.join("log").read_dir().is_ok_and(|mut files| files.next().is_some()) {
        return Err(ClusterError::HasLog(folder.to_owned()));
    }
    let is_tuned = options.plan == Plan::Tuned;
    let Joined { mesh, stamp, orders: mut leader } = join(cluster, is_tuned.then_some(&state))?;
    let disk = is_tuned.then(|| Disk::open_at(&state, budget, stamp)).transpose()?;
    let (mut shard, _) = Shard::open(Options { mesh: Some(mesh), ..options.clone() }, disk)?;
    *cluster.offer.lock() = Offer::Running(shard.shared().map(Arc::downgrade).unwrap_or_default());
    cluster.held.lock().max_bytes = budget.rows() / options.workers;
    let cluster = Arc::clone(cluster);
    let follower = spawn("follower", move || {
        let _held = folder_lock;
        loop {
            let (released, is_standby, order): (Vec<u64>, _, _) =
                leader.receive().unwrap_or_else(|error| cluster.lose(0, &error));
            cluster.is_standby.store(is_standby, Ordering::Relaxed);
            let report = obey(&cluster, &mut shard, order).unwrap_or_else(|error| fatal(&error));
            leader.send(&report).unwrap_or_else(|error| cluster.lose(0, &error));
            // The released counts are freed outside the lock, because reads need the lock.
            let take = |number| {
                let mut held = cluster.held.lock();
                (held.counts.remove(number), held.events.remove(number))
            };
            released.iter().map(take).for_each(drop);
        }
    });
    Ok(follower.map(drop).map_err(|error| DataflowError::Start(error.to_string()))?)
}

/// Carries out one request from the leader on this process's shard.
fn obey(cluster: &Cluster, shard: &mut Shard, order: LeaderRequest) -> Result<FollowerReply, DataflowError> {
    let mut report = FollowerReply::default();
    match order {
        LeaderRequest::Step(step, now) => {
            if let Step::Input(input) = &step {
                cluster.horizon.fetch_max(input.horizon.unwrap_or(0), Ordering::Relaxed);
            }
            shard.make_room(now)?;
            let (output, held) = (shard.step(step, now, &mut drop)?, &mut *cluster.held.lock());
            report.minutes = output.changes.minutes();
            report.counts = [output.counts, output.changes].map(|counts| {
                let summary = counts.summary()?;
                held.next += 1;
                held.counts.insert(held.next, counts);
                Some((held.next, summary))
            });
            (report.leaders, report.notes) = (output.leaders, output.notes);
            (report.findings, report.unfinished) =
                (shard.dataflow.findings().clone(), shard.dataflow.unfinished());
        }
        LeaderRequest::MakeRoom(now) => shard.make_room(now)?,
        LeaderRequest::Seal(stamp, kept) => {
            shard.seal(Stamp { process: cluster.peers.process, ..stamp }, kept, Default::default())?
        }
        LeaderRequest::HoldEvents => {
            let (events, held) = (shard.dataflow.events()?, &mut *cluster.held.lock());
            held.next += 1;
            held.events.insert(held.next, Arc::new(events));
            report.events = Some(held.next);
        }
    }
    Ok(FollowerReply { health: shard.health(), ..report })
}
