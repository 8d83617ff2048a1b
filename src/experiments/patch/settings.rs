//! The settings of `patch`.

use std::sync::Arc;

use clap::Args;
use serde::Serialize;

use super::{MarginKind, Prepared, Uneven};
use crate::engine::SiteKind;
use crate::error::require;
use crate::experiments::setup::names::{Prompt, TableFile};
use crate::experiments::setup::{Experiment, Job, Measuring, Product, Session, TableSettings};
use crate::experiments::spelling;
use crate::tasks::table::Rows;
use crate::tasks::{WrittenPair, user};
use crate::{Progress, Result};

#[derive(Args, Serialize, Clone)]
#[command(
    after_help = "Example:\n  chainprobe patch --model gpt2 --clean 'The capital of France is' --corrupt 'The capital of Italy is' \
    --answer Paris --foil Rome"
)]
pub(crate) struct PatchSettings {
    /// The prompt whose activations are restored
    #[arg(long, allow_hyphen_values = true, required_unless_present = "pairs")]
    clean: Option<Prompt>,
    /// The prompt that they are restored into; see --uneven if it has more or fewer tokens
    #[arg(long, allow_hyphen_values = true, required_unless_present = "pairs")]
    corrupt: Option<Prompt>,
    /// The clean prompt's answer
    #[arg(long, allow_hyphen_values = true, required_unless_present = "pairs")]
    answer: Option<String>,
    /// What the answer is compared with
    #[arg(long, allow_hyphen_values = true, required_unless_present = "pairs")]
    foil: Option<String>,
    /// Many pairs instead: JSON Lines, JSON, CSV or TSV, with `clean`, `corrupt`, `answer` and `foil`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["clean", "corrupt", "answer", "foil"])]
    pairs: Option<TableFile>,
    /// What to restore
    #[arg(long, default_value = "resid")]
    site: SiteKind,
    /// What to do with a pair whose prompts differ in their number of tokens
    #[arg(long, default_value = "refuse")]
    uneven: Uneven,
    /// How the answer is compared with the foil
    #[arg(long, value_enum, default_value_t)]
    metric: MarginKind,
    #[command(flatten)]
    #[serde(flatten)]
    table: TableSettings,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl PatchSettings {
    fn read_pairs(&self) -> Result<Rows<WrittenPair>> {
        if let Some(path) = &self.pairs {
            return user::pairs(path.as_ref(), &self.table.columns());
        }
        let [clean, corrupt] = [&self.clean, &self.corrupt].map(|text| text.as_deref().unwrap_or_default());
        let [answer, foil] = [&self.answer, &self.foil].map(|text| text.as_deref().unwrap_or_default());
        require!(!answer.is_empty() && !foil.is_empty(), "--answer and --foil must not be empty");
        Ok(Rows::of(vec![WrittenPair::new(clean, corrupt, answer, foil)]))
    }
}

impl Experiment for PatchSettings {
    fn prepare(mut self, progress: &Arc<dyn Progress>) -> Result<Job> {
        let pairs = self.read_pairs()?;
        let session = Session::patching(progress, &mut self.measuring)?;
        let checkpoint = &session.checkpoint;
        let prepared = Prepared::new(checkpoint.tokenizer(), checkpoint.architecture(), &pairs, self.uneven)?;
        let prompts = pairs.values.iter().flat_map(|pair| [pair.clean.as_str(), pair.corrupt.as_str()]);
        let draft = session.draft("patch", &self)?.depends("pairs", &pairs.values)?.corrected()?;
        draft.noting(pairs.notes.clone()).reading(prompts).on_subject(move |subject| {
            let outcome = prepared.run(subject, self.site, self.metric, self.measuring.common.seed)?;
            let cases: Vec<_> =
                pairs.values.iter().map(|pair| (pair.clean.as_str(), pair.answers[0].clone())).collect();
            Product::of(&outcome)?.with_field("other_spelling", spelling::check(subject, &cases)?)
        })
    }
}
