//! Computes each metric from the residual stream at layer N, and the gradient that the backward pass starts from.

use candle_core::{DType, Tensor};

use super::layout::NONE;
use super::metric::{Objective, Target};
use super::plan::Plan;
use super::{Batch, Gradients, Model, Results, Score, Site};
use crate::Result;
use crate::error::failure;

/// The residual stream at layer N, with the plan that it was computed by.
pub(super) struct Top<'a> {
    pub stream: Tensor,
    pub plan: &'a Plan,
}

pub(super) struct Scorer<'a> {
    pub model: &'a Model,
    pub batch: &'a Batch,
    pub objectives: &'a [&'a Objective],
    pub top: Top<'a>,
    /// The final residual stream of the reference runs that KL divergences are measured from.
    pub reference: Option<Top<'a>>,
}

/// One row of one objective.
struct Term {
    objective: usize,
    row: u32,
    /// The row's target token, or its row of the reference run. A choice has neither.
    target: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Choice,
    CrossEntropy,
    Divergence,
}

/// The values of some terms of one kind, and their gradients with respect to the logits.
struct Evaluated {
    /// The terms' rows of the residual stream, in the type that their logits were computed from.
    stream: Tensor,
    values: Vec<f32>,
    /// For a cross-entropy, each row's likeliest token.
    tops: Vec<u32>,
    dlogits: Tensor,
}

impl Scorer<'_> {
    /// Puts each metric's value in `results`. With `gradients`, returns the loss's gradient at the residual stream.
    pub fn score(&self, results: &mut Results, mut gradients: Option<&mut Gradients>) -> Result<Option<Tensor>> {
        let mut scores = vec![Score { value: 0.0, correct: Vec::new() }; self.objectives.len()];
        let mut dstreams = Vec::new();
        let mut rows = Vec::new();
        let terms = self.terms();
        let alike = terms.chunk_by(|a, b| self.kind_and_weight(a) == self.kind_and_weight(b));
        for terms in alike.flat_map(|terms| terms.chunks(self.model.head_rows())) {
            let (kind, weight) = self.kind_and_weight(&terms[0]);
            let own_rows = self.locate(&self.top, terms.iter().map(|term| term.row));
            let stream = self.model.top_backend().select(&self.top.stream, &own_rows)?;
            let scored = match kind {
                Kind::Choice => self.choices(&stream, terms)?,
                Kind::CrossEntropy => self.cross_entropies(&stream, terms)?,
                Kind::Divergence => self.divergences(stream, terms)?,
            };
            for (term, &value) in terms.iter().zip(&scored.values) {
                scores[term.objective].value += f64::from(value);
            }
            for (term, &top) in terms.iter().zip(&scored.tops) {
                scores[term.objective].correct.push(top == term.target);
            }
            if let Some(gradients) = &mut gradients {
                dstreams.push(self.stream_gradient(&scored, weight, gradients)?);
                rows.extend(own_rows);
            }
        }
        for (objective, score) in self.objectives.iter().zip(scores) {
            results.set(objective.slot, score);
        }
        if dstreams.is_empty() {
            return Ok(None);
        }
        self.model.top_backend().select_back(&Tensor::cat(&dstreams, 0)?, &rows, self.top.stream.dim(0)?).map(Some)
    }

    /// All the terms, sorted by kind so that the terms of a kind share a product with the output head.
    fn terms(&self) -> Vec<Term> {
        let mut terms = Vec::new();
        for (index, objective) in self.objectives.iter().enumerate() {
            for (at, &row) in objective.rows.iter().enumerate() {
                let target = match &objective.target {
                    Target::Choice(_) => NONE,
                    Target::Tokens(targets) | Target::Reference(targets) => targets[at],
                };
                terms.push(Term { objective: index, row, target });
            }
        }
        terms.sort_by_key(|term| self.kind_and_weight(term).0 as u8);
        terms
    }

    fn kind_and_weight(&self, term: &Term) -> (Kind, f64) {
        let objective = &self.objectives[term.objective];
        let kind = match objective.target {
            Target::Choice(_) => Kind::Choice,
            Target::Tokens(_) => Kind::CrossEntropy,
            Target::Reference(_) => Kind::Divergence,
        };
        (kind, objective.weight)
    }

    fn locate(&self, top: &Top, rows: impl Iterator<Item = u32>) -> Vec<u32> {
        top.plan.locate(self.batch, Site::Resid(self.batch.architecture.layers), &rows.collect::<Vec<_>>())
    }

    fn choices(&self, stream: &Tensor, terms: &[Term]) -> Result<Evaluated> {
        let choice = |term: &Term| match &self.objectives[term.objective].target {
            Target::Choice(choice) => Some(choice),
            _ => None,
        };
        let stream = self.model.top_backend().convert(stream, DType::F32)?;
        let weighed = self.model.weigh(&stream, &terms.iter().filter_map(choice).collect::<Vec<_>>())?;
        let dlogits = self.model.weigh_back(&weighed)?;
        Ok(Evaluated { stream, values: weighed.values, tops: Vec::new(), dlogits })
    }

    fn cross_entropies(&self, stream: &Tensor, terms: &[Term]) -> Result<Evaluated> {
        let backend = self.model.top_backend();
        let stream = backend.convert(stream, DType::F32)?;
        let tokens: Vec<u32> = terms.iter().map(|term| term.target).collect();
        let logits = self.model.logits(&stream)?;
        let found = backend.cross_entropy(&logits, &tokens)?;
        let dlogits = self.model.cap_back(&logits, found.dlogits)?;
        Ok(Evaluated { stream, values: found.losses, tops: found.tops, dlogits })
    }

    /// Evaluates KL terms in the stream's own type: a passage has many rows, on which tensor cores are much faster.
    fn divergences(&self, stream: Tensor, terms: &[Term]) -> Result<Evaluated> {
        let backend = self.model.top_backend();
        let reference = self.reference.as_ref().ok_or_else(|| failure!("a reference was not run"))?;
        let rows = self.locate(reference, terms.iter().map(|term| term.target));
        let target = self.model.logits(&backend.select(&reference.stream, &rows)?)?;
        let logits = self.model.logits(&stream)?;
        let found = backend.divergence(&target, &logits)?;
        let dlogits = self.model.cap_back(&logits, found.dlogits)?;
        Ok(Evaluated { stream, values: found.losses, tops: Vec::new(), dlogits })
    }

    /// The gradient of the weighted terms with respect to the residual stream, in the stream's type.
    fn stream_gradient(&self, scored: &Evaluated, weight: f64, gradients: &mut Gradients) -> Result<Tensor> {
        let backend = self.model.top_backend();
        // The weight scales the smaller tensor, unless the head's own gradient needs it. In bf16 it would be rounded.
        let dstream = if gradients.are_of_weights() {
            self.model.logits_back(&scored.stream, &(&scored.dlogits * weight)?, gradients)?
        } else {
            let unweighted = self.model.logits_back(&scored.stream, &scored.dlogits, gradients)?;
            (backend.convert(&unweighted, DType::F32)? * weight)?
        };
        backend.convert(&dstream, self.top.stream.dtype())
    }
}
