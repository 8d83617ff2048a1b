//! Which direction is added to the residual stream, or removed from it, as a text is written.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::checkpoint::Architecture;
use crate::engine::{Edit, Site, SiteKind};
use crate::error::{Message, require, setting};
use crate::experiments::directions::Directions;
use crate::experiments::setup::Session;
use crate::experiments::steering::{PROBE_STRENGTH, Steering, removal};
use crate::experiments::units::{DictionarySettings, Features, named_features};
use crate::figures::{counted, listed};
use crate::settings::{DirectionFile, Form, settings};

settings! {
    /// Which direction is added to the residual stream, or removed from it.
    pub struct SteeringSettings in "Steering" {
        /// Add a steering vector to the residual stream: a probe's or a subspace's directions, a vector adapter, or a tensor
        #[rules(excludes(&["remove", "dictionary"]))]
        pub steer: Option<DirectionFile>,
        /// Remove these directions from the residual stream at every layer. It takes a stream adapter too
        #[rules(excludes(&["dictionary"]))]
        pub remove: Option<DirectionFile>,
        /// The layer at which the steering vector is added, or whose directions are removed
        #[rules(needs(&["steer", "remove"]), usually("the adapter's own layer, or else the middle one"))]
        pub layer: Option<usize>,
        /// A probe's vector's norm as a share of the residual stream's, or the multiplier of an adapter, a tensor or a feature's
        /// decoder row. It may be negative
        #[rules(needs(&["steer", "features"]), usually(format_args!("{PROBE_STRENGTH}, and for an adapter or a tensor 1")))]
        pub strength: Option<f64>,
        /// The probe's class to steer toward
        #[rules(form(Form::Label), needs(&["steer"]), usually("the second of two"))]
        pub toward: Option<String>,
        #[rules(reword("features", "Zero these features of the dictionary, or with `--strength` steer along them: 5,17"))]
        pub dictionary: DictionarySettings,
    }
}

/// How a text was steered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Steered {
    /// The layers at which the vector was added. There are several only in a loop.
    pub layers: Vec<usize>,
    pub strength: f64,
    /// The probe's class that was steered toward. `None` for any other direction.
    pub toward: Option<String>,
    /// The dictionary's features that were steered along, if any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<usize>,
}

/// What was removed from the residual stream at every layer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Removed {
    /// The layer that the directions are from, if their file has others for each layer.
    pub layer: Option<usize>,
    /// How many dimensions they span.
    pub rank: usize,
}

#[derive(Default)]
pub(crate) struct Edits {
    pub all: Vec<Edit>,
    pub steered: Option<Steered>,
    pub removed: Option<Removed>,
    /// The dictionary's features that are zeroed.
    pub zeroed: Vec<usize>,
    /// The dictionary, which the job must check.
    pub dictionary: Option<Features>,
    /// A warning, if the directions were found in another model.
    pub note: Option<Message>,
}

impl SteeringSettings {
    /// Reads the directions, if any are given, and fills in the defaults.
    pub(crate) fn read(&mut self, session: &Session) -> Result<Edits> {
        if let Some(features) = self.dictionary.read(session)? {
            return Ok(Edits { dictionary: Some(features.clone()), ..self.of_features(&features)? });
        }
        let Some(path) = self.steer.clone().or(self.remove.clone()) else { return Ok(Edits::default()) };
        let shape = session.checkpoint.architecture();
        self.layer.map_or(Ok(()), |layer| Site::Resid(layer).check(shape))?;
        let directions = Directions::read(&path, &session.checkpoint)?;
        directions.check_site(SiteKind::Resid, shape)?;
        let edits =
            if self.steer.is_some() { self.steering(&directions, shape)? } else { self.removing(&directions, shape)? };
        Ok(Edits { note: directions.note, ..edits })
    }

    fn of_features(&self, features: &Features) -> Result<Edits> {
        let (named, site) = (features.named()?.to_vec(), features.dictionary.site());
        let Some(strength) = self.strength else {
            return Ok(Edits { all: vec![features.zeroing(&named)?], zeroed: named, ..Edits::default() });
        };
        let edit = Steering::of_features(features)?.edit(site.layer(), strength)?;
        let steered = Steered { layers: vec![site.layer()], strength, toward: None, features: named };
        Ok(Edits { all: vec![edit], steered: Some(steered), ..Edits::default() })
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
        Ok(Edits {
            all,
            steered: Some(Steered { layers, strength, toward: self.toward.clone(), features: Vec::new() }),
            ..Edits::default()
        })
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

/// Says what was done to the model, as in `steered at layer 6 with strength 0.2`. `None` if nothing was.
pub(crate) fn in_words(steered: Option<&Steered>, removed: Option<&Removed>, zeroed: &[usize]) -> Option<String> {
    let of_steering = |Steered { layers, strength, toward, features }: &Steered| {
        let toward = toward.as_ref().map_or(String::new(), |class| format!(" toward {class:?}"));
        let along = if features.is_empty() { String::new() } else { format!(" along {}", named_features(features)) };
        let layers = if layers.is_empty() {
            "no layer".into()
        } else {
            format!("layer {}", listed(layers.iter().map(usize::to_string)))
        };
        format!("steered{toward}{along} at {layers} with strength {strength}")
    };
    let of_removal = |Removed { layer, rank }: &Removed| {
        let of_layer = layer.map_or(String::new(), |layer| format!(" of layer {layer}"));
        format!("with {}{of_layer} removed at every layer", counted(*rank, "direction"))
    };
    let of_features = || (!zeroed.is_empty()).then(|| format!("with {} zeroed", named_features(zeroed)));
    steered.map(of_steering).or(removed.map(of_removal)).or_else(of_features)
}
