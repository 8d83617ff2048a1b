//! `train`, and `sweep`, which is a `cutoff` and many runs of `train`, each in a folder of its own.

use std::path::Path;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::causal::Cutoff;
use super::measure::{ADAPTED_COUNT, ADAPTED_DEPTHS};
use crate::cli::flags::{Common, Measuring, ProgramFlags, Supply};
use crate::cli::folder::Folder;
use crate::cli::job::{Job, Product, object};
use crate::cli::session::Session;
use crate::cli::values::{List, count, not_negative, positive};
use crate::cli::{Context, Done};
use crate::engine::Adapter;
use crate::error::{input, require};
use crate::experiments::passages::{self, HELD_OUT, POOL};
use crate::experiments::reach::Metric;
use crate::experiments::{Keep, Question, Subject, cutoff, reach, sweep, train};
use crate::programs::{Design, Order, Program, Programs};
use crate::{Error, Progress, Result, files};

/// The file that a failed run leaves its last good adapter in.
const LAST_GOOD: &str = "adapter-last-good.safetensors";
/// The most adapters in a sweep.
const MOST_RUNS: usize = 1000;

/// The flags of both commands. The defaults are the paper's.
#[derive(Args, Serialize, Clone)]
struct Recipe {
    /// The adapter's rank [default: 8]
    #[arg(long)]
    rank: Option<usize>,
    /// Steps of AdamW
    #[arg(long, default_value_t = 1200, value_parser = count::<1, 1_000_000>)]
    steps: usize,
    /// Programs in a step
    #[arg(long, default_value_t = 16, value_parser = count::<1, 4096>)]
    batch: usize,
    /// The learning rate
    #[arg(long, default_value_t = 1e-3, value_parser = positive, allow_negative_numbers = true)]
    lr: f64,
    /// Depths in training are uniform from 1 to this
    #[arg(long, default_value_t = 20, value_parser = count::<1, 1_000_000>)]
    max_depth: usize,
    /// The weight of the KL penalty on plain text; 0 turns it off
    #[arg(long, default_value_t = 1.0, value_parser = not_negative, allow_negative_numbers = true)]
    kl: f64,
    /// That text, with a passage on each line [default: passages sampled from the frozen model]
    #[arg(long, value_name = "FILE")]
    text: Option<String>,
    /// Passages in a step
    #[arg(long, default_value_t = 8, value_parser = count::<1, 4096>)]
    text_batch: usize,
    /// Passages are cut to this many tokens
    #[arg(long, default_value_t = 160, value_parser = count::<2, 1_000_000>)]
    text_tokens: usize,
    /// The depths of the final test [default: 1,2,3,4,6,8,12,16,20,24, up to the first beyond --max-depth]
    #[arg(long, value_name = "LIST")]
    depths: Option<List>,
    #[command(flatten)]
    #[serde(flatten)]
    source: ProgramFlags,
    #[command(flatten)]
    #[serde(flatten)]
    common: Common,
}

/// What a recipe's flags come to.
struct Inputs {
    settings: train::Settings,
    supply: Supply,
    /// The programs of the final test, if there is one.
    test: Option<Vec<Program>>,
    /// The user's passages for training, and those that it never reaches.
    text: Option<[Vec<Vec<u32>>; 2]>,
}

impl Recipe {
    /// Checks all that can be checked before the weights are fetched.
    fn resolve(&mut self, session: &Session, with_test: bool) -> Result<Inputs> {
        let (checkpoint, Self { steps, batch, lr, max_depth, kl, text_batch, .. }) =
            (&session.checkpoint, self.clone());
        let (tokenizer, shape) = (checkpoint.tokenizer(), checkpoint.architecture());
        let settings = train::Settings { steps, batch, lr, max_depth, kl, text_batch };
        settings.check()?;
        let supply = self.source.supply(checkpoint, self.common.seed, 2, Order::Level)?;
        for program in supply
            .programs
            .longest_for_training(max_depth)
            .map_err(|e| e.at(format_args!("--max-depth {max_depth}")))?
        {
            Question::of(tokenizer, shape, &program)?;
        }
        let deepest = supply.given.iter().flatten().filter_map(|program| program.depth).max().unwrap_or(max_depth);
        let within = ADAPTED_DEPTHS.iter().filter(|&&depth| depth <= deepest).count();
        let depths = self.depths.get_or_insert(List(ADAPTED_DEPTHS.into_iter().take(within + 1).collect()));
        let n = *self.source.n.get_or_insert(ADAPTED_COUNT);
        let test = with_test
            .then(|| supply.unseen(checkpoint, &depths.0, n).map_err(|e| e.at("the final test (see --depths)")));

        let (length, context) = (self.text_tokens, shape.context);
        require!(
            length <= context || (kl == 0.0 && !with_test),
            "--text-tokens {length} is beyond the model's context of {context}"
        );
        let read = |path: &String| {
            let (text, needed) = (files::read_text(Path::new(path))?, if kl > 0.0 { steps * text_batch } else { 0 });
            let mut used =
                passages::from_text(tokenizer, &text, length).take(needed + HELD_OUT).collect::<Result<Vec<_>>>()?;
            require!(!used.is_empty(), "{path} has no passages; write one on each line");
            let mut unused = used.split_off(needed.min(used.len()));
            unused.retain(|passage| passage.len() > 1);
            Ok([used, unused])
        };
        Ok(Inputs { settings, supply, test: test.transpose()?, text: self.text.as_ref().map(read).transpose()? })
    }
}

