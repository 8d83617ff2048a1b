//! From the settings that name directions to the edits that are scored.

use super::{CONTROLS, Kind, Plan, Step};
use crate::Result;
use crate::checkpoint::Architecture;
use crate::engine::{Edit, Site, SiteKind, Subspace};
use crate::error::{require, setting};
use crate::experiments::directions::{Directions, drawn_subspace};
use crate::experiments::setup::{JobBuilder, Session};
use crate::experiments::steering::{Steering, removal};
use crate::experiments::units::{DictionarySettings, Features};
use crate::settings::{DirectionFile, Form, List, Reals, settings};
use crate::tasks::Program;
use crate::tasks::table::Rows;

/// The most pairs of a layer and a strength.
const MOST: usize = 1000;

settings! {
    /// Which directions the task is also scored with, or without.
    pub struct EditSettings in "Steering and removal" {
        /// Also score with this direction added to the residual stream: a probe's or a subspace's, a vector adapter, or a tensor
        #[rules(excludes(&["remove", "dictionary"]))]
        pub steer: Option<DirectionFile>,
        /// Also score with these directions removed from the residual stream at every layer. It takes a stream adapter too
        #[rules(excludes(&["dictionary"]))]
        pub remove: Option<DirectionFile>,
        /// The layers to steer at, or whose directions to remove, each in turn: 1,2,4 or 1-6 or 14:23
        #[rules(needs(&["steer", "remove"]), usually("all that the file has directions for; an adapter's own"))]
        pub layer: Option<List>,
        /// The strengths to steer with, each in turn: -0.2,0.1,0.2. See `generate`
        #[rules(needs(&["steer", "features"]), usually("0.2; for an adapter or a tensor, 1"))]
        pub strength: Option<Reals>,
        /// The probe's class to steer toward
        #[rules(form(Form::Label), needs(&["steer"]), usually("the second of two"))]
        pub toward: Option<String>,
        #[rules(reword("features", "Also score with these features zeroed, or with `--strength` steered along: 5,17"))]
        pub dictionary: DictionarySettings,
    }
}

impl EditSettings {
    /// Reads the directions, if any are named, and fills in the defaults.
    pub(crate) fn plan(&mut self, session: &Session, programs: &Rows<Program>) -> Result<Option<Plan>> {
        if let Some(features) = self.dictionary.read(session)? {
            return Plan::of_features(features, self.strength.as_ref(), programs, session.seed).map(Some);
        }
        let Some(path) = self.steer.clone().or(self.remove.clone()) else { return Ok(None) };
        let shape = session.checkpoint.architecture();
        let directions = Directions::read(&path, &session.checkpoint)?;
        directions.check_site(SiteKind::Resid, shape)?;
        let (kind, steps) = match self.steer {
            Some(_) => (Kind::Steer, self.steering(&directions, shape, session.seed)?),
            None => (Kind::Remove, self.removing(&directions, shape, session.seed)?),
        };
        Plan::new(kind, steps, &directions, programs).map(Some)
    }

    fn layers(&mut self, usual: Vec<usize>, shape: &Architecture) -> Result<Vec<usize>> {
        require!(
            self.layer.is_some() || !usual.is_empty(),
            "these directions name no layer; give {}",
            setting("layer")
        );
        let List(layers) = self.layer.get_or_insert(List(usual)).clone();
        layers.iter().try_for_each(|&layer| Site::Resid(layer).check(shape)).map(|()| layers)
    }

    fn steering(&mut self, directions: &Directions, shape: &Architecture, seed: u64) -> Result<Vec<Step>> {
        let of_adapter = directions.adapter.as_ref().map(|adapter| adapter.layers_in(shape));
        let layers = self.layers(directions.layers().or(of_adapter).unwrap_or_default(), shape)?;
        let Reals(strengths) = self.strength.get_or_insert(Reals(vec![Steering::usual_strength(directions)])).clone();
        require!(
            layers.len() * strengths.len() <= MOST,
            "{} and {} make more than {MOST} edits",
            setting("layer"),
            setting("strength")
        );
        let mut steps = Vec::new();
        for layer in layers {
            let steering = Steering::along(directions, &mut self.toward, layer)?;
            steps.extend(steering_steps(&steering, layer, &strengths, seed)?);
        }
        Ok(steps)
    }

