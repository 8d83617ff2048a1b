//! A block's mixer, forward and backward: the way from the normed residual stream to the heads' outputs.
//!
//! ```text
//! raw     = project(x)                  the sites RawQ, RawK and Gate
//! inputs  = prepare(raw)                the sites Q, K and V, and the delta rule's LogDecay and Beta
//! mixed   = Σ weight · v                over the tokens so far; the weights are the site Pattern
//! heads   = gate(mixed)                 the site Head
//! ```
//!
//! `softmax.rs` and `delta.rs` have the steps in which the two kinds of mixer differ.

mod delta;
mod softmax;

use candle_core::Tensor;

pub(super) use delta::Delta;
pub(super) use softmax::Softmax;

use super::backend::{Backend, Qkv, Rates, is_identity};
use super::layout::Attention;
use super::linear::Linear;
use super::{Gradients, SiteKind};
use crate::Result;
use crate::checkpoint::Projection;
use crate::error::failure;

/// A hook that is given each site's activation (in the backward pass, its gradient), and may change it.
pub(super) type Visit<'a> = &'a mut dyn FnMut(SiteKind, Tensor) -> Result<Tensor>;

#[derive(Clone)]
pub(super) struct Mixer {
    /// The projections of the block's input: q, k and v, and those of the output gate, β and the decay if it has them.
    pub projections: Vec<(Projection, Linear)>,
    pub rule: Rule,
}

/// How a mixer weighs the values.
#[derive(Clone)]
pub(super) enum Rule {
    Softmax(Softmax),
    Delta(Delta),
}

/// What a mixer's projections give, or the same made ready for mixing, or the gradients of either.
///
/// Ready queries and the gate have a row for each of the layout's queries, and the rest one for each of its rows. So
/// have the delta rule's raw queries, which its convolution needs at every row.
#[derive(Clone)]
pub(super) struct Inputs {
    pub qkv: Qkv,
    pub rates: Option<Rates>,
    pub gate: Option<Tensor>,
}

/// The output of [`Mixer::prepare`].
#[derive(Clone)]
pub(super) struct Prepared {
    pub inputs: Inputs,
    /// What the backward pass needs of the steps between the projections and `inputs`.
    kept: Option<Inputs>,
}

impl Inputs {
    /// Gathers the output of each projection that a mixer has.
    pub fn from_fn(mixer: &Mixer, mut output: impl FnMut(Projection, &Linear) -> Result<Tensor>) -> Result<Self> {
        let mut of = |projection| mixer.linear(projection).map(|linear| output(projection, linear)).transpose();
        let (Some(q), Some(k), Some(v)) = (of(Projection::Q)?, of(Projection::K)?, of(Projection::V)?) else {
            return Err(failure!("a mixer lacks its queries, keys or values"));
        };
        let rates = of(Projection::Decay)?.zip(of(Projection::Beta)?);
        let rates = rates.map(|(log_decay, beta)| Rates { log_decay, beta });
        Ok(Self { qkv: Qkv { q, k, v }, rates, gate: of(Projection::OutputGate)? })
    }

    /// The tensor that comes from one of the mixer's projections.
    pub fn of(&self, projection: Projection) -> Result<&Tensor> {
        let found = match projection {
            Projection::Q => Some(&self.qkv.q),
            Projection::K => Some(&self.qkv.k),
            Projection::V => Some(&self.qkv.v),
            Projection::Beta => self.rates.as_ref().map(|rates| &rates.beta),
            Projection::Decay => self.rates.as_ref().map(|rates| &rates.log_decay),
            Projection::OutputGate => self.gate.as_ref(),
            _ => None,
        };
        found.ok_or_else(|| failure!("a mixer has no {projection:?} projection"))
    }

    pub fn rates(&self) -> Result<&Rates> {
        self.rates.as_ref().ok_or_else(|| failure!("the delta rule was given no rates"))
    }

    /// The weighted sums of the values, with a row for each of the layout's queries.
    pub fn mix(&self, backend: &dyn Backend, attention: &Attention) -> Result<Tensor> {
        match &attention.recurrence {
            None => backend.attend(&self.qkv, attention),
            Some(recurrence) => Ok(backend.recur(&self.qkv, self.rates()?, recurrence, None)?.outputs),
        }
    }

    /// The backward pass of [`Inputs::mix`]. The gate has no part in it, so the result has none.
    pub fn mix_back(&self, backend: &dyn Backend, attention: &Attention, dmixed: &Tensor) -> Result<Self> {
        let Some(recurrence) = &attention.recurrence else {
            return Ok(Self { qkv: backend.attend_back(&self.qkv, attention, dmixed)?, rates: None, gate: None });
        };
        let (qkv, rates) = backend.recur_back(&self.qkv, self.rates()?, recurrence, dmixed)?;
        Ok(Self { qkv, rates: Some(rates), gate: None })
    }

    /// The attention weights `[heads, position + 1]` of each of the given queries, on the host.
    pub fn weights(&self, backend: &dyn Backend, attention: &Attention, queries: &[usize]) -> Result<Vec<Vec<f32>>> {
        match &attention.recurrence {
            None => backend.attention_weights(&self.qkv, attention, queries),
            Some(recurrence) => delta::weights(&self.qkv, self.rates()?, &attention.layout, recurrence, queries),
        }
    }
}

impl Mixer {
    pub fn linear(&self, projection: Projection) -> Option<&Linear> {
        self.projections.iter().find(|(own, _)| *own == projection).map(|(_, linear)| linear)
    }

