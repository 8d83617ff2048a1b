//! Path patching: which heads feed the logits, or the receiver heads? Each earlier head is the sender in turn.
//!
//! 1. Run the clean prompt with the sender's output from the corrupt one, and every other head's held as it was.
//! 2. Run the clean prompt with only the receivers' inputs from that run. If the logits receive, the first run is enough.
//!
//! ```text
//! effect = Σ (patched margin − clean margin) / Σ clean margin          over pairs
//! ```

mod page;
mod settings;

use serde::{Deserialize, Serialize};

use super::Subject;
use super::contrast::Contrast;
use super::restore::{Direction, EQUAL_MARGINS};
use crate::Result;
use crate::engine::edges::Input;
use crate::engine::{Batch, Edit, Results, Run, Site, SiteKind};
use crate::error::{require, setting};
use crate::experiments::pairs::{Evidence, TokenizedPairs};
use crate::stats::{Ratio, Resamples, mean};

pub use settings::Settings;

/// How many senders are passed on to a recipe's next step.
const HELPERS: usize = 3;

/// A value for each sender, `[block][head]`.
type Grid = Vec<Vec<Option<f64>>>;

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The receiving inputs of heads. Empty if the receiver is the logits.
    pub receivers: Vec<Receiver>,
    /// If some receivers are key heads under grouped-query attention, how many query heads share each.
    pub queries_per_key: Option<usize>,
    /// Each sender's effect, `[block][head]`. `None` where the sender is not before a receiver, or in a hybrid
    /// model where the block has no such head.
    pub effect: Grid,
    /// The ends of each effect's bootstrap interval over pairs.
    pub low: Grid,
    pub high: Grid,
    /// The pairs, with their unpatched margins.
    #[serde(flatten)]
    pub evidence: Evidence,
}

/// One input of a head, as the end of a patched path. Where heads share the input, `head` counts key heads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Receiver {
    pub block: usize,
    pub input: Input,
    pub head: usize,
}

struct Tracer<'a> {
    subject: &'a Subject<'a>,
    receivers: &'a [Receiver],
    /// The number of blocks, from block 0, whose heads are senders.
    senders: usize,
}

impl Tracer<'_> {
    /// The run in which the receivers get what one sender would send them from the corrupt prompt.
    fn patched(&self, batch: &mut Batch, pair: &Contrast, block: usize, head: usize) -> Result<Run> {
        let clean = self.subject.prompt(batch, &pair.clean.ids)?;
        let corrupt = self.subject.prompt(batch, &pair.corrupt.ids)?;
        // With the heads' outputs frozen, nothing passes between positions, and the logits read only the last.
        let length = pair.clean.ids.len();
        let first = if self.receivers.is_empty() { length - 1 } else { pair.alignment.start };
        let positions: Vec<usize> = (first..length).collect();

        let sending: Vec<usize> = pair.alignment.joint_positions().filter(|&position| position >= first).collect();
        let sent = Direction::Corrupt.edit(pair, Site::Head(block), Some(head), &sending, corrupt);
        let held = (block..self.senders).map(|own| Edit::replace(Site::Head(own), positions.clone(), clean));
        let direct = batch.branch(clean, held.chain(sent))?;
        if self.receivers.is_empty() {
            return Ok(direct);
        }

        let by_site = self.receivers.chunk_by(|a, b| (a.block, a.input) == (b.block, b.input));
        let shape = self.subject.shape();
        let mut received = Vec::new();
        for own in by_site.filter(|own| own[0].block > block) {
            let site = own[0].input.site().at(own[0].block);
            let units: Vec<usize> = own.iter().map(|receiver| receiver.head).collect();
            received.push(Edit::replace_units(site, &units, positions.clone(), direct));

            // The further sites have a unit for each head, where a key head stands for all the heads that share it.
            let sharing = site.heads_per_unit(shape).unwrap_or(1);
            let heads: Vec<usize> = units.iter().flat_map(|unit| unit * sharing..(unit + 1) * sharing).collect();
            let further = own[0].input.further_sites().iter().map(|kind| kind.at(own[0].block));
            let further = further.filter(|site| !site.is_missing_from_mixer(shape));
            received.extend(further.map(|site| Edit::replace_units(site, &heads, positions.clone(), direct)));
        }
        batch.branch(clean, received)
    }
}

