//! The storage flags of `serve` (memory, shared log, archive, horizon and retention), and the `rebuild` and `check` commands.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use clicktally_connectors::parse_duration;
use clicktally_dataflow::Options;
use clicktally_engine::service::{
    Checked, LogPlace, LogSettings, OpenError, Retention, Settings, check, rebuild,
};
use clicktally_engine::{Location, MemoryBudget};

use crate::config::Config;
use crate::outcome::{Error, Finished, Outcome, say};
use crate::summary::count;
use crate::units::Size;

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Storage")]
pub(crate) struct StorageArgs {
    /// Memory limit; state that does not fit is moved to disk [default: 2GiB]
    #[arg(long, value_name = "SIZE", env = "CLICKTALLY_MEMORY")]
    memory: Option<Size>,
    /// Where raw events are archived: a folder, or s3://bucket/prefix [default: the last given, else DIR/archive]
    #[arg(long, value_name = "URL", env = "CLICKTALLY_ARCHIVE")]
    archive: Option<String>,
    /// Share the log with other servers, at s3://bucket/prefix or in a folder; `local` ends that for all of them
    /// [default: the last given, else local]
    #[arg(long, value_name = "URL", env = "CLICKTALLY_LOG")]
    log: Option<String>,
    /// The address at which the other servers of a shared log reach this one [default: that of --listen]
    #[arg(long, value_name = "HOST:PORT", env = "CLICKTALLY_ADVERTISE")]
    advertise: Option<String>,
    /// How long standbys wait for a silent writer before they take over [default: 4s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, env = "CLICKTALLY_FAILOVER_AFTER")]
    failover_after: Option<Duration>,
    /// The longest that an epoch waits before it is uploaded to the archive [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, env = "CLICKTALLY_ARCHIVE_INTERVAL")]
    archive_interval: Option<Duration>,
    /// Forget ids, freeze counts and reject events that are this far behind the clock; the horizon never moves back
    /// [default: off]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, env = "CLICKTALLY_HORIZON")]
    horizon: Option<Duration>,
    /// Delete raw, minutes, hours or days at this age, as in raw=90d,minutes=30d; needs --horizon [default: off]
    #[arg(long, value_name = "WHAT=DURATION", value_delimiter = ',', value_parser = retention, env = "CLICKTALLY_RETENTION")]
    retention: Vec<(String, Duration)>,
}

impl StorageArgs {
    /// Returns the default service settings, with the storage settings taken from these flags or else from `config`.
    pub(crate) fn settings(&self, config: &Config) -> Result<Settings, Error> {
        let default = Settings::default();
        let budget = adopt_budget(self.memory, config).unwrap_or(default.budget);
        let interval = self.archive_interval.or(config.archive_interval.map(|span| span.0));
        if interval.is_some_and(|interval| interval.is_zero() || interval > Duration::from_secs(86_400)) {
            return Err(Error::Usage("--archive-interval: give more than 0s, and at most 1d".into()));
        }
        Ok(Settings {
            budget,
            queue_bytes: config.limits.queue.map_or(budget.events().max(8 << 20), |size| size.0),
            history_bytes: config.limits.history.map_or(budget.rows().max(4 << 20), |size| size.0),
            archive: self
                .archive
                .as_ref()
                .or(config.archive.as_ref())
                .map(|text| location(text))
                .transpose()?,
            archive_interval: interval.unwrap_or(default.archive_interval),
            retention: self.retention(config)?,
            log: self.log(config)?,
            ..default
        })
    }

    fn log(&self, config: &Config) -> Result<LogSettings, Error> {
        let usage = |flag: &str, how: &str| Error::Usage(format!("--{flag}: {how}"));
        let place = |text: &String| match (&**text, text.parse().map_err(|how| usage("log", how))?) {
            ("local", _) => Ok(LogPlace::Local),
            ("error" | "warn" | "info" | "debug" | "trace", _) => Err(usage(
                "log",
                &format!("this names a shared log; give --log-level {text}, or ./{text} for a folder"),
            )),
            (_, Location::Folder(path)) => std::path::absolute(&path)
                .map(|it| LogPlace::Shared(Location::Folder(it)))
                .map_err(Error::at(&path)),
            (_, bucket) => Ok(LogPlace::Shared(bucket)),
        };
        let address = self.advertise.clone().or(config.advertise.clone());
        let is_plain = |(host, port): (&str, &str)| {
            !host.is_empty() && !host.contains(['/', ' ', '@']) && port.parse::<u16>().is_ok()
        };
        if address.as_ref().is_some_and(|it| !it.rsplit_once(':').is_some_and(is_plain)) {
            return Err(usage("advertise", "give a host and port, such as 10.0.0.7:8080"));
        }
        let failover_after = self.failover_after.or(config.failover_after.map(|span| span.0));
        if failover_after.is_some_and(|it| !(500..=3_600_000).contains(&it.as_millis())) {
            return Err(usage("failover-after", "give from 500ms to 1h"));
        }
        Ok(LogSettings {
            place: self.log.as_ref().or(config.log.as_ref()).map(place).transpose()?,
            address,
            failover_after: failover_after.unwrap_or(LogSettings::default().failover_after),
        })
    }

