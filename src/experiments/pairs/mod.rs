//! A user's own clean and corrupt pairs, from their settings to their tokens, for every experiment that takes pairs.

mod verdict;

use std::collections::HashSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::contrast::Contrast;
use super::restore::MarginKind;
use super::{Subject, spelling};
use crate::Result;
use crate::checkpoint::{Architecture, Prompt, Tokenizer};
use crate::engine::{Choice, Model, Results};
use crate::error::{require, set_to, setting};
use crate::experiments::setup::{Job, JobBuilder, Product, Session, TableSettings};
use crate::settings::{PromptText, TableFile, choices, settings};
use crate::tasks::positions::Texts;
use crate::tasks::table::{Columns, Rows};
use crate::tasks::{Pair, SpanList, WrittenPair, user};

pub(crate) use verdict::{BF16_NOISE, near_rounding};
pub use verdict::{Doubt, PairVerdict, Yardstick};

settings! {
    /// Which pairs of prompts an experiment runs on.
    pub struct PairSettings {
        /// The clean prompt, on which the model should give the answer. A conversation is a JSON list of turns
        #[rules(required_unless(&["pairs", "programs"]))]
        pub clean: Option<PromptText>,
        /// The corrupt prompt: a changed copy that should not get the answer. See `--uneven` if its token count differs
        #[rules(required_unless(&["pairs", "programs"]))]
        pub corrupt: Option<PromptText>,
        /// The clean prompt's answer
        #[rules(required_unless(&["pairs", "programs"]))]
        pub answer: Option<String>,
        /// The wrong answer, which the right one is compared with in the logit difference
        #[rules(required_unless(&["pairs", "programs"]))]
        pub foil: Option<String>,
        /// Many pairs instead: JSON Lines, JSON, CSV or TSV, with `clean`, `corrupt`, `answer` and `foil`
        #[rules(excludes(&["clean", "corrupt", "answer", "foil"]))]
        pub pairs: Option<TableFile>,
        /// What to do with a pair whose prompts differ in their number of tokens
        pub uneven: Uneven,
        pub table: TableSettings,
    }
}

choices!(Uneven);

/// What to do with a pair whose prompts differ in length.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum Uneven {
    /// Stop with an error that lists every such pair
    #[default]
    Refuse,
    /// Leave such pairs out
    Skip,
    /// Match the two prompts at their common start and end, and at the last token of the part between
    Align,
}

/// Pairs of prompts that have been tokenized and checked.
pub struct TokenizedPairs {
    written: Rows<WrittenPair>,
    /// Each pair in tokens, or `None` if it is skipped.
    pub(crate) contrasts: Rows<Option<Contrast>>,
}

/// The pairs that a result was measured on, with their unpatched margins.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evidence {
    /// How the answer was compared with the foil.
    pub metric: MarginKind,
    /// The rows that were left out as uneven.
    pub skipped: Vec<usize>,
    /// The pairs that were kept.
    pub pairs: Vec<Measured>,
}

/// A pair with its two margins.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measured {
    /// The pair.
    #[serde(flatten)]
    pub pair: Pair,
    /// The pair's row among all the pairs that were given.
    pub row: usize,
    /// Whether the answer or the foil is a list of alternatives, joined with `|`.
    pub has_lists: bool,
    /// Whether the two prompts differ in their number of tokens.
    pub is_uneven: bool,
    /// The margin on the clean prompt.
    pub clean_margin: f64,
    /// The margin on the corrupt prompt.
    pub corrupt_margin: f64,
}

impl PairSettings {
    pub(crate) fn read(&self) -> Result<Rows<WrittenPair>> {
        self.read_spanned(&SpanList(Vec::new()))
    }

    /// Reads the pairs, with the texts of the columns that `spans` name.
    pub(crate) fn read_spanned(&self, spans: &SpanList) -> Result<Rows<WrittenPair>> {
        if let Some(path) = &self.pairs {
            return user::pairs(path.as_ref(), &self.table.columns().with_spans(spans.columns()));
        }
        let [clean, corrupt] = [&self.clean, &self.corrupt].map(|text| text.as_deref().unwrap_or_default());
        let [answer, foil] = [&self.answer, &self.foil].map(|text| text.as_deref().unwrap_or_default());
        require!(
            !answer.is_empty() && !foil.is_empty(),
            "{} and {} must not be empty",
            setting("answer"),
            setting("foil")
        );
        Ok(Rows::of(vec![WrittenPair::new(Prompt::parse(clean)?, Prompt::parse(corrupt)?, answer, foil)]))
    }
}

