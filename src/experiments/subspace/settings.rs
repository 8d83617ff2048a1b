//! The command `subspace`: its settings, its job, and the figures that sum it up.

use std::collections::BTreeSet;

use super::learning::Training;
use super::{Outcome, Verdict, page, positions, prompts, split, test, units};
use crate::checkpoint::Tokenizer;
use crate::engine::{Notes, Site, Subspace};
use crate::error::{require, setting};
use crate::experiments::MarginKind;
use crate::experiments::cost::PROMPT_TOKENS;
use crate::experiments::directions::{CLASSES, POSITIONS};
use crate::experiments::pairs::{TokenizedPairs, Uneven};
use crate::experiments::prelude::*;
use crate::experiments::setup::{TableSettings, origin};
use crate::experiments::span_pairs::SpannedPair;
use crate::experiments::train::held_out::Seen;
use crate::settings::{List, TableFile};
use crate::tasks::{SpanList, user};
use crate::{Error, files};

settings! {
    /// Distributed alignment search: which few directions carry the difference between a pair's prompts?
    #[help("Example:\n  chainprobe subspace --model gpt2 --pairs pairs.csv --positions last --layers 2,6,10")]
    pub struct Settings {
        /// The pairs: JSON Lines, JSON, CSV or TSV, with `clean`, `corrupt`, `answer` and `foil`, and optionally `group`
        #[rules(required)]
        pub pairs: TableFile,
        /// Other pairs, on which the subspaces are tested
        #[rules(usually("a quarter of the pairs, held out"))]
        pub test: Option<TableFile>,
        /// The tokens that are interchanged together: positions such as 3 or -1, last, changed, or a column such as subject:last
        #[rules(usually("last"))]
        pub positions: Option<SpanList>,
        /// The layers at each of which a subspace of the residual stream is learnt: 1,2,4 or 1-6 or 14:23
        #[rules(usually("all"))]
        pub layers: Option<List>,
        /// How many directions each subspace has
        #[rules(within(1, 4096))]
        pub rank: usize = 1,
        /// The number of training steps
        #[rules(within(1, 100_000))]
        pub steps: usize = 60,
        /// The pairs in each step
        #[rules(within(1, 4096))]
        pub batch: usize = 16,
        /// About the angle by which the first step turns a direction, in radians. It falls linearly to 0
        #[rules(positive)]
        pub lr: f64 = 0.2,
        pub table: TableSettings,
        pub measuring: Measuring,
    }
}

/// The pairs to fit on, and those to test on.
fn sides<'a>(
    given: &'a TokenizedPairs,
    tested: Option<&'a TokenizedPairs>,
    spans: &SpanList,
    tokenizer: &Tokenizer,
    seed: u64,
) -> Result<[Vec<SpannedPair<'a>>; 2]> {
    let pairs = given.spanned(spans, tokenizer)?;
    let others = tested.map(|own| own.spanned(spans, tokenizer)).transpose()?;
    for pair in pairs.iter().chain(others.iter().flatten()) {
        let positions = positions(pair);
        let targets: BTreeSet<usize> = positions.iter().map(|[_, target]| *target).collect();
        require!(
            targets.len() == positions.len(),
            "row {}: two spans give one token of the corrupt prompt different donors",
            pair.row
        );
    }
    let Some(others) = others else { return split(pairs, seed) };
    let fitted: BTreeSet<_> = pairs.iter().flat_map(prompts).collect();
    let seen: Vec<usize> = others
        .iter()
        .filter(|pair| prompts(pair).iter().any(|own| fitted.contains(own)))
        .map(|pair| pair.row)
        .collect();
    require!(
        seen.is_empty(),
        "rows {} of {} have a prompt that is also in {}, so they are not held out",
        crate::tasks::table::ranges(&seen),
        setting("test"),
        setting("pairs")
    );
    Ok([pairs, others])
}

