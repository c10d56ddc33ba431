//! The interval of a difference between two runs, by the method of batch means.
//!
//! Neighbouring steps are alike, so they are not independent samples. Means of long batches of them nearly are.

/// A quantity's value in a run, and in each batch of the run's steps.
#[derive(Debug, Default, Clone)]
pub(super) struct Series {
    pub value: f64,
    pub batches: Vec<f64>,
}

pub(super) const CONFIDENCE: f64 = 0.99;

/// Student's t for that confidence, by degrees of freedom from one.
const T: [f64; 18] = [
    63.657, 9.925, 5.841, 4.604, 4.032, 3.707, 3.499, 3.355, 3.250, 3.169, 3.106, 3.055, 3.012, 2.977, 2.947,
    2.921, 2.898, 2.878,
];

impl Series {
    /// The variance of `value`, and its degrees of freedom.
    fn uncertainty(&self) -> Option<(f64, f64)> {
        /// Above this, an estimate from so few batches says little.
        const MOST_CORRELATION: f64 = 0.7;
        let count = self.batches.len() as f64;
        let mean = self.batches.iter().sum::<f64>() / count;
        let squares: f64 = self.batches.iter().map(|batch| (batch - mean).powi(2)).sum();
        let lagged: f64 = self.batches.windows(2).map(|pair| (pair[0] - mean) * (pair[1] - mean)).sum();
        // Batches of a run that wanders are still alike. The estimate of that is low by about 1/count.
        let correlation =
            (lagged / squares.max(f64::MIN_POSITIVE) + 1.0 / count).clamp(0.0, MOST_CORRELATION);
        let inflation = (1.0 + correlation) / (1.0 - correlation);
        (count >= 2.0).then(|| (inflation * squares / (count - 1.0) / count, count - 1.0))
    }
}

/// Half the width of Welch's interval, widened by `drift`: what two runs differ by although neither shows it.
/// `None` if a run has only one batch.
pub(super) fn margin(before: &Series, after: &Series, drift: f64) -> Option<f64> {
    let ((a, a_freedom), (b, b_freedom)) = (before.uncertainty()?, after.uncertainty()?);
    let freedom = (a + b).powi(2) / (a * a / a_freedom + b * b / b_freedom).max(f64::MIN_POSITIVE);
    let t = T[(freedom as usize).clamp(1, T.len()) - 1];
    Some((t * (a + b).sqrt()).hypot(drift))
}
