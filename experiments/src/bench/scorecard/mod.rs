//! `clicktally scorecard`: runs every installed engine on the corpus, and writes a report.

mod engines;
mod plots;
mod report;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;

use self::engines::Engine;
use self::report::Report;
use super::options::BenchError;
use crate::adapter::{Adapter, Task, Trial};
use crate::corpus::{Case, Size};

/// The flags of `clicktally scorecard`.
#[derive(Debug, clap::Args)]
pub struct Scorecard {
    /// The engines to score [default: all that are installed]
    #[arg(long, value_enum, value_name = "ENGINE", value_delimiter = ',')]
    engine: Vec<Engine>,
    /// Also score the adapter that this shell command starts; can be repeated
    #[arg(long, value_name = "COMMAND")]
    adapter: Vec<String>,
    /// The size of the scenarios
    #[arg(long, value_enum, default_value_t = Size::Medium)]
    size: Size,
    /// The seed of the scenarios; that of the frozen corpus is 0
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many times each engine runs the scenario `speed`
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// The number of threads that each engine is asked to use
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    workers: u16,
    /// A Python with any of duckdb, apache-flink, pyspark and pathway; can be repeated
    #[arg(long, default_value = "python3", value_name = "PATH")]
    python: Vec<PathBuf>,
    /// The adapter that experiments/dbsp builds
    #[arg(long, value_name = "PATH")]
    dbsp: Option<PathBuf>,
    /// The longest to wait for an engine's answer
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = clicktally_connectors::parse_duration)]
    timeout: Duration,
    /// The folder for report.md, results.json and the plots
    #[arg(long, default_value = "results", value_name = "DIR")]
    out: PathBuf,
}

impl Scorecard {
    /// Runs the trials, with the binary at `clicktally` as its own adapter. Writes each outcome to `progress`, and returns
    /// the report in Markdown and whether every adapter kept to the protocol.
    pub fn run(&self, clicktally: &Path, progress: &mut dyn Write) -> Result<(String, bool), BenchError> {
        let scratch = tempfile::tempdir()?;
        std::fs::create_dir_all(&self.out)?;
        let installed =
            engines::find(&self.engine, clicktally, &self.python, self.dbsp.as_deref(), scratch.path())?;
        let commands = Vec::from_iter(
            installed.commands.iter().cloned().chain(self.adapter.iter().map(|it| (it.clone(), it.clone()))),
        );
        let settings = serde_json::json!({"size": self.size.to_string(), "seed": self.seed, "runs": self.runs, "workers": self.workers});
        let mut report =
            Report::new(settings, commands.iter().map(|it| it.0.clone()), installed.missing.clone());
        for &case in Case::value_variants() {
            let folder = scratch.path().join("scenario");
            report.checksums.insert(case.to_string(), case.write(self.size, self.seed, &folder)?);
            let task = Task::read(&folder)?;
            // The engines take turns, so that a slow minute of the machine does not fall on one of them.
            for _ in 0..if case == Case::Speed { self.runs } else { 1 } {
                for ((name, command), engine) in commands.iter().zip(&mut report.engines) {
                    let adapter = Adapter {
                        command: command.clone(),
                        workers: self.workers.into(),
                        timeout: self.timeout,
                    };
                    let outcome = Trial::run(&task, &adapter);
                    let words = outcome.as_ref().map_or_else(ToString::to_string, |trial| {
                        let is_partial = trial.partial_states.is_some_and(|count| count > 0);
                        report::outcome(trial)
                            + if is_partial { " at the barriers, but not atomic" } else { "" }
                    });
                    writeln!(progress, "{case}, {name}: {words}")?;
                    match outcome {
                        Ok(trial) => engine.trials.push(trial),
                        Err(error) => _ = engine.failures.insert(case.to_string(), error.to_string()),
                    }
                }
            }
        }
        Ok((report.write(&self.out)?, report.engines.iter().all(|it| it.failures.is_empty())))
    }
}
