//! `sweep`, which is a `cutoff` and many runs of `train`, each in a folder of its own.

use std::path::Path;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::{Recipe, Train};
use crate::cli::commands::causal::Cutoff;
use crate::cli::flags::{Common, Measuring};
use crate::cli::job::{Product, Role};
use crate::cli::session::Session;
use crate::cli::values::List;
use crate::cli::{Context, Done};
use crate::engine::Adapter;
use crate::error::{input, require};
use crate::experiments::{Keep, cutoff, sweep, train};
use crate::report::Saved;
use crate::{Progress, Result};

/// The most adapters in a sweep.
const MOST_RUNS: usize = 1000;

#[derive(Args, Serialize)]
#[command(
    after_help = "Each adapter gets the folder that `train` would give it, or with --out one within that. Adapters that are \
    done are never trained again, even with --force, so a sweep can be run again with more layers or seeds.\n\n\
    Example:\n  chainprobe sweep --model smollm2-135m --layers 10,17,20,24 --max-depth 4 --steps 400 --lr 3e-3 --kl 0"
)]
pub(in crate::cli) struct Sweep {
    /// The layers to train an adapter at [default: five, around the measured cutoff]
    #[arg(long, value_name = "LIST")]
    layers: Option<List>,
    /// The seeds to train each layer with, as a list: 0,1 or 0-2 [default: --seed]
    #[arg(long, value_name = "LIST")]
    seeds: Option<List>,
    #[command(flatten)]
    #[serde(flatten)]
    recipe: Recipe,
}

impl Sweep {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::open(context, &mut self.recipe.common, self.recipe.prompting)?;
        let (shape, rank) = (session.checkpoint.architecture(), *self.recipe.rank.get_or_insert(8));
        Adapter::new(shape, self.layers.as_ref().and_then(|layers| layers.0.last().copied()).unwrap_or(0), rank, 0)?;
        let seeds = self.seeds.get_or_insert(List(vec![self.recipe.common.seed as usize])).0.clone();
        let count = seeds.len() * self.layers.as_ref().map_or(5, |layers| layers.0.len());
        require!(count <= MOST_RUNS, "--layers and --seeds make {count} adapters, over the limit of {MOST_RUNS}");
        let inputs = self.recipe.resolve(&session, true)?;
        require!(
            inputs.tested().iter().any(|program| program.depth.is_some()),
            "a sweep compares reach, so its test needs examples that have a `depth`; `train` needs none"
        );
        require!(
            inputs.tested().iter().any(|program| program.depth > Some(1)),
            "a sweep takes depth 1 as passed, so --depths needs a greater one"
        );

        let has_parts = |saved: &Saved, _: &Path| {
            let layers: Vec<usize> = saved.setting("layers").unwrap_or_default();
            let is_done =
                |layer: usize| seeds.iter().all(|&seed| self.train(&session, layer, seed, Role::FinishedPart).is_ok());
            self.cutoff(&session, Role::FinishedPart).is_ok() && layers.into_iter().all(is_done)
        };
        inputs.digested(session.job("sweep", &self)?)?.whole_if(has_parts).compute(|_| {
            let found = self.cutoff(&session, Role::Part)?;
            let layers = self.layers.clone().map_or_else(|| sweep::layers_around(&found, shape.layers), |list| list.0);
            let at = |&layer: &usize| {
                Ok((layer, seeds.iter().map(|&seed| self.trained(&session, layer, seed)).collect::<Result<_>>()?))
            };
            let runs = layers.iter().map(at).collect::<Result<_>>()?;
            Ok(Product::of(&sweep::judge(runs, &found))?.with_setting("layers", json!(layers)))
        })
    }

    /// The common flags of a part of the sweep.
    fn part(&self, name: &str) -> Common {
        let mut common = self.recipe.common.clone();
        common.output.out = common.output.out.map(|out| Path::new(&out).join(name).display().to_string());
        common
    }

    fn cutoff(&self, session: &Session, role: Role) -> Result<cutoff::Outcome> {
        let finer = session.finer();
        let session = finer.as_ref().unwrap_or(session);
        let source = self.recipe.source.wording();
        let common = Common { dtype: Some(session.dtype()), ..self.part("cutoff") };
        let measuring = Measuring { adapter: None, adapter_layer: None, prompting: self.recipe.prompting, common };
        Cutoff { depth: None, keep: Keep::Auto, source, measuring }.run_in(session, role)?.saved.outcome()
    }

    fn train(&self, session: &Session, layer: usize, seed: usize, role: Role) -> Result<Done> {
        let common = Common { seed: seed as u64, ..self.part(&format!("layer-{layer}-seed-{seed}")) };
        let recipe = Recipe { common, ..self.recipe.clone() };
        Train { layer: Some(layer), init: None, no_eval: false, recipe }.run_in(session, role)
    }

    fn trained(&self, session: &Session, layer: usize, seed: usize) -> Result<sweep::Trained> {
        session.context.terminal.note(&format!("Layer {layer}, seed {seed}"));
        let done = self.train(session, layer, seed, Role::Part)?;
        if done.reused {
            session.context.terminal.note("It is already done.");
        }
        let evaluation = done.saved.outcome::<train::Outcome>()?.evaluation;
        let sides = evaluation.and_then(|evaluation| Some((evaluation.curve.depths, evaluation.frozen?.depths)));
        let (depths, frozen) = sides.ok_or_else(|| input!("{} has no final test", done.folder.display()))?;
        let (reach, bound) = sweep::reach(&depths);
        Ok(sweep::Trained {
            seed: seed as u64,
            folder: done.folder.display().to_string(),
            reach,
            bound,
            frozen_reach: sweep::reach(&frozen).0,
            depths,
        })
    }
}
