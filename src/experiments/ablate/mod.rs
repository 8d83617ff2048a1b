//! Ablation and attention knockout on programs: cutting attention edges, or zeroing heads, MLPs or neurons.
//!
//! Every condition is a branch of the uncut run on the same program. So it shares the layers below its band and the
//! tokens before its first cut, and its difference from the uncut run is paired. `on_pairs.rs` ablates on pairs.

mod leak;
mod page;
mod pairs_page;
mod settings;
mod verdict;

pub mod knockout;
pub mod on_pairs;
mod parts;

use std::ops::Range;

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use super::scoring::by_depth;
use super::{Accuracy, Item, Subject};
use crate::Result;
use crate::checkpoint::Architecture;
use crate::engine::{CutMode, Edit, Results};
use crate::error::{require, set_to, setting};
use crate::experiments::scoring::{ask_question, item_of, question_of};
use crate::stats::{Estimate, mean_with_interval, paired_difference};
use crate::tasks::{Format, Program, Spans};

pub use leak::Leak;
pub use parts::Parts;
pub(crate) use parts::check_units;
pub(crate) use settings::ABOUT_PROGRAMS;

pub use settings::Settings;
pub use verdict::{Ablated, Finding, Verdict};

/// A set of attention edges.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Edges {
    /// No edge
    None,
    /// From each pointer (a line's right-hand side) to all of its parent line, which defines that variable
    Parent,
    /// A control: from each pointer to the line of its parent's level in the next chain
    Control,
    /// A control: as much attention weight as `parent` removes, taken from all the other keys
    MassMatched,
    /// From every token of the query to every line of level 2 and up
    Query,
}

/// The result of [`run`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// One entry for each condition, starting with the uncut run.
    pub conditions: Vec<Condition>,
}

/// One ablation, and how the model did under it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Condition {
    /// The edges that are cut.
    pub edges: Edges,
    /// The half-open range of blocks in which the edges are cut.
    pub layers: [usize; 2],
    /// Whether the remaining attention weights were scaled to sum to 1. The delta rule's never are.
    pub renormalize: bool,
    /// What the convolution lets through, if some of the band's blocks have the delta rule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leak: Option<Leak>,
    /// The (block, head) pairs that are zeroed.
    pub heads: Vec<(usize, usize)>,
    /// The blocks whose MLPs are zeroed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mlps: Vec<usize>,
    /// The (block, neuron) pairs that are zeroed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub neurons: Vec<(usize, usize)>,
    /// Whether the zeroed heads, MLPs and neurons are a random control.
    pub random: bool,
    /// The mean over programs of the answer's log-probability less that of the likeliest other candidate.
    #[serde(default)]
    pub margin: Estimate,
    /// The mean margin minus the uncut run's, with a paired interval.
    #[serde(default)]
    pub margin_difference: Estimate,
    /// The accuracy over all depths.
    pub overall: Change,
    /// The accuracy at each depth.
    pub depths: Vec<Change>,
    /// Each program, with the model's scores on it under this condition.
    pub items: Vec<Item>,
}

/// Accuracy under a condition.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// The accuracies.
    #[serde(flatten)]
    pub accuracy: Accuracy,
    /// Choice accuracy less that of the uncut run, with a paired interval.
    pub difference: Estimate,
}

#[derive(Clone)]
struct Ablation {
    edges: Edges,
    band: Range<usize>,
    renormalize: bool,
    parts: Parts,
    random: bool,
}