impl TokenizedPairs {
    /// Tokenizes some pairs for a model. Each is a clean prompt, a corrupt prompt, an answer and a foil.
    pub fn new(model: &Model, pairs: &[[&str; 4]], uneven: Uneven) -> Result<Self> {
        let pair =
            |&[clean, corrupt, answer, foil]: &[&str; 4]| WrittenPair::new(clean.into(), corrupt.into(), answer, foil);
        Self::checked(model.tokenizer(), model.architecture(), Rows::of(pairs.iter().map(pair).collect()), uneven)
    }

    /// Reads and tokenizes a file with the columns `clean`, `corrupt`, `answer` and `foil`.
    pub fn read(model: &Model, path: &Path, uneven: Uneven) -> Result<Self> {
        Self::checked(model.tokenizer(), model.architecture(), user::pairs(path, &Columns::default())?, uneven)
    }

    fn checked(
        tokenizer: &Tokenizer,
        shape: &Architecture,
        written: Rows<WrittenPair>,
        uneven: Uneven,
    ) -> Result<Self> {
        require!(!written.values.is_empty(), "there are no pairs to patch");
        let mut contrasts = written.try_map(|written| {
            let contrast = Contrast::new(tokenizer, shape, written)?;
            let Contrast { clean, corrupt, .. } = &contrast;
            require!(
                clean.ids != corrupt.ids,
                "the clean and corrupt prompts are the same, so their margins are equal"
            );
            let distinct: HashSet<_> = clean.answers.iter().collect();
            require!(distinct.len() > 1, "the answer and the foil are the same, so the margins are equal");
            require!(distinct.len() == clean.answers.len(), "a token comes twice among its answers and foils");
            require!(
                contrast.is_even() || uneven != Uneven::Refuse,
                "the prompts must have the same number of tokens, or else give {} or {}\n  \
                 clean   ({}): {:?}\n  corrupt ({}): {:?}",
                set_to("uneven", "skip"),
                set_to("uneven", "align"),
                clean.ids.len(),
                tokenizer.tokens(&clean.ids),
                corrupt.ids.len(),
                tokenizer.tokens(&corrupt.ids)
            );
            Ok((contrast.is_even() || uneven == Uneven::Align).then_some(contrast))
        })?;
        require!(
            contrasts.values.iter().any(Option::is_some),
            "every pair is uneven, so none is left; give {}",
            set_to("uneven", "align")
        );
        let any_is_uneven = contrasts.values.iter().flatten().any(|pair| !pair.is_even());
        contrasts.values.iter_mut().flatten().for_each(|pair| pair.alignment.is_narrow = any_is_uneven);
        Ok(Self { written, contrasts })
    }

    pub(crate) fn in_session(session: &Session, written: Rows<WrittenPair>, uneven: Uneven) -> Result<Self> {
        Self::checked(session.checkpoint.tokenizer(), session.checkpoint.architecture(), written, uneven)
    }

    /// The pairs that are not skipped, each with its row.
    pub(crate) fn kept(&self) -> Vec<(usize, &Contrast)> {
        self.contrasts.iter().filter_map(|(place, pair)| Some((place.row, pair.as_ref()?))).collect()
    }

    pub(crate) fn pairs(&self) -> Vec<&Contrast> {
        self.contrasts.values.iter().flatten().collect()
    }

    /// Converts each pair that is kept. An error names every row that fails.
    pub(super) fn each_kept<T>(
        &self,
        convert: impl Fn(&WrittenPair, &Contrast, &Texts) -> Result<T>,
    ) -> Result<Vec<T>> {
        let kept =
            self.written.iter().zip(&self.contrasts.values).filter_map(|(written, own)| Some((written, own.as_ref()?)));
        let converted =
            kept.map(|((place, written), contrast)| (place, convert(written, contrast, self.written.texts_at(place))));
        Ok(Rows::gather(&self.written.file, converted)?.values)
    }

    fn require_of_each(&self, check: impl Fn(&Contrast) -> Result<()> + Send + Sync) -> Result<()> {
        self.contrasts.try_map(|pair| pair.as_ref().map_or(Ok(()), &check)).map(drop)
    }

