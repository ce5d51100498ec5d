//! The `serve` command: builds the server's settings from flags, environment variables and the config file, in that
//! order of precedence, and starts the server.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use clicktally_connectors::{ReadingFlags, parse_duration};
use clicktally_dataflow::{Kind, Options, Plan};
use clicktally_engine::MemoryBudget;
use clicktally_engine::service::{self, ClockSettings, Follow};
use clicktally_serve::{Limits, Settings, standing_rankings};

use crate::config::{Config, LimitsConfig, LogFormat};
use crate::feeds::FeedArgs;
use crate::flags::{ReadingArgs, address};
use crate::fraud::Fraud;
use crate::link::LinkArgs;
use crate::logging::start_logging;
use crate::outcome::{Error, Finished, Outcome, say};
use crate::peers::PeerArgs;
use crate::reloadable::Fixed;
use crate::scoring::ScoringArgs;
use crate::storage::{StorageArgs, too_small};

#[derive(Default, clap::Args)]
#[command(mut_args = with_variable)]
#[command(
    after_help = "The reading flags apply to the files of --watch and the events of --kafka; --dimension, --keep and --max-future apply to requests too."
)]
pub(crate) struct Serve {
    /// The folder for all durable data; it is created if it is missing
    #[arg(long, value_name = "DIR", env = "CLICKTALLY_DATA_DIR")]
    data_dir: Option<PathBuf>,
    /// The address to serve HTTP on [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS", env = "CLICKTALLY_LISTEN")]
    listen: Option<String>,
    /// Dataflow threads; the number may change between restarts [default: one for each core]
    #[arg(long, value_name = "N", env = "CLICKTALLY_WORKERS")]
    workers: Option<usize>,
    /// The dataflow plan: `tuned`, or `reference` for differential's stock operators [default: tuned]
    #[arg(long, env = "CLICKTALLY_PLAN")]
    plan: Option<Plan>,
    /// A TOML file of settings; flags and their environment variables override it
    #[arg(long, value_name = "FILE", env = "CLICKTALLY_CONFIG")]
    config: Option<PathBuf>,
    /// Check the settings and exit, without opening the data folder or connecting to anything
    #[arg(long)]
    check: bool,
    /// Check clicks against the validity rules; a [fraud] table in the config file also turns them on, and tunes them
    #[arg(long, env = "CLICKTALLY_FRAUD", value_parser = BoolishValueParser::new())]
    fraud: bool,
    /// Apply the event files and diff files that are dropped in this folder, each once
    #[arg(long, value_name = "DIR", env = "CLICKTALLY_WATCH")]
    watch: Option<PathBuf>,
    /// Whether the current minute follows the wall clock or event time; `event` is for replays [default: wall]
    #[arg(long, env = "CLICKTALLY_CLOCK")]
    #[arg(value_parser = PossibleValuesParser::new(["wall", "event"]).map(|it| if it == "wall" { Follow::Wall } else { Follow::Event }))]
    clock: Option<Follow>,
    /// How long after its end a minute counts as settled; can be set for one type, as in conversion=1h [default: 4m]
    #[arg(long, value_name = "[TYPE=]DURATION", value_delimiter = ',', value_parser = grace, env = "CLICKTALLY_GRACE")]
    grace: Vec<(Option<Kind>, Duration)>,
    /// Reconcile the recently settled counts at this interval, and export the drift [default: off]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, env = "CLICKTALLY_RECONCILE_EVERY")]
    reconcile_every: Option<Duration>,
    /// Let web pages on this origin call the API; can be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', env = "CLICKTALLY_ALLOW_ORIGIN")]
    allow_origin: Vec<String>,
    /// Serve without tokens on an address that is not loopback
    #[arg(long, env = "CLICKTALLY_INSECURE", value_parser = BoolishValueParser::new())]
    insecure: bool,
    /// The format of the log on stderr [default: text]
    #[arg(long, value_name = "FORMAT", env = "CLICKTALLY_LOG_FORMAT")]
    log_format: Option<LogFormat>,
    /// The log level: error, warn, info or debug [default: info]
    #[arg(long, value_name = "LEVEL", env = "CLICKTALLY_LOG_LEVEL")]
    log_level: Option<String>,
    #[command(flatten)]
    storage: StorageArgs,
    #[command(flatten)]
    peers: PeerArgs,
    #[command(flatten)]
    feeds: FeedArgs,
    #[command(flatten)]
    links: LinkArgs,
    #[command(flatten)]
    model: ScoringArgs,
    #[command(flatten)]
    reading: ReadingArgs,
}

