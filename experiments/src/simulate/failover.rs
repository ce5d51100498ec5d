//! Runs three servers on one shared log, and kills, freezes and cuts them off, and takes their disks away.
//!
//! Every server that takes itself for the writer sends the next request, so a former writer competes with its successor.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use clicktally_engine::service::{LogPlace, LogSettings, Settings};
use clicktally_engine::simulated::{Faults, Machine, Server, Servers};
use clicktally_engine::{Location, MemoryBudget};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::model::{Mismatch, expect, unreadable};
use super::replica::{Ledger, Phase, Replica, lock};
use super::run::RULES;
use super::work::{Request, requests};
use crate::random::Random;

const SERVERS: usize = 3;
const FAULTS: usize = 14;
const FAILOVER_MS: u64 = 1000;
/// How long the servers may take for the remaining requests, or for their last comparison, once the faults have stopped.
const RECOVERY_MS: i64 = 120_000;

struct Fleet<'a> {
    machine: &'a Machine,
    servers: Servers,
    random: Random,
    settings: Settings,
    ledger: Arc<Mutex<Ledger>>,
    /// Each running server, with the number of its folder.
    running: Vec<(Server, usize, Arc<Mutex<Phase>>)>,
    folders: usize,
}

pub(super) fn run(machine: &Machine, seed: u64) -> Result<(), Mismatch> {
    let mut random = Random::seed_from_u64(seed);
    let settings = Settings {
        rules: RULES,
        rules_from: Some(0),
        budget: MemoryBudget(*[60_000, 200_000, 1 << 30].choose(&mut random).unwrap_or(&0)),
        archive_interval: Duration::from_millis(random.random_range(100..1500)),
        log: LogSettings {
            place: Some(LogPlace::Shared(Location::S3("simulated".into(), String::new()))),
            address: Some("simulated:1".into()),
            failover_after: Duration::from_millis(FAILOVER_MS),
        },
        ..Settings::default()
    };
    let mut ledger = Ledger::default();
    ledger.requests =
        requests(&mut random).into_iter().take_while(|it| !matches!(it, Request::Pause)).collect();
    ledger.model.rules = RULES;
    let ledger = Arc::new(Mutex::new(ledger));
    let outcome = machine.run_servers(|servers| {
        Fleet { machine, servers, random, settings, ledger, running: Vec::new(), folders: 0 }.run()
    });
    outcome.unwrap_or_else(|ending| Err(Mismatch::Wrong(format!("{ending:?}"))))
}

impl Fleet<'_> {
    fn run(&mut self) -> Result<(), Mismatch> {
        (0..SERVERS).try_for_each(|_| self.start(None))?;
        for _ in 0..FAULTS {
            let until_ms = self.machine.now_ms() + self.random.random_range(0..3 * FAILOVER_MS as i64);
            self.wait("the time passes", |fleet| fleet.machine.now_ms() >= until_ms)?;
            self.strike()?;
        }
        self.machine.set_faults(|it| *it = Faults::default());
        self.wait("every request is acknowledged", |fleet| lock(&fleet.ledger).is_done())?;
        // One server has to get everything from the store.
        self.restart(0, false)?;
        lock(&self.ledger).is_comparing = true;
        self.wait("every server has compared its answers", |fleet| {
            fleet.running.iter().all(|(.., phase)| *lock(phase) == Phase::Compared)
        })
    }

    /// Brings about one fault, which hits a writer more often than a standby.
    fn strike(&mut self) -> Result<(), Mismatch> {
        let writer = self.running.iter().position(|(.., phase)| *lock(phase) == Phase::Writing);
        let index =
            writer.filter(|_| self.random.random_bool(0.6)).unwrap_or(self.random.random_range(0..SERVERS));
        let time = Duration::from_millis(self.random.random_range(0..12 * FAILOVER_MS));
        match self.random.random_range(0..10) {
            0 => self.restart(index, true)?,
            1 | 2 => self.restart(index, false)?,
            3 | 4 => self.running[index].0.freeze(time),
            5 => self.running[index].0.cut_off(time),
            6 if *lock(&self.running[index].2) != Phase::Ended => {
                *lock(&self.running[index].2) = Phase::Closing
            }
            7 => {
                let folders = Vec::from_iter(
                    self.running.drain(..).map(|(server, folder, _)| (server.kill(), folder).1),
                );
                self.machine.cut_power();
                folders.into_iter().try_for_each(|folder| self.start(Some(folder)))?;
            }
            _ => {
                let store_fails = *[0.0, 0.02, 0.2, 1.0].choose(&mut self.random).unwrap_or(&0.0);
                let store_delay = Duration::from_millis(*[0, 30, 300].choose(&mut self.random).unwrap_or(&0));
                self.machine.set_faults(|it| *it = Faults { store_fails, store_delay, ..Faults::default() });
            }
        }
        Ok(())
    }

    fn start(&mut self, folder: Option<usize>) -> Result<(), Mismatch> {
        self.folders += 1;
        let (folder, phase) = (folder.unwrap_or(self.folders), Arc::new(Mutex::new(Phase::Following)));
        let replica = Replica {
            machine: self.machine.clone(),
            random: Random::seed_from_u64(self.random.random()),
            ledger: Arc::clone(&self.ledger),
            phase: Arc::clone(&phase),
        };
        let settings = self.settings.clone();
        let server = self.servers.start(move || replica.run(format!("/data-{folder}").as_ref(), settings));
        self.running.push((server.map_err(unreadable)?, folder, phase));
        Ok(())
    }

    fn restart(&mut self, index: usize, keeps_disk: bool) -> Result<(), Mismatch> {
        let (server, folder, _) = self.running.remove(index);
        server.kill();
        self.start(keeps_disk.then_some(folder))
    }

    /// Lets the servers run until `holds`, and meanwhile starts again those that have ended.
    fn wait(&mut self, what: &str, holds: impl Fn(&Self) -> bool) -> Result<(), Mismatch> {
        let deadline_ms = self.machine.now_ms() + RECOVERY_MS;
        while !holds(self) {
            self.machine.sleep(Duration::from_millis(self.random.random_range(1..200)));
            lock(&self.ledger).failure.take().map_or(Ok(()), Err)?;
            expect(
                "a server's exit",
                self.running.iter().find_map(|(server, ..)| server.exit_cause()),
                None,
            )?;
            if let Some(index) = self.running.iter().position(|(.., phase)| *lock(phase) == Phase::Ended) {
                self.restart(index, true)?;
            }
            if self.machine.now_ms() > deadline_ms {
                let phases =
                    Vec::from_iter(self.running.iter().map(|(_, folder, phase)| (folder, *lock(phase))));
                return Err(Mismatch::Wrong(format!(
                    "it never comes true that {what}; the servers are {phases:?}"
                )));
            }
        }
        Ok(())
    }
}