    fn removing(&mut self, directions: &Directions, shape: &Architecture, seed: u64) -> Result<Vec<Step>> {
        let layers: Vec<Option<usize>> = match directions.layers() {
            Some(usual) => self.layers(usual, shape)?.into_iter().map(Some).collect(),
            None => {
                require!(
                    self.layer.is_none(),
                    "{} picks one layer's directions, and this file has the same for all",
                    setting("layer")
                );
                vec![None]
            }
        };
        let step = |layer: Option<usize>| {
            let (own, random) = with_control(directions, layer.unwrap_or(0), seed)?;
            Ok(Step {
                layer,
                strength: None,
                own: removal(&own, shape),
                random: random.iter().map(|span| removal(span, shape)).collect(),
            })
        };
        layers.into_iter().map(step).collect()
    }
}

/// A step for each strength, with controls along random directions of the same length.
fn steering_steps(steering: &Steering, layer: usize, strengths: &[f64], seed: u64) -> Result<Vec<Step>> {
    let random = |draw| steering.along_random(&drawn_subspace(1, steering.width(), seed, layer, draw)?);
    let controls = (0..CONTROLS).map(random).collect::<Result<Vec<_>>>()?;
    let step = |&strength: &f64| {
        let edits = |steering: &Steering| Ok(vec![steering.edit(layer, strength)?]);
        let random = controls.iter().map(edits).collect::<Result<_>>()?;
        Ok(Step { layer: Some(layer), strength: Some(strength), own: edits(steering)?, random })
    };
    strengths.iter().map(step).collect()
}

/// The span of the directions at a layer, and some random subspaces of the same rank.
fn with_control(directions: &Directions, layer: usize, seed: u64) -> Result<(Subspace, Vec<Subspace>)> {
    let own = directions.span_at(layer)?;
    let random =
        (0..CONTROLS).map(|draw| drawn_subspace(own.rank(), own.width(), seed, layer, draw)).collect::<Result<_>>()?;
    Ok((own, random))
}

impl Plan {
    fn new(kind: Kind, steps: Vec<Step>, directions: &Directions, programs: &Rows<Program>) -> Result<Self> {
        let mut programs = directions.held_out(programs, |program| vec![program.asked()])?;
        programs.notes.extend(directions.note.clone());
        Ok(Self { kind, steps, programs, features: None, seed: 0 })
    }

    /// Steers along a dictionary's features at some strengths, or with no strengths zeroes them.
    pub(crate) fn of_features(
        features: Features,
        strengths: Option<&Reals>,
        programs: &Rows<Program>,
        seed: u64,
    ) -> Result<Self> {
        let steering = Steering::of_features(&features)?;
        let (kind, steps) = match strengths {
            Some(Reals(strengths)) => {
                require!(strengths.len() <= MOST, "{} has more than {MOST} values", setting("strength"));
                (Kind::Steer, steering_steps(&steering, features.dictionary.site().layer(), strengths, seed)?)
            }
            // The controls depend on how active each feature is, so the step is made once the model is loaded.
            None => (Kind::Zero, Vec::new()),
        };
        Ok(Self { kind, steps, programs: programs.clone(), features: Some(features), seed })
    }

    /// Gives a job what this plan depends on, and its notes.
    pub(crate) fn in_job(&self, job: JobBuilder<Session>) -> Result<JobBuilder<Session>> {
        job.sampling()?.noting(self.programs.notes.clone()).with_dictionary(self.features.as_ref())
    }

    /// Removes the directions at one of `layers` after another, at every position.
    pub(crate) fn at_each_layer(
        directions: &Directions,
        layers: &[usize],
        programs: &Rows<Program>,
        shape: &Architecture,
        seed: u64,
    ) -> Result<Self> {
        directions.check_site(SiteKind::Resid, shape)?;
        let step = |&layer: &usize| {
            Site::Resid(layer).check(shape)?;
            let (own, random) = with_control(directions, layer, seed)?;
            let edits = |span: &Subspace| vec![Edit::project_each(Site::Resid(layer), span)];
            Ok(Step {
                layer: Some(layer),
                strength: None,
                own: edits(&own),
                random: random.iter().map(edits).collect(),
            })
        };
        Self::new(Kind::Along, layers.iter().map(step).collect::<Result<_>>()?, directions, programs)
    }
}