/// Scores the programs under each condition. `format` is theirs, and is needed to find their lines. It reads the settings
/// about edges, heads, MLPs, neurons and controls, and `seed`.
pub fn run(subject: &Subject, programs: &[Program], format: &Format, settings: &Settings) -> Result<Outcome> {
    let of_cuts = if settings.edges_to_cut().is_empty() { "" } else { "layers scan no_renormalize" };
    subject.accept(settings, &format!("edges heads mlps neurons controls spare seed {of_cuts}"))?;
    require!(!programs.is_empty(), "there are no programs to score");
    let ablations = ablations(subject, settings)?;
    let tokenizer = subject.tokenizer();
    let mut cases = Vec::new();
    for program in programs {
        require!(
            program.candidates.len() > 1,
            "ablation is scored by choice, which needs at least 2 chains or candidates"
        );
        let spans = (!settings.edges_to_cut().is_empty()).then(|| Spans::new(program, format, tokenizer));
        cases.push((question_of(tokenizer, subject.shape(), program)?, spans.transpose()?));
    }
    for ablation in ablations.iter().skip(1).filter(|ablation| ablation.parts.is_empty()) {
        require!(
            cases.iter().any(|(_, spans)| spans.as_ref().is_some_and(|spans| ablation.cut(spans).is_some())),
            "these programs have no `{}` edge to cut; that takes a depth of at least 2, and a line that comes before its reader",
            ablation.edges.name()
        );
    }
    // These edits are made once, so that programs with a common prefix share its ablated activations.
    let zeroings: Vec<Vec<Edit>> = ablations.iter().map(|ablation| ablation.parts.zeroing()).collect();

    let scores = subject.measure(
        "Ablating",
        &cases,
        |(question, _)| question.ids.len(),
        |batch, (question, spans)| {
            let uncut = subject.prompt(batch, &question.ids)?;
            let mut asked = Vec::new();
            for (ablation, zeroing) in ablations.iter().zip(&zeroings) {
                let cut = spans.as_ref().and_then(|spans| ablation.cut(spans));
                let run = batch.branch(uncut, zeroing.iter().cloned().chain(cut))?;
                asked.push(ask_question(batch, run, question)?);
            }
            Ok(move |results: &Results| asked.iter().map(|asked| asked.scores(results)).collect::<Result<Vec<_>>>())
        },
    )?;

    let items_under = |index: usize| -> Vec<Item> {
        let evidence = programs.iter().zip(&cases).zip(&scores);
        evidence
            .map(|((program, (question, _)), all)| item_of(question, tokenizer, program, all[index].clone()))
            .collect()
    };
    let uncut = items_under(0);
    let conditions = ablations.into_iter().enumerate().map(|(index, ablation)| {
        let by_program = cases.iter().filter_map(|(_, spans)| Some(ablation.edges_in(spans.as_ref()?)));
        let leak = Leak::of(subject.shape(), ablation.band.clone(), by_program);
        let Ablation { edges, band, renormalize, parts: Parts { heads, mlps, neurons }, random } = ablation;
        let items = items_under(index);
        let overall = Change::new(None, &uncut.iter().collect::<Vec<_>>(), &items.iter().collect::<Vec<_>>());
        let groups = by_depth(&uncut).into_iter().zip(by_depth(&items));
        let depths = groups.map(|((depth, before), (_, after))| Change::new(depth, &before, &after)).collect();
        let layers = [band.start, band.end];
        let (margin, margin_difference) = Default::default();
        Condition {
            edges,
            layers,
            renormalize,
            leak,
            heads,
            mlps,
            neurons,
            random,
            margin,
            margin_difference,
            overall,
            depths,
            items,
        }
    });
    Ok(Outcome { conditions: conditions.collect() }.with_margins())
}

impl Outcome {
    /// Computes each condition's margin from its items.
    pub(crate) fn with_margins(mut self) -> Self {
        let margins = |condition: &Condition| -> Vec<f64> {
            condition.items.iter().map(|item| f64::from(item.margin().unwrap_or(0.0))).collect()
        };
        let uncut = self.conditions.first().map_or(Vec::new(), margins);
        for condition in &mut self.conditions {
            let own = margins(condition);
            let differences: Vec<f64> = own.iter().zip(&uncut).map(|(cut, uncut)| cut - uncut).collect();
            condition.margin = mean_with_interval(&own);
            condition.margin_difference = mean_with_interval(&differences);
        }
        self
    }
}

impl Edges {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Parent => "parent",
            Self::Control => "control",
            Self::MassMatched => "mass-matched",
            Self::Query => "query",
        }
    }
}

