//! The one sweep under `patch`, `trace` and `cutoff`: run the corrupt prompt with one activation restored from the
//! clean run, and see how much of the margin comes back.
//!
//! ```text
//! margin = log p(answer) − log p(foil)
//! effect = (restored margin − corrupt margin) / (clean margin − corrupt margin)
//! ```

use super::scoring::Asked;
use super::{Question, Subject};
use crate::Result;
use crate::engine::{Batch, Edit, Read, Results, Run, SiteKind};
use crate::error::require;
use crate::programs::Pair;

/// Margins closer than this are equal: the difference is within the rounding of f32 logits.
const EQUAL_MARGINS: f32 = 1e-4;

/// A pair in tokens.
pub(super) struct Contrast {
    pub clean: Question,
    pub corrupt: Question,
    /// The positions whose tokens differ.
    pub changed: Vec<usize>,
}

/// What restoring did to one pair.
pub(super) struct Restored {
    /// The clean margin less the corrupt one.
    pub change: f32,
    /// `[layer][column]`.
    pub effect: Vec<Vec<f32>>,
}

impl Contrast {
    pub fn new(subject: &Subject, pair: &Pair) -> Result<Self> {
        let (tokenizer, answers) = (subject.tokenizer(), [pair.answer.clone(), pair.foil.clone()]);
        let question = |prompt| Question::new(tokenizer, subject.shape(), prompt, &answers);
        let (clean, corrupt) = (question(&pair.clean)?, question(&pair.corrupt)?);
        require!(
            clean.ids.len() == corrupt.ids.len(),
            "the prompts must have the same number of tokens\n  clean   ({}): {:?}\n  corrupt ({}): {:?}",
            clean.ids.len(),
            tokenizer.tokens(&clean.ids),
            corrupt.ids.len(),
            tokenizer.tokens(&corrupt.ids)
        );
        let changed = (0..clean.ids.len()).filter(|&at| clean.ids[at] != corrupt.ids[at]).collect();
        Ok(Self { clean, corrupt, changed })
    }

    /// The edit for one cell of a grid, or `None` where clean and corrupt run agree, so that the effect is 0.
    fn edit(&self, kind: SiteKind, layer: usize, column: usize, clean: Run) -> Option<Edit> {
        let first = *self.changed.first()?;
        match kind {
            SiteKind::Head => Some(Edit::replace_head(layer, column, first..self.clean.ids.len(), clean)),
            SiteKind::Resid if layer == 0 && !self.changed.contains(&column) => None,
            _ => (column >= first).then(|| Edit::replace(kind.at(layer), [column], clean)),
        }
    }
}

enum Margin<'a> {
    /// Between single tokens, two logits are enough.
    Logits(Read<Vec<f32>>),
    Scores(Asked<'a>),
}

impl<'a> Margin<'a> {
    fn ask(batch: &mut Batch, run: Run, question: &'a Question) -> Result<Self> {
        Ok(match question.answers.concat().as_slice() {
            tokens @ [_, _] => Self::Logits(batch.logits(run, question.ids.len() - 1, tokens)?),
            _ => Self::Scores(question.ask(batch, run)?),
        })
    }

    fn get(&self, results: &Results) -> Result<f32> {
        let both = match self {
            Self::Logits(read) => results.get(*read)?.clone(),
            Self::Scores(asked) => asked.scores(results)?.logprobs,
        };
        Ok(both[0] - both[1])
    }
}

/// Restores `kind` at every layer and each of a pair's columns, which are positions, or heads for [`SiteKind::Head`].
/// A pair whose margins are equal has no effects, and gives `None`.
pub(super) fn sweep(
    subject: &Subject,
    task: &str,
    kind: SiteKind,
    pairs: &[(&Contrast, Vec<usize>)],
) -> Result<Vec<Option<Restored>>> {
    let layers = kind.layers(subject.shape());
    let rows: Vec<_> = pairs.iter().flat_map(|pair| (0..layers).map(move |layer| (pair, layer))).collect();
    let rows = subject.measure(
        task,
        &rows,
        |&(_, layer)| layers - layer,
        |batch, &((pair, columns), layer)| {
            let (clean, corrupt) = (subject.prompt(batch, &pair.clean.ids)?, subject.prompt(batch, &pair.corrupt.ids)?);
            let ends = [Margin::ask(batch, clean, &pair.clean)?, Margin::ask(batch, corrupt, &pair.corrupt)?];
            let mut cells = Vec::new();
            for &column in columns {
                let restored =
                    pair.edit(kind, layer, column, clean).map(|edit| batch.branch(corrupt, [edit])).transpose()?;
                cells.push(restored.map(|run| Margin::ask(batch, run, &pair.corrupt)).transpose()?);
            }
            Ok(move |results: &Results| {
                let (clean, corrupt) = (ends[0].get(results)?, ends[1].get(results)?);
                let gain =
                    |cell: &Option<Margin>| cell.as_ref().map_or(Ok(0.0), |cell| Ok(cell.get(results)? - corrupt));
                Ok((clean - corrupt, cells.iter().map(gain).collect::<Result<Vec<f32>>>()?))
            })
        },
    )?;
    let restored = rows.chunks(layers).map(|rows| {
        let change = rows[0].0;
        // Adding 0 turns −0 into 0.
        let effect = rows.iter().map(|(_, gains)| gains.iter().map(|gain| gain / change + 0.0).collect()).collect();
        (change.abs() >= EQUAL_MARGINS).then_some(Restored { change, effect })
    });
    Ok(restored.collect())
}
