//! What goes into the digest of a job on a pretrained model, and which notes its inputs add to its result.

use std::rc::Rc;

use serde_json::json;

use super::{Job, JobBuilder, Product, ProgramSource, Sampled, Session, origin};
use crate::Result;
use crate::checkpoint::{Prompt, Prompting};
use crate::engine::{Adapter, AdapterKind, Dtype};
use crate::error::{Message, message, require, set_to, setting, switch};
use crate::experiments::train::held_out::Seen;
use crate::experiments::units::Features;
use crate::experiments::{Experiment, Subject};
use crate::tasks::Program;
use crate::tasks::corpus::Corpus;

/// How many of the user's prompts are checked for tokenizing differently under AutoTokenizer.
const COMPARED_PROMPTS: usize = 1000;

fn unused_template() -> Message {
    message!("This model has a chat template, which was not used; {} makes each prompt a user's turn.", switch("chat"))
}

impl Session {
    /// Starts a job on this session's model. `settings` must have its defaults filled in.
    pub fn job<E: Experiment>(self: &Rc<Self>, settings: &E) -> Result<JobBuilder<Self>> {
        let adapter = self.adapter();
        let tokenizer = self.checkpoint.tokenizer();
        let job = JobBuilder::new(self.clone(), settings)?.since(self.started);
        require!(
            job.setting("prompt_template").is_none() || job.reads_a_table(),
            "{} makes prompts from a file's columns, and no file is given",
            setting("prompt_template")
        );
        let mut job = job.depends("model", &self.identity())?;
        job = match adapter.filter(|adapter| !adapter.is_of_format_1()) {
            Some(adapter) => job.depends("adapter", &adapter.digest())?,
            None => job.depends("adapter", &adapter.map(|adapter| (adapter.layer(), adapter.parameters())))?,
        };
        if adapter.is_some_and(|adapter| adapter.kind() == AdapterKind::Lora) {
            job = job.corrected_by(2)?;
        }
        if tokenizer.prompting().chat {
            job = job.in_template()?;
        } else if tokenizer.template_source().is_some() && E::KIND != "lab-corpus" {
            // A corpus is sampled from no prompt.
            job = job.noting([unused_template()]);
        }
        let of_adapter = job.adapter_notes(tokenizer.prompting());
        Ok(job
            .noting(self.checkpoint.notes.clone())
            .noting(of_adapter)
            .noting(self.precision_note())
            .noting(self.fallbacks()))
    }

    fn precision_note(&self) -> Option<Message> {
        let is_too_coarse = self.checkpoint.architecture().needs_f32() && self.dtype() == Dtype::Bf16;
        is_too_coarse.then(|| {
            message!(
                "This family is sensitive to rounding: on Pythia-160M, bf16 changes some answers. Check with {}.",
                set_to("dtype", "f32")
            )
        })
    }
}

/// Warns of prompts that an adapter was trained on.
pub(crate) fn seen_note(adapter: &Adapter, prompts: &[Prompt]) -> Option<String> {
    let seen = Seen::by(adapter);
    let count = prompts.iter().filter(|prompt| seen.has(prompt)).count();
    let total = prompts.len();
    (count > 0)
        .then(|| format!("The adapter was trained on {count} of these {total} prompts, so this is no held-out test."))
}

impl JobBuilder<Session> {
    /// Makes the job depend on its programs, and adds their notes.
    pub fn using(self, supply: &ProgramSource) -> Result<Self> {
        let design = &supply.programs.design;
        let given = supply.given.as_ref().map(|given| &given.values);
        let mut job = self.depends("programs", &given)?.depends("format", &design.format)?.noting(supply.notes());
        if let Some(roots) = &design.roots {
            job = job.depends("roots", roots)?;
        }
        if given.is_some_and(|given| given.iter().any(|program| !program.conversation.is_empty())) {
            job = job.in_template()?;
        }
        if supply.has_own_text() { job.corrected_by(2) } else { Ok(job) }
    }

    /// As [`JobBuilder::using`], for a job that measures on a sample of the programs.
    pub fn measuring(self, Sampled { supply, programs }: &Sampled) -> Result<Self> {
        let given = programs.values.iter().filter(|_| supply.given.is_some());
        self.using(supply)?.reading(&given.map(Program::asked).collect::<Vec<_>>())
    }

    /// Makes the job depend on a corpus. Its passages are plain text, even to a model that has a chat template.
    pub fn on_corpus(self, corpus: &Corpus) -> Result<Self> {
        Ok(self.depends("text", &corpus.digest)?.on_plain_text())
    }