    /// Refuses answers and foils that are not one token each, for a method that reads only the last token's logits.
    pub(crate) fn require_one_token(&self, method: impl std::fmt::Display + Sync, tokenizer: &Tokenizer) -> Result<()> {
        self.require_of_each(|Contrast { clean, corrupt, .. }| {
            for (answer, spelling) in clean.answers.iter().zip(&clean.spellings) {
                require!(
                    !answer.is_empty(),
                    "{method} needs answers and foils that part at a token, and {spelling:?} is the start of the other; end both with a mark"
                );
                require!(
                    answer.len() == 1,
                    "{method} needs answers and foils of one token, and {spelling:?} is {:?}; give only its first token, or leave the pair out",
                    tokenizer.tokens(answer)
                );
            }
            require!(clean.answers == corrupt.answers, "{method} needs its answers to be the same tokens after both prompts");
            Ok(())
        })
    }

    /// Refuses uneven pairs, for a method that cannot align them.
    pub(crate) fn require_even(&self, method: impl std::fmt::Display + Sync) -> Result<()> {
        self.require_of_each(|pair| {
            require!(
                pair.is_even(),
                "{method} needs prompts with the same number of tokens; give {}",
                set_to("uneven", "skip")
            );
            Ok(())
        })
    }

    /// Measures each pair's clean and corrupt margins.
    pub(crate) fn measure(&self, subject: &Subject, metric: MarginKind) -> Result<Evidence> {
        let margins = subject.measure(
            "Scoring the pairs",
            &self.pairs(),
            |pair| pair.clean.ids.len(),
            |batch, pair| {
                let clean = subject.prompt(batch, &pair.clean.ids)?;
                let corrupt = subject.prompt(batch, &pair.corrupt.ids)?;
                let clean = metric.ask(batch, clean, &pair.clean)?;
                let corrupt = metric.ask(batch, corrupt, &pair.corrupt)?;
                let right = pair.right;
                Ok(move |results: &Results| {
                    Ok([metric.margin(&clean, right, results)?, metric.margin(&corrupt, right, results)?])
                })
            },
        )?;
        Ok(self.evidence(metric, margins.into_iter().map(|both| both.map(f64::from))))
    }

    /// Attaches `margins`, which has `[clean, corrupt]` for each pair that is kept, to the pairs.
    pub(crate) fn evidence(&self, metric: MarginKind, margins: impl IntoIterator<Item = [f64; 2]>) -> Evidence {
        let measured = |((row, contrast), [clean_margin, corrupt_margin]): ((usize, &Contrast), [f64; 2])| Measured {
            pair: contrast.pair.clone(),
            row,
            has_lists: contrast.clean.answers.len() > 2,
            is_uneven: !contrast.is_even(),
            clean_margin,
            corrupt_margin,
        };
        let skipped = self.contrasts.iter().filter(|(_, pair)| pair.is_none()).map(|(place, _)| place.row).collect();
        Evidence { metric, skipped, pairs: self.kept().into_iter().zip(margins).map(measured).collect() }
    }

    /// A job on these pairs, which also checks how their answers are spelt.
    pub(crate) fn job(
        self,
        job: JobBuilder<Session>,
        work: impl FnOnce(&Subject, &Self) -> Result<Product> + 'static,
    ) -> Result<Job> {
        let pairs = &self.written.values;
        let prompts: Vec<Prompt> = pairs.iter().flat_map(|pair| [pair.clean.clone(), pair.corrupt.clone()]).collect();
        let job = job
            .depends("pairs", pairs)?
            .with_spans(&self.written)?
            .noting(self.written.notes.clone())
            .reading(&prompts)?;
        job.on_subject(move |subject| {
            let pairs = self.written.values.iter();
            let cases: Vec<_> = pairs.map(|pair| (pair.clean.clone(), pair.answers[0].clone())).collect();
            let other_spelling = spelling::check(subject, &cases)?;
            work(subject, &self)?.with_field("other_spelling", other_spelling)
        })
    }
}

impl Evidence {
    pub(crate) fn clean(&self) -> Vec<f64> {
        self.pairs.iter().map(|pair| pair.clean_margin).collect()
    }

    pub(crate) fn corrupt(&self) -> Vec<f64> {
        self.pairs.iter().map(|pair| pair.corrupt_margin).collect()
    }

    pub(crate) fn changes(&self) -> Vec<f64> {
        self.pairs.iter().map(|pair| pair.clean_margin - pair.corrupt_margin).collect()
    }
}

impl Contrast {
    /// The tokens that the margin compares. The pair's answers and foils must be one token each.
    pub(crate) fn choice(&self, metric: MarginKind) -> Choice {
        let (answers, foils) = self.clean.answers.split_at(self.right);
        Choice { answers: answers.concat(), foils: foils.concat(), in_logs: metric == MarginKind::Margin }
    }
}
