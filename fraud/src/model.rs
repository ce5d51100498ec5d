//! A trained model, its file, and the scoring of clicks.

use clicktally_dataflow::{FullEvent, Record, Score};
use serde::{Deserialize, Serialize};

use crate::encoding::{Encoding, value_of};
use crate::history::{FEATURES, History, Rates};
use crate::trees::Trees;

const FORMAT: &str = "clicktally-model";
/// The version of the file, which fixes the meaning of the features too.
const VERSION: u32 = 1;

/// Why a file cannot be used as a model.
#[derive(Debug, thiserror::Error)]
pub enum BadModel {
    /// The file is of another kind, or is damaged.
    #[error("this is no model, or a damaged one ({0}); make one with `clicktally model train`")]
    Damaged(String),
    /// A later release has written the file.
    #[error(
        "the model has version {0}, and this release reads version {VERSION}; upgrade, or train it again"
    )]
    Version(u32),
}

#[derive(Serialize, Deserialize)]
struct Heading {
    format: String,
    version: u32,
}

/// A trained model.
#[derive(Serialize, Deserialize)]
pub struct Model {
    format: String,
    version: u32,
    encodings: Vec<Encoding>,
    trees: Trees,
    #[serde(skip)]
    name: String,
}

impl Model {
    pub(crate) fn new(encodings: Vec<Encoding>, trees: Trees) -> Self {
        Self { format: FORMAT.into(), version: VERSION, encodings, trees, name: String::new() }.named()
    }

    fn named(self) -> Self {
        Self { name: blake3::hash(&self.to_bytes()).to_hex()[..8].into(), ..self }
    }

    /// Reads the contents of a model's file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, BadModel> {
        let damaged = |error: serde_json::Error| BadModel::Damaged(error.to_string());
        let Heading { format, version } = serde_json::from_slice(bytes).map_err(damaged)?;
        if format == FORMAT && version != VERSION {
            return Err(BadModel::Version(version));
        }
        let model: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        if format != FORMAT || !model.trees.is_sound(FEATURES.len() + 2 * model.encodings.len()) {
            return Err(BadModel::Damaged("its trees cannot be followed".into()));
        }
        Ok(model.named())
    }

    /// Returns the contents of the model's file, which is JSON.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a model has only texts, numbers and lists")
    }

    /// Returns eight hex digits of a hash of the model, by which scores name it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the dimensions that the model reads.
    pub fn dimensions(&self) -> impl Iterator<Item = &str> {
        self.encodings.iter().map(|it| it.dimension.as_str())
    }

    /// Returns the dimensions that the model reads, and of which none of these clicks has a value.
    pub fn absent_dimensions(&self, clicks: &[Record<'_>]) -> impl Iterator<Item = &str> {
        self.dimensions().filter(|name| {
            !clicks.is_empty() && clicks.iter().all(|click| value_of(&click.full(), name).is_empty())
        })
    }

    /// Returns the score of each click, in the order given, and adds the clicks to `history`. They must be distinct, and
    /// be whole minutes from [`History::next_minute`] on.
    pub fn score(&self, history: &mut History, clicks: &[Record<'_>]) -> Vec<Score> {
        let (mut scores, mut row) = (vec![0.0; clicks.len()], Vec::new());
        let (forest, mut places) = (self.trees.forest(), Vec::new());
        history.visit(clicks, |index, rates| {
            features(&self.encodings, &clicks[index].full(), rates, &mut row);
            scores[index] = forest.predict(&row, &mut places);
        });
        let rounded =
            |score: f64| Score::new((score * 1e9).round() / 1e9).expect("a probability is from 0 to 1");
        scores.into_iter().map(rounded).collect()
    }
}

/// Overwrites `row` with all features of a click.
pub(crate) fn features(encodings: &[Encoding], click: &FullEvent<'_>, rates: &Rates, row: &mut Vec<f32>) {
    row.clear();
    row.extend(rates);
    row.extend(encodings.iter().flat_map(|it| it.encode(click)));
}
