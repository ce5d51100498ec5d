//! Measures scores against labels.

/// How well scores separate fraud from other clicks. A figure is `None` if its divisor is zero.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The number of clicks.
    pub clicks: usize,
    /// How many of them are labelled as fraud.
    pub frauds: usize,
    /// The chance that a fraud has a higher score than another click, where a tie counts as half.
    pub auc: Option<f64>,
    /// The share of fraud among the clicks at or over the threshold.
    pub precision: Option<f64>,
    /// The share of the fraud that is at or over the threshold.
    pub recall: Option<f64>,
}

impl Evaluation {
    /// Evaluates pairs of a score and whether the click is fraud.
    pub fn new(mut pairs: Vec<(f64, bool)>, threshold: f64) -> Self {
        pairs.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let frauds_in = |pairs: &[(f64, bool)]| pairs.iter().filter(|it| it.1).count();
        let (mut others, mut wins) = (0, 0.0);
        for tied in pairs.chunk_by(|a, b| a.0 == b.0) {
            let frauds = frauds_in(tied);
            wins += frauds as f64 * (others as f64 + (tied.len() - frauds) as f64 / 2.0);
            others += tied.len() - frauds;
        }
        let (flagged, frauds) =
            (&pairs[pairs.partition_point(|it| it.0 < threshold)..], pairs.len() - others);
        let share = |part: f64, whole: usize| (whole > 0).then(|| part / whole as f64);
        let caught = frauds_in(flagged) as f64;
        Self {
            clicks: pairs.len(),
            frauds,
            auc: share(wins, frauds * others),
            precision: share(caught, flagged.len()),
            recall: share(caught, frauds),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tie_counts_as_half_and_the_threshold_is_included() {
        let found =
            Evaluation::new(vec![(0.9, true), (0.1, false), (0.9, false), (0.5, true), (1.0, true)], 0.9);
        assert_eq!(
            (found.auc, found.precision, found.recall),
            (Some(0.75), Some(2.0 / 3.0), Some(2.0 / 3.0))
        );
        assert_eq!(Evaluation::new(vec![(0.1, true)], 0.9).auc, None);
    }
}
