//! The `aggregate` command: reads event files and diff files, counts the events, and prints the answer to one query.

mod archive;
mod feed;
mod printer;
mod results;

use std::io::IsTerminal;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use clicktally_connectors::{
    Epochs, Format, QueryParams, ReadingFlags, read_catalog, read_diff, read_events,
};
use clicktally_dataflow::{Dimension, Options, Plan};
use clicktally_engine::{Command, Disk, Engine};

use self::archive::Inputs;
use self::feed::Feed;
use self::results::Results;
use crate::config::Config;
use crate::flags::{QueryArgs, ReadingArgs};
use crate::fraud::Fraud;
use crate::outcome::{Error, Outcome};
use crate::progress::Progress;
use crate::storage::{adopt_budget, too_small};
use crate::summary::{Summary, count};
use crate::units::Size;

const EPOCH_ROWS: NonZeroU64 = NonZeroU64::new(100_000).unwrap();

#[derive(clap::Args)]
#[command(after_help = crate::outcome::EXIT_CODES)]
pub(crate) struct Aggregate {
    /// The input: JSON, CSV, a server's log, Parquet or Avro (plain or compressed), a folder, a server's archive, or - for
    /// stdin
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// A diff file to apply after the events, as an epoch of its own; can be repeated
    #[arg(long, value_name = "FILE")]
    diff: Vec<PathBuf>,
    /// A table of ads, which gives events the campaign, advertiser, dimensions and price that they lack
    #[arg(long, value_name = "FILE")]
    catalog: Option<PathBuf>,
    /// Print the N ads with the most clicks; --by and --metrics rank by something else
    #[arg(long, value_name = "N", conflicts_with = "fill", value_parser = clap::value_parser!(u32).range(1..))]
    top: Option<u32>,
    /// With --top, print a list for each value of this dimension
    #[arg(long, value_name = "DIMENSION", requires = "top")]
    per: Option<String>,
    /// Print each epoch's diffs in place of the final result
    #[arg(long, conflicts_with = "fill")]
    changes: bool,
    /// Check clicks against the validity rules; a [fraud] table in the config file also turns them on, and tunes them
    #[arg(long)]
    fraud: bool,
    /// Format of the results
    #[arg(long, value_enum, default_value_t = Output::Csv, value_name = "FORMAT")]
    output: Output,
    /// Do not put a ' before text that a spreadsheet would run as a formula
    #[arg(long)]
    raw_csv: bool,
    /// Write the rejected rows here: JSON lines, or CSV if the name ends in .csv
    #[arg(long, value_name = "FILE")]
    rejects: Option<PathBuf>,
    /// Write each epoch's duration, diffs and state size here: JSON lines, or CSV if the name ends in .csv
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// Number of parser threads, and also of dataflow threads [default: one for each core]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// Memory limit; what does not fit spills to the temporary folder, TMPDIR [default: no limit]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Rows in an epoch [default: 100000]
    #[arg(long, value_name = "N")]
    epoch_size: Option<NonZeroU64>,
    /// The column that gives every event and diff row its epoch
    #[arg(long, value_name = "COLUMN", conflicts_with = "epoch_size")]
    epoch_from: Option<String>,
    /// The dataflow plan: `tuned`, or `reference` for differential's stock operators [default: tuned]
    #[arg(long)]
    plan: Option<Plan>,
    /// A TOML file of settings; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    query: QueryArgs,
    #[command(flatten)]
    reading: ReadingArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Csv,
    Jsonl,
    Parquet,
}

