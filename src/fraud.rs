//! Builds the click validity rules from `--fraud` and the `[fraud]` table of the config file.

use clicktally_connectors::{Agents, QueryParams, read_networks};
use clicktally_dataflow::{ExtraRules, Minute, Networks, Reason, Rules, Score};

use crate::config::FraudConfig;
use crate::outcome::Error;

/// The settings that decide which clicks are invalid. By default all rules are off.
#[derive(Default)]
pub(crate) struct Fraud {
    pub(crate) rules: Rules,
    pub(crate) extra: ExtraRules,
    /// The minute from which the rules apply, if the config file gives one.
    pub(crate) from: Option<Minute>,
    pub(crate) agents: Agents,
}

impl Fraud {
    /// Builds the settings from the `[fraud]` table. `flag` (`--fraud`) without a table turns on the default rules.
    pub(crate) fn new(flag: bool, config: Option<&FraudConfig>) -> Result<Self, Error> {
        let Some(config) = config.cloned().or_else(|| flag.then(FraudConfig::default)) else {
            return Ok(Self::default());
        };
        let bad = |cause: &str| Error::Usage(format!("[fraud] {cause}"));
        let score = config
            .score
            .map(|score| Score::new(score).ok_or_else(|| bad("score: give a number from 0 to 1")))
            .transpose()?;
        let repeat_ms =
            config.repeat.map(|span| u16::try_from(span.0.as_millis()).ok().filter(|&ms| ms <= 60_000));
        let repeat_ms = repeat_ms.map(|ms| ms.ok_or_else(|| bad("repeat: give at most 1m"))).transpose()?;
        let is_on = |reason| config.rules.as_ref().is_none_or(|rules| rules.contains(&reason));
        let rules = Rules {
            blocked: is_on(Reason::Blocked),
            bot: is_on(Reason::Bot),
            score: score.or(Rules::ALL.score).filter(|_| is_on(Reason::Score)),
            ip_rate: config.ip_rate.map(u32::from).or(Rules::ALL.ip_rate).filter(|_| is_on(Reason::IpRate)),
            subnet_rate: config
                .subnet_rate
                .map(u32::from)
                .or(Rules::ALL.subnet_rate)
                .filter(|_| is_on(Reason::SubnetRate)),
            repeat_ms: repeat_ms.or(Rules::ALL.repeat_ms).filter(|_| is_on(Reason::Repeat)),
        };
        let is_named = |reason| config.rules.as_ref().is_some_and(|rules| rules.contains(&reason));
        match (is_named(Reason::DataCenter), config.data_centers.is_empty()) {
            (true, true) => {
                return Err(bad("rules: data_center needs its lists, as in data_centers = [\"clouds.txt\"]"));
            }
            (false, false) => {
                return Err(bad("data_centers: the lists are not used unless rules names \"data_center\""));
            }
            _ => {}
        }
        let list = |path: &std::path::PathBuf| {
            read_networks(path).map_err(|why| bad(&format!("data_centers: {}: {why}", path.display())))
        };
        let lists = config.data_centers.iter().map(list).collect::<Result<Vec<_>, _>>()?;
        let extra =
            ExtraRules::new(is_named(Reason::Prefetch), Networks::new(lists.concat()), config.impressions);
        let text =
            config.from.as_ref().map(|from| from.as_str().map_or_else(|| from.to_string(), str::to_owned));
        let range = QueryParams { from: text, ..QueryParams::default() }.parse();
        let from = range.map_err(|error| bad(&error.to_string()))?.window.at(0).start;
        Ok(Self {
            rules,
            extra,
            from: config.from.map(|_| from),
            agents: Agents { bots: config.bot_agents, humans: config.human_agents },
        })
    }
}
