//! A process other than the leader: it follows orders, and holds its counts for the leader to read.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use clicktally_dataflow::{Counts, DataflowError, Options, Plan};

use super::Cluster;
use super::crew::{Order, Report};
use super::gather::{Gathered, join};
use super::wire::Wire;
use crate::files::lock_folder;
use crate::service::{OpenError, Settings};
use crate::share::Share;
use crate::store::{Disk, Stamp, lock};
use crate::threads::{fatal, spawn};

/// The counts that the leader may still read, by their number.
#[derive(Default)]
pub(super) struct Held {
    counts: HashMap<u64, Counts>,
    next: u64,
    /// For the rows of one read.
    max_bytes: usize,
}

/// Joins the cluster as a member with this data folder, and from then on follows the leader on a thread.
pub fn follow(folder: &Path, settings: &Settings, cluster: &Arc<Cluster>) -> Result<(), OpenError> {
    let (folder_lock, state) = (lock_folder(folder)?, folder.join("state"));
    if folder.join("log").read_dir().is_ok_and(|mut files| files.next().is_some()) {
        return Err(OpenError::HasLog(folder.to_owned()));
    }
    let is_tuned = settings.options.plan == Plan::Tuned;
    let stamps = if is_tuned { Disk::stamps(&state)? } else { Vec::new() };
    let Gathered { mesh, stamp, orders: mut leader } = join(cluster, &stamps)?;
    let disk = is_tuned.then(|| Disk::open_at(&state, settings.budget, stamp)).transpose()?;
    let (mut share, _) = Share::open(Options { mesh: Some(mesh), ..settings.options.clone() }, disk)?;
    lock(&cluster.held).max_bytes = settings.budget.rows() / settings.options.workers;
    let cluster = Arc::clone(cluster);
    let follower = spawn("member", move || {
        let _held = folder_lock;
        loop {
            let (released, order): (Vec<u64>, _) =
                leader.receive().unwrap_or_else(|error| cluster.lose(0, &error));
            let report = obey(&cluster, &mut share, order).unwrap_or_else(|error| fatal(&error));
            leader.send(&report).unwrap_or_else(|error| cluster.lose(0, &error));
            // Freed outside the lock, which readers need.
            let take = |number| lock(&cluster.held).counts.remove(number);
            released.iter().map(take).for_each(drop);
        }
    });
    Ok(follower.map(drop).map_err(|error| DataflowError::Start(error.to_string()))?)
}

fn obey(cluster: &Cluster, share: &mut Share, order: Order) -> Result<Report, DataflowError> {
    let mut report = Report::default();
    match order {
        Order::Step(input, now) => {
            cluster.horizon.fetch_max(input.horizon.unwrap_or(0), Ordering::Relaxed);
            share.make_room(now)?;
            let (output, held) = (share.step(input)?, &mut *lock(&cluster.held));
            report.minutes = output.changes.minutes();
            report.counts = [output.counts, output.changes].map(|counts| {
                let summary = counts.summary()?;
                held.next += 1;
                held.counts.insert(held.next, counts);
                Some((held.next, summary))
            });
            (report.leaders, report.notes) = (output.leaders, output.notes);
            report.findings = share.dataflow.findings().clone();
        }
        Order::MakeRoom(now) => share.make_room(now)?,
        Order::Seal(stamp, kept) => {
            share.seal(Stamp { process: cluster.peers.process, ..stamp }, kept, Vec::new())?
        }
        Order::Select(selection, max_events) => {
            report.events = share.dataflow.select(&selection, max_events)?
        }
    }
    Ok(Report { health: share.health(), ..report })
}

/// Answers the leader's reads, one after another, until it hangs up.
pub(super) fn answer_reads(cluster: &Cluster, session: u64, mut wire: Wire) {
    while session == cluster.session.load(Ordering::Relaxed)
        && let Ok(request) = wire.receive_bytes()
    {
        let (held, max_bytes) =
            (|number| lock(&cluster.held).counts.get(&number).cloned(), lock(&cluster.held).max_bytes);
        if Counts::answer(&request, held, max_bytes, |part| wire.send_bytes(part))
            .and_then(|()| wire.send_bytes(&[]))
            .is_err()
        {
            return;
        }
    }
}