impl Aggregate {
    pub(crate) fn run(self) -> Outcome {
        let config = Config::load(self.config.as_deref())?;
        let (workers, format) = (config.workers(self.workers)?, self.format()?);
        if self
            .files
            .iter()
            .chain(&self.diff)
            .chain(&self.catalog)
            .filter(|path| *path == Path::new("-"))
            .count()
            > 1
        {
            return Err(Error::Usage("stdin can be read only once; give - once".into()));
        }
        if self.stats.is_some() && self.stats == self.rejects {
            return Err(Error::Usage("give --stats and --rejects a file each".into()));
        }
        let flags = self.reading.with_config(&config);
        // The other reading flags describe the files of events.
        let (dimensions, keep, input_tz) =
            (flags.dimensions.clone(), flags.keep.clone(), flags.input_tz.clone());
        let plain = ReadingFlags { dimensions, keep, input_tz, ..ReadingFlags::default() }.parse()?;
        let declarations = plain.declarations().clone().with_currency(&config.billing.parse()?.currency);
        let mut words = QueryParams { per: self.per, declarations, ..self.query.into() };
        let (by, step) = if self.top.is_some() { ("ad_id", "all") } else { ("ad_id,country", "1m") };
        words.by.get_or_insert_with(|| by.into());
        words.step.get_or_insert_with(|| step.into());
        let question = words.parse()?;
        let is_by_column = self.epoch_from.is_some();
        let Fraud { rules, extra, from, agents } = Fraud::new(self.fraud, config.fraud.as_ref())?;
        let has_rules = rules.any() || extra.any();
        let reading = ReadingFlags {
            agents,
            epoch_from: self.epoch_from,
            max_future: flags.max_future.or(config.max_future.map(|span| span.0)),
            ..flags
        }
        .parse()?;

        let budget = adopt_budget(self.memory, &config);
        let reading = reading.within_memory(budget.map_or(usize::MAX, |budget| budget.0));
        let event_reading = if has_rules { reading.clone() } else { reading.only_for(&question) };

        // Counts are kept only by the dimensions that this one question needs, and by ad to find those without a row.
        let dimensions =
            question.dimensions().chain(self.catalog.as_ref().map(|_| Dimension::AdId)).collect();

        let asks_validity = question.asks_validity();
        let results =
            Results::new(question, self.top.map(|top| top as usize), self.changes, format, budget, workers)?;
        let rankings = results.ranking().into_iter().collect();
        let plan = self.plan.or(config.plan).unwrap_or_default();

        let Inputs { files, diffs, archived, settings, lacks_corrections } =
            Inputs::new(&self.files, &self.diff)?;
        let catalog_file = self.catalog.as_deref().map(crate::flags::one_source).transpose()?;
        let inputs = [&files[..], &diffs[..], catalog_file.as_slice()].concat();
        let mut summary = Summary::new(self.rejects.as_deref(), &inputs)?;
        let options = Options { plan, workers, dimensions, rankings, ..Options::default() };
        budget.and_then(too_small).into_iter().for_each(|warning| summary.warn(warning));
        let temporary = std::env::temp_dir();
        let scratch = budget.map(|_| tempfile::Builder::new().prefix("clicktally-").tempdir());
        let scratch = scratch.transpose().map_err(Error::at(&temporary))?;
        let mut engine = match budget.zip(scratch.as_ref()) {
            None => Engine::start(options)?,
            Some(_) if plan != Plan::Tuned => {
                return Err(Error::Usage(
                    "the reference plan keeps everything in memory, so it takes no --memory".into(),
                ));
            }
            Some((budget, folder)) => {
                Engine::resume(
                    options,
                    Disk::scratch(folder.path(), budget)
                        .map_err(|error| Error::at(&temporary)(error.into()))?,
                )?
                .0
            }
        };
        let mut commands =
            vec![Command::Rules(from.unwrap_or(0), rules), Command::ExtraRules(from.unwrap_or(0), extra)];
        let mut catalog = settings.catalog;
        if let Some(source) = &catalog_file {
            let file = read_catalog(source, &plain, budget.map_or(1 << 31, |budget| budget.catalog()))?;
            summary.add_warnings(source.name(), &file.warnings);
            catalog = file.catalog;
        }
        commands.extend((!catalog.is_empty()).then(|| Command::Catalog(catalog, Vec::new())));
        engine.advance(0, commands)?;
        if asks_validity && !has_rules {
            summary.warn("no click is invalid while the rules are off; turn them on with --fraud".into());
        }
        let mut feed = Feed::new(engine, results, self.stats.as_deref(), &inputs, budget)?;
        // Read the diff files first, so that a faulty one fails before the long run through the events.
        let diffs = diffs
            .iter()
            .map(|source| Ok((source, read_diff(source, &reading)?)))
            .collect::<Result<Vec<_>, Error>>()?;

        let rows = self.epoch_size.or(config.epoch_size).unwrap_or(EPOCH_ROWS);
        let mut progress = Progress::new(&files, !(self.changes && std::io::stdout().is_terminal()));
        for source in &files {
            let epochs = Epochs { rows, rows_before: summary.read, rows_done: 0 };
            let warnings = read_events(source, &event_reading, epochs, workers, |parsed| {
                summary.add(source, &parsed)?;
                progress.show(source, summary.read);
                parsed.events.into_iter().try_for_each(|(epoch, records)| feed.add_events(epoch, records))?;
                // With `--epoch-from`, epochs may come in any order, so none is complete before the last file ends.
                if is_by_column { Ok(()) } else { feed.run_through(summary.read / rows, &mut summary) }
            })?;
            summary.add_warnings(source.name(), &warnings);
            progress.finish_source(source);
        }
        if lacks_corrections {
            summary.warn("the archive has corrections, which were not applied; name the archive's own folder to apply them".into());
        }
        if settings.has_horizon {
            summary.warn(archive::HORIZON_WARNING.into());
        }
        let mut epochs = summary.read.div_ceil(rows.get()) + 1..;
        for (correction, epoch) in archived.into_iter().zip(&mut epochs) {
            feed.add_archived(if is_by_column { correction.epoch } else { epoch }, correction);
        }
        for (epoch, (source, diff)) in epochs.zip(diffs) {
            summary.add_warnings(source.name(), &diff.warnings);
            if diff.skipped > 0 {
                summary.warn(format!("{}: --where skipped {}", source.name(), count(diff.skipped, "row")));
            }
            if !rules.blocked && diff.corrections.values().any(|correction| !correction.blocks.is_empty()) {
                summary.warn(format!(
                    "{}: its blocks do nothing while the blocked rule is off; see --fraud",
                    source.name()
                ));
            }
            for (own_epoch, correction) in diff.corrections {
                feed.add_correction(
                    if is_by_column { own_epoch } else { epoch },
                    own_epoch,
                    source,
                    correction,
                );
            }
        }
        feed.run_through(u64::MAX, &mut summary)?;
        drop(progress);
        let totals = feed.finish(&mut summary)?;
        summary.finish(&format!("counted {} + duplicates {}", totals.counted, totals.duplicates))
    }

    fn format(&self) -> Result<Format, Error> {
        match self.output {
            Output::Csv => Ok(if self.raw_csv { Format::RawCsv } else { Format::Csv }),
            Output::Jsonl => Ok(Format::JsonLines),
            Output::Parquet if std::io::stdout().is_terminal() => {
                Err(Error::Usage("Parquet is binary; send it to a file with > counts.parquet".into()))
            }
            Output::Parquet => Ok(Format::Parquet),
        }
    }
}