/// Patches the path from each earlier head in turn, by the settings `to`, `through`, `metric` and `seed`.
pub fn run(subject: &Subject, given: &TokenizedPairs, settings: &Settings) -> Result<Outcome> {
    subject.accept(settings, "to through metric seed")?;
    given.require_one_token("`paths`", subject.tokenizer())?;
    let shape = subject.shape();
    let receivers = settings.receivers(shape)?;
    let metric = settings.metric;
    let evidence = given.measure(subject, metric)?;
    let clean = evidence.clean();
    require!(
        mean(clean.iter().copied()).abs() >= f64::from(EQUAL_MARGINS),
        "the clean margin is 0 on average, so no share of it is defined; check the answers and {}",
        setting("answer_space")
    );

    let senders = receivers.iter().map(|receiver| receiver.block).max().unwrap_or(shape.layers);
    let tracer = Tracer { subject, receivers: &receivers, senders };
    let items: Vec<_> =
        given.pairs().into_iter().flat_map(|pair| (0..senders).map(move |block| (pair, block))).collect();
    let changes: Vec<Vec<f32>> = subject.measure(
        "Patching paths",
        &items,
        |&(_, block)| shape.layers - block,
        |batch, &(pair, block)| {
            let unpatched = subject.prompt(batch, &pair.clean.ids)?;
            let unpatched = metric.ask(batch, unpatched, &pair.clean)?;
            let mut asked = Vec::new();
            for head in 0..shape.heads_at(block) {
                let patched = tracer.patched(batch, pair, block, head)?;
                asked.push(metric.ask(batch, patched, &pair.clean)?);
            }
            Ok(move |results: &Results| {
                let margin = |asked| metric.margin(asked, pair.right, results);
                asked.iter().map(|asked| Ok(margin(asked)? - margin(&unpatched)?)).collect()
            })
        },
    )?;

    let resamples = Resamples::new(clean.len(), settings.measuring.common.seed);
    let effect = |block: usize, head: usize| {
        let of_sender = || changes.chunks(senders).map(|blocks| f64::from(blocks[block][head])).collect::<Vec<_>>();
        (block < senders && head < shape.heads_at(block)).then(|| resamples.ratio(&of_sender(), &clean))
    };
    let cells: Vec<Vec<_>> = (0..shape.layers)
        .map(|block| (0..SiteKind::Head.units(shape)).map(|head| effect(block, head)).collect())
        .collect();
    let [effect, low, high] = Ratio::grids(&cells);
    let mut in_softmax = receivers.iter().filter(|receiver| shape.delta_rule(receiver.block).is_none());
    Ok(Outcome {
        queries_per_key: in_softmax.find_map(|receiver| receiver.input.site().queries_per_key(shape)),
        effect,
        low,
        high,
        receivers,
        evidence,
    })
}

impl Outcome {
    /// Each sender's (block, head, effect), most negative effect first.
    pub fn ranked(&self) -> Vec<(usize, usize, Ratio)> {
        let mut senders = Vec::new();
        for (block, effects) in self.effect.iter().enumerate() {
            for (head, &effect) in effects.iter().enumerate() {
                let end = |grid: &Grid| *grid.get(block)?.get(head)?;
                senders.extend(
                    effect.map(|value| (block, head, Ratio { value, low: end(&self.low), high: end(&self.high) })),
                );
            }
        }
        senders.sort_by(|a, b| a.2.value.total_cmp(&b.2.value));
        senders
    }

    /// The few senders that help the answer most, leaving out block 0, whose heads have no senders of their own.
    pub fn helpers(&self) -> Vec<(usize, usize)> {
        let clean = mean(self.evidence.clean());
        let change = |effect: &Ratio| effect.value * clean;
        let mut senders = self.ranked();
        senders.sort_by(|a, b| change(&a.2).total_cmp(&change(&b.2)));
        let helping = senders.into_iter().filter(|(block, _, effect)| *block > 0 && change(effect) < 0.0);
        helping.take(HELPERS).map(|(block, head, _)| (block, head)).collect()
    }
}
