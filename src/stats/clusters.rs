//! Principal components and k-means, for a few thousand points at most.

use linfa_linalg::eigh::{EigSort, EighInto};
use ndarray::{Array2, ArrayView1, ArrayView2, Axis};
use serde::{Deserialize, Serialize};

use super::argmax;
use crate::random::Random;
use crate::{Error, Result};

/// k-means keeps the best of this many starts.
const STARTS: usize = 30;
const MOST_ROUNDS: usize = 100;

/// Points on their first two principal components.
#[derive(Serialize, Deserialize)]
pub(crate) struct Projection {
    pub points: Vec<[f64; 2]>,
    /// Each component's share of the variance.
    pub explained: [f64; 2],
}

fn centred(points: ArrayView2<f64>) -> Array2<f64> {
    points.mean_axis(Axis(0)).map_or(points.to_owned(), |mean| &points - &mean)
}

/// Each column with mean 0 and deviation 1. One that is constant but for rounding becomes 0.
pub(crate) fn standardised(points: ArrayView2<f64>) -> Array2<f64> {
    centred(points)
        * points.std_axis(Axis(0), 0.0).mapv(|deviation| if deviation > 1e-6 { deviation.recip() } else { 0.0 })
}

/// A point is a row. Each component is signed so that the point furthest along it is positive.
pub(crate) fn project(points: ArrayView2<f64>) -> Result<Projection> {
    let (points, mut projection) =
        (centred(points), Projection { points: vec![[0.0; 2]; points.nrows()], explained: [0.0; 2] });
    let total = points.iter().map(|x| x * x).sum::<f64>();
    let spectrum = points.t().dot(&points).eigh_into();
    let (_, axes) =
        spectrum.map_err(|e| Error::Failure(format!("cannot find principal components: {e}")))?.sort_eig_desc();
    for (component, axis) in axes.columns().into_iter().take(2).enumerate().filter(|_| total > 0.0) {
        let along = points.dot(&axis);
        let sign = along[argmax(along.iter().map(|x| x.abs()))].signum();
        projection.points.iter_mut().zip(&along).for_each(|(point, x)| point[component] = sign * x);
        projection.explained[component] = along.dot(&along) / total;
    }
    Ok(projection)
}

/// Each row's cluster, of at most `count`, numbered in order of first appearance.
pub(crate) fn k_means(points: ArrayView2<f64>, count: usize, random: &mut Random) -> Vec<usize> {
    let tries = (0..STARTS).map(|_| {
        let mut clusters: Vec<usize> = (0..points.nrows()).map(|row| row % count).collect();
        random.shuffle(&mut clusters);
        (settle(points, &mut clusters, count), clusters)
    });
    let (_, clusters) = tries.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    let mut seen = Vec::new();
    let number = |cluster: usize| {
        seen.extend((!seen.contains(&cluster)).then_some(cluster));
        seen.iter().take_while(|&&other| other != cluster).count()
    };
    clusters.into_iter().map(number).collect()
}

/// Hartigan's method: a point moves whenever that lowers the summed squared distance to the centres, which is returned.
fn settle(points: ArrayView2<f64>, clusters: &mut [usize], count: usize) -> f64 {
    let (mut sums, mut sizes) = (Array2::<f64>::zeros((count, points.ncols())), vec![0.0; count]);
    for (point, &cluster) in points.rows().into_iter().zip(&*clusters) {
        sums.row_mut(cluster).scaled_add(1.0, &point);
        sizes[cluster] += 1.0;
    }
    for _ in 0..MOST_ROUNDS {
        let before = clusters.to_vec();
        for (point, cluster) in points.rows().into_iter().zip(&mut *clusters) {
            sums.row_mut(*cluster).scaled_add(-1.0, &point);
            sizes[*cluster] -= 1.0;
            let gain = |(sum, &size): (ArrayView1<f64>, &f64)| {
                -(&sum / size.max(1.0) - point).mapv(|x| x * x).sum() * size / (size + 1.0)
            };
            *cluster = argmax(sums.rows().into_iter().zip(&sizes).map(gain));
            sums.row_mut(*cluster).scaled_add(1.0, &point);
            sizes[*cluster] += 1.0;
        }
        if before == clusters {
            break;
        }
    }
    let explained = sums.rows().into_iter().zip(sizes).map(|(sum, size): (_, f64)| sum.dot(&sum) / size.max(1.0));
    points.iter().map(|x| x * x).sum::<f64>() - explained.sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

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
            assert!(spread(k_means(points.view(), 3, &mut random)) < best + 1e-9, "seed {seed}");
        }
    }
}
