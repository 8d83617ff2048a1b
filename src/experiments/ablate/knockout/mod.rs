//! Attention knockout between two spans of the user's own prompts, as in Geva et al. (arXiv:2304.14767).
//!
//! ```text
//! relative change = Σ (the answer's probability under the cut − without it) / Σ its probability without the cut
//! ```
//!
//! The sums are over the prompts. In a mean of the prompts' own ratios, one unlikely answer could decide everything.

mod command;
pub(super) mod page;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Finding, Leak};
use crate::Result;
use crate::checkpoint::Question;
use crate::engine::{CutMode, Edit, Results};
use crate::error::{require, setting};
use crate::experiments::scoring::{ask_question, item_of};
use crate::experiments::{Headline, Item, Subject};
use crate::random::Random;
use crate::stats::{FEW, Ratio, Resamples, argmax};
use crate::tasks::Program;

pub(super) use command::{clean_side, prepare};

/// The result of `ablate` with the settings `from` and `to`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The spans that attend.
    pub from: String,
    /// The spans that they no longer attend to.
    pub to: String,
    /// The uncut condition, and then for each band the cut and its control.
    pub conditions: Vec<Condition>,
    /// Each prompt's edges.
    pub edges: Vec<Edges>,
}

/// The (query, key) edges that are cut in one prompt.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Edges {
    /// The prompt's row in its file.
    pub row: usize,
    /// Those between the two spans.
    pub span: Vec<(usize, usize)>,
    /// From each of those queries, as many to other tokens, or all that there are if they are too few.
    pub control: Vec<(usize, usize)>,
}

/// Which of a prompt's [`Edges`] a condition cuts.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cut {
    /// None of them.
    None,
    /// Those between the spans.
    Span,
    /// The control's.
    Control,
}

/// One cut in one band of blocks.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Condition {
    /// Which edges are cut.
    pub edges: Cut,
    /// The band's first block, and the one after its last.
    pub layers: [usize; 2],
    /// Whether the other weights of softmax attention are scaled to sum to 1.
    pub renormalize: bool,
    /// The relative change in the answer's probability, with its 95% bootstrap interval over prompts.
    pub change: Ratio,
    /// For a cut between the spans, its change less its control's.
    pub beyond_control: Option<Ratio>,
    /// What the delta rule's convolution lets through, if the band has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leak: Option<Leak>,
    /// Each prompt's scores.
    pub items: Vec<Item>,
}

impl Edges {
    /// The control never cuts a token from itself. Many heads rest on the first token, so losing it does harm whatever
    /// it says: the control cuts it just if the span has it.
    fn between(row: usize, from: &[usize], to: &[usize], seed: u64) -> Result<Self> {
        let mut random = Random::new(seed, "knockout control", &[row]);
        let (mut span, mut control) = (Vec::new(), Vec::new());
        // The first token attends to itself alone, and would be left with nothing.
        for &query in from.iter().filter(|&&query| query > 0) {
            let keys: Vec<usize> = to.iter().copied().filter(|&key| key <= query).collect();
            let mut others: Vec<usize> = (1..query).filter(|key| !to.contains(key)).collect();
            random.shuffle(&mut others);
            let first = keys.contains(&0).then_some(0);
            control.extend(first.into_iter().chain(others).take(keys.len()).map(|key| (query, key)));
            span.extend(keys.iter().map(|&key| (query, key)));
        }
        require!(
            !span.is_empty(),
            "no token of {} comes after one of {}, so there is no edge to cut",
            setting("from"),
            setting("to")
        );
        control.sort_unstable();
        Ok(Self { row, span, control })
    }

    fn of(&self, cut: Cut) -> &[(usize, usize)] {
        match cut {
            Cut::None => &[],
            Cut::Span => &self.span,
            Cut::Control => &self.control,
        }
    }
}

/// A prompt, ready to be cut.
struct Case {
    program: Program,
    question: Question,
    edges: Edges,
}

fn probabilities(items: &[Item]) -> Vec<f64> {
    let of = |item: &Item| item.logprobs.get(item.program.queried_chain()).map_or(0.0, |&own| f64::from(own).exp());
    items.iter().map(of).collect()
}

