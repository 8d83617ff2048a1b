//! Statistics of a model's weight matrices. They are read one at a time, so the model may be of any size.

pub mod attention;
pub(crate) mod attention_page;
pub(crate) mod page;
mod settings;

use linfa_linalg::eigh::EigValshInto;
use ndarray::{Array2, ArrayView2, Axis, s};
use serde::{Deserialize, Serialize};

use crate::checkpoint::{Checkpoint, Tokenizer};
use crate::error::{failure, require};
use crate::experiments::lab::net::{Slot, slots};
use crate::experiments::lab::vocabulary::UNKNOWN;
use crate::random::Random;
use crate::{Error, Progress, Result};

pub use settings::Settings;

/// Cosines use at most this many rows. A full spectrum is computed only if a matrix's shorter side is at most this.
const LARGEST: usize = 1024;
/// Frequent tokens, for a model whose vocabulary is not the lab's.
const FREQUENT: &str = "the of and to a in is that for it as was with be by on not he this are or at from but";

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    pub models: Vec<Inspected>,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inspected {
    pub model: String,
    pub matrices: Vec<Statistics>,
    pub embeddings: Option<Embeddings>,
    /// Attention statistics on the task that the model was trained on, if that task is known.
    pub attention: Option<attention::Outcome>,
}

/// How alike the input embeddings of some frequent tokens are.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Embeddings {
    pub tokens: Vec<String>,
    pub cosines: Vec<Vec<f64>>,
    /// The mean cosine between different tokens: the off-diagonal mean of `cosines`.
    pub similarity: f64,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    pub name: String,
    pub block: Option<usize>,
    pub rms: f64,
    /// The mean absolute cosine between different rows, a row being one output's weights.
    pub condensation: f64,
    /// The squared Frobenius norm over the square of the largest singular value.
    pub stable_rank: f64,
    /// The largest singular value over the sum of all.
    pub top_share: Option<f64>,
}

pub(crate) fn run(checkpoint: &Checkpoint, progress: &dyn Progress) -> Result<Inspected> {
    let weights = checkpoint.weights()?;
    if checkpoint.architecture().copies > 1 {
        checkpoint.architecture().check_blocks(&weights).map_err(|e| e.at(checkpoint.id()))?;
    }
    let mut matrices = Vec::new();
    let mut embeddings = None;
    let slots: Vec<Slot> = slots(checkpoint.architecture()).into_iter().filter(|slot| slot.shape.len() == 2).collect();
    progress.begin(&format!("Inspecting {}", checkpoint.id()));
    for slot in &slots {
        let numbers = slot.read(&weights, checkpoint.architecture()).map_err(|e| e.at(checkpoint.id()))?;
        require!(
            numbers.iter().all(|x| x.is_finite()),
            "{}: the tensor {} holds NaN or infinity",
            checkpoint.id(),
            slot.name
        );
        let stored = ArrayView2::from_shape((slot.shape[0], slot.shape[1]), &numbers).map_err(Error::failure)?;
        matrices.push(statistics(
            slot.name.clone(),
            slot.block,
            if slot.transposed { stored.t() } else { stored.view() },
        )?);
        if slot.name.ends_with(&format!("{}.weight", checkpoint.architecture().names.embedding)) {
            embeddings = likeness(stored, checkpoint.tokenizer());
        }
        progress.proceed(matrices.len() as f64 / slots.len() as f64)?;
    }
    Ok(Inspected { model: checkpoint.id().into(), matrices, embeddings, attention: None })
}

/// Compares the embeddings of frequent tokens. A lab vocabulary has its commonest words first, so those are used.
fn likeness(table: ArrayView2<f32>, tokenizer: &Tokenizer) -> Option<Embeddings> {
    let words = FREQUENT.split(' ');
    let is_ours = tokenizer.token(UNKNOWN) == "UNK";
    let ids =
        words.zip(1..).filter_map(|(word, first)| match tokenizer.answer_ids(":", &format!(" {word}")).as_deref() {
            _ if is_ours => Some(first),
            Ok(&[id]) => Some(id),
            _ => None,
        });
    let ids: Vec<u32> = ids.filter(|&id| (id as usize) < table.nrows()).collect();
    let cosines = cosines(table.select(Axis(0), &ids.iter().map(|&id| id as usize).collect::<Vec<_>>()).view());
    (ids.len() > 1).then(|| Embeddings {
        tokens: tokenizer.tokens(&ids),
        similarity: off_diagonal(&cosines),
        cosines: cosines.rows().into_iter().map(|row| row.to_vec()).collect(),
    })
}

