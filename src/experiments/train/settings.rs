//! The whole of `train`: the choice of layer, the passages, the training, and the final test.

use std::ops::Range;
use std::rc::Rc;

use clap::Args;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::held_out::{Seen, Source};
use super::recipe::{Inputs, Recipe};
use super::{Outcome, Step};
use crate::engine::Adapter;
use crate::error::require;
use crate::experiments::passages::{self, HELD_OUT, POOL};
use crate::experiments::reach::{ADAPTED, Metric};
use crate::experiments::setup::names::AdapterFile;
use crate::experiments::setup::{Caller, Experiment, Job, Product, Session, Workspace, seen_note};
use crate::experiments::spelling::{self, OtherSpelling};
use crate::experiments::{Subject, answer, cutoff, reach};
use crate::tasks::{Design, Program, Programs};
use crate::{Error, Result};

/// The file that a failed run leaves its last good adapter in.
const LAST_GOOD: &str = "adapter-last-good.safetensors";

#[derive(Args, Serialize, Clone)]
#[command(after_help = format!(
    "By default: programs of {}, and a final test on {} at each depth. --programs are shuffled by --seed, \
     and tested on --test, or else on a fifth of them that is held out.\n\n\
     Example:\n  chainprobe train --model smollm2-135m --layer 10 --max-depth 4 --steps 400 --lr 3e-3 --kl 0",
    ADAPTED.shape(),
    ADAPTED.n
))]
pub(crate) struct TrainSettings {
    /// The adapter edits the stream entering this block, or with --kind lora the block itself [default: 70% of the measured cutoff]
    #[arg(long, alias = "adapter-layer")]
    pub layer: Option<usize>,
    /// Start from this adapter
    #[arg(long, value_name = "FILE")]
    pub init: Option<AdapterFile>,
    /// Skip the final test of reach and perplexity
    #[arg(long, conflicts_with = "test")]
    pub no_eval: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub recipe: Recipe,
}

/// A training whose inputs have been read and checked.
struct Training {
    session: Rc<Session>,
    inputs: Inputs,
    init: Option<Adapter>,
    layer: Option<usize>,
    recipe: Recipe,
    /// The settings that the adapter's file records.
    method: Map<String, Value>,
}

impl Experiment for TrainSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let init = self.init.as_ref().map(|path| Adapter::load(path.as_ref(), self.layer)).transpose()?;
        let with_path = init.as_ref().zip(self.init.as_ref().map(AsRef::as_ref));
        let session = Session::training(caller, &mut self.recipe, with_path)?;
        self.prepare_in(&session, init)
    }
}

impl TrainSettings {
    /// `init` is the adapter that `--init` names.
    pub fn prepare_in(mut self, session: &Rc<Session>, init: Option<Adapter>) -> Result<Job> {
        let shape = session.checkpoint.architecture();
        self.recipe.settle_adapter(shape, init.as_ref())?;
        if let (Some(init), Some(path)) = (&init, &self.init) {
            session.fit(init, path, &self.recipe.tested_shape(shape)?)?;
        }
        self.layer = self.layer.or(init.as_ref().map(Adapter::layer));
        if let Some(band) = self.recipe.looping.band() {
            let layer = *self.layer.get_or_insert(band.start);
            let Range { start, end } = band;
            require!(
                layer == start,
                "the loop is over blocks {start}:{end}, and its adapter takes no other --layer; see --loop"
            );
        }
        self.recipe.new_adapter(shape, self.layer.unwrap_or(0))?;
        let inputs = self.recipe.resolve(session, !self.no_eval)?;

        let tested: Vec<_> = inputs.tested().iter().map(Program::asked).collect();
        let draft = inputs.add_to(session.draft("train", &self)?)?;
        let draft = match init.as_ref().filter(|init| !init.is_of_format_1()) {
            Some(init) => draft.depends("init", &init.digest())?,
            None => draft.depends("init", &init.as_ref().map(Adapter::parameters))?,
        };
        let draft = draft.noting(init.as_ref().and_then(|init| seen_note(init, &tested)));
        // Training may go on in the folder of the adapter that it starts from.
        let draft = draft.writing(&["adapter.safetensors"]).may_replace("init");

        let of_method = Recipe::method();
        let mut method = draft.stated();
        method.retain(|name, _| name == "seed" || of_method.contains(name));
        let training =
            Training { session: session.clone(), inputs, init, layer: self.layer, recipe: self.recipe, method };
        draft.with_work(move |workspace| training.run(workspace))
    }
}