impl Inputs {
    fn digested<'a>(&self, job: Job<'a, Session>) -> Result<Job<'a, Session>> {
        job.using(&self.supply)?.depends("text", &self.text)
    }
}

#[derive(Args, Serialize, Clone)]
#[command(
    after_help = "By default: programs of 2 chains in level order, and a final test on 150 at each depth. --programs are \
    trained on in their file's order; the test always draws its own.\n\n\
    Example:\n  chainprobe train --model smollm2-135m --layer 10 --max-depth 4 --steps 400 --lr 3e-3 --kl 0"
)]
pub(in crate::cli) struct Train {
    /// The adapter edits the stream entering this block [default: 70% of the measured cutoff]
    #[arg(long, alias = "adapter-layer")]
    layer: Option<usize>,
    /// Start from this adapter
    #[arg(long, value_name = "FILE")]
    init: Option<String>,
    /// Skip the final test of reach and perplexity
    #[arg(long)]
    no_eval: bool,
    #[command(flatten)]
    #[serde(flatten)]
    recipe: Recipe,
}

impl Train {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::open(context, &mut self.recipe.common)?;
        self.run_in(&session, false)
    }

    fn run_in(mut self, session: &Session, as_part: bool) -> Result<Done> {
        let init = self
            .init
            .as_ref()
            .map(|path| session.load_adapter(path, self.layer))
            .transpose()?
            .map(|(adapter, _)| adapter);
        let rank = *self.recipe.rank.get_or_insert(init.as_ref().map_or(8, Adapter::rank));
        require!(
            init.as_ref().is_none_or(|init| init.rank() == rank),
            "--rank {rank} is not the rank of the --init adapter"
        );
        self.layer = self.layer.or(init.as_ref().map(Adapter::layer));
        let seed = self.recipe.common.seed;
        let fresh = |layer: usize| Adapter::new(session.checkpoint.architecture(), layer, rank, seed);
        fresh(self.layer.unwrap_or(0))?;
        let inputs = self.recipe.resolve(session, !self.no_eval)?;

        let job =
            inputs.digested(session.job("train", &self)?)?.depends("init", &init.as_ref().map(Adapter::parameters))?;
        let job = if as_part { job.into_part() } else { job };
        job.writing(&["adapter.safetensors"]).compute(|folder| {
            let cutoff = self.layer.is_none().then(|| choose_layer(session, folder, &inputs)).transpose()?;
            let layer = self.layer.or(cutoff.as_ref().map(cutoff::Outcome::safe_layer)).unwrap_or(0);
            let mut adapter = init.clone().map_or_else(|| fresh(layer), Ok)?;
            let mut recipe = object(&self.recipe)?;
            recipe.retain(|name, _| name == "seed" || train::RECIPE.contains(&name.as_str()));
            adapter.notes =
                session.provenance().into_iter().chain([("settings".into(), json!(recipe).to_string())]).collect();
            let outcome = self.fit(session, &session.subject(folder)?, folder, &inputs, &mut adapter)?;
            let product = Product::of(&train::Outcome { cutoff: cutoff.map(|found| found.cutoff), ..outcome })?;
            Ok(product.with_data("adapter", adapter.to_bytes()).with_setting("layer", layer.into()))
        })
    }

    fn fit(
        &self,
        session: &Session,
        subject: &Subject,
        folder: &Folder,
        inputs: &Inputs,
        adapter: &mut Adapter,
    ) -> Result<train::Outcome> {
        let (Inputs { settings, supply, test, text }, length) = (inputs, self.recipe.text_tokens);
        let sampled = |series: &str, count: usize| passages::sampled(subject, &session.cache(), series, count, length);
        let passages = match text {
            _ if settings.kl == 0.0 => Vec::new(),
            Some([used, _]) => used.clone(),
            None => sampled("training", POOL.min(settings.steps * settings.text_batch))?,
        };
        let log = train::run(subject, &supply.programs, &passages, adapter, settings).map_err(|error| {
            let path = folder.path.join(LAST_GOOD);
            match error {
                Error::Failure(cause) if adapter.save(&path).is_ok() => {
                    Error::Failure(format!("{cause}\nThe last good adapter is in {}", path.display()))
                }
                other => other,
            }
        })?;
        let mut outcome =
            train::Outcome { layer: adapter.layer(), cutoff: None, perplexity: None, evaluation: None, log };
        if let Some(test) = test {
            let (adapted, own) = (
                subject.clone().with_adapter(adapter),
                text.as_ref().map(|[_, unused]| unused).filter(|unused| !unused.is_empty()),
            );
            let held_out = own.cloned().map_or_else(|| sampled("held-out", HELD_OUT), Ok)?;
            outcome.evaluation = Some(reach::run(&adapted, test, Metric::Exact, self.recipe.common.seed)?);
            outcome.perplexity = Some(passages::perplexity(&adapted, &held_out, own.is_none())?);
        }
        Ok(outcome)
    }
}

