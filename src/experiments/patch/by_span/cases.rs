//! What is patched in one prompt: a pair's spans, or the tokens of a prompt whose subject is noised.

use super::{Item, Noise};
use crate::Result;
use crate::checkpoint::Question;
use crate::engine::{Edit, Site};
use crate::experiments::patch::Direction;
use crate::experiments::span_pairs::{Matched, SpannedPair};
use crate::random::Random;
use crate::tasks::positions::{NamedSpan, SpanList, Within};

/// The column whose text causal tracing adds noise to.
pub(super) const SUBJECT: &str = "subject";

/// The columns of causal tracing, unless the user names others.
pub(super) const ROLES: [&str; 6] =
    ["first subject token", "middle subject tokens", "last subject token", "next token", "later tokens", "last token"];

pub(super) struct Case<'a> {
    /// The prompt that is patched, and the one that its patches come from.
    pub own: &'a Question,
    pub donor: &'a Question,
    /// How many of the questions' answers are right. The rest are foils.
    pub right: usize,
    /// The edits that corrupt the patched prompt, for each draw of noise. A pair has one draw, with none.
    pub draws: Vec<Vec<Edit>>,
    pub patches: Vec<Patch>,
    /// For each column of a grid, the indices of the patches whose gains it averages.
    pub columns: Vec<Vec<usize>>,
    /// The case as it is saved, but for its metrics.
    pub item: Item,
}

/// Positions that are patched together, from the donor's positions `shift` further on.
pub(super) struct Patch {
    pub targets: Vec<usize>,
    pub shift: isize,
}

/// A prompt for causal tracing, with its answer alone.
pub(super) struct Fact {
    prompt: String,
    pub question: Question,
    subject: Vec<usize>,
    /// The positions of each span that the user named, if any.
    spans: Option<Vec<Vec<usize>>>,
}

impl Fact {
    pub fn new(question: Question, within: &Within, spans: Option<&SpanList>) -> Result<Self> {
        let spans = spans.map(|list| list.0.iter().map(|span| span.positions(within)).collect()).transpose()?;
        Ok(Self {
            prompt: within.prompt.text.clone(),
            question,
            subject: NamedSpan::column(SUBJECT).positions(within)?,
            spans,
        })
    }

    /// The positions of each of [`ROLES`]. As in the paper, a token may have two: a subject's only one is first and last.
    fn roles(&self) -> Vec<Vec<usize>> {
        let (first, last) = (self.subject[0], self.subject[self.subject.len() - 1]);
        let end = self.question.ids.len() - 1;
        let roles = [
            first..first + 1,
            first + 1..last,
            last..last + 1,
            last + 1..(last + 2).min(end + 1),
            last + 2..end,
            end..end + 1,
        ];
        roles.map(Vec::from_iter).into()
    }
}

impl<'a> Case<'a> {
    pub fn of_pair(SpannedPair { row, contrast, spans, .. }: &SpannedPair<'a>, direction: Direction) -> Self {
        let patch = |Matched { clean, corrupt }: &Matched| {
            let [own, donor] = direction.own_and_donor(clean, corrupt);
            Patch { targets: own.clone(), shift: donor[0] as isize - own[0] as isize }
        };
        let [own, donor] = direction.own_and_donor(&contrast.clean, &contrast.corrupt);
        let positions = spans.iter().map(|span| span.clean.clone()).collect();
        Self {
            own,
            donor,
            right: contrast.right,
            draws: vec![Vec::new()],
            patches: spans.iter().map(patch).collect(),
            columns: (0..spans.len()).map(|span| vec![span]).collect(),
            item: Item {
                corrupt_positions: spans.iter().map(|span| span.corrupt.clone()).collect(),
                ..item(*row, &contrast.pair.clean, [&contrast.clean, &contrast.corrupt], contrast.right, positions)
            },
        }
    }

    /// A span that the user names is restored whole. A role's tokens are restored one at a time, and their gains averaged.
    pub fn of_fact(row: usize, fact: &'a Fact, noise: Noise, width: usize, seed: u64) -> Self {
        let question = &fact.question;
        let positions = fact.spans.clone().unwrap_or_else(|| fact.roles());
        let first = fact.subject[0];
        let (restored, columns): (Vec<Vec<usize>>, _) = match &fact.spans {
            Some(spans) => (spans.clone(), (0..spans.len()).map(|span| vec![span]).collect()),
            None => {
                let columns = positions.iter().map(|role| role.iter().map(|position| position - first).collect());
                ((first..question.ids.len()).map(|position| vec![position]).collect(), columns.collect())
            }
        };
        let draw = |draw: usize| {
            let mut random = Random::new(seed, "noise", &[row, draw]);
            let noised = |&position: &usize| {
                let vector = (0..width).map(|_| (noise.deviation * random.normal()) as f32).collect();
                Edit::add(Site::Resid(0), [position], vector)
            };
            fact.subject.iter().map(noised).collect()
        };
        Self {
            own: question,
            donor: question,
            right: 1,
            draws: (0..noise.draws).map(draw).collect(),
            patches: restored.into_iter().map(|targets| Patch { targets, shift: 0 }).collect(),
            columns,
            item: Item { subject: fact.subject.clone(), ..item(row, &fact.prompt, [question, question], 1, positions) },
        }
    }
}

fn item(row: usize, prompt: &str, [clean, corrupt]: [&Question; 2], right: usize, positions: Vec<Vec<usize>>) -> Item {
    Item {
        row,
        token_ids: clean.ids.clone(),
        corrupt_ids: corrupt.ids.clone(),
        prompt: prompt.into(),
        answer_ids: clean.answers[..right].to_vec(),
        foil_ids: clean.answers[right..].to_vec(),
        corrupt_positions: positions.clone(),
        positions,
        subject: Vec::new(),
        clean: f64::NAN,
        corrupt: f64::NAN,
    }
}
