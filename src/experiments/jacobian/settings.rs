//! The command `jacobian`: its settings, its job, and the figures that sum it up.

use super::lens::{ADAPTER, JACOBIANS};
use super::{Outcome, Verdict, fit, page};
use crate::error::{message, require, setting};
use crate::experiments::prelude::*;
use crate::experiments::{TableSettings, passages};
use crate::files;
use crate::settings::TextFile;
use crate::tasks::corpus::Corpus;

const USUAL_TOKENS: usize = 128;
/// A layer is noisy if the standard error of its J is over this share of J itself.
const NOISY: f64 = 0.5;

settings! {
    /// Fit a Jacobian lens, for `lens --jacobian` and `relay --jacobian`
    #[help("Each passage costs a backward pass for every coordinate of the residual stream, so on a CPU start with a small --n.\n\n\
        Example:\n  chainprobe jacobian --model gpt2 --text corpus.txt --n 10 --tokens 64")]
    pub struct Settings {
        /// The corpus: a passage on each line, or JSON Lines or CSV with a column `text`
        #[rules(usually("passages that the frozen model writes"))]
        pub text: Option<TextFile>,
        /// How many passages to use, from the first that are long enough
        #[rules(within(1, 100_000))]
        pub n: usize = 100,
        /// The most tokens of a passage that are read
        #[rules(within(2, 100_000), usually(format_args!("{USUAL_TOKENS}, or the model's context if that is less")))]
        pub tokens: Option<usize>,
        /// How many of each passage's first positions are left out
        #[rules(within(0, 100_000))]
        pub skip: usize = 16,
        #[rules(without(&["prompt_template"]))]
        pub table: TableSettings,
        pub measuring: Measuring,
    }
}

/// The passages of the user's corpus that are used.
struct Usable {
    passages: Vec<Vec<u32>>,
    too_short: usize,
}

impl Experiment for Settings {
    const KIND: &'static str = "jacobian";
    const TITLE: &'static str = "Jacobian lens";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let session = Session::patching(caller, &mut self.measuring)?;
        let context = session.checkpoint.architecture().context;
        let tokens = *self.tokens.get_or_insert(USUAL_TOKENS.min(context));
        let Self { n, skip, .. } = self;
        require!(tokens <= context, "{} is over the model's context of {context}", setting("tokens"));
        require!(
            tokens > skip + 1,
            "of {tokens} tokens, none is left after the first {skip} and the last; lower {}",
            setting("skip")
        );
        let given = self.text.as_ref().map(|path| self.read(path, tokens, &session)).transpose()?;

        // There are the mean, a passage's own Jacobians, and the two copies that saving makes.
        let shape = session.checkpoint.architecture();
        session.hold(4 * (shape.layers + 1) * shape.width * shape.width, "four copies of the lens");

        let job = session.job(&self)?.unseeded()?.on_plain_text();
        let job = match &given {
            Some(Usable { passages, too_short }) => {
                let few = (passages.len() < n)
                    .then(|| message!("The corpus has only {} passages that are long enough.", passages.len()));
                job.depends("text", &(passages, too_short))?.noting(few)
            }
            None => job.sampling()?,
        };
        job.with_work(move |workspace| {
            let subject = &session.subject(workspace)?;
            let (sampled, shape) = (given.is_none(), subject.shape());
            let Usable { passages, too_short } = match given {
                Some(given) => given,
                None => Usable {
                    passages: passages::sampled(&subject.frozen(), workspace.cache, "training", n, tokens)?,
                    too_short: 0,
                },
            };
            let mean = fit(subject, &passages, skip)?;
            let outcome = Outcome { passages, sampled, too_short, layers: mean.layers(shape.width) };
            let mut notes = session.provenance()?;
            notes.insert(ADAPTER.into(), session.adapter().map_or(String::new(), |adapter| adapter.digest()));
            let lens = vec![(JACOBIANS, vec![shape.layers + 1, shape.width, shape.width], mean.jacobians)];
            Ok(Product::of(&outcome)?.with_data("lens", files::safetensors(lens, &notes)))
        })
    }

    fn cost(&self, workload: &Workload) -> Cost {
        // A model's width is about 64 times its number of blocks.
        Cost::Tokens((self.n * self.tokens.unwrap_or(USUAL_TOKENS)) as f64 * 64.0 * workload.blocks)
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        // The last layer's J is the identity, whatever the passage.
        let fitted = &outcome.layers[..outcome.layers.len().saturating_sub(1)];
        let noisy = fitted.iter().filter(|layer| layer.relative_error.is_none_or(|error| error > NOISY));
        Verdict { noisy_layers: noisy.map(|layer| layer.layer).collect() }
    }

    fn headlines(outcome: &Outcome, _: &Verdict) -> Vec<Headline> {
        let largest = outcome.layers.iter().filter_map(|layer| layer.relative_error).reduce(f64::max);
        largest.map(|error| Headline::new("largest relative error of J", error)).into_iter().collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(saved, outcome, verdict)
    }
}

impl Settings {
    fn read(&self, path: &TextFile, tokens: usize, session: &Session) -> Result<Usable> {
        let mut given = Usable { passages: Vec::new(), too_short: 0 };
        let corpus = Corpus::unread(path.as_ref(), &self.table.columns())?;
        let mut texts = corpus.texts()?;
        while given.passages.len() < self.n
            && let Some(text) = texts.next()
        {
            let ids = passages::cut(session.checkpoint.tokenizer(), &text?, tokens)?;
            if ids.len() > self.skip + 1 { given.passages.push(ids) } else { given.too_short += 1 }
        }
        require!(
            !given.passages.is_empty(),
            "{} has no passage of over {} tokens; lower {}",
            &**path,
            self.skip + 1,
            setting("skip")
        );
        Ok(given)
    }
}
