//! The `model` commands, which train a fraud model on labelled files and score files with one.

use std::collections::hash_map::{Entry, HashMap};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use clicktally_connectors::{Declarations, Epochs, ReadingFlags, format_id, format_minute, read_events};
use clicktally_dataflow::{CURRENCY, Dimension, Kind, Record, Records, Rules, Score};
use clicktally_fraud::{Evaluation, History, Model, Report, train};

use crate::config::Config;
use crate::flags::{ReadingArgs, sources};
use crate::outcome::{Error, Outcome};
use crate::summary::Summary;

/// The kept field through which a click's label is read.
const LABEL: &str = "model_label";
/// How many features the report lists.
const LISTED_FEATURES: usize = 10;

#[derive(clap::Subcommand)]
pub(crate) enum ModelCommand {
    /// Train a model on labelled clicks, and report how it does on the latest of them
    Train {
        #[command(flatten)]
        input: Input,
        /// The column that says whether a click is fraud: 1 or 0, true or false, or empty if unknown
        #[arg(long, value_name = "COLUMN", help_heading = None::<&str>)]
        label: String,
        /// Take a label of 0 for fraud, as in a column of conversions
        #[arg(long, help_heading = None::<&str>)]
        invert: bool,
        /// The model's file
        #[arg(long, value_name = "MODEL", help_heading = None::<&str>)]
        out: PathBuf,
        /// The share of the clicks, the latest, to evaluate on and not to train on
        #[arg(long, value_name = "SHARE", default_value_t = 0.2, value_parser = fraction, help_heading = None::<&str>)]
        holdout: f64,
        /// The score from which a click counts as fraud in the report [default: that of the rule `score`]
        #[arg(long, value_name = "SCORE", value_parser = fraction, help_heading = None::<&str>)]
        threshold: Option<f64>,
    },
    /// Print a diff file with the score of each click, in the order of the input
    Score {
        /// The model's file
        model: PathBuf,
        #[command(flatten)]
        input: Input,
    },
}

#[derive(clap::Args)]
pub(crate) struct Input {
    /// The clicks, in any format that `aggregate` reads
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// A TOML file of settings; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    reading: ReadingArgs,
}

pub(crate) fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().and_then(Score::new).map(Score::value).ok_or("give a number from 0 to 1")
}

/// Reads a model, and fails if it reads a dimension that is not declared.
pub(crate) fn load(path: &Path, declarations: &Declarations) -> Result<Model, Error> {
    let fail = |cause: String| Error::Usage(format!("{}: {cause}", path.display()));
    let model = Model::from_bytes(&std::fs::read(path).map_err(Error::at(path))?)
        .map_err(|it| fail(it.to_string()))?;
    let is_known = |name: &&str| {
        *name == CURRENCY
            || name.parse::<Dimension>().is_ok()
            || declarations.dimensions.iter().any(|it| it.name() == *name)
    };
    let missing = model.dimensions().find(|name| !is_known(name)).map(str::to_owned);
    missing.map_or(Ok(model), |name| {
        Err(fail(format!("the model was trained with --dimension {name}; give that here too")))
    })
}

impl ModelCommand {
    pub(crate) fn run(self) -> Outcome {
        let (Self::Train { input, .. } | Self::Score { input, .. }) = &self;
        let (config, mut stdout) =
            (Config::load(input.config.as_deref())?, BufWriter::new(std::io::stdout().lock()));
        let (events, mut summary, clicks);
        match self {
            Self::Train { input, label, invert, out, holdout, threshold } => {
                if input
                    .files
                    .iter()
                    .any(|it| it.canonicalize().is_ok_and(|it| out.canonicalize().is_ok_and(|out| it == out)))
                {
                    return Err(Error::Usage(format!(
                        "--out: {} is an input; name another file",
                        out.display()
                    )));
                }
                let mut flags = input.reading.with_config(&config);
                flags.keep = vec![LABEL.into()];
                flags.map.push(format!("{LABEL}={label}"));
                (events, summary) = read(&input.files, flags, &config)?;
                clicks = distinct_clicks(&events);
                let usual = config.fraud.and_then(|it| it.score).or(Rules::ALL.score.map(Score::value));
                let threshold = threshold.or(usual).unwrap_or(1.0);
                let (model, report) = train(&clicks, &labels(&clicks, &label, invert)?, holdout, threshold)?;
                std::fs::write(&out, model.to_bytes()).map_err(Error::at(&out))?;
                print_report(&mut stdout, &model, &report, threshold)?;
            }
            Self::Score { model, input } => {
                let flags = input.reading.with_config(&config);
                let model = load(&model, flags.clone().parse()?.declarations())?;
                (events, summary) = read(&input.files, flags, &config)?;
                clicks = distinct_clicks(&events);
                for name in model.absent_dimensions(&clicks) {
                    summary.warn(format!("the model was trained on {name}, and no click has one, so the scores mean less; map the column"));
                }
                for (click, score) in clicks.iter().zip(model.score(&mut History::default(), &clicks)) {
                    let mut row = format_id(&click.event());
                    (row["fraud_score"], row["diff"]) = (score.value().into(), 0.into());
                    writeln!(stdout, "{row}")?;
                }
            }
        }
        stdout.flush()?;
        let others = events.iter().map(Records::len).sum::<usize>() - clicks.len();
        summary.finish(&format!("clicks {} + duplicates and other events {others}", clicks.len()))
    }
}

