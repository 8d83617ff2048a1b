//! The command `lab graft`: its settings and its job.

use crate::experiments::prelude::*;
use std::sync::Arc;

use super::{Damage, DonorTest, Outcome, Verdict, graft, page};
use crate::Progress;
use crate::engine::Device;
use crate::error::{input, message, require, setting};
use crate::experiments::lab::device::Bench;
use crate::experiments::lab::net::{Net, Part, resize};
use crate::experiments::lab::settings::{FreshSettings, Opened, TaskSettings, open, reshaped};
use crate::experiments::lab::tasks::{Kind, Task};
use crate::experiments::setup::Output;
use crate::settings::CheckpointName;

/// The word given in place of a donor for a randomly initialised part.
const RANDOM: &str = "random";

settings! {
    /// Build a model from the attention, MLP and embedding weights of other checkpoints
    #[help("Each part is copied from a donor checkpoint, or is `random`. Norms are never copied.\n\n\
        Example:\n  chainprobe lab graft --attention set-model --task haystack --out grafted")]
    pub struct Settings {
        /// The checkpoint to copy the attention weights and biases from
        pub attention: CheckpointName = RANDOM.into(),
        /// The checkpoint to copy the MLP weights and biases from
        pub mlp: CheckpointName = RANDOM.into(),
        /// The checkpoint to copy the embeddings and the output head from, with its vocabulary
        pub embeddings: CheckpointName = RANDOM.into(),
        /// The task whose vocabulary the new model gets, if its embeddings are random
        #[rules(usually("the first donor's vocabulary"))]
        pub task: Option<Kind>,
        /// Add Gaussian noise of this standard deviation to the copied weights
        #[rules(not_negative)]
        pub noise: f64,
        /// Shuffle the entries of each copied tensor
        pub shuffle: bool,
        /// Replace each tensor of these copied parts (comma-separated) by random weights of the same scale
        #[rules(commas, stored_only_if_given)]
        pub redraw: Vec<Part>,
        pub fresh: FreshSettings,
        pub of_task: TaskSettings,
        pub output: Output,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "lab-graft";
    const TITLE: &'static str = "Graft";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let progress = &caller.progress;
        require!(
            self.task.is_none() || *self.embeddings == *RANDOM,
            "{} is for random embeddings; those of a donor bring their vocabulary",
            setting("task")
        );
        let TaskSettings { length, symbols, order, grammars, withhold, text, .. } = &self.of_task;
        let has_size = length.or(*symbols).or(*grammars).is_some();
        if self.task.is_none() && (has_size || *withhold || order.is_some() || text.is_some()) {
            progress
                .tell(&message!("Note: without {}, the flags that describe a task have no effect.", setting("task")));
        }
        let task = self.task.map(|kind| self.of_task.open(kind, None, &*caller.progress)).transpose()?;
        let named = self.open_donors(progress)?;
        for Donor { name, opened, .. } in &named {
            let origin = opened.as_ref().and_then(|opened| opened.origin.as_ref());
            task.iter().try_for_each(|task| task.require_unseen_by(name, origin))?;
        }
        let donors: Vec<(Part, &str, &Net)> =
            named.iter().filter_map(|donor| Some((donor.part, &*donor.name, &donor.opened.as_ref()?.net))).collect();
        let mut net = self.fresh(&donors, task.as_ref())?;
        require!(
            self.redraw.iter().all(|part| donors.iter().any(|(own, ..)| own == part)),
            "{} takes a part's scale from its donor, so it can name only parts that have one",
            setting("redraw")
        );
        let damage = Damage { redraw: &self.redraw, shuffle: self.shuffle, noise: self.noise };
        let tensors = graft(&mut net, &donors, damage, self.of_task.seed)?;

        let text = task.as_ref().and_then(|task| task.text_digest.as_ref());
        let mut job = Bench::making(&net, Device::Cpu).job(&self)?.depends("text", &text)?;
        for Donor { setting, opened, .. } in &named {
            job = job.depends(setting, &opened.as_ref().map(|opened| &opened.fingerprint))?;
        }
        // A stored result that has no donor tests is incomplete, and is computed again.
        job.whole_if(|saved, _, _| saved.fields.contains_key("donors")).with_work(move |workspace| {
            let outcome = Outcome { tensors, donors: test_donors(&named)? };
            let origin = task.map(|task| task.origin(workspace.digest, 0));
            Ok(Product::of(&outcome)?.with_files(net.files(origin)?))
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::Tokens(0.0)
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        outcome.verdict()
    }

    fn headlines(_: &Outcome, _: &Verdict) -> Vec<Headline> {
        Vec::new()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(self, saved, outcome, verdict)
    }
}

impl Settings {
    fn open_donors(&self, progress: &Arc<dyn Progress>) -> Result<Vec<Donor>> {
        let mut donors = Vec::new();
        for (part, setting, CheckpointName(name)) in [
            (Part::Attention, "attention", &self.attention),
            (Part::Mlp, "mlp", &self.mlp),
            (Part::Embeddings, "embeddings", &self.embeddings),
        ] {
            let opened = if name == RANDOM { None } else { Some(open(name, progress)?) };
            donors.push(Donor { part, setting, name: name.clone(), opened });
        }
        Ok(donors)
    }

    /// A random model of the first donor's shape, with the vocabulary of the task, embedding donor or else first donor.
    fn fresh(&self, donors: &[(Part, &str, &Net)], task: Option<&Task>) -> Result<Net> {
        let seed = self.of_task.seed;
        let &(_, _, first) = donors.first().ok_or_else(|| {
            input!("a graft needs a donor: {}, {} or {}", setting("attention"), setting("mlp"), setting("embeddings"))
        })?;
        if let Some(task) = task {
            return self.fresh.draw(reshaped(first, task), &task.tokenizer, None, seed);
        }
        let words = donors.iter().find(|(part, ..)| *part == Part::Embeddings).map_or(first, |&(_, _, net)| net);
        let mut config = first.config.clone();
        resize(&mut config, words.architecture.vocabulary, words.architecture.context);
        // If the donor of the vocabulary has an untied output head, the graft needs one too.
        let fresh = FreshSettings { untied: self.fresh.untied || !words.architecture.tied, ..self.fresh.clone() };
        fresh.draw(config, &words.tokenizer, None, seed)
    }
}

/// The source of one part of a graft.
struct Donor {
    part: Part,
    setting: &'static str,
    name: String,
    /// `None` for a random part.
    opened: Option<Opened>,
}

/// Tests each donor checkpoint once, however many parts it gives.
fn test_donors(donors: &[Donor]) -> Result<Vec<DonorTest>> {
    let mut tests: Vec<DonorTest> = Vec::new();
    for Donor { name, opened, .. } in donors {
        if let Some(Opened { net, origin: Some(origin), .. }) = opened
            && tests.iter().all(|test| test.donor != *name)
        {
            tests.extend(DonorTest::of(name, net, origin)?);
        }
    }
    Ok(tests)
}
