//! Steering: `h ← s·h + rms(h)·v` at every position, with v from a probe or a vector adapter.
//!
//! A probe's direction is scaled so that rms(v) is the strength, and s is 1. A vector adapter's v and s − 1 are multiplied
//! by the strength. So a strength of 0 is the frozen model either way.

use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use crate::checkpoint::Architecture;
use crate::engine::{Adapter, AdapterKind, Edit, Notes, Site};
use crate::error::{Message, input, message, require, setting};
use crate::experiments::setup::{Session, origin};
use crate::settings::{DirectionFile, Form, settings};
use crate::stats::mean;
use crate::{Result, files};

/// A probe's default strength. At 1 its vector is as long as the residual stream; half that can already garble a text.
const PROBE_STRENGTH: f64 = 0.2;

settings! {
    /// Which vector is added to the residual stream.
    pub struct SteeringSettings in "Steering" {
        /// Add a steering vector to the residual stream: a probe's directions.safetensors, or an adapter of kind vector
        pub steer: Option<DirectionFile>,
        /// The layer at which the steering vector is added
        #[rules(needs(&["steer"]), usually("the adapter's own layer, or for a probe the middle one"))]
        pub layer: Option<usize>,
        /// A probe's vector's norm as a share of the residual stream's, or an adapter's multiplier. It may be negative
        #[rules(needs(&["steer"]), usually(format_args!("{PROBE_STRENGTH}, and for an adapter 1")))]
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
    /// The probe's class that was steered toward. `None` for an adapter, and for a regression probe.
    pub toward: Option<String>,
}

pub(super) struct Steering {
    pub about: Steered,
    /// A warning, if the direction was found in another model.
    pub note: Option<Message>,
    v: Vec<f32>,
    s: f32,
}

impl Steering {
    pub fn edits(&self) -> Result<Vec<Edit>> {
        self.about.layers.iter().map(|&layer| Edit::along(layer, &self.v, self.s)).collect()
    }
}

/// The contents of the directions.safetensors that `probe` saves.
struct Directions {
    /// The probes' weights, `[layer, output, width]`.
    weight: Tensor,
    /// The class names. Empty for a regression probe.
    classes: Vec<String>,
    notes: Notes,
}

impl Directions {
    /// Parses a probe's file. `None` if the file is of another kind.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (_, header) = safetensors::SafeTensors::read_metadata(bytes).ok()?;
        let notes: Notes = header.metadata().clone()?.into_iter().collect();
        let classes = serde_json::from_str(notes.get("classes")?).ok()?;
        let weight = candle_core::safetensors::load_buffer(bytes, &Device::Cpu).ok()?.remove("weight")?;
        Some(Self { weight: weight.to_dtype(DType::F32).ok()?, classes, notes })
    }

    /// The direction to steer in: a class's weights minus the mean over classes, or a regression probe's weights.
    fn toward(&self, class: Option<usize>, layer: usize) -> Result<Vec<f32>> {
        let outputs = self.weight.get(layer)?;
        let direction = match class {
            Some(class) => (outputs.get(class)? - outputs.mean(0)?)?,
            None => outputs.get(0)?,
        };
        Ok(direction.to_vec1()?)
    }
}

fn other_model_note(other: String) -> Message {
    message!("The direction of {} was trained on {other}, not on this model.", setting("steer"))
}

impl SteeringSettings {
    /// Reads the steering vector, if one is given, and fills in the defaults.
    pub(super) fn read(&mut self, session: &Session) -> Result<Option<Steering>> {
        let Some(path) = self.steer.clone() else { return Ok(None) };
        let shape = session.checkpoint.architecture();
        if let Some(layer) = self.layer {
            Site::Resid(layer).check(shape)?;
        }
        require!(!Path::new(&*path).is_dir(), "{} is a folder; name the .safetensors file in it", &*path);
        let Some(directions) = Directions::parse(&files::read(path.as_ref())?) else {
            return self.along_adapter(session, &path).map(Some);
        };
        let steering = self.along_probe(&directions, shape).map_err(|e| e.at_file(&*path))?;
        let other_model = origin::other_model(&directions.notes, &session.checkpoint)?;
        Ok(Some(Steering { note: other_model.map(other_model_note), ..steering }))
    }

    fn along_probe(&mut self, directions: &Directions, shape: &Architecture) -> Result<Steering> {
        let classes = &directions.classes;
        let expected = [shape.layers + 1, classes.len().max(1), shape.width];
        require!(
            directions.weight.dims() == expected,
            "its weights have shape {:?}, and a probe of this model, with the same loops, would have {expected:?}",
            directions.weight.dims()
        );
        if let [_, second] = &classes[..] {
            self.toward.get_or_insert(second.clone());
        }
        let toward = self.toward.clone();
        let class = classes.iter().position(|class| Some(class) == toward.as_ref());
        require!(
            toward.is_none() || !classes.is_empty(),
            "it predicts a number, so {} has no class to name",
            setting("toward")
        );
        require!(
            class.is_some() || classes.is_empty(),
            "{} must name one of its classes, {classes:?}",
            setting("toward")
        );

        let layer = *self.layer.get_or_insert(shape.layers / 2);
        let strength = *self.strength.get_or_insert(PROBE_STRENGTH);
        let direction = directions.toward(class, layer)?;
        let rms = mean(direction.iter().map(|&x| f64::from(x).powi(2))).sqrt();
        require!(rms.is_normal(), "its probe at layer {layer} has no direction; choose another {}", setting("layer"));
        let v = direction.iter().map(|&x| (strength * f64::from(x) / rms) as f32).collect();
        Ok(Steering { about: Steered { layers: vec![layer], strength, toward }, note: None, v, s: 1.0 })
    }

    fn along_adapter(&mut self, session: &Session, path: &str) -> Result<Steering> {
        let neither = |cause: Message| {
            input!("{} takes a probe's directions.safetensors or a vector adapter; {cause}", setting("steer"))
        };
        let adapter = Adapter::load(path.as_ref(), None).map_err(|e| neither(Message::new(e)))?;
        let (AdapterKind::Vector, [v @ .., s]) = (adapter.kind(), adapter.parameters()) else {
            return Err(neither(message!(
                "{path} is a {} adapter, which is for {}",
                adapter.kind(),
                setting("adapter")
            )));
        };
        let shape = session.checkpoint.architecture();
        let note = session.fit(&adapter, path, shape)?.other_model.map(other_model_note);
        require!(self.toward.is_none(), "{} names a probe's class, and {path} is an adapter", setting("toward"));
        let strength = *self.strength.get_or_insert(1.0);
        let layers = self.layer.map_or_else(|| adapter.layers_in(shape), |layer| vec![layer]);
        Ok(Steering {
            about: Steered { layers, strength, toward: None },
            note,
            v: v.iter().map(|x| strength as f32 * x).collect(),
            s: (1.0 + strength * (f64::from(*s) - 1.0)) as f32,
        })
    }
}