impl Training {
    fn run(&self, workspace: &Workspace) -> Result<Product> {
        let (layer, measured) = match self.layer {
            Some(layer) => (layer, None),
            None => self.measure_cutoff(workspace).map(|found| (found.safe_layer(), Some(found)))?,
        };
        let mut adapter = match &self.init {
            Some(init) => init.clone(),
            None => self.recipe.new_adapter(self.session.checkpoint.architecture(), layer)?,
        };
        self.describe(&mut adapter)?;

        let frozen = self.session.subject(workspace)?;
        let other_spelling = self.other_spelling(&frozen)?;
        let log = self.fit(&frozen, workspace, &mut adapter)?;
        let mut outcome = Outcome {
            layer,
            cutoff: measured.as_ref().map(|found| found.cutoff),
            evidence: measured.as_ref().map(cutoff::Outcome::evidence),
            perplexity: None,
            test: None,
            evaluation: None,
            answers: None,
            log,
        };
        let looped =
            adapter.band().map(|band| frozen.model.looped(Some(band), self.inputs.settings.loops)).transpose()?;
        let adapted = frozen.clone().on(looped.as_ref().unwrap_or(frozen.model)).with_adapter(&adapter);
        self.test(&adapted, workspace, &mut outcome)?;

        let product = Product::of(&outcome)?.with_field("other_spelling", other_spelling)?;
        Ok(product.with_data("adapter", adapter.to_bytes()).with_setting("layer", layer.into()))
    }

    /// As `chainprobe cutoff` measures it, in the training's format.
    fn measure_cutoff(&self, workspace: &Workspace) -> Result<cutoff::Outcome> {
        let session = self.session.for_patching();
        let subject = session.subject(workspace)?;
        subject.progress.note("No --layer was given, so the cutoff is measured first.");
        let trained_on = self.inputs.supply.programs.design.clone();
        let usual = cutoff::USUAL.of_task(trained_on.task);
        let design = Design { chains: usual.chains, order: usual.order, shots: 0, ..trained_on };
        let found = cutoff::run(&subject, &Programs::new(subject.tokenizer(), design), &cutoff::Settings::default())?;
        let layer = found.safe_layer();
        if found.evidence() == cutoff::Evidence::None {
            subject.progress.note("The model is not seen to follow the pointer, so it may be that no layer works.");
        }
        subject
            .progress
            .note(&format!("The cutoff is {}. Training at layer {layer}, safely before it.", found.cutoff.value));
        Ok(found)
    }

    /// Records in an adapter's file what it is trained on, and how.
    fn describe(&self, adapter: &mut Adapter) -> Result<()> {
        let Inputs { settings, supply, .. } = &self.inputs;
        let mut seen = Seen::by(adapter);
        let template = adapter.chat_template().map(String::from);
        adapter.notes = self.session.provenance()?;
        adapter.set_chat_template(template);
        adapter.notes.insert("settings".into(), json!(self.method).to_string());
        if let Some(given) = &supply.given {
            seen.add(given.values.iter().take(settings.steps * settings.batch));
            adapter.notes.insert("programs".into(), given.file.clone());
        }
        seen.record_in(adapter);
        Ok(())
    }

    fn fit(&self, frozen: &Subject, workspace: &Workspace, adapter: &mut Adapter) -> Result<Vec<Step>> {
        let Inputs { settings, supply, text, .. } = &self.inputs;
        let passages = match text {
            _ if settings.kl == 0.0 => Vec::new(),
            Some(text) => text.trained_on.clone(),
            None => {
                let count = POOL.min(settings.steps * settings.text_batch);
                passages::sampled(frozen, workspace.cache, "training", count, self.recipe.text_tokens)?
            }
        };
        let path = workspace.folder.join(LAST_GOOD);
        match super::run(frozen, &supply.programs, &passages, adapter, settings) {
            Err(Error::Failure(cause)) if adapter.save(&path).is_ok() => {
                Err(Error::Failure(format!("{cause}\nThe last good adapter is in {}", path.display())))
            }
            log => log,
        }
    }

    /// Reach, and perplexity on the user's passages that training never reached, or else on sampled ones.
    fn test(&self, adapted: &Subject, workspace: &Workspace, outcome: &mut Outcome) -> Result<()> {
        let Some(test) = &self.inputs.test else { return Ok(()) };
        let own = self.inputs.text.as_ref().map(|text| &text.held_out).filter(|held_out| !held_out.is_empty());
        let held_out = match own {
            Some(own) => own.clone(),
            None => {
                passages::sampled(&adapted.frozen(), workspace.cache, "held-out", HELD_OUT, self.recipe.text_tokens)?
            }
        };
        let seed = self.recipe.common.seed;
        if let Some(quiz) = &self.inputs.quiz {
            outcome.answers = Some(answer::run(adapted, quiz, seed)?);
        } else if !test.programs.is_empty() {
            outcome.evaluation = Some(reach::run(adapted, &test.programs, Metric::Exact, seed)?);
        }
        outcome.test = Some(test.about.clone());
        outcome.perplexity = Some(passages::perplexity(adapted, &held_out, own.is_none())?);
        Ok(())
    }

    fn other_spelling(&self, frozen: &Subject) -> Result<Option<OtherSpelling>> {
        let tested = self.inputs.tested();
        match &self.inputs.test {
            Some(test) if test.about.source == Source::Drawn => self.inputs.supply.other_spelling(frozen, tested),
            _ => spelling::check(frozen, &tested.iter().filter_map(Program::case).collect::<Vec<_>>()),
        }
    }
}
