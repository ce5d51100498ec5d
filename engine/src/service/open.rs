//! Starts a service's threads on a recovered data folder.

use std::path::Path;
use std::sync::Arc;

use clicktally_dataflow::{DataflowError, Metrics, Plan};
use crossbeam_channel::bounded;
use parking_lot::Mutex;

use super::admission::AdmissionControl;
use super::api::{Service, waiter};
use super::archiver::{Archiver, Progress};
use super::clock::{Clock, Holds};
use super::history::Published;
use super::job::Job;
use super::raw::Raw;
use super::recovery::{OpenError, Recovery};
use super::rules;
use super::sequencer::Sequencer;
use super::settings::Settings;
use crate::env::{self, Thread};
use crate::format::Item;

/// The most requests that may wait for the sequencer, however small they are.
const QUEUE_REQUESTS: usize = 8192;

impl Service {
    /// Creates the data folder if it is missing, locks it, recovers its state and starts the service's threads.
    pub fn open(folder: &Path, settings: Settings) -> Result<Self, OpenError> {
        let Recovery { lock, state_machine, registry, log, archive, .. } =
            Recovery::run(folder, &settings, false)?;
        let (state, meters) = (state_machine.state.clone(), state_machine.meters.clone());
        let (epochs, status) = (state_machine.epochs.subscribe(), Arc::clone(&state_machine.status));
        let Published { snapshot, times } = state.read().history.latest().clone();
        let ((jobs, job_receiver), (rolled, rolls)) = (env::channel(0), bounded(1));
        let Settings { retention, archive_interval: interval, .. } = settings;
        let mut sequencer = Sequencer {
            log,
            registry,
            jobs,
            times,
            retention,
            interval,
            rolled,
            clock: Clock::new(settings.clock, &times, env::now(), retention.horizon),
            behind_ms: Arc::default(),
            probe_at: None,
            epoch: snapshot.epoch,
            horizon: snapshot.horizon,
            meters: meters.clone(),
            state: state.clone(),
            status: Arc::clone(&status),
            roll_at: Some(env::now() + interval),
            refused: Arc::default(),
            closed: state.read().days.values().map(|closed| closed.day.clone()).collect(),
            eraser: Vec::from_iter(state.read().erasures.iter().flat_map(|it| it.values.clone())).into(),
            budget: settings.budget,
            incarnation: Some(env::random().map_err(|error| DataflowError::Start(error.to_string()))?),
        };
        let holds = Holds::new(&settings.sources);
        sequencer.clock.holds = holds.clone();
        drop(snapshot);
        let sealed_state = state_machine.engine.whole_state();
        let state_machine = spawn("state-machine", move || state_machine.run(job_receiver))?;
        let admission = AdmissionControl::new(settings.queue_bytes);
        log_startup_changes(&settings, &mut sequencer, &admission)?;

        let (progress, (ends, archived)) = (Arc::<Progress>::default(), bounded(0));
        let raw = Raw {
            archive: crate::archive::Archive::open(archive.location.clone())?,
            folder: folder.to_owned(),
            state: sealed_state,
            is_reference_plan: settings.options.plan == Plan::Reference,
            budget: settings.budget,
            pin: Arc::default(),
            hours: Mutex::default(),
        };
        let (refused, behind_ms) = (Arc::clone(&sequencer.refused), Arc::clone(&sequencer.behind_ms));
        let (requests, request_receiver) = bounded(QUEUE_REQUESTS);
        let archiver = Archiver {
            requests: requests.clone(),
            pin: Arc::clone(&raw.pin),
            archive,
            log: folder.join("log"),
            status: Arc::clone(&status),
            state: state.clone(),
            retention,
            interval,
            progress: Arc::clone(&progress),
        };
        spawn("archiver", move || {
            archiver.run(&rolls);
            drop(ends);
        })?;

        let threads =
            Mutex::new(vec![spawn("sequencer", move || sequencer.run(&request_receiver))?, state_machine]);
        Ok(Self {
            requests,
            admission,
            state,
            epochs,
            budget: settings.budget,
            behind_ms,
            holds,
            meters,
            threads,
            status,
            archiving: progress,
            archived,
            raw,
            refused,
            invoicing: Mutex::default(),
            cataloguing: Mutex::default(),
            _lock: lock,
        })
    }
}

/// Logs and applies the changes that a start brings: the current clock, so that the first read does not see a stale
/// one, and any change of the validity rules.
fn log_startup_changes(
    settings: &Settings,
    sequencer: &mut Sequencer,
    admission: &AdmissionControl,
) -> Result<(), OpenError> {
    sequencer.tick();
    let (caught_up, receipt) = waiter(admission, 0, true).map_err(|_| DataflowError::Panic)?;
    sequencer.send(Job::Answer(caught_up));
    let before = receipt.wait().map_err(|_| DataflowError::Panic)?.published.snapshot;
    let change =
        rules::change(&sequencer.state.read().schedule, settings.rules, settings.rules_from, &before);
    let Some(from) = change else { return Ok(()) };
    let (steps, mut moved) = (rules::steps(from, &before, settings.budget)?, None::<Metrics>);
    drop(before);
    for from in steps {
        let (waiter, receipt) = waiter(admission, 0, true).map_err(OpenError::Rules)?;
        sequencer.commit(vec![Item::Rules { from, rules: settings.rules }], vec![waiter]);
        let after = receipt.wait().map_err(OpenError::Rules)?.published.snapshot;
        if !after.minutes.is_empty() {
            *moved.get_or_insert_default() += rules::moved(&after);
        }
    }
    rules::report(from, settings.rules, moved);
    Ok(())
}

fn spawn(name: &'static str, run: impl FnOnce() + Send + 'static) -> Result<Thread, DataflowError> {
    env::spawn(name, run).map_err(|error| DataflowError::Start(error.to_string()))
}