    fn retention(&self, config: &Config) -> Result<Retention, Error> {
        const WORDS: [&str; 4] = ["raw", "minutes", "hours", "days"];
        let fail = |message: String| Err(Error::Usage(format!("--retention: {message}")));
        let from_file = config.retention.iter().map(|(what, span)| (what, span.0));
        let horizon = self.horizon.or(config.horizon.map(|span| span.0));
        let mut kept = [None; 4];
        for (what, keep) in from_file.chain(self.retention.iter().map(|(what, keep)| (what, *keep))) {
            match WORDS.iter().position(|word| word == what) {
                Some(index) => kept[index] = Some(keep),
                None => return fail(format!("{what:?} is none of {}", WORDS.join(", "))),
            }
        }
        let [raw, rollups @ ..] = kept;
        if horizon.is_some_and(|horizon| horizon < Duration::from_secs(60)) {
            return Err(Error::Usage("--horizon: give a minute or more".into()));
        }
        if kept.iter().flatten().any(|keep| horizon.is_none_or(|horizon| *keep < horizon)) {
            return fail(
                "only what is behind the horizon can be deleted; set a --horizon that is no longer".into(),
            );
        }
        let outlasts = |pair: &[Option<Duration>]| {
            pair[1].is_none_or(|coarse| pair[0].is_some_and(|fine| fine <= coarse))
        };
        if !rollups.windows(2).all(outlasts) {
            return fail("keep hours at least as long as minutes, and days as long as hours".into());
        }
        Ok(Retention { horizon, raw, rollups })
    }
}

/// Returns this process's memory budget, from the flag or else the config file. For a budget under 1 GiB, it also tells
/// the allocator to release freed memory at once.
pub(crate) fn adopt_budget(flag: Option<Size>, config: &Config) -> Option<MemoryBudget> {
    let budget = MemoryBudget(flag.or(config.memory)?.0);
    // By default the allocator keeps freed memory for some seconds, which is faster but takes up to 200 MiB.
    if budget.0 < 1 << 30 {
        mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    }
    Some(budget)
}

/// Returns a warning if the budget is too small for the process to stay within it.
pub(crate) fn too_small(budget: MemoryBudget) -> Option<String> {
    let least = MemoryBudget::LEAST.0 >> 20;
    (budget.0 < MemoryBudget::LEAST.0)
        .then(|| format!("with a --memory under {least}MiB, fixed buffers may take more than it"))
}

fn location(text: &str) -> Result<Location, Error> {
    // The URL is parsed here because clap's error message would repeat it, and it may contain a secret key.
    text.parse().map_err(|how| Error::Usage(format!("--archive: {how}")))
}

fn retention(text: &str) -> Result<(String, Duration), String> {
    let (what, duration) = text.split_once('=').ok_or("say what it is for, as in raw=90d")?;
    Ok((what.to_owned(), parse_duration(duration)?))
}

#[derive(clap::Args)]
pub(crate) struct Rebuild {
    /// The archive to read: a folder such as data/archive, or s3://bucket/prefix. Stop its server first
    #[arg(long, value_name = "URL")]
    archive: String,
    /// The data folder to create; an interrupted rebuild in that folder is resumed
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// Memory limit [default: 2GiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Dataflow threads [default: one for each core]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// A TOML file of settings; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Rebuild {
    pub(crate) fn run(self) -> Outcome {
        let (config, archive) = (Config::load(self.config.as_deref())?, location(&self.archive)?);
        if let Location::Folder(folder) = &archive {
            folder.read_dir().map_err(Error::at(folder))?;
        }
        let default = Settings::default();
        let settings = Settings {
            options: Options { workers: config.workers(self.workers)?, ..Options::default() },
            budget: adopt_budget(self.memory, &config).unwrap_or(default.budget),
            archive: Some(archive.clone()),
            history_bytes: 0,
            ..default
        };
        crate::logging::start_logging(config.log_format, config.log_level)?;
        let rebuilt = rebuild(&self.data_dir, &settings)?;
        let (folder, events) = (self.data_dir.display(), count(rebuilt.counted, "distinct event"));
        say(format_args!(
            "rebuilt the folder {folder} to epoch {}, with {events}; it goes on writing to {archive}",
            rebuilt.epoch
        ));
        if rebuilt.deleted == 0 {
            return Ok(Finished::Clean);
        }
        let rows = count(rebuilt.deleted, "row");
        say(format_args!(
            "warning: retention had deleted {rows} from the archive, so their hours are not counted"
        ));
        Ok(Finished::WithFindings)
    }
}

#[derive(clap::Args)]
pub(crate) struct Check {
    /// The data folder. Stop its server first, or check a backup
    #[arg(value_name = "DIR")]
    data_dir: PathBuf,
    /// The archive to check with it [default: the one that the folder last used]
    #[arg(long, value_name = "URL")]
    archive: Option<String>,
}

impl Check {
    pub(crate) fn run(self) -> Outcome {
        let archive = self.archive.as_deref().map(location).transpose()?;
        let Checked { intact, without_checksums, damage } =
            check(&self.data_dir, archive).map_err(OpenError::from)?;
        damage.iter().try_for_each(|it| writeln!(std::io::stdout(), "{it}"))?;
        if without_checksums > 0 {
            let files = count(without_checksums as u64, "file");
            say(format_args!(
                "warning: in the archive, {files} of an earlier release could be read, but have no checksums"
            ));
        }
        say(format_args!(
            "checked {}: {intact} intact, {} damaged",
            count((intact + damage.len()) as u64, "file"),
            damage.len()
        ));
        Ok(if damage.is_empty() { Finished::Clean } else { Finished::WithFindings })
    }
}
