//! The whole of `sweep`, which is a `cutoff` and many runs of `train`, each with a result of its own.

use std::path::Path;
use std::rc::Rc;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::search::{Search, TRIES};
use super::{Adapters, Trained, bracket, judge, layers_around, reach};
use crate::Result;
use crate::error::{input, require};
use crate::experiments::cutoff::{self, CutoffSettings};
use crate::experiments::setup::values::{Band, List};
use crate::experiments::setup::{
    Caller, Common, Experiment, Job, LoopSettings, Measuring, Product, Session, SubJobs, object,
};
use crate::experiments::train::{self, Recipe, TrainSettings};
use crate::experiments::{Keep, sweep};
use crate::saved::Saved;

/// The most adapters in a sweep.
const MOST_RUNS: usize = 1000;

#[derive(Args, Serialize, Clone)]
#[command(
    after_help = "Each adapter gets the folder that `train` would give it, or with --out one within that. Adapters that are \
    done are never trained again, even with --force, so a sweep can be run again with more layers or seeds.\n\n\
    Example:\n  chainprobe sweep --model smollm2-135m --bisect --max-depth 4 --steps 400 --lr 3e-3 --kl 0"
)]
pub(crate) struct SweepSettings {
    /// The layers to train an adapter at; with --loop, where a band of that length starts [default: five, around the measured cutoff]
    #[arg(long, value_name = "LIST")]
    layers: Option<List>,
    /// Find the bracket by bisection from the prediction, on the first seed, and train its two ends on the others
    #[arg(long, conflicts_with = "layers")]
    bisect: bool,
    /// The seeds to train each layer with, as a list: 0,1 or 0-2 [default: --seed, and with --bisect the next one too]
    #[arg(long, value_name = "LIST")]
    seeds: Option<List>,
    #[command(flatten)]
    #[serde(flatten)]
    pub recipe: Recipe,
}

/// A sweep whose settings have been checked.
#[derive(Clone)]
struct Sweep {
    session: Rc<Session>,
    layers: Option<List>,
    bisect: bool,
    seeds: Vec<usize>,
    recipe: Recipe,
}

impl SweepSettings {
    /// How many adapters it trains, at most.
    pub fn adapters(&self) -> usize {
        if self.bisect {
            return TRIES + 2 * self.seeds.as_ref().map_or(1, |seeds| seeds.0.len().saturating_sub(1));
        }
        let layers = self.layers.as_ref().map_or(sweep::LAYERS_AROUND, |layers| layers.0.len());
        layers * self.seeds.as_ref().map_or(1, |seeds| seeds.0.len())
    }
}

impl Experiment for SweepSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::training(caller, &mut self.recipe, None)?;
        let shape = session.checkpoint.architecture();
        self.recipe.settle_adapter(shape, None)?;
        let highest = self.layers.as_ref().and_then(|layers| layers.0.last().copied()).unwrap_or(0);
        let last = at_layer(&self.recipe, highest);
        last.tested_shape(shape).and_then(|_| last.new_adapter(shape, highest))?;
        let seed = self.recipe.common.seed as usize;
        let usual_seeds = if self.bisect { vec![seed, seed.wrapping_add(1)] } else { vec![seed] };
        let seeds = self.seeds.get_or_insert(List(usual_seeds)).0.clone();
        let count = self.adapters();
        require!(count <= MOST_RUNS, "--layers and --seeds make {count} adapters, over the limit of {MOST_RUNS}");
        let inputs = self.recipe.resolve(&session, true)?;
        require!(
            !inputs.is_tested_on_questions(),
            "a sweep compares reach, which written answers do not give; run `train` at each layer, as the recipe paper-musique does"
        );
        require!(
            inputs.tested().iter().any(|program| program.depth.is_some()),
            "a sweep compares reach, so its test needs examples that have a `depth`; `train` needs none"
        );
        require!(
            inputs.tested().iter().any(|program| program.depth > Some(1)),
            "a sweep takes depth 1 as passed, so --depths needs a greater one"
        );

        let draft = inputs.add_to(session.draft("sweep", &self)?)?;
        let sweep = Sweep { session, layers: self.layers, bisect: self.bisect, seeds, recipe: self.recipe };
        let checked = sweep.clone();
        let draft = draft.whole_if(move |saved, _, parts| checked.has_parts(saved, parts));
        let draft =
            draft.deriving(|saved| object(&json!({ "confirmed": saved.outcome::<sweep::Outcome>()?.confirmed() })));
        draft.with_work(move |workspace| sweep.run(workspace.parts))
    }
}

