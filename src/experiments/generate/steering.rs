//! Which direction is added to the residual stream, or removed from it, as a text is written.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::checkpoint::Architecture;
use crate::engine::{Edit, Site, SiteKind};
use crate::error::{Message, require, setting};
use crate::experiments::directions::Directions;
use crate::experiments::setup::Session;
use crate::experiments::steering::{PROBE_STRENGTH, Steering, removal};
use crate::settings::{DirectionFile, Form, settings};

settings! {
    /// Which direction is added to the residual stream, or removed from it.
    pub struct SteeringSettings in "Steering" {
        /// Add a steering vector to the residual stream: a probe's or a subspace's directions, a vector adapter, or a tensor
        #[rules(excludes(&["remove"]))]
        pub steer: Option<DirectionFile>,
        /// Remove these directions from the residual stream at every layer. It takes a stream adapter too
        pub remove: Option<DirectionFile>,
        /// The layer at which the steering vector is added, or whose directions are removed
        #[rules(needs(&["steer", "remove"]), usually("the adapter's own layer, or else the middle one"))]
        pub layer: Option<usize>,
        /// A probe's vector's norm as a share of the residual stream's, or an adapter's or a tensor's multiplier. It may be negative
        #[rules(needs(&["steer"]), usually(format_args!("{PROBE_STRENGTH}, and for an adapter or a tensor 1")))]
        pub strength: Option<f64>,
        /// The probe's class to steer toward
        #[rules(form(Form::Label), needs(&["steer"]), usually("the second of two"))]
        pub toward: Option<String>,
    }
}

/// How a text was steered.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Steered {
    /// The layers at which the vector was added. There are several only in a loop.
    pub layers: Vec<usize>,
    pub strength: f64,
    /// The probe's class that was steered toward. `None` for any other direction.
    pub toward: Option<String>,
}

/// What was removed from the residual stream at every layer.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Removed {
    /// The layer that the directions are from, if their file has others for each layer.
    pub layer: Option<usize>,
    /// How many dimensions they span.
    pub rank: usize,
}

#[derive(Default)]
pub(super) struct Edits {
    pub all: Vec<Edit>,
    pub steered: Option<Steered>,
    pub removed: Option<Removed>,
    /// A warning, if the directions were found in another model.
    pub note: Option<Message>,
}

impl SteeringSettings {
    /// Reads the directions, if any are given, and fills in the defaults.
    pub(super) fn read(&mut self, session: &Session) -> Result<Edits> {
        let Some(path) = self.steer.clone().or(self.remove.clone()) else { return Ok(Edits::default()) };
        let shape = session.checkpoint.architecture();
        self.layer.map_or(Ok(()), |layer| Site::Resid(layer).check(shape))?;
        let directions = Directions::read(&path, &session.checkpoint)?;
        directions.check_site(SiteKind::Resid, shape)?;
        let edits =
            if self.steer.is_some() { self.steering(&directions, shape)? } else { self.removing(&directions, shape)? };
        Ok(Edits { note: directions.note, ..edits })
    }

    /// The layer that was asked for, or else the middle one, or the nearest to it that has a direction.
    fn chosen_layer(&mut self, directions: &Directions, shape: &Architecture) -> usize {
        let middle = shape.layers / 2;
        let nearest =
            directions.layers().and_then(|layers| layers.into_iter().min_by_key(|layer| layer.abs_diff(middle)));
        *self.layer.get_or_insert(nearest.unwrap_or(middle))
    }

    fn steering(&mut self, directions: &Directions, shape: &Architecture) -> Result<Edits> {
        let layers = match (&directions.adapter, self.layer) {
            (Some(adapter), None) => adapter.layers_in(shape),
            _ => vec![self.chosen_layer(directions, shape)],
        };
        let steering = Steering::along(directions, &mut self.toward, layers.first().copied().unwrap_or(0))?;
        let strength = *self.strength.get_or_insert(Steering::usual_strength(directions));
        let all = layers.iter().map(|&layer| steering.edit(layer, strength)).collect::<Result<_>>()?;
        Ok(Edits { all, steered: Some(Steered { layers, strength, toward: self.toward.clone() }), ..Edits::default() })
    }

    fn removing(&mut self, directions: &Directions, shape: &Architecture) -> Result<Edits> {
        require!(
            directions.is_by_layer() || self.layer.is_none(),
            "{} picks one layer's directions, and this file has the same for all",
            setting("layer")
        );
        let layer = directions.is_by_layer().then(|| self.chosen_layer(directions, shape));
        let span = directions.span_at(layer.unwrap_or(0))?;
        Ok(Edits {
            all: removal(&span, shape),
            removed: Some(Removed { layer, rank: span.rank() }),
            ..Edits::default()
        })
    }
}
