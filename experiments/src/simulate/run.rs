//! One seed's run: a series of processes on one simulated machine, each with faults of its own, and then one without any.

use std::path::Path;
use std::time::Duration;

use clicktally_dataflow::Rules;
use clicktally_engine::service::{Retention, Service, Settings, check, rebuild};
use clicktally_engine::simulated::{Backup, Ending, Faults, Machine};
use clicktally_engine::{Location, MemoryBudget};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::client::{Client, FOLDER};
use super::model::{Mismatch, Write, expect, unreadable};
use super::work::requests;
use crate::random::Random;

/// The most processes that have faults.
const FAULTY_PROCESSES: usize = 14;
/// Limits that the scenarios' few clicks reach.
pub(super) const RULES: Rules = Rules { ip_rate: Some(3), subnet_rate: Some(6), ..Rules::ALL };

type Unsynced = (usize, Vec<Write>);

pub(super) struct Run<'a> {
    machine: &'a Machine,
    client: Client,
    /// A backup. If its log had bytes that were not synced, also the number of known writes and the unanswered ones.
    backup: Option<(Backup, Option<Unsynced>)>,
    /// Whether the next start has to write: it follows a restore, or changes the rules.
    needs_room: bool,
}

impl<'a> Run<'a> {
    pub(super) fn new(machine: &'a Machine, seed: u64) -> Self {
        let mut random = Random::seed_from_u64(seed);
        let two_days = random.random_bool(0.5).then_some(Duration::from_secs(2 * 86_400));
        let settings = Settings {
            rules: if random.random_bool(0.8) { RULES } else { Rules::default() },
            rules_from: two_days.is_none().then_some(0),
            budget: MemoryBudget(*[0, 60_000, 200_000, 1 << 30].choose(&mut random).unwrap_or(&0)),
            archive: Some(Location::S3("simulated".into(), String::new())),
            archive_interval: Duration::from_millis(random.random_range(100..2000)),
            retention: Retention { horizon: two_days, raw: two_days, rollups: [two_days, None, None] },
            ..Settings::default()
        };
        let (requests, (model, faults, batches, is_established, starts_over, may_have_forked)) =
            (requests(&mut random).into(), Default::default());
        let client = Client {
            random,
            settings,
            requests,
            model,
            faults,
            batches,
            is_established,
            starts_over,
            may_have_forked,
        };
        Self { machine, client, backup: None, needs_room: true }
    }

    pub(super) fn run(mut self) -> Result<(), Mismatch> {
        let blank = self.machine.back_up();
        let must_rebuild = match self.send_all() {
            Err(Mismatch::Forked) => true,
            outcome => outcome.map(|()| false)?,
        };
        if must_rebuild || (self.client.model.kept_from == 0 && self.client.random.random_bool(0.3)) {
            self.machine.restore(&blank);
            self.client.model.forget_watermark();
            let settings = self.client.settings.clone();
            self.process(Faults::default(), |_| {
                rebuild(Path::new(FOLDER), &settings).map(drop).map_err(unreadable)
            })?;
            self.calm_process(0)?;
        }
        Ok(())
    }

    /// Sends every request, at first under faults.
    fn send_all(&mut self) -> Result<(), Mismatch> {
        for _ in 0..FAULTY_PROCESSES {
            if self.client.requests.is_empty() {
                break;
            }
            self.faulty_process()?;
            self.between_processes()?;
        }
        self.calm_process(usize::MAX)?;
        self.check_folder()
    }

    /// Runs `main` as a process with these faults, and checks that nothing but the faults ended it.
    fn process(
        &mut self,
        faults: Faults,
        main: impl FnOnce(&mut Client) -> Result<(), Mismatch>,
    ) -> Result<(), Mismatch> {
        self.client.faults = faults;
        self.machine.set_faults(|it| *it = faults);
        match self.machine.run(|| main(&mut self.client)) {
            Ok(outcome) => outcome,
            Err(Ending::Killed) => Ok(()),
            Err(Ending::Exited(_)) if faults.write_fails + faults.sync_fails > 0.0 => Ok(()),
            Err(Ending::Exited(cause)) => Err(unreadable(format!("the process exited: {cause}"))),
            Err(Ending::Broken(cause)) => Err(Mismatch::Wrong(cause.into())),
        }
    }

    fn faulty_process(&mut self) -> Result<(), Mismatch> {
        let Client { random, settings, is_established, model, .. } = &mut self.client;
        let mut sometimes = |chance: f64, value: f64| if random.random_bool(chance) { value } else { 0.0 };
        let (write_fails, sync_fails) = (sometimes(0.15, 0.04), sometimes(0.2, 0.04));
        let (store_fails, delay_seconds) =
            (sometimes(0.2, 0.2) + sometimes(0.1, 1.0), sometimes(0.3, 0.05) + sometimes(0.05, 8.0));
        let faults = Faults {
            write_fails,
            sync_fails,
            store_fails,
            store_delay: Duration::from_secs_f64(delay_seconds),
            room_bytes: random
                .random_bool(0.25)
                .then(|| random.random_range(0..6000usize).saturating_sub(1000)),
            crash_after: random.random_bool(0.7).then(|| random.random_range(0..160)),
            clock_ahead_ms: i64::from(*is_established && random.random_bool(0.08)) * 365 * 86_400_000,
        };
        if settings.rules_from.is_some() && random.random_bool(0.1) {
            settings.rules = *[RULES, Rules::ALL, Rules::default()].choose(random).unwrap_or(&RULES);
            self.needs_room = true;
        }
        let (machine, mut needs_room, has_all_raw) = (self.machine, self.needs_room, model.kept_from == 0);
        let outcome = self.process(faults, |client| {
            let Some(service) = client.open(needs_room)? else { return Ok(()) };
            needs_room = !client.is_established;
            let count = client.random.random_range(0..8);
            client.send(machine, &service, count)?;
            match client.random.random_range(0..12) {
                0 if has_all_raw && client.settings.retention.raw.is_none() => {
                    client.starts_over = service.start_over().is_ok()
                }
                1..5 => machine.sleep(Duration::from_secs(2)),
                _ => {}
            }
            // Half of the processes are killed here, and the others shut down.
            if client.random.random_bool(0.5) {
                machine.set_faults(|it| it.crash_after = Some(0));
            }
            Ok(())
        });
        self.needs_room = needs_room;
        outcome
    }

