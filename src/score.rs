//! The commands for scoring engines: `scenario` makes their input, `score` judges one, and `adapter` is clicktally's own.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;
use clicktally_connectors::{Epochs, ReadingFlags, parse_duration, read_events};
use clicktally_dataflow::Plan;
use clicktally_experiments::{
    Adapter, AdapterError, Case, LogScenario, Size, Task, Trial, Verdict, ViewKind, run_adapter, score,
};

use crate::flags::{ReadingArgs, sources};
use crate::outcome::{Error, Finished, Outcome};
use crate::summary::Summary;

#[derive(clap::Args)]
pub(crate) struct Scenario {
    /// The scenarios of the corpus to write, each to a subfolder of its name [default: all]
    #[arg(value_name = "SCENARIO", conflicts_with = "from")]
    cases: Vec<Case>,
    /// The folder to write to
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The size of the scenarios
    #[arg(long, value_enum, default_value_t = Size::Small, conflicts_with = "from")]
    size: Size,
    /// The seed; that of the frozen corpus is 0
    #[arg(long, default_value_t = 0, conflicts_with = "from")]
    seed: u64,
    /// Make one scenario from the clicks of these logs instead, in their order
    #[arg(long, value_name = "FILE", num_args = 1..)]
    from: Vec<PathBuf>,
    /// With --from: the view that engines must keep
    #[arg(long, value_enum, default_value = "counts", requires = "from")]
    view: ViewKind,
    /// With --from: the clicks in each epoch. Scoring counts everything again after each, so have at most a few hundred epochs
    #[arg(long, default_value_t = 10_000, value_name = "N", requires = "from", value_parser = clap::value_parser!(u64).range(1..))]
    epoch_size: u64,
    #[command(flatten)]
    reading: ReadingArgs,
}

impl Scenario {
    pub(crate) fn run(self) -> Outcome {
        if !self.from.is_empty() {
            return self.copy_logs();
        }
        for case in if self.cases.is_empty() { Case::value_variants() } else { &self.cases } {
            let folder = self.out.join(case.to_string());
            let checksum = case.write(self.size, self.seed, &folder).map_err(Error::at(&folder))?;
            writeln!(io::stdout(), "{} {case} {checksum}", self.size)?;
        }
        Ok(Finished::Clean)
    }

    fn copy_logs(self) -> Outcome {
        let (reading, sources) = (ReadingFlags::from(self.reading).parse()?, sources(&self.from)?);
        let is_inside = |log: &PathBuf| {
            log.canonicalize()
                .is_ok_and(|log| self.out.canonicalize().is_ok_and(|out| log.parent() == Some(&out)))
        };
        if self.from.iter().any(is_inside) {
            return Err(Error::Usage(
                "--out: a log is in that folder, and could be overwritten; name another".into(),
            ));
        }
        let mut summary = Summary::new(None, &sources)?;
        let mut scenario =
            LogScenario::create(&self.out, self.view, self.epoch_size).map_err(Error::at(&self.out))?;
        let mut events = 0;
        for source in &sources {
            let warnings = read_events(source, &reading, Epochs::ONE, 0, |parsed| {
                summary.add(source, &parsed)?;
                let mut records =
                    parsed.events.iter().flat_map(|(_, records)| records.iter()).inspect(|_| events += 1);
                records.try_for_each(|event| scenario.add(event)).map_err(Error::at(&self.out))
            })?;
            summary.add_warnings(source.name(), &warnings);
        }
        let (clicks, checksum) = scenario.finish().map_err(Error::at(&self.out))?;
        writeln!(io::stdout(), "log {checksum}")?;
        summary.finish(&format!("clicks {clicks} + other events {}", events - clicks))
    }
}

#[derive(clap::Args)]
#[command(after_help = crate::outcome::EXIT_CODES)]
pub(crate) struct Score {
    /// A scenario's folder, as `scenario` or `verify --write` makes it
    #[arg(value_name = "DIR")]
    scenario: PathBuf,
    /// Unless there is an --adapter: a system's final counts, or a changelog as `aggregate --changes` prints it; - for stdin
    #[arg(value_name = "FILE", required_unless_present = "adapter", conflicts_with = "adapter")]
    output: Option<PathBuf>,
    /// The CSV is a top list of this length
    #[arg(long, value_name = "N", conflicts_with = "adapter")]
    top: Option<usize>,
    /// Feed the scenario to the adapter that this shell command starts, and score its answers
    #[arg(long, value_name = "COMMAND")]
    adapter: Option<String>,
    /// The number of threads that the adapter's engine is asked to use
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    workers: u16,
    /// The longest to wait for an adapter's answer
    #[arg(long, default_value = "2m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
}

impl Score {
    pub(crate) fn run(self) -> Outcome {
        let (json, is_wrong) = if let Some(command) = self.adapter {
            let task = Task::read(&self.scenario).map_err(AdapterError::Io)?;
            let trial =
                Trial::run(&task, &Adapter { command, workers: self.workers.into(), timeout: self.timeout })?;
            (serde_json::to_string_pretty(&trial), trial.verdict == Verdict::Wrong)
        } else {
            let score = match self.output.filter(|path| path != Path::new("-")) {
                Some(path) => score(&self.scenario, File::open(&path).map_err(Error::at(&path))?, self.top),
                None => score(&self.scenario, io::stdin(), self.top),
            }?;
            (serde_json::to_string_pretty(&score), !score.is_exact())
        };
        writeln!(io::stdout(), "{}", json.map_err(io::Error::from)?)?;
        Ok(if is_wrong { Finished::WithFindings } else { Finished::Clean })
    }
}

pub(crate) fn adapter(plan: Plan) -> Outcome {
    run_adapter(plan, io::stdin().lock(), BufWriter::new(io::stdout().lock()))
        .map_err(|error| AdapterError::Io(io::Error::other(error.to_string())))?;
    Ok(Finished::Clean)
}