fn read(files: &[PathBuf], flags: ReadingFlags, config: &Config) -> Result<(Vec<Records>, Summary), Error> {
    let reading =
        ReadingFlags { max_future: flags.max_future.or(config.max_future.map(|span| span.0)), ..flags }
            .parse()?;
    let (sources, mut events) = (sources(files)?, Vec::new());
    let mut summary = Summary::new(None, &sources)?;
    for source in &sources {
        let warnings = read_events(source, &reading, Epochs::ONE, config.workers(None)?, |parsed| {
            summary
                .add(source, &parsed)
                .map(|()| events.extend(parsed.events.into_iter().map(|(_, records)| records)))
        })?;
        summary.add_warnings(source.name(), &warnings);
    }
    Ok((events, summary))
}

/// Returns the winning copy of each click, in the order of their first copies.
fn distinct_clicks(events: &[Records]) -> Vec<Record<'_>> {
    let (mut clicks, mut places) = (Vec::<Record<'_>>::new(), HashMap::<_, usize>::new());
    for copy in events.iter().flat_map(Records::iter).filter(|event| event.kind() == Kind::Click) {
        match places.entry(copy.key()) {
            Entry::Occupied(place) => clicks[*place.get()] = clicks[*place.get()].min(copy),
            Entry::Vacant(place) => {
                place.insert(clicks.len());
                clicks.push(copy);
            }
        }
    }
    clicks
}

fn labels(clicks: &[Record<'_>], column: &str, is_inverted: bool) -> Result<Vec<Option<bool>>, Error> {
    let label = |click: &Record<'_>| match &*click.kept().get(LABEL).to_ascii_lowercase() {
        "" => Ok(None),
        "1" | "1.0" | "1,0" | "true" | "t" | "yes" | "y" => Ok(Some(!is_inverted)),
        "0" | "0.0" | "0,0" | "false" | "f" | "no" | "n" => Ok(Some(is_inverted)),
        other => Err(Error::Usage(format!(
            "--label: {column} has {other:?}; give 1 or 0. To read a word, add --translate {LABEL}:WORD=1 if it means fraud, and =0 if not"
        ))),
    };
    let labels = clicks.iter().map(label).collect::<Result<Vec<_>, _>>()?;
    if labels.iter().all(Option::is_none) {
        return Err(Error::Usage(format!(
            "--label: no click has a value in {column:?}; `clicktally inspect` lists the columns"
        )));
    }
    if let Some(only) = [true, false].into_iter().find(|it| !labels.contains(&Some(!it))) {
        let kind = if only { "fraud" } else { "not fraud" };
        return Err(Error::Usage(format!(
            "--label: every click with a value in {column:?} is {kind}, and an empty value means unknown; label the others too"
        )));
    }
    Ok(labels)
}

fn print_report(out: &mut impl Write, model: &Model, report: &Report, threshold: f64) -> std::io::Result<()> {
    let Evaluation { clicks, frauds, auc, precision, recall, .. } = report.held_out;
    let [auc, precision, recall] =
        [auc, precision, recall].map(|it| it.map_or("undefined".into(), |it| format!("{it:.4}")));
    writeln!(out, "model {}, trained on {} clicks", model.name(), report.trained)?;
    if clicks > 0 {
        writeln!(
            out,
            "held out: {clicks} clicks from {} on, {frauds} of them fraud",
            format_minute(report.held_out_from)
        )?;
        writeln!(
            out,
            "AUC {auc}\nat a score of {threshold} or more: precision {precision}, recall {recall}"
        )?;
    }
    writeln!(out, "features, by their share of the gain:")?;
    let mut features = report.importance.iter().take(LISTED_FEATURES);
    features.try_for_each(|(name, gain)| writeln!(out, "{:6.1}%  {name}", gain * 100.0))
}