    pub fn on_plain_text(self) -> Self {
        let is_chat = self.model.checkpoint.tokenizer().prompting().chat;
        let note = is_chat.then(|| message!("Passages are read as plain text, and not in the chat template."));
        self.without_notes(&[unused_template()]).noting(note)
    }

    /// Makes the job depend on a dictionary, if there is one, and check it before the work.
    pub fn with_dictionary(self, features: Option<&Features>) -> Result<Self> {
        let Some(Features { dictionary, least_explained, .. }) = features.cloned() else { return Ok(self) };
        let session = self.model.clone();
        session.hold(dictionary.numbers(), "the dictionary's weights");
        let note = dictionary.notes(&session.checkpoint)?;
        Ok(self.depends("dictionary", &dictionary.digest())?.sampling()?.noting(note).checking_first(
            move |workspace| {
                let fit = dictionary.check(&session.subject(workspace)?, workspace.cache, least_explained)?;
                Product::of(&json!({ "dictionary": fit }))
            },
        ))
    }

    /// Marks a job that samples passages from the model. They begin differently if the model has a chat template.
    pub fn sampling(self) -> Result<Self> {
        let is_chat_model = self.model.checkpoint.tokenizer().template_source().is_some();
        if is_chat_model { self.marked("opening", &"sentence") } else { Ok(self) }
    }

    /// Marks a job on the user's own prompts, and adds notes on what could mislead about them.
    pub fn reading(mut self, prompts: &[Prompt]) -> Result<Self> {
        if prompts.is_empty() {
            return Ok(self);
        }
        let session = self.model.clone();
        let tokenizer = session.checkpoint.tokenizer();
        if !prompts.iter().all(Prompt::is_plain) {
            self = self.in_template()?;
        } else if prompts.iter().all(|prompt| tokenizer.is_in_template(&prompt.text)) {
            self = self.without_notes(&[unused_template()]);
        }
        let seen = session.adapter().and_then(|adapter| seen_note(adapter, prompts));
        let sample = prompts.iter().step_by(prompts.len().div_ceil(COMPARED_PROMPTS));
        let split = tokenizer.split_otherwise(sample).map(|Prompt { text, .. }| {
            format!(
                "Tokens follow this model's tokenizer.json. AutoTokenizer in transformers 5 takes GPT-2's rule instead, \
                 which splits some of these prompts otherwise, such as {:?}.",
                &text[..text.floor_char_boundary(80)]
            )
        });
        let begun =
            prompts.iter().filter(|prompt| prompt.conversation.begun().is_some_and(|own| !own.is_empty())).count();
        let of_begun = (begun > 0).then(|| {
            format!(
                "The model reads a last turn of the assistant's, as an answer begun, in {begun} of the {} prompts.",
                prompts.len()
            )
        });
        self.noting(seen).noting(split).noting(of_begun).corrected_by(2)
    }

    /// Marks a job whose prompts use the chat template. A conversation implies that, so this also sets `chat`.
    fn in_template(self) -> Result<Self> {
        require!(
            self.setting("no_chat") != Some(&json!(true)),
            "{} cannot be given with conversations. Write their turns out with {}, and leave such a \
             column unread as in {}",
            switch("no_chat"),
            setting("prompt_template"),
            set_to("columns", "system=")
        );
        let session = self.model.clone();
        let tokenizer = session.checkpoint.tokenizer();
        let used = Prompting { chat: true, ..tokenizer.prompting().clone() };
        let outdated = [self.adapter_notes(tokenizer.prompting()), vec![unused_template()]].concat();
        let of_adapter = self.adapter_notes(&used);
        let job = self.with_setting("chat", json!(true)).with_setting("thinking", json!(used.thinking));
        job.without_notes(&outdated).noting(of_adapter).noting(tokenizer.date_note()).corrected_by(2)
    }

    /// Notes on how this job's prompts differ in form from those that its adapter was trained on.
    fn adapter_notes(&self, used: &Prompting) -> Vec<Message> {
        let Some(adapter) = self.model.adapter() else { return Vec::new() };
        let template = origin::trained_with(adapter, "prompt_template");
        let template = template.filter(|trained| self.setting("prompt_template") != Some(trained));
        let of_template =
            template.map(|trained| message!("The adapter was trained with {} {trained}.", setting("prompt_template")));
        origin::prompting_note(adapter, used).into_iter().chain(of_template).collect()
    }

    /// As [`JobBuilder::with_work`]. The model is loaded if there turns out to be work to do.
    pub fn on_subject(self, work: impl FnOnce(&Subject) -> Result<Product> + 'static) -> Result<Job> {
        let session = self.model.clone();
        self.with_work(move |workspace| work(&session.subject(workspace)?))
    }
}
