//! `train`: one adapter, and its final test.

mod recipe;
mod sweep;

use clap::Args;
use serde::Serialize;
use serde_json::json;

pub(in crate::cli) use sweep::Sweep;

use crate::cli::folder::Folder;
use crate::cli::job::{Product, Role, is_later_default, object};
use crate::cli::session::{Session, seen_note};
use crate::cli::{Context, Done};
use crate::engine::Adapter;
use crate::error::require;
use crate::experiments::held_out::{Seen, Source};
use crate::experiments::passages::{self, HELD_OUT, POOL};
use crate::experiments::reach::Metric;
use crate::experiments::{Subject, cutoff, reach, spelling, train};
use crate::tasks::{Design, Program, Programs};
use crate::{Error, Progress, Result};
use recipe::{Inputs, Recipe};

/// The file that a failed run leaves its last good adapter in.
const LAST_GOOD: &str = "adapter-last-good.safetensors";

#[derive(Args, Serialize, Clone)]
#[command(
    after_help = "By default: programs of 2 chains in level order, and a final test on 150 at each depth. --programs are \
    trained on in their file's order, and tested on --test, or else on a fifth of them that is held out.\n\n\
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
    #[arg(long, conflicts_with = "test")]
    no_eval: bool,
    #[command(flatten)]
    #[serde(flatten)]
    recipe: Recipe,
}

impl Train {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        let session = Session::open(context, &mut self.recipe.common, self.recipe.prompting)?;
        self.run_in(&session, Role::Whole)
    }

    fn run_in(mut self, session: &Session, role: Role) -> Result<Done> {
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
        let tested: Vec<&str> = inputs.tested().iter().map(|program| program.prompt.as_str()).collect();
        let job = job.noting(init.as_ref().and_then(|init| seen_note(init, &tested))).in_role(role);
        job.writing(&["adapter.safetensors"]).compute(|folder| {
            let cutoff = self.layer.is_none().then(|| choose_layer(session, folder, &inputs)).transpose()?;
            let layer = self.layer.or(cutoff.as_ref().map(cutoff::Outcome::safe_layer)).unwrap_or(0);
            let mut adapter = init.clone().map_or_else(|| fresh(layer), Ok)?;
            self.describe(session, &inputs, &mut adapter)?;
            let frozen = session.subject(folder)?;
            let outcome = self.fit(session, &frozen, folder, &inputs, &mut adapter)?;
            let other_spelling = match &outcome.test {
                Some(test) if test.source == Source::Drawn => {
                    session.other_spelling(&frozen, &inputs.supply, inputs.tested())?
                }
                _ => spelling::check(&frozen, &inputs.tested().iter().filter_map(Program::case).collect::<Vec<_>>())?,
            };
            let product = Product::of(&train::Outcome { cutoff: cutoff.map(|found| found.cutoff), ..outcome })?;
            let product = product.with_field("other_spelling", other_spelling)?;
            Ok(product.with_data("adapter", adapter.to_bytes()).with_setting("layer", layer.into()))
        })
    }

    /// Records in an adapter's file what it is trained on, and how.
    fn describe(&self, session: &Session, inputs: &Inputs, adapter: &mut Adapter) -> Result<()> {
        let mut recipe = object(&self.recipe)?;
        recipe.retain(|name, value| {
            (name == "seed" || train::RECIPE.contains(&name.as_str())) && !is_later_default(name, value)
        });
        let mut seen = Seen::by(adapter);
        adapter.notes = session.provenance().into();
        adapter.notes.insert("settings".into(), json!(recipe).to_string());
        if let Some(given) = &inputs.supply.given {
            seen.add(given.values.iter().take(inputs.settings.steps * inputs.settings.batch));
            adapter.notes.insert("programs".into(), given.file.clone());
        }
        seen.record_in(adapter);
        Ok(())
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
            Some(text) => text.trained_on.clone(),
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
        let layer = adapter.layer();
        let mut outcome = train::Outcome { layer, cutoff: None, perplexity: None, test: None, evaluation: None, log };
        let Some(test) = test else { return Ok(outcome) };
        let adapted = subject.clone().with_adapter(adapter);
        let own = text.as_ref().map(|text| &text.held_out).filter(|held_out| !held_out.is_empty());
        let held_out = own.cloned().map_or_else(|| sampled("held-out", HELD_OUT), Ok)?;
        if !test.programs.is_empty() {
            outcome.evaluation = Some(reach::run(&adapted, &test.programs, Metric::Exact, self.recipe.common.seed)?);
        }
        outcome.test = Some(test.about.clone());
        outcome.perplexity = Some(passages::perplexity(&adapted, &held_out, own.is_none())?);
        Ok(outcome)
    }
}

/// The cutoff as `chainprobe cutoff` measures it, in the training's format.
fn choose_layer(session: &Session, folder: &Folder, inputs: &Inputs) -> Result<cutoff::Outcome> {
    let finer = session.finer();
    let subject = &finer.as_ref().unwrap_or(session).subject(folder)?;
    let terminal = &session.context.terminal;
    terminal.note("No --layer was given, so the cutoff is measured first.");
    let Design { format, seed, roots, .. } = inputs.supply.programs.design.clone();
    let design = Design { format, seed, roots, ..Design::default() };
    let found = cutoff::run(subject, &Programs::new(subject.tokenizer(), design), &cutoff::Settings::default())?;
    terminal.note(&format!(
        "The cutoff is {}. Training at layer {}, safely before it.",
        found.cutoff.value,
        found.safe_layer()
    ));
    Ok(found)
}