/// The bases as `weight`, `[layer, rank, width]`, with zeros at the layers that were not trained.
fn directions_file(learnt: &[(usize, Subspace)], shape: [usize; 3], mut notes: Notes) -> Result<Vec<u8>> {
    let mut numbers = vec![0.0; shape.iter().product()];
    for (layer, subspace) in learnt {
        let basis: Vec<f32> = subspace.basis().flatten_all()?.to_vec1()?;
        numbers[layer * basis.len()..][..basis.len()].copy_from_slice(&basis);
    }
    notes.insert(CLASSES.into(), "[]".into());
    Ok(files::safetensors(vec![("weight", shape.to_vec(), numbers)], &notes))
}

impl Experiment for Settings {
    const KIND: &'static str = "subspace";
    const TITLE: &'static str = "Subspace";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let spans = self.positions.get_or_insert("last".parse().map_err(Error::failure)?).clone();
        let columns = self.table.columns().with_spans(spans.columns()).with_group();
        let written = user::pairs(self.pairs.as_ref(), &columns)?;
        let of_test = self.test.as_ref().map(|path| user::pairs(path.as_ref(), &columns)).transpose()?;
        let session = Session::patching(caller, &mut self.measuring)?;
        let (tokenizer, shape, seed) =
            (session.checkpoint.tokenizer(), session.checkpoint.architecture(), session.seed);
        let layers = self.layers.get_or_insert(List((0..=shape.layers).collect())).0.clone();
        layers.iter().try_for_each(|&layer| Site::Resid(layer).check(shape))?;
        require!(self.rank < shape.width, "{} must be under the model's width, {}", setting("rank"), shape.width);

        let mut job = session.job(&self)?;
        if let Some(rows) = &of_test {
            job = job.depends("test", &(&rows.values, &*rows.texts))?.noting(rows.notes.clone());
        }
        // The spans say which tokens go together, so the prompts may differ in length.
        let written_pairs = written.values.clone();
        let given = TokenizedPairs::in_session(&session, written, Uneven::Align)?;
        let tested = of_test.map(|rows| TokenizedPairs::in_session(&session, rows, Uneven::Align)).transpose()?;
        [&given].into_iter().chain(&tested).try_for_each(|own| own.require_one_token("`subspace`", tokenizer))?;
        let [fitted, _] = sides(&given, tested.as_ref(), &spans, tokenizer, seed)?;
        let mut provenance = origin::provenance(&session.checkpoint)?;
        provenance.insert(POSITIONS.into(), spans.to_string());
        let seen = fitted.iter().flat_map(|pair| [&written_pairs[pair.row].clean, &written_pairs[pair.row].corrupt]);
        Seen::of(seen).record_in(&mut provenance);
        given.job(job, move |subject, given| {
            let Self { rank, steps, batch, lr, .. } = self;
            let [fitted, held_out] = sides(given, tested.as_ref(), &spans, subject.tokenizer(), seed)?;
            let learnt = Training { layers: &layers, rank, steps, batch, lr, seed }.run(subject, &fitted)?;
            let held_out_units = units(&held_out).len();
            let toward = subject.tokenizer().tokens(&fitted[0].contrast.choice(MarginKind::Margin).answers).join("|");
            let (held_out, layers) = test(subject, &held_out, &learnt, seed)?;
            let outcome = Outcome {
                rank,
                fitted: fitted.iter().map(|pair| pair.row).collect(),
                held_out,
                held_out_units,
                toward,
                layers,
            };
            let file = directions_file(&learnt, [subject.shape().layers + 1, rank, subject.shape().width], provenance)?;
            Ok(Product::of(&outcome)?.with_data("directions", file))
        })
    }

    fn cost(&self, workload: &Workload) -> Cost {
        Cost::Tokens((self.steps * self.batch) as f64 * (PROMPT_TOKENS + 1.5 * workload.blocks))
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        outcome.verdict()
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        outcome.headlines(verdict)
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(self, saved, outcome, verdict)
    }
}