/// A loop's band moves so that it starts at the layer.
fn at_layer(recipe: &Recipe, layer: usize) -> Recipe {
    let mut recipe = recipe.clone();
    recipe.looping.r#loop = recipe.looping.band().map(|band| Band(layer..layer.saturating_add(band.len())));
    recipe
}

impl Sweep {
    fn run(&self, parts: &dyn SubJobs) -> Result<Product> {
        let cutoff: cutoff::Outcome = parts.run(self.cutoff()?)?.saved.outcome()?;
        // A band must end within the model.
        let beyond = self.recipe.looping.band().map_or(0, |band| band.len() - 1);
        let blocks = self.session.checkpoint.architecture().layers - beyond;
        if self.bisect {
            let start = (cutoff.prediction().value as usize).min(blocks - 1);
            return Product::of(&judge(self.bisected(parts, &Search { start, blocks })?, &cutoff));
        }
        let layers = match &self.layers {
            Some(List(layers)) => layers.clone(),
            None => layers_around(&cutoff, blocks),
        };
        let mut adapters = Adapters::default();
        for &layer in &layers {
            self.train(parts, layer, &self.seeds, &mut adapters)?;
        }
        Ok(Product::of(&judge(adapters, &cutoff))?.with_setting("layers", json!(layers)))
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

    fn has_parts(&self, saved: &Saved, parts: &dyn SubJobs) -> bool {
        let is_done = |job: Result<Job>| job.is_ok_and(|job| parts.is_done(job));
        let has_adapters =
            |layer: &sweep::Layer| layer.runs.iter().all(|run| is_done(self.training(layer.layer, run.seed as usize)));
        // A verdict that rests on noise, or lacks the cutoff's evidence, is given again from the same adapters.
        let stands = |outcome: &sweep::Outcome| !outcome.rests_on_noise() && outcome.evidence.is_some();
        let has_all = |outcome: sweep::Outcome| stands(&outcome) && outcome.layers.iter().all(has_adapters);
        is_done(self.cutoff()) && saved.outcome().is_ok_and(has_all)
    }

    /// The shared settings of one part.
    fn part(&self, name: &str) -> Common {
        let mut common = self.recipe.common.clone();
        common.output.out = common.output.out.map(|out| Path::new(&out).join(name).display().to_string());
        common
    }

    fn cutoff(&self) -> Result<Job> {
        let session = self.session.for_patching();
        let common = Common { dtype: Some(session.dtype()), ..self.part("cutoff") };
        let passes = self.recipe.looping.loops.filter(|_| session.checkpoint.architecture().runs_in_passes());
        let looping = LoopSettings { r#loop: None, loops: passes };
        let measuring =
            Measuring { adapter: None, adapter_layer: None, looping, prompting: self.recipe.prompting.clone(), common };
        let source = self.recipe.source.wording();
        CutoffSettings { depth: None, keep: Keep::default(), source, measuring }.prepare_in(&session)
    }

    fn training(&self, layer: usize, seed: usize) -> Result<Job> {
        let common = Common { seed: seed as u64, ..self.part(&format!("layer-{layer}-seed-{seed}")) };
        let recipe = Recipe { common, ..at_layer(&self.recipe, layer) };
        TrainSettings { layer: Some(layer), init: None, no_eval: false, recipe }.prepare_in(&self.session, None)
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