fn run(subject: &Subject, cases: &[Case], bands: &[Range<usize>], mode: CutMode, seed: u64) -> Result<Vec<Condition>> {
    let in_bands = bands.iter().flat_map(|band| [Cut::Span, Cut::Control].map(|cut| (cut, band.clone())));
    let cuts: Vec<(Cut, Range<usize>)> = [(Cut::None, 0..0)].into_iter().chain(in_bands).collect();
    let scores = subject.measure(
        "Cutting attention",
        cases,
        |case| case.question.ids.len(),
        |batch, Case { question, edges, .. }| {
            let uncut = subject.prompt(batch, &question.ids)?;
            let mut asked = Vec::new();
            for (cut, band) in &cuts {
                let edges = edges.of(*cut);
                let edit = (!edges.is_empty()).then(|| Edit::cut(band.clone(), edges.iter().copied(), mode));
                let run = batch.branch(uncut, edit)?;
                asked.push(ask_question(batch, run, question)?);
            }
            Ok(move |results: &Results| asked.iter().map(|own| own.scores(results)).collect::<Result<Vec<_>>>())
        },
    )?;

    let items_at = |index: usize| -> Vec<Item> {
        let item = |(case, scores): (&Case, &Vec<_>)| {
            item_of(&case.question, subject.tokenizer(), &case.program, Clone::clone(&scores[index]))
        };
        cases.iter().zip(&scores).map(item).collect()
    };
    let items: Vec<Vec<Item>> = (0..cuts.len()).map(items_at).collect();
    let by_cut: Vec<Vec<f64>> = items.iter().map(|own| probabilities(own)).collect();
    require!(by_cut[0].iter().sum::<f64>() > 0.0, "every answer's probability is 0, so no relative change is defined");
    let resamples = Resamples::new(cases.len(), seed);
    let relative = |after: usize, before: usize| {
        let changes: Vec<f64> =
            by_cut[after].iter().zip(&by_cut[before]).map(|(after, before)| after - before).collect();
        resamples.ratio(&changes, &by_cut[0])
    };
    let condition = |index: usize, cut: &Cut, band: &Range<usize>, items: Vec<Item>| Condition {
        edges: *cut,
        layers: [band.start, band.end],
        renormalize: mode == CutMode::Renormalize
            && band.clone().any(|layer| subject.shape().delta_rule(layer).is_none()),
        change: relative(index, 0),
        beyond_control: (*cut == Cut::Span).then(|| relative(index, index + 1)),
        leak: Leak::of(subject.shape(), band.clone(), cases.iter().map(|case| case.edges.of(*cut).to_vec())),
        items,
    };
    Ok(cuts
        .iter()
        .zip(items)
        .enumerate()
        .map(|(index, ((cut, band), items))| condition(index, cut, band, items))
        .collect())
}

impl Outcome {
    /// The band whose cut between the spans costs the most. Its loss is clear only if it also exceeds its control's.
    pub(super) fn verdict(&self) -> super::Verdict {
        let loss = |own: &Condition| if own.edges == Cut::Span { -own.change.value } else { f64::NEG_INFINITY };
        let tested = argmax(self.conditions.iter().map(loss));
        let interval = |ratio: Option<Ratio>| ratio?.interval();
        let worst = self.conditions.get(tested);
        let finding = match (interval(worst.map(|own| own.change)), interval(worst.and_then(|own| own.beyond_control)))
        {
            (Some([_, high]), Some([_, beyond])) if high < 0.0 && beyond < 0.0 => Finding::Loss,
            (Some([low, _]), Some([beyond, _])) if low > 0.0 && beyond > 0.0 => Finding::Gain,
            (Some(_), _) => Finding::Unclear,
            (None, _) => Finding::Untested,
        };
        super::Verdict {
            tested,
            finding,
            are_few: self.edges.len() < FEW,
            is_scan: self.conditions.len() > 3,
            ..Default::default()
        }
    }

    pub(super) fn headlines(&self, verdict: &super::Verdict) -> Vec<Headline> {
        let of = |Condition { change, layers: [start, end], .. }: &Condition| {
            let own = Headline::new("relative change in probability", change.value).within(change.interval());
            let own = own.remarking(Some(format!("in blocks {start}:{end}")));
            own.noting(verdict.finding == Finding::Unclear, "not clearly beyond its control").if_few(verdict.are_few)
        };
        self.conditions.get(verdict.tested).map(of).into_iter().collect()
    }
}
