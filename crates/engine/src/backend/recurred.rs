//! The delta rule's inputs and outputs, and how kernels that find gradients step by step add them up by row.

use candle_core::{DType, Tensor};

use super::{Backend, Qkv};
use crate::Result;
use crate::layout::NONE;
use crate::recurrence::{Recurrence, Step};

/// Each head's log α and β, `[rows, heads]`, or their gradients. The kernels take and give them in f32.
#[derive(Clone)]
pub(crate) struct Rates {
    pub log_decay: Tensor,
    pub beta: Tensor,
}

/// The output of [`Backend::recur`].
pub(crate) struct Recurred {
    /// `[queries, heads · value_dim]`.
    pub outputs: Tensor,
    /// The states that were kept, if any, in f32: `[kept, heads · key_dim · value_dim]`.
    pub states: Option<Tensor>,
}

/// The gradients of the delta rule's inputs, in f32.
pub(super) struct Sums<'a> {
    backend: &'a dyn Backend,
    recurrence: &'a Recurrence,
    qkv: Qkv,
    rates: Rates,
}

impl<'a> Sums<'a> {
    pub fn new(backend: &'a dyn Backend, recurrence: &'a Recurrence, qkv: &Qkv, rates: &Rates) -> Result<Self> {
        let zeros = |like: &Tensor| Tensor::zeros(like.shape(), DType::F32, like.device());
        let qkv = Qkv { q: zeros(&qkv.q)?, k: zeros(&qkv.k)?, v: zeros(&qkv.v)? };
        let rates = Rates { log_decay: zeros(&rates.log_decay)?, beta: zeros(&rates.beta)? };
        Ok(Self { backend, recurrence, qkv, rates })
    }

    /// Adds gradients that have a row for each of `steps`, and in `qkv` a query and a key for every head.
    pub fn add(&mut self, steps: &[Step], qkv: &Qkv, rates: &Rates) -> Result<()> {
        let backend = self.backend;
        let rule = self.recurrence.rule;
        let by_key_head = |by_head: &Tensor| {
            by_head.reshape((steps.len(), rule.key_heads, (), rule.key_dim))?.sum(2)?.flatten_from(1)
        };
        // Each step's gradient goes to a target row of `sum`, unless that is `NONE`.
        let add = |sum: &mut Tensor, by_step: &Tensor, target: fn(&Step) -> u32| -> Result<()> {
            let rows = sum.dim(0)?;
            let used: Vec<u32> = (0..).zip(steps).filter(|(_, step)| target(step) != NONE).map(|(at, _)| at).collect();
            let targets: Vec<u32> = used.iter().map(|&at| target(&steps[at as usize])).collect();
            if !used.is_empty() {
                *sum = backend.add(sum, &backend.select_back(&backend.select(by_step, &used)?, &targets, rows)?)?;
            }
            Ok(())
        };
        add(&mut self.qkv.q, &by_key_head(&qkv.q)?, |step| step.query)?;
        add(&mut self.qkv.k, &by_key_head(&qkv.k)?, |step| step.row)?;
        add(&mut self.qkv.v, &qkv.v, |step| if step.is_cut { NONE } else { step.row })?;
        add(&mut self.rates.log_decay, &rates.log_decay, |step| step.row)?;
        add(&mut self.rates.beta, &rates.beta, |step| step.row)
    }

    /// The sums, with those of the queries, keys and values as `dtype`.
    pub fn finish(self, dtype: DType) -> Result<(Qkv, Rates)> {
        Ok((self.qkv.converted(self.backend, dtype)?, self.rates))
    }
}

impl Qkv {
    pub(super) fn converted(&self, backend: &dyn Backend, dtype: DType) -> Result<Self> {
        let convert = |x: &Tensor| backend.convert(x, dtype);
        Ok(Self { q: convert(&self.q)?, k: convert(&self.k)?, v: convert(&self.v)? })
    }
}
