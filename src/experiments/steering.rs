//! Steering along a direction and removing directions, at every position.
//!
//! | The direction | At a strength c, the residual stream h becomes |
//! |---|---|
//! | A probe's or a subspace's, d | h + c·rms(h)·d / rms(d) |
//! | A vector adapter's v and s | (1 + c·(s − 1))·h + c·rms(h)·v |
//! | A bare vector v, or a feature's decoder row at its own site | h + c·v |

use super::directions::Directions;
use super::units::Features;
use crate::Result;
use crate::checkpoint::Architecture;
use crate::dictionary::Dictionary;
use crate::engine::{AdapterKind, Edit, Site, Subspace};
use crate::error::{input, require, setting};
use crate::stats::mean;

/// A probe's default strength. At 1 its vector is as long as the residual stream; half that can already garble a text.
pub(super) const PROBE_STRENGTH: f64 = 0.2;

/// A steering vector at a strength of 1.
pub(super) struct Steering {
    vector: Vec<f32>,
    /// The s of a vector that is added in proportion to the stream's size. `None` for a bare vector.
    scale: Option<f32>,
    /// The dictionary at whose site, and in whose units, the vector is added.
    dictionary: Option<Dictionary>,
}

fn rms(vector: &[f32]) -> f64 {
    mean(vector.iter().map(|&x| f64::from(x).powi(2))).sqrt()
}

impl Steering {
    pub fn of_features(features: &Features) -> Result<Self> {
        Ok(Self { vector: features.direction()?, scale: None, dictionary: Some(features.dictionary.clone()) })
    }

    pub fn width(&self) -> usize {
        self.vector.len()
    }

    pub fn usual_strength(directions: &Directions) -> f64 {
        if directions.is_by_layer() { PROBE_STRENGTH } else { 1.0 }
    }

    /// The steering vector that some directions give at a layer. `toward` is as in [`Directions::toward`].
    pub fn along(directions: &Directions, toward: &mut Option<String>, layer: usize) -> Result<Self> {
        if let Some(adapter) = directions.adapter.as_ref().filter(|adapter| adapter.kind() != AdapterKind::Vector) {
            return Err(input!(
                "{} takes one direction, and this is a {} adapter, which is for {}",
                setting("steer"),
                adapter.kind(),
                setting("adapter")
            ));
        }
        let vector = directions.toward(toward, layer)?;
        if !directions.is_by_layer() {
            let scale = directions.adapter.as_ref().and_then(|adapter| adapter.parameters().last().copied());
            return Ok(Self { vector, scale, dictionary: None });
        }
        let size = rms(&vector);
        require!(
            size.is_normal(),
            "the file of {} has no direction at layer {layer}; choose another {}",
            setting("steer"),
            setting("layer")
        );
        Ok(Self {
            vector: vector.iter().map(|&x| (f64::from(x) / size) as f32).collect(),
            scale: Some(1.0),
            dictionary: None,
        })
    }

    /// The same steering, with a vector of the same length along the one direction of `random`.
    pub fn along_random(&self, random: &Subspace) -> Result<Self> {
        let unit: Vec<f32> = random.basis().flatten_all()?.to_vec1()?;
        let factor = (rms(&self.vector) / rms(&unit)) as f32;
        Ok(Self {
            vector: unit.iter().map(|x| factor * x).collect(),
            scale: self.scale,
            dictionary: self.dictionary.clone(),
        })
    }

    pub fn edit(&self, layer: usize, strength: f64) -> Result<Edit> {
        let vector: Vec<f32> = self.vector.iter().map(|&x| (strength * f64::from(x)) as f32).collect();
        match (self.scale, &self.dictionary) {
            (Some(scale), _) => Edit::along(layer, &vector, (1.0 + strength * (f64::from(scale) - 1.0)) as f32),
            (None, Some(dictionary)) => dictionary.adding(vector),
            (None, None) => Ok(Edit::steer(Site::Resid(layer), vector)),
        }
    }
}

/// Removes a subspace from the residual stream at layers 0 to N.
pub(super) fn removal(removed: &Subspace, shape: &Architecture) -> Vec<Edit> {
    (0..=shape.layers).map(|layer| Edit::project_each(Site::Resid(layer), removed)).collect()
}
