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

/// For each token, the total share of the values that it is part of: its own and those of the next `span - 1` tokens,
/// where `span` is the length of the delta rule's convolution. The weights and the result are `[query][head][key]`.
pub(super) fn shares_by_token(weights: &[Vec<Vec<f32>>], span: usize) -> Vec<Vec<Vec<f32>>> {
    let of_row = |row: &Vec<f32>| {
        let shares = shares(row);
        (0..row.len()).map(|token| shares[token..].iter().take(span).sum()).collect()
    };
    weights.iter().map(|heads| heads.iter().map(of_row).collect()).collect()
}
