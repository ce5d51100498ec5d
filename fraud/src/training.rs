//! Trains a model on the earlier clicks of a labelled log, and evaluates it on the later ones.

use std::collections::BTreeSet;

use clicktally_dataflow::{Dimension, Minute, Record};

use crate::encoding::{Encoding, value_of};
use crate::evaluation::Evaluation;
use crate::history::{FEATURES, History};
use crate::model::{Model, features};
use crate::trees::Trees;

/// A training click is encoded by the clicks of the other folds, or its own label would leak into its features. Folds are
/// stretches of time, because the labels of one burst of fraud would otherwise leak into each other.
const FOLDS: usize = 5;
/// The fewest training clicks of each label.
const LEAST_EXAMPLES: usize = 10;

/// Why no model can be trained.
#[derive(Debug, thiserror::Error)]
pub enum TrainingError {
    /// The clicks before the held-out part have this many frauds and this many others.
    #[error(
        "before the held-out part, {0} clicks are labelled as fraud and {1} as not, and training needs {LEAST_EXAMPLES} of each; give more clicks, over more minutes"
    )]
    TooFew(usize, usize),
    /// The trees could not be grown.
    #[error("the trees could not be grown: {0}")]
    Boosting(String),
}

/// What training has found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Report {
    /// The number of clicks that the model was trained on.
    pub trained: usize,
    /// The first minute that was held out.
    pub held_out_from: Minute,
    /// The model's results on the held-out clicks.
    pub held_out: Evaluation,
    /// Each feature that the trees use, with its share of their gain, largest first.
    pub importance: Vec<(String, f32)>,
}

/// Trains a model on distinct clicks. `labels` says of each whether it is fraud, and one without a label counts only in
/// the rates. About the share `holdout` of the labelled clicks, the latest, are held out and evaluated at `threshold`.
pub fn train(
    clicks: &[Record<'_>],
    labels: &[Option<bool>],
    holdout: f64,
    threshold: f64,
) -> Result<(Model, Report), TrainingError> {
    let mut labelled = Vec::new();
    History::default()
        .visit(clicks, |index, rates| labelled.extend(labels[index].map(|label| (index, *rates, label))));
    let minute = |index: usize| clicks[index].minute();
    let held_out_from = labelled
        .get((labelled.len() as f64 * (1.0 - holdout)) as usize)
        .map_or(Minute::MAX, |it| minute(it.0));
    let (training, held_out) = labelled.split_at(labelled.partition_point(|it| minute(it.0) < held_out_from));
    let frauds = training.iter().filter(|it| it.2).count();
    if frauds.min(training.len() - frauds) < LEAST_EXAMPLES {
        return Err(TrainingError::TooFew(frauds, training.len() - frauds));
    }

    let mut dimensions = BTreeSet::new();
    for click in training.iter().map(|it| clicks[it.0].full()) {
        let built_in = Dimension::ALL.iter().map(|it| it.word()).zip(click.dimensions);
        dimensions.extend(
            built_in.chain(click.extras.iter()).filter(|(_, value)| !value.is_empty()).map(|it| it.0),
        );
    }
    let fold_of = |at: usize| at * FOLDS / training.len();
    let fit = |left_out: Option<usize>| {
        let others =
            || training.iter().zip(0..).filter(|(_, at)| Some(fold_of(*at)) != left_out).map(|(it, _)| it);
        let fit = |name: &&str| {
            Encoding::fit(name, others().map(|it| (value_of(&clicks[it.0].full(), name), it.2)))
        };
        Vec::from_iter(dimensions.iter().map(fit))
    };
    let (folds, mut rows) = (Vec::from_iter((0..FOLDS).map(Some).map(fit)), vec![Vec::new(); training.len()]);
    for (at, ((index, rates, _), row)) in training.iter().zip(&mut rows).enumerate() {
        features(&folds[fold_of(at)], &clicks[*index].full(), rates, row);
    }
    let (trees, gains) = Trees::fit(&rows, &Vec::from_iter(training.iter().map(|it| it.2)))
        .map_err(|error| TrainingError::Boosting(error.to_string()))?;

    let encodings = fit(None);
    let names = FEATURES.map(String::from).into_iter().chain(encodings.iter().flat_map(Encoding::features));
    let mut importance = Vec::from_iter(names.zip(gains).filter(|(_, gain)| *gain > 0.0));
    importance.sort_by(|a, b| b.1.total_cmp(&a.1));
    let model = Model::new(encodings, trees);
    let scores = model.score(&mut History::default(), clicks);
    let held_out =
        Evaluation::new(held_out.iter().map(|it| (scores[it.0].value(), it.2)).collect(), threshold);
    Ok((model, Report { trained: training.len(), held_out_from, held_out, importance }))
}
