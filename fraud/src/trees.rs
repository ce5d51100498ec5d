//! Boosted trees. The crate `forust-ml` grows them, and they are stored in a form of our own that no upgrade changes.

use forust_ml::errors::ForustError;
use forust_ml::gradientbooster::ImportanceMethod;
use forust_ml::{GradientBooster, Matrix};
use serde::{Deserialize, Serialize};

const TREES: usize = 120;
const DEPTH: usize = 4;
const LEARNING_RATE: f32 = 0.1;

/// A node as `(feature, value, [below, otherwise, missing])`. It sends a click to the child for whether its feature is below
/// the value. A node whose children are 0 is a leaf, and adds its value to the log-odds.
#[derive(Serialize, Deserialize)]
struct Node(u16, f32, [u16; 3]);

#[derive(Serialize, Deserialize)]
pub(crate) struct Trees {
    /// The log-odds before any tree.
    base: f64,
    trees: Vec<Vec<Node>>,
}

impl Trees {
    /// Grows trees for rows of features. Also returns each feature's share of the gain.
    pub(crate) fn fit(rows: &[Vec<f32>], labels: &[bool]) -> Result<(Self, Vec<f32>), ForustError> {
        let width = rows.first().map_or(0, Vec::len);
        // The crate cannot bin a feature that no row has, and never splits on one that is constant.
        let column = |feature: usize| {
            let is_absent = rows.iter().all(|row| row[feature].is_nan());
            rows.iter().map(move |row| if is_absent { 0.0 } else { row[feature].into() })
        };
        let (columns, labels) = (
            Vec::from_iter((0..width).flat_map(column)),
            Vec::from_iter(labels.iter().map(|&it| f64::from(it))),
        );
        let mut booster = GradientBooster::default()
            .set_iterations(TREES)
            .set_max_depth(DEPTH)
            .set_learning_rate(LEARNING_RATE);
        // Where one label is rare, a leaf's first steps would otherwise overshoot.
        booster =
            booster.set_max_delta_step(2.0).set_min_leaf_weight(2.0).set_l2(5.0).set_colsample_bytree(0.7);
        booster.fit_unweighted(&Matrix::new(&columns, rows.len(), width), &labels, None)?;
        let trees = booster.trees.iter().map(|tree| {
            let nodes = tree.nodes.iter().map(|it| match it.is_leaf {
                true => Node(0, it.weight_value, [0; 3]),
                false => Node(
                    it.split_feature as u16,
                    (it.split_value as f32).max(f32::MIN),
                    [it.left_child, it.right_child, it.missing_node].map(|it| it as u16),
                ),
            });
            nodes.collect()
        });
        let gains = booster.calculate_feature_importance(ImportanceMethod::TotalGain, true);
        let gains = (0..width).map(|feature| gains.get(&feature).copied().unwrap_or(0.0)).collect();
        Ok((Self { base: booster.base_score, trees: trees.collect() }, gains))
    }

    /// Returns whether every path reads only this many features, and ends in a leaf.
    pub(crate) fn is_sound(&self, features: usize) -> bool {
        let is_sound = |tree: &Vec<Node>| {
            !tree.is_empty()
                && tree.iter().enumerate().all(|(index, Node(feature, value, children))| {
                    let are_later =
                        children.iter().all(|&child| (index + 1..tree.len()).contains(&child.into()));
                    value.is_finite()
                        && (*children == [0; 3] || (are_later && usize::from(*feature) < features))
                })
        };
        self.trees.iter().all(is_sound)
    }

    /// Returns the trees in the form that predicts. They must be sound.
    pub(crate) fn forest(&self) -> Forest {
        let mut forest = Forest { base: self.base, ..Forest::default() };
        for tree in &self.trees {
            let (root, mut depths) = (forest.nodes.len() as u32, vec![0; tree.len()]);
            forest.roots.push(root);
            for (index, &Node(feature, value, children)) in tree.iter().enumerate() {
                let is_leaf = children == [0; 3];
                if !is_leaf {
                    children.iter().for_each(|&child| {
                        depths[usize::from(child)] = depths[usize::from(child)].max(depths[index] + 1)
                    });
                }
                let children = children.map(|child| root + if is_leaf { index as u32 } else { child.into() });
                forest.nodes.push((if is_leaf { 0 } else { feature.into() }, value, children));
            }
            forest.depth = depths.into_iter().fold(forest.depth, usize::max);
        }
        forest
    }
}

/// All trees' nodes in one list, where a leaf leads to itself. Every path then has one length, so the processor can
/// follow several trees at once, with no branch to guess.
#[derive(Default)]
pub(crate) struct Forest {
    base: f64,
    nodes: Vec<(u32, f32, [u32; 3])>,
    roots: Vec<u32>,
    depth: usize,
}

impl Forest {
    /// Returns the probability of fraud. `places` is room to work in.
    pub(crate) fn predict(&self, features: &[f32], places: &mut Vec<u32>) -> f64 {
        places.clone_from(&self.roots);
        for _ in 0..self.depth {
            for place in places.iter_mut() {
                let (feature, limit, children) = &self.nodes[*place as usize];
                let value = features[*feature as usize];
                *place = children[usize::from(value >= *limit) + 2 * usize::from(value.is_nan())];
            }
        }
        let log_odds: f64 = places.iter().map(|place| f64::from(self.nodes[*place as usize].1)).sum();
        1.0 / (1.0 + (-self.base - log_odds).exp())
    }
}
