//! Feeds one scenario to one engine, kills it where the scenario says, and judges its view after each epoch.

use std::path::Path;
use std::time::{Duration, Instant};

use clicktally_dataflow::Labels;
use serde::Serialize;
use serde_json::Value;

use super::process::{Adapter, AdapterError, Process};
use super::protocol::{FEATURES, Hello, Reply, Request, write_line};
use super::task::{Step, Task};
use crate::corpus::place_in_corpus;
use crate::state::{ErrorSpan, State, error_spans};

/// The outcome of a trial.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The view was right after every epoch.
    Exact,
    /// There is a finding.
    Wrong,
    /// The adapter lacks a feature that the scenario needs.
    NotRun,
}

/// What one engine did on one scenario.
#[derive(Debug, Serialize)]
pub struct Trial {
    pub(crate) engine: Hello,
    pub(crate) scenario: String,
    checksum: String,
    /// The version and the size of the frozen corpus, or `None` if the scenario is not one of it.
    corpus: Option<String>,
    /// The outcome.
    pub verdict: Verdict,
    /// The headings under which the engine was wrong: the scenario's name, `causality` and `atomicity`.
    pub(crate) findings: Vec<String>,
    /// How many views showed input that had not been sent.
    pub(crate) early_states: usize,
    /// How many commits showed part of an epoch, or `None` if the adapter lacks atomicity or sends no commit.
    pub(crate) partial_states: Option<usize>,
    pub(crate) errors: Vec<ErrorSpan>,
    first_wrong_row: Option<WrongRow>,
    pub(crate) restarts: Vec<Restart>,
    pub(crate) epochs: Vec<Judged>,
}

#[derive(Debug, Serialize)]
struct WrongRow {
    epoch: u64,
    key: Vec<String>,
    value: i128,
    expected: i128,
}

#[derive(Debug, Serialize)]
pub(crate) struct Restart {
    killed_in_epoch: u64,
    /// How many of the epochs that had been answered were asked for again.
    pub(crate) replayed_epochs: u64,
    /// The time from the kill until the next epoch was answered.
    pub(crate) ms: f64,
}

#[derive(Debug, Serialize)]
pub(crate) struct Judged {
    pub(crate) epoch: u64,
    pub(crate) rows: usize,
    /// The time from the epoch's first line until its `done`.
    pub(crate) ms: f64,
    /// The sum of the right view's values, and the sum of the rows' absolute errors.
    pub(crate) expected: i128,
    pub(crate) error: u128,
}

/// An engine that is running, and the rows that it has set.
struct Running<'a> {
    process: Process,
    task: &'a Task,
    view: State<Labels>,
    /// The fingerprint of the view at each commit of the present epoch.
    commits: Vec<u64>,
    /// The last epoch that the engine has.
    epoch: u64,
}

impl Trial {
    /// Runs the task on a new instance of the adapter.
    pub fn run(task: &Task, adapter: &Adapter) -> Result<Self, AdapterError> {
        let scratch = tempfile::tempdir()?;
        let (engine, mut running) = Running::spawn(task, adapter, scratch.path())?;
        let lacks = |feature: &str| engine.lacks.iter().any(|it| it == feature);
        let (is_run, is_atomic) = (!task.needs.iter().any(|it| lacks(it)), !lacks("atomicity"));
        let mut trial = Self {
            engine,
            scenario: task.manifest.name.clone(),
            checksum: task.checksum.clone(),
            corpus: place_in_corpus(&task.checksum),
            verdict: Verdict::NotRun,
            findings: Vec::new(),
            early_states: 0,
            partial_states: None,
            first_wrong_row: None,
            errors: Vec::new(),
            restarts: Vec::new(),
            epochs: Vec::new(),
        };
        if !is_run {
            return Ok(trial);
        }
        running.start(adapter, scratch.path(), 0)?;
        let (mut killed, mut latency) = (None::<(Instant, Restart)>, Duration::ZERO);
        for epoch in 1..=task.steps.len() as u64 {
            if task.manifest.crashes.contains(&epoch) {
                running.interrupt(epoch, trial.restarts.len() % 2 == 1, latency)?;
                let start = Instant::now();
                running = Running::spawn(task, adapter, scratch.path())?.1;
                running.start(adapter, scratch.path(), epoch)?;
                let replayed_epochs = (epoch - 1).saturating_sub(running.epoch);
                killed = Some((start, Restart { killed_in_epoch: epoch, replayed_epochs, ms: 0.0 }));
                continue;
            }
            running.catch_up(epoch - 1)?;
            let before = running.view.fingerprint;
            latency = running.feed()?;
            match killed.take() {
                Some((start, restart)) => {
                    trial.restarts.push(Restart { ms: milliseconds(start.elapsed()), ..restart })
                }
                None if is_atomic && !running.commits.is_empty() => {
                    *trial.partial_states.get_or_insert(0) += running
                        .commits
                        .iter()
                        .filter(|it| ![before, running.view.fingerprint].contains(it))
                        .count();
                }
                None => {}
            }
            trial.judge(&running, latency);
        }
        trial.errors = error_spans(&Vec::from_iter(trial.epochs.iter().map(|it| (it.epoch, it.error))));
        let headings = [
            (&*trial.scenario, trial.epochs.iter().filter(|it| it.error > 0).count() - trial.early_states),
            ("causality", trial.early_states),
            ("atomicity", trial.partial_states.unwrap_or(0)),
        ];
        trial.findings =
            headings.into_iter().filter(|(_, count)| *count > 0).map(|(name, _)| name.into()).collect();
        trial.verdict = if trial.findings.is_empty() { Verdict::Exact } else { Verdict::Wrong };
        Ok(trial)
    }

