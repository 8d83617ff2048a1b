//! How attention weights are compared between heads.
//!
//! Softmax weights are positive and sum to 1. The delta rule's are signed, and their scale means nothing, since each
//! head's output is normalised. So heads are compared by *shares*, which under softmax are the weights themselves:
//!
//! ```text
//! share = |weight| / Σ |weight|          over the query's row
//! ```

/// The shares of one query's row of weights in one head. A row of zeros has no shares, and gives zeros.
pub(super) fn shares(row: &[f32]) -> Vec<f32> {
    let total: f32 = row.iter().map(|weight| weight.abs()).sum();
    row.iter().map(|weight| weight.abs() / total.max(f32::MIN_POSITIVE)).collect()
}

/// The shares of weights that are `[query][head][key]`.
pub(super) fn shares_by_query(weights: &[Vec<Vec<f32>>]) -> Vec<Vec<Vec<f32>>> {
    weights.iter().map(|heads| heads.iter().map(|row| shares(row)).collect()).collect()
}