impl Serve {
    /// Returns a `serve` command with only these three flags. Flags are not read from the environment.
    pub(crate) fn of(data_dir: PathBuf, config: PathBuf, listen: String) -> Self {
        Self { data_dir: Some(data_dir), config: Some(config), listen: Some(listen), ..Self::default() }
    }

    /// Runs the server until it stops. `on_listen` is called with its address once it listens.
    pub(crate) fn run(self, on_listen: Option<fn(SocketAddr)>) -> Outcome {
        let config = Config::load(self.config.as_deref())?;
        let (clock, mut peers) = (self.clock(&config), self.peers.parse(&config)?);
        let Fraud { rules, extra: extra_rules, from: rules_from, agents } =
            Fraud::new(self.fraud, config.fraud.as_ref())?;
        let options = Options {
            plan: self.plan.or(config.plan).unwrap_or_default(),
            workers: config.workers(self.workers)?,
            rankings: standing_rankings(),
            ..Options::default()
        };
        let mut service = service::Settings {
            options,
            clock,
            rules,
            extra_rules,
            rules_from,
            ..self.storage.settings(&config)?
        };
        if service.retention.horizon.is_some() && service.options.plan != Plan::Tuned {
            return Err(Error::Usage("the reference plan forgets nothing, so it takes no --horizon".into()));
        }

        let flags = self.reading.with_config(&config);
        let declared = ReadingFlags {
            dimensions: flags.dimensions.clone(),
            keep: flags.keep.clone(),
            ..ReadingFlags::default()
        };
        let max_future = flags.max_future.or(config.max_future.map(|span| span.0));
        let has_flags = flags != ReadingFlags { max_future: flags.max_future, ..declared.clone() };
        let flagged = ReadingFlags { max_future, agents: agents.clone(), ..flags }.parse()?;
        let reading = ReadingFlags { max_future, agents, ..declared }.parse()?;
        let billing = config.billing.parse()?;
        let declarations = reading.declarations().clone().with_currency(&billing.currency);
        let [flagged, reading] = [flagged, reading].map(|it| {
            it.with_max_diff_rows(service.budget.correction_rows()).within_memory(service.budget.0)
        });
        let (topics, sinks) =
            (self.feeds.topics(&config, &flagged, &reading)?, self.feeds.sinks(&config, &declarations)?);
        service.sources =
            topics.iter().filter(|topic| !topic.is_corrections).map(|topic| topic.source()).collect();
        let reconcile_every = self.reconcile_every.or(config.reconcile_every.map(|span| span.0));
        if reconcile_every.is_some_and(|every| !(1..=30 * 86_400).contains(&every.as_secs())) {
            return Err(Error::Usage("--reconcile-every: give from 1s to 30d".into()));
        }
        let links = self.links.parse(&config)?;
        let limits = limits(&config.limits, service.budget);
        let scoring =
            self.model.parse(&config, &declarations, rules, limits.scanned_clicks, service.budget)?;
        let listen = address(
            "--listen",
            self.listen.as_ref().or(config.listen.as_ref()).map_or("127.0.0.1:8080", String::as_str),
        )?;
        let origins =
            if self.allow_origin.is_empty() { config.allow_origin.clone() } else { self.allow_origin };
        let fixed = Fixed {
            listen,
            origins,
            is_insecure: self.insecure || config.insecure,
            kept: declarations.kept.clone(),
        };
        let (reloadable, callers) = fixed.load(&config)?;
        let reload = Box::new(move || {
            let loaded = Config::load(self.config.as_deref()).and_then(|config| fixed.load(&config));
            loaded.map(|(reloadable, _)| reloadable).map_err(|error| error.to_string())
        });
        let watch = self.watch.or(config.watch);

        let data_dir = self
            .data_dir
            .or(config.data_dir)
            .ok_or_else(|| Error::Usage("give a data folder with --data-dir".into()))?;
        if has_flags && watch.is_none() && topics.is_empty() {
            let message =
                "a server's reading flags apply to --watch and --kafka; for other files, give them to `send`";
            return Err(Error::Usage(message.into()));
        }
        let watch = watch
            .map(|folder| Ok::<_, Error>((watched(folder, &data_dir, self.check)?, flagged)))
            .transpose()?;

        start_logging(self.log_format.or(config.log_format), self.log_level.or(config.log_level))?;
        too_small(service.budget).inspect(|warning| tracing::warn!("{warning}"));
        if self.check {
            say("the settings are valid");
            return Ok(Finished::Clean);
        }
        if let Some(peers) = &mut peers {
            peers.alike = vec![
                ("--workers", service.options.workers.to_string()),
                ("--plan", service.options.plan.to_string()),
                ("the validity rules", format!("{rules} {rules_from:?} {:?}", config.fraud)),
                ("--clock or --grace", format!("{clock:?}")),
                ("--horizon or --retention", format!("{:?}", service.retention)),
                ("--max-future", format!("{max_future:?}")),
                ("--dimension, --keep or the currency", format!("{declarations:?}")),
                ("[[tokens]], --allow-origin or --insecure", callers),
                ("[limits]", format!("{} {}", limits.body_bytes, limits.unpacked_bytes)),
            ];
            if peers.process > 0 && (watch.is_some() || !topics.is_empty() || !sinks.is_empty()) {
                tracing::info!("only process 0 watches a folder, reads Kafka and writes sinks");
            }
        }
        clicktally_serve::serve(
            Settings {
                data_dir,
                listen,
                service,
                reading,
                watch,
                topics,
                sinks,
                billing,
                reconcile_every,
                declarations,
                on_listen,
                reload,
                limits,
                links,
                scoring,
            },
            reloadable,
            peers,
        )?;
        Ok(Finished::Clean)
    }