    /// Compares the view with the truth of its epoch, and with those of the others.
    fn judge(&mut self, Running { task, view, epoch, .. }: &Running<'_>, latency: Duration) {
        let (earlier, later) = task.steps.split_at(*epoch as usize);
        let (step, is_among) = (&earlier[earlier.len() - 1], |steps: &[Step]| {
            steps.iter().any(|it| it.truth.fingerprint == view.fingerprint)
        });
        self.early_states += usize::from(view.fingerprint != 0 && !is_among(earlier) && is_among(later));
        let error = view.distance(&step.truth).size();
        if error > 0 && self.first_wrong_row.is_none() {
            let keys = view.rows().chain(step.truth.rows()).map(|(key, _)| key);
            self.first_wrong_row =
                keys.filter(|key| view.get(key) != step.truth.get(key)).min().map(|key| WrongRow {
                    epoch: *epoch,
                    key: key.texts().take(task.manifest.view.key_parts()).map(String::from).collect(),
                    value: view.get(key),
                    expected: step.truth.get(key),
                });
        }
        self.epochs.push(Judged {
            epoch: *epoch,
            rows: step.rows,
            ms: milliseconds(latency),
            expected: step.truth.total(),
            error,
        });
    }
}

impl<'a> Running<'a> {
    fn spawn(task: &'a Task, adapter: &Adapter, scratch: &Path) -> Result<(Hello, Self), AdapterError> {
        let mut running = Self {
            process: Process::spawn(adapter, scratch)?,
            task,
            view: State::default(),
            commits: Vec::new(),
            epoch: 0,
        };
        let Reply::Hello(hello) = running.answer("hello")?.1 else {
            return Err(running.process.fault("must start with `hello`".into()));
        };
        match hello.lacks.iter().find(|it| !FEATURES.contains(&it.as_str())) {
            Some(unknown) => Err(running
                .process
                .fault(format!("lacks {unknown:?}, which is none of {}", FEATURES.join(", ")))),
            None => Ok((hello, running)),
        }
    }

    /// Starts the engine on its folder, and learns which of the `sent` epochs it has.
    fn start(&mut self, adapter: &Adapter, scratch: &Path, sent: u64) -> Result<(), AdapterError> {
        let (dir, mut line) = (scratch.join("state"), Vec::new());
        std::fs::create_dir_all(&dir)?;
        write_line(
            &mut line,
            &Request::Start { view: self.task.manifest.view, dir, workers: adapter.workers },
        )?;
        self.process.send(&line[..].into(), 0..line.len());
        self.epoch = match self.answer("ready")?.1 {
            Reply::Ready { epoch } if epoch <= sent => epoch,
            _ => {
                return Err(self
                    .process
                    .fault(format!("must answer `start` with `ready`, and an epoch of at most {sent}")));
            }
        };
        Ok(())
    }

    fn catch_up(&mut self, through: u64) -> Result<(), AdapterError> {
        (self.epoch..through).try_for_each(|_| self.feed().map(drop))
    }

    /// Sends the next epoch, and returns how long its answer took.
    fn feed(&mut self) -> Result<Duration, AdapterError> {
        let (input, start) = (&self.task.steps[self.epoch as usize].input, Instant::now());
        self.process.send(input, 0..input.len());
        self.epoch += 1;
        self.commits.clear();
        match self.answer("done")? {
            (time, Reply::Done { epoch }) if epoch == self.epoch => Ok(time.saturating_duration_since(start)),
            _ => Err(self.process.fault(format!(
                "must answer the barrier of epoch {} with `done` and that epoch",
                self.epoch
            ))),
        }
    }

    /// Sends half of an epoch's lines, or all with the barrier, and kills the engine after half of its usual `latency`.
    fn interrupt(mut self, epoch: u64, is_whole: bool, latency: Duration) -> Result<(), AdapterError> {
        self.catch_up(epoch - 1)?;
        let input = &self.task.steps[epoch as usize - 1].input;
        let half = input[..input.len() / 2].iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        self.process.send(input, 0..if is_whole { input.len() } else { half });
        std::thread::sleep(latency / 2);
        Ok(())
    }

    fn answer(&mut self, due: &str) -> Result<(Instant, Reply), AdapterError> {
        let width = self.task.manifest.view.key_parts();
        self.process.answer(due, |reply| {
            match reply {
                Reply::Set { key, value } if key.len() == width => {
                    let parts = key
                        .into_iter()
                        .map(key_part)
                        .collect::<Option<Vec<_>>>()
                        .ok_or("a key has only texts and whole numbers")?;
                    self.view.set(Labels::new(parts.iter().map(String::as_str)), value.into());
                }
                Reply::Set { .. } => return Err(format!("a key of this view has {width} parts")),
                _ => self.commits.push(self.view.fingerprint),
            }
            Ok(())
        })
    }
}

fn key_part(part: Value) -> Option<String> {
    match part {
        Value::String(text) => Some(text).filter(|text| !text.contains('\0')),
        other => other.as_i64().map(|number| number.to_string()),
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}
