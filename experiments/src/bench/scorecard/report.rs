//! Turns the trials of a scorecard into `report.md`, `results.json` and two plots.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use clap::ValueEnum;
use serde::Serialize;
use serde_json::{Value, json};

use super::plots::{self, Chart, Series};
use crate::adapter::{Trial, Verdict};
use crate::corpus::{CORPUS_VERSION, Case};

#[derive(Serialize)]
pub(super) struct Report {
    corpus_version: u32,
    clicktally_version: &'static str,
    started: String,
    settings: Value,
    hardware: Value,
    pub(super) checksums: BTreeMap<String, String>,
    pub(super) engines: Vec<Scored>,
    not_installed: Vec<String>,
}

/// All trials of one engine.
#[derive(Serialize)]
pub(super) struct Scored {
    name: String,
    pub(super) trials: Vec<Trial>,
    /// Why a scenario could not be finished, by its name.
    pub(super) failures: BTreeMap<String, String>,
}

/// The latencies of the epochs of one size: the median within each run, sorted.
struct Latencies {
    rows: usize,
    ms: Vec<f64>,
}

impl Report {
    pub(super) fn new(
        settings: Value,
        engines: impl Iterator<Item = String>,
        not_installed: Vec<String>,
    ) -> Self {
        let field = |file: &str, name: &str| {
            let text = std::fs::read_to_string(file).ok()?;
            Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
        };
        Self {
            corpus_version: CORPUS_VERSION,
            clicktally_version: env!("CARGO_PKG_VERSION"),
            started: format!("{:.0}", jiff::Timestamp::now()),
            settings,
            hardware: json!({
                "system": format!("{} on {}", std::env::consts::OS, std::env::consts::ARCH), "cpu": field("/proc/cpuinfo", "model name"),
                "cores": std::thread::available_parallelism().ok(), "memory": field("/proc/meminfo", "MemTotal"),
            }),
            checksums: BTreeMap::new(),
            engines: engines
                .map(|name| Scored { name, trials: Vec::new(), failures: BTreeMap::new() })
                .collect(),
            not_installed,
        }
    }

    /// Writes the files, and returns the report.
    pub(super) fn write(&self, folder: &Path) -> io::Result<String> {
        let cases = Vec::from_iter(Case::value_variants().iter().map(Case::to_string));
        let table = |titles: Vec<String>, cells: &dyn Fn(&Scored) -> Vec<String>| {
            let line = |first: &str, cells: Vec<String>| {
                format!("| {} | {} |\n", first.replace('|', "\\|"), cells.join(" | "))
            };
            let head = [line("engine", titles.clone()), format!("{}|\n", "|---".repeat(titles.len() + 1))];
            String::from_iter(
                head.into_iter().chain(self.engines.iter().map(|it| line(&self.name(it), cells(it)))),
            )
        };
        let headings = [&cases[..cases.len() - 1], &["causality".into(), "atomicity".into()]].concat();
        let scorecard =
            table(headings.clone(), &|engine| headings.iter().map(|it| engine.cell(it)).collect());
        let sizes = self.engines.iter().map(Scored::latencies).max_by_key(Vec::len).unwrap_or_default();
        let titles = sizes
            .iter()
            .map(|it| format!("{} rows, ms", it.rows))
            .chain(["rows/s in the largest", "restart, s", "epochs replayed"].map(String::from));
        let speed = table(titles.collect(), &|engine| engine.speed(sizes.len()));
        let versions = table(vec!["version".into(), "settings".into()], &|engine| {
            engine.trials.first().map_or(vec![String::new(); 2], |it| {
                [&it.engine.version, &it.engine.settings].map(|it| it.replace('|', "\\|")).into()
            })
        });
        let failures = self.engines.iter().flat_map(|it| {
            it.failures.iter().map(|(case, why)| format!("{} failed on {case}: {why}", self.name(it)))
        });
        let notes = String::from_iter(
            self.not_installed
                .iter()
                .cloned()
                .chain(failures)
                .map(|note| format!("- {}\n", note.replace('\n', "\n  "))),
        );
        let report = format!(
            "# Scorecard\n\nA wrong cell gives the largest error, as a share of the right total, and how many epochs were wrong.\n\n{scorecard}\n\
             ![Error over time](errors.svg)\n\n## Speed\n\nA latency is the median of the runs, with their range.\n\n{speed}\n\
             ![Latency against throughput](latency.svg)\n\n## Method\n\n{versions}\n\
             - The generator of corpus {}, in clicktally {}, run at {} with `{}`.\n- Hardware: `{}`.\n- Checksums: `{}`.\n{notes}",
            self.corpus_version,
            self.clicktally_version,
            self.started,
            self.settings,
            self.hardware,
            json!(self.checksums),
        );
        std::fs::write(folder.join("results.json"), serde_json::to_string_pretty(self)?)?;
        std::fs::write(folder.join("report.md"), &report)?;
        self.plot(folder, &cases).map(|()| report)
    }

