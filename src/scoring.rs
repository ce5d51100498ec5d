//! The flags with which `serve` scores clicks by a model.

use std::path::PathBuf;
use std::sync::Arc;

use clap::builder::BoolishValueParser;
use clicktally_app::ScoringSettings;
use clicktally_connectors::Declarations;
use clicktally_dataflow::{Rules, Score};
use clicktally_engine::MemoryBudget;

use crate::config::Config;
use crate::model::{fraction, load};
use crate::outcome::Error;

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct ScoringArgs {
    /// Score each minute's clicks with this model as the minute settles, and log the scores
    #[arg(long, value_name = "MODEL", env = "CLICKTALLY_MODEL")]
    model: Option<PathBuf>,
    /// Only show the model's scores, so that no bill moves
    #[arg(long, env = "CLICKTALLY_MODEL_SHADOW", value_parser = BoolishValueParser::new())]
    model_shadow: bool,
    /// Log no score below this, which spares time and disk [default: 0]
    #[arg(long, value_name = "SCORE", env = "CLICKTALLY_MODEL_FLOOR", value_parser = fraction)]
    model_floor: Option<f64>,
}

impl ScoringArgs {
    pub(crate) fn parse(
        &self,
        config: &Config,
        declarations: &Declarations,
        rules: Rules,
        scanned_clicks: usize,
        budget: MemoryBudget,
    ) -> Result<Option<ScoringSettings>, Error> {
        let (is_shadow, floor) =
            (self.model_shadow || config.model_shadow, self.model_floor.or(config.model_floor));
        let Some(path) = self.model.as_ref().or(config.model.as_ref()) else {
            let idle = || Err(Error::Usage("--model-shadow and --model-floor need --model".into()));
            return if is_shadow || floor.is_some() { idle() } else { Ok(None) };
        };
        if !is_shadow && rules.score.is_none() {
            return Err(Error::Usage("--model: scores change no bill while the rule `score` is off; add --fraud, or --model-shadow".into()));
        }
        let (floor, threshold) =
            (floor.unwrap_or(0.0), rules.score.or(Rules::ALL.score).map_or(1.0, Score::value));
        if !(0.0..=threshold).contains(&floor) {
            return Err(Error::Usage(format!(
                "--model-floor: give from 0 to {threshold}, the score that makes a click invalid"
            )));
        }
        let (model, correction_rows) = (Arc::new(load(path, declarations)?), budget.correction_rows());
        Ok(Some(ScoringSettings { model, is_shadow, floor, threshold, scanned_clicks, correction_rows }))
    }
}