impl Change {
    fn new(depth: Option<usize>, uncut: &[&Item], cut: &[&Item]) -> Self {
        let outcomes = |items: &[&Item]| items.iter().map(|item| item.chose_answer()).collect::<Vec<_>>();
        Self { accuracy: Accuracy::new(depth, cut), difference: paired_difference(&outcomes(uncut), &outcomes(cut)) }
    }
}

/// The bands of blocks in which edges are cut: the setting `layers` whole, or each window of `scan` within it.
fn bands(settings: &Settings, shape: &Architecture) -> Result<Vec<Range<usize>>> {
    let whole = settings.layers.clone().map_or(0..shape.layers, |band| band.0);
    require!(
        !whole.is_empty() && whole.end <= shape.layers,
        "{} is out of range: the model has blocks 0 to {}",
        set_to("layers", format!("{}:{}", whole.start, whole.end)),
        shape.layers - 1
    );
    let width = settings.scan.unwrap_or(whole.len());
    require!(
        (1..=whole.len()).contains(&width),
        "{} must be from 1 to {} blocks, not {width}",
        setting("scan"),
        whole.len()
    );
    Ok((whole.start..=whole.end - width).map(|start| start..start + width).collect())
}

fn ablations(subject: &Subject, settings: &Settings) -> Result<Vec<Ablation>> {
    let shape = subject.shape();
    let bands = bands(settings, shape)?;
    if let Some(block) = bands.iter().cloned().flatten().find(|&layer| shape.delta_rule(layer).is_some()) {
        require!(
            !settings.edges_to_cut().contains(&Edges::MassMatched),
            "{} has no meaning in block {block}, since the delta rule's weights are signed and have no mass to match; \
             give {}, or {} that have softmax attention",
            set_to("edges", "mass-matched"),
            set_to("edges", "control"),
            setting("layers")
        );
    }

    let uncut = Ablation {
        edges: Edges::None,
        band: 0..0,
        renormalize: !settings.no_renormalize,
        parts: Parts::default(),
        random: false,
    };
    let mut all = vec![uncut.clone()];
    for edges in settings.edges_to_cut() {
        let in_band = |band: &Range<usize>| {
            let has_softmax = band.clone().any(|layer| shape.delta_rule(layer).is_none());
            let renormalize = !settings.no_renormalize && edges != Edges::MassMatched && has_softmax;
            Ablation { edges, band: band.clone(), renormalize, ..uncut.clone() }
        };
        all.extend(bands.iter().map(in_band));
    }
    for (index, parts) in Parts::with_controls(settings, shape)?.into_iter().enumerate() {
        all.push(Ablation { parts, random: index > 0, ..uncut.clone() });
    }
    Ok(all)
}

impl Condition {
    pub(crate) fn parts(&self) -> Parts {
        Parts { heads: self.heads.clone(), mlps: self.mlps.clone(), neurons: self.neurons.clone() }
    }
}

impl Ablation {
    /// The (query, key) edges that are cut in a program.
    fn edges_in(&self, spans: &Spans) -> Vec<(usize, usize)> {
        let mut edges = Vec::new();
        for (chain, level) in spans.pointers() {
            let line = spans.line(chain, level);
            let to_parent_in = |chain| spans.line(chain, level - 1).tokens.clone().map(|key| (line.pointer, key));
            match self.edges {
                Edges::None => {}
                Edges::Parent | Edges::MassMatched => edges.extend(to_parent_in(chain)),
                Edges::Control => edges.extend(to_parent_in((chain + 1) % spans.chains)),
                Edges::Query => {
                    edges.extend(
                        spans.query.tokens.clone().flat_map(|query| line.tokens.clone().map(move |key| (query, key))),
                    );
                }
            }
        }
        // In some orders a line comes after the pointer that would read it, and there is no such edge.
        edges.retain(|(query, key)| key <= query);
        edges
    }

    fn cut(&self, spans: &Spans) -> Option<Edit> {
        let edges = self.edges_in(spans);
        let mode = match self.edges {
            Edges::MassMatched => CutMode::MassMatched,
            _ if self.renormalize => CutMode::Renormalize,
            _ => CutMode::Drop,
        };
        (!edges.is_empty()).then(|| Edit::cut(self.band.clone(), edges, mode))
    }
}