    /// Returns the clock settings. A grace period for one event type overrides the general one; between two of the same
    /// scope, the flag overrides the config file.
    fn clock(&self, config: &Config) -> ClockSettings {
        let mut clock = ClockSettings {
            follow: self.clock.or(config.clock).unwrap_or_default(),
            ..ClockSettings::default()
        };
        clock.idle = config.clock_idle.map_or(clock.idle, |span| span.0);
        let flag = |of| self.grace.iter().rev().find(|(kind, _)| *kind == of).map(|(_, grace)| *grace);
        for (&kind, grace) in Kind::ALL.iter().zip(&mut clock.grace) {
            let own = flag(Some(kind)).or(config.grace_by_type.get(&kind).map(|span| span.0));
            *grace = own.or(flag(None)).or(config.grace.map(|span| span.0)).unwrap_or(*grace);
        }
        clock
    }
}

/// Gives a flag without an environment variable the `CLICKTALLY_*` variable that its name implies. The reading flags
/// cannot declare theirs, because other commands share them and must not be affected by a server's environment.
fn with_variable(flag: clap::Arg) -> clap::Arg {
    match flag.get_long().filter(|_| flag.get_env().is_none() && flag.get_id() != "check") {
        Some(name) => {
            let variable = format!("CLICKTALLY_{}", name.to_uppercase().replace('-', "_"));
            flag.env(&*variable.leak()).hide_env_values(true)
        }
        None => flag,
    }
}

fn grace(text: &str) -> Result<(Option<Kind>, Duration), String> {
    let Some((kind, duration)) = text.split_once('=') else { return Ok((None, parse_duration(text)?)) };
    Ok((Some(kind.parse::<Kind>().map_err(|error| error.to_string())?), parse_duration(duration)?))
}

/// Creates the watched folder, unless the settings are only checked. Fails if it contains the data folder, where the server would find its own files.
fn watched(folder: PathBuf, data_dir: &PathBuf, is_check: bool) -> Result<PathBuf, Error> {
    let create = |path: &PathBuf| {
        if is_check {
            return path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(Error::at(path));
        }
        std::fs::create_dir_all(path).and_then(|()| path.canonicalize()).map_err(Error::at(path))
    };
    if create(data_dir)?.starts_with(create(&folder)?) {
        return Err(Error::Usage("--watch holds the data folder; watch another folder".into()));
    }
    Ok(folder)
}

fn limits(config: &LimitsConfig, budget: MemoryBudget) -> Limits {
    let default = Limits::default();
    let number = |given: Option<NonZeroU32>, default| given.map_or(default, |number| number.get() as usize);
    Limits {
        body_bytes: config.body.map_or(default.body_bytes, |size| size.0),
        unpacked_bytes: config.unpacked_body.map_or(default.unpacked_bytes, |size| size.0),
        rows: number(config.rows, default.rows),
        scanned_clicks: number(config.scanned_clicks, budget.scanned_clicks()),
        connections: number(config.connections, default.connections),
        subscribers: number(config.subscribers, default.subscribers),
        timeout: config.timeout.map_or(default.timeout, |span| span.0),
    }
}
