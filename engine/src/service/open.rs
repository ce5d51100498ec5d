//! Starts a service's threads on a recovered data folder.

use std::path::Path;
use std::sync::Arc;

use clicktally_dataflow::{DataflowError, Plan};
use crossbeam_channel::bounded;
use parking_lot::Mutex;

use super::admission::AdmissionControl;
use super::api::Service;
use super::archiver::{Archiver, Progress};
use super::clock::{Clock, Holds};
use super::election::Election;
use super::gate::{Gate, Sharing};
use super::history::Published;
use super::publisher::Publisher;
use crate::archive::Archive;
use crate::shared_log::Member;

use super::raw::Raw;
use super::recovery::{OpenError, Recovery};

use super::sequencer::Sequencer;
use super::settings::Settings;
use crate::env::{self, Thread};

/// The most requests that may wait for the sequencer, however small they are.
const QUEUE_REQUESTS: usize = 8192;

impl Service {
    /// Creates the data folder if it is missing, locks it, recovers its state and starts the service's threads.
    pub fn open(folder: &Path, settings: Settings) -> Result<Self, OpenError> {
        let Recovery { lock, state_machine, registry, log, mut archive, shared, .. } =
            Recovery::run(folder, &settings, false)?;
        let (state, meters) = (state_machine.state.clone(), state_machine.meters.clone());
        let (epochs, status) = (state_machine.epochs.subscribe(), Arc::clone(&state_machine.status));
        let Published { snapshot, times } = state.read().history.latest().clone();
        let ((jobs, job_receiver), (rolled, rolls)) = (env::channel(0), bounded(1));
        let Settings { retention, archive_interval: interval, .. } = settings;
        let incarnation = env::random().map_err(|error| DataflowError::Start(error.to_string()))?;
        let member = shared.as_ref().map(|(reader, _)| {
            let (address, store) =
                (settings.log.address.clone().unwrap_or_default(), Arc::clone(&reader.store));
            Arc::new(Member::new(store, incarnation, address, settings.log.failover_after))
        });
        let (gate, mut readable) = (member.clone().map(Gate::new), Archive::open(archive.location.clone())?);
        if let Some(member) = member.clone() {
            archive.fence(move || member.has_lease() && member.store.check_present().is_ok());
            readable.fence(|| false);
        }
        let mut sequencer = Sequencer {
            log,
            registry,
            jobs,
            times,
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
            settings: settings.clone(),
            incarnation: Some(incarnation),
            sharing: gate.clone().map(|gate| Sharing { gate, is_leading: false, unsettled: None }),
        };
        let holds = Holds::new(&settings.sources);
        sequencer.clock.holds = holds.clone();
        drop(snapshot);
        let sealed_state = state_machine.engine.sealed_state();
        let state_machine = spawn("state-machine", move || state_machine.run(job_receiver))?;
        let admission = AdmissionControl::new(settings.queue_bytes);
        if gate.is_none() {
            sequencer.log_startup_changes()?;
        }

        let (progress, (ends, archived)) = (Arc::<Progress>::default(), bounded(0));
        let raw = Raw {
            archive: readable,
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
            member: member.clone(),
        };
        if let (Some(member), Some((reader, is_new)), Some(sealed)) = (member, shared, raw.state.clone()) {
            let publisher = Publisher {
                member: Arc::clone(&member),
                folder: folder.to_owned(),
                sealed,
                state: state.clone(),
                status: Arc::clone(&status),
                progress: Arc::clone(&progress),
                requests: requests.clone(),
                archive_interval: interval,
            };
            let election = Election { member, reader, requests: requests.clone(), is_new };
            spawn("publisher", move || publisher.run())?;
            spawn("election", move || election.run())?;
        }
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
            gate,
            _lock: lock,
        })
    }
}

fn spawn(name: &'static str, run: impl FnOnce() + Send + 'static) -> Result<Thread, DataflowError> {
    env::spawn(name, run).map_err(|error| DataflowError::Start(error.to_string()))
}