    /// Runs a process without faults, which sends up to `count` requests, has them archived, and shuts down.
    fn calm_process(&mut self, count: usize) -> Result<(), Mismatch> {
        let machine = self.machine;
        self.process(Faults::default(), |client| {
            let service = client.open(false)?.expect("no fault is in force");
            let left = client.requests.len().saturating_sub(count);
            client.send(machine, &service, count)?;
            expect("the requests that are left", client.requests.len(), left)?;
            let epoch = *service.epochs().borrow();
            service.wait_until_archived(epoch).map_err(|error| Mismatch::Wrong(error.to_string()))?;
            machine.sleep(Duration::from_secs(client.random.random_range(0..3)));
            client.count_raw_events(&service)?;
            client.model.compare(&service)
        })
    }

    /// Does what may happen while no process runs: a power cut, a backup, a restore, or damage to a file.
    fn between_processes(&mut self) -> Result<(), Mismatch> {
        if self.client.random.random_bool(0.6) {
            self.machine.cut_power();
        }
        self.machine.skip(Duration::from_secs(self.client.random.random_range(0..40)));
        if !self.client.is_established {
            return Ok(());
        }
        let files = self.machine.files();
        let size =
            |name| files.iter().find(|(path, _)| *path == format!("{FOLDER}/{name}")).map(|(_, size)| *size);
        let has = |name| size(name).is_some();
        expect("the folder can be told from its copies", size("lock") > Some(0), true)?;
        expect("the folder remembers its archive", has("archive-location"), true)?;
        expect("the promise to start over is kept", has("start-over") || !self.client.starts_over, true)?;
        match self.client.random.random_range(0..20) {
            0..3 => {
                let model = &self.client.model;
                let unsynced =
                    self.machine.has_unsynced("log").then(|| (model.known.len(), model.unanswered.clone()));
                self.backup = Some((self.machine.back_up(), unsynced));
            }
            3..6 if self.client.settings.retention.raw.is_none()
                && let Some((backup, unsynced)) = self.backup.take() =>
            {
                self.calm_process(0)?;
                self.machine.restore(&backup);
                self.client.may_have_forked = unsynced.is_some();
                // If the original lost the unanswered writes and logged none since, the backup may bring them back.
                let unsynced = unsynced.filter(|(known, _)| *known == self.client.model.known.len());
                self.client.model.unanswered.extend(unsynced.into_iter().flat_map(|(_, writes)| writes));
                self.client.model.forget_watermark();
                self.needs_room = true;
            }
            6 => self.flip_a_bit()?,
            7 => self.check_folder()?,
            _ => {}
        }
        Ok(())
    }

    /// Checks that `clicktally check` finds no damage.
    fn check_folder(&mut self) -> Result<(), Mismatch> {
        self.process(Faults::default(), |client| {
            match check(Path::new(FOLDER), None).map_err(unreadable)?.damage {
                damage if client.may_have_forked && damage.iter().any(|it| it.contains("did not write")) => {
                    Err(Mismatch::Forked)
                }
                damage => expect("the damage", damage, Vec::new()),
            }
        })
    }

    /// Damages a file of a folder that was shut down. No answer may be wrong, and if any read fails, `clicktally check`
    /// must name the file.
    fn flip_a_bit(&mut self) -> Result<(), Mismatch> {
        self.calm_process(0)?;
        let mut files = self.machine.files();
        files.retain(|(path, size)| {
            *size > 0 && !path.ends_with("lock") && !path.ends_with("archive-location")
        });
        let (path, size) = files.choose(&mut self.client.random).expect("a folder has a log").clone();
        let (machine, bit, mut damage) =
            (self.machine, self.client.random.random_range(0..size * 8), Vec::new());
        machine.with_flipped_bit(&path, bit, || {
            self.process(Faults::default(), |_| {
                check(Path::new(FOLDER), None).map(|it| damage = it.damage).map_err(unreadable)
            })?;
            let is_named = damage.iter().any(|it| it.contains(&path));
            expect(&format!("check names {path}"), is_named || !path.ends_with(".parquet"), true)?;
            let outcome = self.process(Faults::default(), |client| {
                let service: Service = client.open(false)?.expect("no fault is in force");
                client.count_raw_events(&service)
            });
            match outcome {
                Err(Mismatch::Unreadable(_)) if is_named => Ok(()),
                outcome => outcome,
            }
        })
    }
}