fn cosines(rows: ArrayView2<f32>) -> Array2<f64> {
    let mut rows = rows.mapv(f64::from);
    for mut row in rows.rows_mut() {
        row /= row.dot(&row).sqrt().max(f64::MIN_POSITIVE);
    }
    rows.dot(&rows.t())
}

/// The mean of a square matrix's off-diagonal entries.
fn off_diagonal(square: &Array2<f64>) -> f64 {
    (square.sum() - square.diag().sum()) / (square.len() - square.nrows()).max(1) as f64
}

fn statistics(name: String, block: Option<usize>, matrix: ArrayView2<f32>) -> Result<Statistics> {
    let squares = matrix.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>();
    let condensation = off_diagonal(&cosines(matrix.slice(s![..;matrix.nrows().div_ceil(LARGEST), ..])).mapv(f64::abs));

    let tall = if matrix.nrows() < matrix.ncols() { matrix.t() } else { matrix.view() };
    let (top, sum) = if tall.ncols() <= LARGEST { spectrum(tall)? } else { (largest_singular_value(tall), None) };
    let (stable_rank, top_share) =
        if top > 0.0 { (squares / top.powi(2), sum.map(|sum| top / sum)) } else { (0.0, None) };
    Ok(Statistics { name, block, rms: (squares / matrix.len() as f64).sqrt(), condensation, stable_rank, top_share })
}

/// The largest singular value and the sum of all.
fn spectrum(tall: ArrayView2<f32>) -> Result<(f64, Option<f64>)> {
    let mut gram = Array2::zeros((tall.ncols(), tall.ncols()));
    for part in tall.axis_chunks_iter(Axis(0), 4096).map(|part| part.mapv(f64::from)) {
        gram += &part.t().dot(&part);
    }
    let values = gram.eigvalsh_into().map_err(|e| failure!("cannot find a matrix's spectrum: {e}"))?;
    let values = values.mapv(|value: f64| value.max(0.0).sqrt());
    Ok((values.fold(0.0, |top, &value| value.max(top)), Some(values.sum())))
}

/// Finds the largest singular value by block power iteration, which needs few passes even if the top values are close.
fn largest_singular_value(tall: ArrayView2<f32>) -> f64 {
    let mut random = Random::new(0, "singular value", &[]);
    let mut basis = Array2::from_shape_simple_fn((16, tall.ncols()), || random.normal() as f32);
    let mut top = 0.0;
    for _ in 0..200 {
        for index in 0..basis.nrows() {
            let (done, mut rest) = basis.view_mut().split_at(Axis(0), index);
            let mut row = rest.row_mut(0);
            let before = row.dot(&row).sqrt();
            // Orthogonalise twice, since one pass in f32 leaves a nearly dependent row far from orthogonal.
            (0..2).for_each(|_| row -= &done.dot(&row).dot(&done));
            // What is left of a dependent row is rounding, and is dropped.
            let after = row.dot(&row).sqrt();
            row *= if after > 1e-4 * before { after.recip() } else { 0.0 };
        }
        let image = tall.dot(&basis.t());
        let next = spectrum(image.view()).map_or(0.0, |(top, _)| top);
        if (next - std::mem::replace(&mut top, next)).abs() <= 1e-5 * next {
            break;
        }
        basis = image.t().dot(&tall);
    }
    top
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_with_known_singular_values_and_angles_has_its_statistics() {
        // Orthogonal columns of lengths 5 and 2; the rows' cosines are 1, 0 and 0.
        let found =
            statistics(String::new(), None, ndarray::array![[3.0, 0.0], [-4.0, 0.0], [0.0, 2.0]].view()).unwrap();
        let expected = [(29.0f64 / 6.0).sqrt(), 1.0 / 3.0, 29.0 / 25.0, 5.0 / 7.0];
        let numbers = [found.rms, found.condensation, found.stable_rank, found.top_share.unwrap()];
        assert!(numbers.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-12), "{found:?}");
    }

    #[test]
    fn iteration_finds_the_top_of_the_spectrum() {
        let mut random = Random::new(0, "test", &[]);
        let noise = Array2::from_shape_simple_fn((300, 120), || random.normal() as f32);
        for matrix in [noise, Array2::from_elem((300, 120), 0.5)] {
            assert!((largest_singular_value(matrix.view()) / spectrum(matrix.view()).unwrap().0 - 1.0).abs() < 1e-3);
        }
    }
}