    /// Returns the name from the engine's `hello`, with its command if another engine has the same.
    fn name(&self, engine: &Scored) -> String {
        match self.engines.iter().filter(|it| it.name() == engine.name()).count() {
            1 => engine.name().into(),
            _ => format!("{} ({})", engine.name(), engine.name),
        }
    }

    fn plot(&self, folder: &Path, cases: &[String]) -> io::Result<()> {
        let series = |points: &dyn Fn(&Scored) -> Vec<(f64, f64)>| {
            let all = self.engines.iter().enumerate().map(|(color, it)| Series {
                name: self.name(it),
                color,
                points: points(it),
            });
            Vec::from_iter(all.filter(|it| it.points.iter().any(|point| point.1 > 0.0)))
        };
        let errors = cases.iter().map(|case| Chart {
            title: case.clone(),
            axes: ["epoch", "error, % of the right total"],
            series: series(&|engine| {
                engine
                    .trials_of(case)
                    .take(1)
                    .flat_map(|it| &it.epochs)
                    .map(|it| (it.epoch as f64, percent(it.error, it.expected)))
                    .collect()
            }),
        });
        plots::linear(
            &folder.join("errors.svg"),
            &Vec::from_iter(errors.filter(|it| !it.series.is_empty())),
        )?;
        let series = series(&|engine| {
            engine.latencies().iter().map(|it| (it.rows_per_second(), median(&it.ms))).collect()
        });
        plots::logarithmic(
            &folder.join("latency.svg"),
            &Chart { title: "epochs of three sizes".into(), axes: ["rows a second", "latency, ms"], series },
        )
    }
}

impl Scored {
    fn name(&self) -> &str {
        self.trials.first().map_or(&self.name, |it| &it.engine.name)
    }

    fn trials_of(&self, case: &str) -> impl Iterator<Item = &Trial> {
        self.trials.iter().filter(move |it| it.scenario == case)
    }

    fn cell(&self, heading: &str) -> String {
        let ran = || self.trials.iter().filter(|it| it.verdict != Verdict::NotRun);
        let states = |count: usize, kind: &str| {
            if count == 0 { "exact".into() } else { format!("{count} {kind} states") }
        };
        match heading {
            "causality" if ran().next().is_none() => "not run".into(),
            "causality" => states(ran().map(|it| it.early_states).sum(), "early"),
            "atomicity" => ran()
                .filter_map(|it| it.partial_states)
                .reduce(|a, b| a + b)
                .map_or("not run".into(), |it| states(it, "partial")),
            case => self.trials_of(case).next().map_or("failed".into(), outcome),
        }
    }

    /// Returns the latencies of the runs of `speed` that were exact, since a wrong answer has no speed.
    fn latencies(&self) -> Vec<Latencies> {
        let mut by_rows = BTreeMap::<usize, Vec<f64>>::new();
        for epochs in self
            .trials_of("speed")
            .filter(|it| it.errors.is_empty())
            .flat_map(|it| it.epochs.chunk_by(|a, b| a.rows == b.rows))
        {
            by_rows.entry(epochs[0].rows).or_default().push(median(&sorted(epochs.iter().map(|it| it.ms))));
        }
        by_rows.into_iter().map(|(rows, ms)| Latencies { rows, ms: sorted(ms.into_iter()) }).collect()
    }

    fn speed(&self, sizes: usize) -> Vec<String> {
        let (latencies, restarts) = (self.latencies(), || self.trials.iter().flat_map(|it| &it.restarts));
        let mut cells = Vec::from_iter(latencies.iter().map(|Latencies { ms, .. }| {
            format!("{} ({}–{})", short(median(ms)), short(ms[0]), short(ms[ms.len() - 1]))
        }));
        cells.extend(latencies.last().map(|it| format!("{:.0}", it.rows_per_second())));
        cells.resize(sizes + 1, "no exact run".into());
        cells.push(Vec::from_iter(restarts().map(|it| short(it.ms / 1000.0))).join(", "));
        cells.push(Vec::from_iter(restarts().map(|it| it.replayed_epochs.to_string())).join(", "));
        cells
    }
}

impl Latencies {
    fn rows_per_second(&self) -> f64 {
        self.rows as f64 / median(&self.ms) * 1000.0
    }
}

/// Describes a trial's errors in a few words.
pub(super) fn outcome(trial: &Trial) -> String {
    let wrong = Vec::from_iter(
        trial.epochs.iter().filter(|it| it.error > 0).map(|it| percent(it.error, it.expected)),
    );
    match wrong.iter().copied().reduce(f64::max) {
        _ if trial.verdict == Verdict::NotRun => "not run".into(),
        None => "exact".into(),
        Some(peak) => format!("{}% in {} of {}", short(peak), wrong.len(), trial.epochs.len()),
    }
}

fn percent(error: u128, expected: i128) -> f64 {
    100.0 * error as f64 / expected.max(1) as f64
}

/// Formats a number with at least two significant digits.
fn short(value: f64) -> String {
    format!("{value:.*}", (1.0 - value.log10().floor()).clamp(0.0, 9.0) as usize)
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values
}

fn median(sorted: &[f64]) -> f64 {
    sorted[sorted.len() / 2]
}
