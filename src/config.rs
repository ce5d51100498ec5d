//! The config file, which gives defaults for flags.

use std::num::NonZeroU64;
use std::path::Path;
use std::time::Duration;

use clicktally_connectors::parse_duration;
use clicktally_dataflow::Plan;
use serde::{Deserialize, Deserializer};

use crate::outcome::Error;

const MAX_WORKERS: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    workers: Option<usize>,
    pub(crate) plan: Option<Plan>,
    pub(crate) epoch_size: Option<NonZeroU64>,
    #[serde(deserialize_with = "duration")]
    pub(crate) max_future: Option<Duration>,
}

impl Config {
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, Error> {
        let Some(path) = path else { return Ok(Self::default()) };
        let text = std::fs::read_to_string(path).map_err(Error::at(path))?;
        toml::from_str(&text).map_err(|error| {
            // The crate's own message quotes the line, which may hold a token.
            let line = error
                .span()
                .and_then(|span| text.get(..span.start))
                .map_or(1, |before| before.matches('\n').count() + 1);
            Error::Usage(format!("{}: line {line}: {}", path.display(), error.message()))
        })
    }

    /// The flag, else the file's value, else one for each core.
    pub(crate) fn workers(&self, flag: Option<usize>) -> Result<usize, Error> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
        let workers = Some(flag.or(self.workers).unwrap_or_else(cores))
            .filter(|workers| (1..=MAX_WORKERS).contains(workers));
        workers.ok_or_else(|| Error::Usage(format!("workers must be from 1 to {MAX_WORKERS}")))
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&String::deserialize(deserializer)?).map(Some).map_err(serde::de::Error::custom)
}
