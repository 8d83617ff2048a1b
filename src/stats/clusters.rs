//! Principal components and k-means, for a few thousand points at most.

use linfa::DatasetBase;
use linfa::traits::{Fit, Predict};
use linfa_clustering::KMeans;
use linfa_reduction::Pca;
use ndarray::{Array1, Array2, ArrayView2, Axis};
use rand_xoshiro::Xoshiro256Plus;
use rand_xoshiro::rand_core::SeedableRng;
use serde::{Deserialize, Serialize};

use super::argmax;
use crate::Result;
use crate::error::failure;

/// k-means keeps the best of this many starts.
const STARTS: usize = 200;

/// Points on their first two principal components.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Projection {
    pub points: Vec<[f64; 2]>,
    /// Each component's share of the variance.
    pub explained: [f64; 2],
}

fn centred(points: ArrayView2<f64>) -> Array2<f64> {
    points.mean_axis(Axis(0)).map_or(points.to_owned(), |mean| &points - &mean)
}

/// Scales each column to mean 0 and standard deviation 1. A column that is constant up to rounding becomes 0.
pub(crate) fn standardised(points: ArrayView2<f64>) -> Array2<f64> {
    centred(points)
        * points.std_axis(Axis(0), 0.0).mapv(|deviation| if deviation > 1e-6 { deviation.recip() } else { 0.0 })
}

/// Projects rows onto their first two principal components, each signed so that its furthest point is positive.
pub(crate) fn project(points: ArrayView2<f64>) -> Result<Projection> {
    let points = centred(points);
    let mut projection = Projection { points: vec![[0.0; 2]; points.nrows()], explained: [0.0; 2] };
    let total = points.iter().map(|x| x * x).sum::<f64>();
    if total == 0.0 {
        return Ok(projection);
    }
    // Ask for all components: linfa finds a few by an iteration that can silently stop before it converges.
    let all = points.nrows().min(points.ncols());
    let pca = Pca::params(all).fit(&DatasetBase::from(points.view()));
    let pca = pca.map_err(|e| failure!("cannot find principal components: {e}"))?;
    for (component, axis) in pca.components().rows().into_iter().take(2).enumerate() {
        let along = points.dot(&axis);
        let sign = along[argmax(along.iter().map(|x| x.abs()))].signum();
        for (point, x) in projection.points.iter_mut().zip(&along) {
            point[component] = sign * x;
        }
        projection.explained[component] = along.dot(&along) / total;
    }
    Ok(projection)
}

/// Each row's cluster, of at most `count`, numbered in order of first appearance.
pub(crate) fn k_means(points: ArrayView2<f64>, count: usize, seed: u64) -> Result<Vec<usize>> {
    let parameters = KMeans::params_with_rng(count.min(points.nrows()), Xoshiro256Plus::seed_from_u64(seed));
    let fitted = parameters.n_runs(STARTS).fit(&DatasetBase::from(points));
    let clusters: Array1<usize> = fitted.map_err(|e| failure!("cannot find clusters: {e}"))?.predict(&points);
    let mut seen = Vec::new();
    let number = |&cluster: &usize| {
        if !seen.contains(&cluster) {
            seen.push(cluster);
        }
        seen.iter().take_while(|&&other| other != cluster).count()
    };
    Ok(clusters.iter().map(number).collect())
}

#[cfg(test)]
mod tests {
    use linfa_linalg::eigh::EigValshInto;

    use super::*;
    use crate::random::Random;

    #[test]
    fn points_on_known_axes_get_their_coordinates_back() {
        // Uncorrelated coordinates with squares 24, 6 and 0, turned and moved.
        let plain = ndarray::array![[4.0, 0.0], [-2.0, 0.0], [-2.0, 0.0], [0.0, 2.0], [0.0, -1.0], [0.0, -1.0]];
        let found = project((plain.dot(&ndarray::array![[0.6, 0.0, -0.8], [0.0, -1.0, 0.0]]) + 7.0).view()).unwrap();
        let expected = plain.iter().chain(&[0.8, 0.2]);
        assert!(found.points.concat().iter().chain(&found.explained).zip(expected).all(|(a, b)| (a - b).abs() < 1e-9));
        assert_eq!(project(Array2::ones((3, 2)).view()).unwrap().explained, [0.0; 2]);
        assert_eq!(
            standardised(ndarray::array![[1.0, 5.0], [7.0, 5.0]].view()),
            ndarray::array![[-1.0, 0.0], [1.0, 0.0]]
        );
    }

    #[test]
    fn the_components_explain_what_the_top_eigenvalues_do_in_any_shape_and_rank() {
        let mut random = Random::new(0, "test", &[]);
        for (rows, columns) in
            [(1, 4), (2, 4), (3, 1), (8, 4), (28, 4), (5, 16), (16, 16), (200, 16), (40, 128), (300, 128)]
        {
            for (rank, scale) in [(1, 1.0), (2, 1e-3), (3, 1e3), (columns, 1.0), (columns, 1e4)] {
                let mut normal = |shape| Array2::from_shape_simple_fn(shape, || random.normal());
                let points = normal((rows, rank)).dot(&normal((rank, columns))) * scale;
                let scatter = centred(points.view()).t().dot(&centred(points.view()));
                let mut values = scatter.eigvalsh_into().unwrap().to_vec();
                values.extend([0.0; 2]);
                values.sort_by(|a, b| b.total_cmp(a));
                let total = values.iter().sum::<f64>().max(f64::MIN_POSITIVE);
                let found = project(points.view()).unwrap().explained;
                let agrees = (0..2).all(|component| (found[component] - values[component] / total).abs() < 1e-6);
                assert!(agrees, "{rows} by {columns} of rank {rank}: {found:?}");
            }
        }
    }

    #[test]
    fn k_means_finds_the_best_of_all_partitions() {
        for seed in 0..20 {
            let mut random = Random::new(seed, "test", &[]);
            let points = Array2::from_shape_simple_fn((7, 2), || random.normal());
            let spread = |clusters: Vec<usize>| {
                let of = |cluster| {
                    points.select(Axis(0), &(0..7).filter(|&row| clusters[row] == cluster).collect::<Vec<_>>())
                };
                (0..3).map(|cluster| centred(of(cluster).view()).mapv(|x| x * x).sum()).sum::<f64>()
            };
            let all = (0..3usize.pow(7)).map(|code| (0..7).map(|row| code / 3usize.pow(row) % 3).collect());
            let best = all.map(spread).fold(f64::MAX, f64::min);
            assert!(spread(k_means(points.view(), 3, seed).unwrap()) < best + 1e-9, "seed {seed}");
        }
    }
}
