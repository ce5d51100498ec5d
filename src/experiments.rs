//! The commands that front the experiments crate: `generate`, `verify`, `bench` and `scorecard`.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::ValueEnum;
#[cfg(feature = "bench")]
use clicktally_experiments::bench::{Bench, BenchError, Scorecard};
use clicktally_experiments::{Scenario, Workload, Wrong, verify, write_auctions};

use crate::outcome::{Error, Finished, Outcome};

#[derive(clap::Args)]
pub(crate) struct Generate {
    #[command(flatten)]
    workload: Workload,
    /// Also write this many corrections to the generated clicks: voids, replacements and adjustments
    #[arg(long, value_name = "N", requires = "diff_out")]
    corrections: Option<u64>,
    /// The diff file to write --corrections to
    #[arg(long, value_name = "FILE", requires = "corrections")]
    diff_out: Option<PathBuf>,
    /// In place of clicks, write the wins, notices and beacons of this many auctions, one in ten with a fault, and a
    /// count of each kind of fault
    #[arg(long, value_name = "N", requires = "out", conflicts_with = "corrections")]
    auctions: Option<u64>,
    /// The folder to write --auctions to
    #[arg(long, value_name = "DIR", requires = "auctions")]
    out: Option<PathBuf>,
}

impl Generate {
    pub(crate) fn run(self) -> Outcome {
        if let Some((auctions, folder)) = self.auctions.zip(self.out) {
            write_auctions(auctions, self.workload.start, self.workload.seed, &folder)
                .map_err(Error::at(&folder))?;
            return Ok(Finished::Clean);
        }
        if let Some((corrections, path)) = self.corrections.zip(self.diff_out) {
            let written =
                File::create(&path).and_then(|file| self.workload.write_corrections(corrections, file));
            written.map_err(Error::at(&path))?;
        }
        self.workload.write(io::stdout().lock())?;
        Ok(Finished::Clean)
    }
}

#[derive(clap::Args)]
pub(crate) struct Verify {
    /// The scenarios to run [default: all]
    #[arg(value_name = "SCENARIO")]
    scenarios: Vec<Scenario>,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many consecutive seeds to run each scenario with
    #[arg(long, default_value_t = 16, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    runs: u64,
    /// Run a deliberately wrong plan, to see the check catch it
    #[arg(long, value_name = "PLAN")]
    wrong: Option<Wrong>,
    /// Write each scenario's input to a subfolder of DIR named after it: the first seed's input, or the shrunk input
    /// that fails
    #[arg(long, value_name = "DIR")]
    write: Option<PathBuf>,
}

impl Verify {
    pub(crate) fn run(self) -> Outcome {
        let scenarios = if self.scenarios.is_empty() { Scenario::value_variants() } else { &self.scenarios };
        let seeds = self.seed..=self.seed.saturating_add(self.runs - 1);
        let mut finished = Finished::Clean;
        for &scenario in scenarios {
            let outcome =
                seeds.clone().map(|seed| verify(scenario, seed, self.wrong)).sum::<Result<usize, _>>();
            if let Some(folder) = self.write.as_ref().map(|folder| folder.join(scenario.to_string())) {
                outcome
                    .as_ref()
                    .map_or_else(|it| it.write(&folder), |_| scenario.write(self.seed, &folder))
                    .map_err(Error::at(&folder))?;
            }
            match outcome {
                Ok(epochs) => writeln!(
                    io::stdout(),
                    "{scenario}: ok, {epochs} epochs, seeds {} to {}",
                    seeds.start(),
                    seeds.end()
                )?,
                Err(failure) => {
                    writeln!(io::stdout(), "{failure}")?;
                    if let Some(folder) = &self.write {
                        writeln!(
                            io::stdout(),
                            "  its input is in {}",
                            folder.join(scenario.to_string()).display()
                        )?;
                    }
                    finished = Finished::WithFindings;
                }
            }
        }
        Ok(finished)
    }
}

#[cfg(feature = "bench")]
pub(crate) fn bench(bench: &Bench) -> Outcome {
    bench.run(measured_binary()?, &mut io::stdout())?;
    Ok(Finished::Clean)
}

#[cfg(feature = "bench")]
pub(crate) fn scorecard(scorecard: &Scorecard) -> Outcome {
    let (report, is_complete) = scorecard.run(&measured_binary()?, &mut io::stderr())?;
    write!(io::stdout(), "{report}")?;
    Ok(if is_complete { Finished::Clean } else { Finished::WithFindings })
}

#[cfg(feature = "bench")]
fn measured_binary() -> Result<PathBuf, BenchError> {
    if cfg!(debug_assertions) {
        crate::outcome::say(
            "warning: this is a debug build, so the figures mean little; build with --release",
        );
    }
    Ok(std::env::current_exe()?)
}