/// The cutoff as `chainprobe cutoff` measures it, in the training's format.
fn choose_layer(session: &Session, folder: &Folder, inputs: &Inputs) -> Result<cutoff::Outcome> {
    let finer = session.finer();
    let subject = &finer.as_ref().unwrap_or(session).subject(folder)?;
    let terminal = &session.context.terminal;
    terminal.note("No --layer was given, so the cutoff is measured first.");
    let Design { format, seed, .. } = inputs.supply.programs.design.clone();
    let design = Design { format, seed, ..Design::default() };
    let found = cutoff::run(subject, &Programs::new(subject.tokenizer(), design), &cutoff::Settings::default())?;
    terminal.note(&format!(
        "The cutoff is {}. Training at layer {}, safely before it.",
        found.cutoff.value,
        found.safe_layer()
    ));
    Ok(found)
}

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
        let session = Session::open(context, &mut self.recipe.common)?;
        let (shape, rank) = (session.checkpoint.architecture(), *self.recipe.rank.get_or_insert(8));
        Adapter::new(shape, self.layers.as_ref().and_then(|layers| layers.0.last().copied()).unwrap_or(0), rank, 0)?;
        let seeds = self.seeds.get_or_insert(List(vec![self.recipe.common.seed as usize])).0.clone();
        let count = seeds.len() * self.layers.as_ref().map_or(5, |layers| layers.0.len());
        require!(count <= MOST_RUNS, "--layers and --seeds make {count} adapters, over the limit of {MOST_RUNS}");
        let inputs = self.recipe.resolve(&session, true)?;
        let is_deep = |program: &Program| program.depth > Some(1);
        require!(
            inputs.test.iter().flatten().any(is_deep),
            "a sweep takes depth 1 as passed, so --depths needs a greater one"
        );

        inputs.digested(session.job("sweep", &self)?)?.compute(|_| {
            let found = self.cutoff(&session)?;
            let layers = self.layers.clone().map_or_else(|| sweep::layers_around(&found, shape.layers), |list| list.0);
            let at = |&layer: &usize| {
                Ok((layer, seeds.iter().map(|&seed| self.train(&session, layer, seed as u64)).collect::<Result<_>>()?))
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

    fn cutoff(&self, session: &Session) -> Result<cutoff::Outcome> {
        let finer = session.finer();
        let session = finer.as_ref().unwrap_or(session);
        let source = ProgramFlags {
            chains: None,
            n: None,
            order: None,
            format: self.recipe.source.format.clone(),
            shots: None,
            programs: None,
        };
        let common = Common { dtype: Some(session.dtype()), ..self.part("cutoff") };
        let measuring = Measuring { adapter: None, adapter_layer: None, common };
        Cutoff { depth: None, keep: Keep::Auto, source, measuring }.run_in(session, true)?.saved.outcome()
    }

    fn train(&self, session: &Session, layer: usize, seed: u64) -> Result<sweep::Trained> {
        session.context.terminal.note(&format!("Layer {layer}, seed {seed}"));
        let recipe = Recipe {
            common: Common { seed, ..self.part(&format!("layer-{layer}-seed-{seed}")) },
            ..self.recipe.clone()
        };
        let done = Train { layer: Some(layer), init: None, no_eval: false, recipe }.run_in(session, true)?;
        if done.reused {
            session.context.terminal.note("It is already done.");
        }
        let evaluation = done.saved.outcome::<train::Outcome>()?.evaluation;
        let sides = evaluation.and_then(|evaluation| Some((evaluation.curve.depths, evaluation.frozen?.depths)));
        let (depths, frozen) = sides.ok_or_else(|| input!("{} has no final test", done.folder.display()))?;
        let (reach, bound) = sweep::reach(&depths);
        Ok(sweep::Trained {
            seed,
            folder: done.folder.display().to_string(),
            reach,
            bound,
            frozen_reach: sweep::reach(&frozen).0,
            depths,
        })
    }
}