    /// Whether a projection is computed for the layout's queries alone, and not for all its rows.
    pub fn is_for_queries(&self, projection: Projection) -> bool {
        projection == Projection::OutputGate || (projection == Projection::Q && matches!(self.rule, Rule::Softmax(_)))
    }

    /// Projects the normed residual stream `[rows, width]`.
    pub fn project(&self, backend: &dyn Backend, x: &Tensor, attention: &Attention, visit: Visit) -> Result<Inputs> {
        let at_queries = backend.queries(x, attention)?;
        let are_all_queries = at_queries.id() == x.id();
        let (of_rows, linears): (Vec<Projection>, Vec<&Linear>) = (self.projections.iter())
            .filter(|(projection, _)| are_all_queries || !self.is_for_queries(*projection))
            .map(|(projection, linear)| (*projection, linear))
            .unzip();
        let outputs = Linear::forward_all(&linears, backend, x)?;
        let raw =
            Inputs::from_fn(self, |projection, linear| match of_rows.iter().position(|&own| own == projection) {
                Some(place) => Ok(outputs[place].clone()),
                None => linear.forward(backend, &at_queries),
            })?;
        drop(outputs);
        visit_raw(raw, visit)
    }

    /// Backpropagates `draw`, the gradients of the projections' outputs, to their input. `x` is that input, if needed.
    pub fn project_back(
        &self,
        backend: &dyn Backend,
        x: Option<&Tensor>,
        attention: &Attention,
        draw: &Inputs,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let mut of_rows = Vec::new();
        let mut of_queries = Vec::new();
        for (projection, linear) in &self.projections {
            let readers = if self.is_for_queries(*projection) { &mut of_queries } else { &mut of_rows };
            readers.push((linear, draw.of(*projection)?));
        }
        if is_identity(&attention.layout.queries, attention.layout.positions.len()) {
            return Linear::backward_all(&[of_rows, of_queries].concat(), backend, x, gradients);
        }
        let at_queries = x.map(|x| backend.queries(x, attention)).transpose()?;
        let by_queries = Linear::backward_all(&of_queries, backend, at_queries.as_ref(), gradients)?;
        let by_rows = Linear::backward_all(&of_rows, backend, x, gradients)?;
        backend.add(&by_rows, &backend.queries_back(&by_queries, attention)?)
    }

    /// Readies the projections' outputs for mixing.
    pub fn prepare(&self, backend: &dyn Backend, raw: Inputs, attention: &Attention, visit: Visit) -> Result<Prepared> {
        match &self.rule {
            Rule::Softmax(softmax) => softmax.prepare(backend, raw, attention, visit),
            Rule::Delta(delta) => delta.prepare(backend, raw, attention, visit),
        }
    }

    /// The backward pass of [`Mixer::prepare`] and of the raw sites. Returns the gradients of the projections' outputs.
    pub fn prepare_back(
        &self,
        backend: &dyn Backend,
        attention: &Attention,
        Prepared { kept, .. }: Prepared,
        dinputs: Inputs,
        visit: Visit,
        gradients: &mut Gradients,
    ) -> Result<Inputs> {
        let draw = match (&self.rule, kept) {
            (Rule::Softmax(softmax), raw) => {
                softmax.prepare_back(backend, attention, raw, dinputs, visit, gradients)?
            }
            (Rule::Delta(delta), Some(kept)) => delta.prepare_back(backend, attention, &kept, dinputs, visit)?,
            (Rule::Delta(_), None) => return Err(failure!("a block was given another block's activations")),
        };
        visit_raw(draw, visit)
    }

    /// The heads' outputs: `mixed`, under the output gate if the mixer has one.
    pub fn gate(&self, backend: &dyn Backend, mixed: &Tensor, gate: Option<&Tensor>) -> Result<Tensor> {
        match (&self.rule, gate) {
            (_, None) => Ok(mixed.clone()),
            (Rule::Softmax(_), Some(gate)) => backend.sigmoid_gate(gate, mixed),
            (Rule::Delta(delta), Some(gate)) => delta.gate(backend, mixed, gate),
        }
    }

    /// The backward pass of [`Mixer::gate`]. Returns the gradients of `mixed` and of the gate.
    pub fn gate_back(
        &self,
        backend: &dyn Backend,
        mixed: &Tensor,
        gate: Option<&Tensor>,
        dheads: &Tensor,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (dgate, dmixed) = match (&self.rule, gate) {
            (_, None) => return Ok((dheads.clone(), None)),
            (Rule::Softmax(_), Some(gate)) => backend.sigmoid_gate_back(gate, mixed, dheads)?,
            (Rule::Delta(delta), Some(gate)) => delta.gate_back(backend, mixed, gate, dheads)?,
        };
        Ok((dmixed, Some(dgate)))
    }
}

/// Visits the sites that lie at the projections' outputs.
fn visit_raw(Inputs { qkv, rates, gate }: Inputs, visit: Visit) -> Result<Inputs> {
    let qkv = Qkv { q: visit(SiteKind::RawQ, qkv.q)?, k: visit(SiteKind::RawK, qkv.k)?, v: qkv.v };
    Ok(Inputs { qkv, rates, gate: gate.map(|gate| visit(SiteKind::Gate, gate)).transpose()? })
}

fn visit_qkv(Qkv { q, k, v }: Qkv, visit: Visit) -> Result<Qkv> {
    Ok(Qkv { q: visit(SiteKind::Q, q)?, k: visit(SiteKind::K, k)?, v: visit(SiteKind::V, v)? })
}
