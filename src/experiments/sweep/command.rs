//! The whole of `sweep`, which is a `cutoff` and many runs of `train`, each with a result of its own.

use std::path::Path;
use std::rc::Rc;

use serde_json::json;

use super::search::Search;
use super::{Adapters, Trained, bracket, judge, layers_around, reach};
use crate::Result;
use crate::error::input;
use crate::experiments::setup::{Common, Job, LoopSettings, Measuring, Product, Session, SubJobs};
use crate::experiments::{Keep, cutoff, sweep, train};
use crate::saved::Saved;
use crate::settings::{Band, List};

/// A sweep whose settings have been checked.
#[derive(Clone)]
pub(super) struct Sweep {
    pub session: Rc<Session>,
    pub layers: Option<List>,
    pub bisect: bool,
    pub seeds: Vec<usize>,
    pub settings: train::Settings,
}

/// The training settings for one layer of the sweep. A loop's band moves so that it starts at that layer.
pub(super) fn at_layer(settings: &train::Settings, layer: usize) -> train::Settings {
    let mut moved = settings.clone();
    moved.looping.r#loop = moved.looping.band().map(|band| Band(layer..layer.saturating_add(band.len())));
    moved
}

fn product(outcome: sweep::Outcome) -> Result<Product> {
    Product::of(&outcome)?.with_field("confirmed", Some(outcome.confirmed()))
}

impl Sweep {
    pub fn run(&self, parts: &dyn SubJobs) -> Result<Product> {
        let cutoff: cutoff::Outcome = parts.run(self.cutoff()?)?.saved.outcome()?;
        // A band must end within the model.
        let beyond = self.settings.looping.band().map_or(0, |band| band.len() - 1);
        let blocks = self.session.checkpoint.architecture().layers - beyond;
        if self.bisect {
            let start = (cutoff.prediction().value as usize).min(blocks - 1);
            return product(judge(self.bisected(parts, &Search { start, blocks })?, &cutoff));
        }
        let layers = match &self.layers {
            Some(List(layers)) => layers.clone(),
            None => layers_around(&cutoff, blocks),
        };
        let mut adapters = Adapters::default();
        for &layer in &layers {
            self.train(parts, layer, &self.seeds, &mut adapters)?;
        }
        Ok(product(judge(adapters, &cutoff))?.with_setting("layers", json!(layers)))
    }

    fn bisected(&self, parts: &dyn SubJobs, search: &Search) -> Result<Adapters> {
        let (first_seed, other_seeds) = self.seeds.split_at(self.seeds.len().min(1));
        let mut adapters = Adapters::default();
        while let Some(layer) = search.next(adapters.frozen_reach(), &adapters.reaches()) {
            self.train(parts, layer, first_seed, &mut adapters)?;
        }
        let (_, found) = bracket(adapters.frozen_reach(), &adapters.reaches());
        for layer in found.into_iter().flat_map(|bracket| bracket.ends()) {
            self.train(parts, layer, other_seeds, &mut adapters)?;
        }
        Ok(adapters)
    }

    fn train(&self, parts: &dyn SubJobs, layer: usize, seeds: &[usize], adapters: &mut Adapters) -> Result<()> {
        let runs = adapters.0.entry(layer).or_default();
        for &seed in seeds {
            runs.push(self.trained(parts, layer, seed)?);
        }
        Ok(())
    }

    pub fn has_parts(&self, saved: &Saved, parts: &dyn SubJobs) -> bool {
        let is_done = |job: Result<Job>| job.is_ok_and(|job| parts.is_done(job));
        let has_adapters =
            |layer: &sweep::Layer| layer.runs.iter().all(|run| is_done(self.training(layer.layer, run.seed as usize)));
        // A verdict that rests on noise, or lacks the cutoff's evidence, is computed again from the same adapters.
        let stands = |outcome: &sweep::Outcome| !outcome.rests_on_noise() && outcome.evidence.is_some();
        let has_all = |outcome: sweep::Outcome| stands(&outcome) && outcome.layers.iter().all(has_adapters);
        is_done(self.cutoff()) && saved.outcome().is_ok_and(has_all)
    }

    /// The shared settings for one sub-job, whose folder under any `--out` is `name`.
    fn part(&self, name: &str) -> Common {
        let mut common = self.settings.common.clone();
        common.output.out = common.output.out.map(|out| Path::new(&out).join(name).display().to_string());
        common
    }

    fn cutoff(&self) -> Result<Job> {
        let session = self.session.for_patching();
        let common = Common { dtype: Some(session.dtype()), ..self.part("cutoff") };
        let passes = self.settings.looping.loops.filter(|_| session.checkpoint.architecture().runs_in_passes());
        let looping = LoopSettings { r#loop: None, loops: passes };
        let measuring = Measuring {
            adapter: None,
            adapter_layer: None,
            looping,
            prompting: self.settings.prompting.clone(),
            common,
        };
        let source = self.settings.source.wording();
        cutoff::Settings { depth: None, keep: Keep::default(), source, measuring }.prepare_in(&session)
    }

    fn training(&self, layer: usize, seed: usize) -> Result<Job> {
        let common = Common { seed: seed as u64, ..self.part(&format!("layer-{layer}-seed-{seed}")) };
        train::Settings { layer: Some(layer), common, ..at_layer(&self.settings, layer) }
            .prepare_in(&self.session, None)
    }

    fn trained(&self, parts: &dyn SubJobs, layer: usize, seed: usize) -> Result<Trained> {
        self.session.progress.note(&format!("Layer {layer}, seed {seed}"));
        let part = parts.run(self.training(layer, seed)?)?;
        if part.reused {
            self.session.progress.note("It is already done.");
        }
        let folder = part.folder.display().to_string();
        let untested = || input!("{folder} has no final test");
        let evaluation = part.saved.outcome::<train::Outcome>()?.evaluation.ok_or_else(untested)?;
        let (frozen_reach, _) = reach(&evaluation.frozen.ok_or_else(untested)?.depths);
        let depths = evaluation.curve.depths;
        let (reach, bound) = reach(&depths);
        Ok(Trained { seed: seed as u64, folder, reach, bound, frozen_reach, depths })
    }
}
