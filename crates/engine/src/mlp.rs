//! An MLP, forward and backward: a block's own, or one expert.
//!
//! ```text
//! neurons = activation(gate_proj(x)) · up_proj(x)       without the second factor if it is not gated
//! y       = down_proj(neurons)
//! ```

use candle_core::Tensor;

use super::Gradients;
use super::backend::Backend;
use super::linear::{Linear, input_for};
use crate::Result;
use crate::checkpoint::Activation;

#[derive(Clone)]
pub(super) struct Mlp {
    /// The projection that is activated: GPT-2's `c_fc`.
    pub gate_proj: Linear,
    pub up_proj: Option<Linear>,
    pub activation: Activation,
    pub down_proj: Linear,
}

/// The outputs `[rows, neurons]` of the first two projections, which is all that the backward pass needs.
#[derive(Clone)]
pub(super) struct Preactivations {
    gate: Tensor,
    up: Option<Tensor>,
}

impl Preactivations {
    fn select(&self, backend: &dyn Backend, rows: &[u32]) -> Result<Self> {
        let up = self.up.as_ref().map(|up| backend.select(up, rows)).transpose()?;
        Ok(Self { gate: backend.select(&self.gate, rows)?, up })
    }
}

impl Mlp {
    pub fn linears(&mut self) -> impl Iterator<Item = &mut Linear> {
        [&mut self.gate_proj].into_iter().chain(&mut self.up_proj).chain([&mut self.down_proj])
    }

    /// The projections that read the MLP's input.
    pub fn readers(&self) -> impl Iterator<Item = &Linear> {
        [&self.gate_proj].into_iter().chain(&self.up_proj)
    }

    /// The MLP's output, and what its backward pass needs. `visit` is given the neurons, and may change them.
    pub fn forward(
        &self,
        backend: &dyn Backend,
        x: Tensor,
        visit: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<(Tensor, Preactivations)> {
        let mut outputs = Linear::forward_all(&self.readers().collect::<Vec<_>>(), backend, &x)?;
        drop(x);
        let kept = Preactivations { gate: outputs.remove(0), up: outputs.pop() };
        let y = self.down_proj.forward(backend, &visit(self.neurons(backend, &kept)?)?)?;
        Ok((y, kept))
    }

    pub fn neurons(&self, backend: &dyn Backend, Preactivations { gate, up }: &Preactivations) -> Result<Tensor> {
        backend.activate(self.activation, gate, up.as_ref())
    }

    /// Backpropagates through the down projection, from the output to the neurons.
    pub fn down_back(
        &self,
        backend: &dyn Backend,
        kept: &Preactivations,
        dy: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let neurons = input_for([&self.down_proj], gradients, || self.neurons(backend, kept))?;
        self.down_proj.backward(backend, neurons.as_ref(), dy, gradients)
    }

    /// Backpropagates from the neurons to the input. `x` itself is needed only for trained weights' gradients.
    pub fn neurons_back(
        &self,
        backend: &dyn Backend,
        x: Option<&Tensor>,
        Preactivations { gate, up }: &Preactivations,
        dneurons: &Tensor,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let (dgate, dup) = backend.activate_back(self.activation, gate, up.as_ref(), dneurons)?;
        self.readers_back(backend, x, &dgate, dup, gradients)
    }

    /// As [`Mlp::neurons_back`] in a frozen MLP, for many gradients that are all at the same `row` of `kept`.
    pub fn neurons_back_at(
        &self,
        backend: &dyn Backend,
        kept: &Preactivations,
        row: u32,
        dneurons: &Tensor,
    ) -> Result<Tensor> {
        let Preactivations { gate, up } = kept.select(backend, &[row])?;
        let (gate_slopes, up_slopes) =
            backend.activate_back(self.activation, &gate, up.as_ref(), &gate.ones_like()?)?;
        let dup = up_slopes.map(|slopes| backend.scale(dneurons, &slopes)).transpose()?;
        self.readers_back(backend, None, &backend.scale(dneurons, &gate_slopes)?, dup, &mut Gradients::default())
    }

    fn readers_back(
        &self,
        backend: &dyn Backend,
        x: Option<&Tensor>,
        dgate: &Tensor,
        dup: Option<Tensor>,
        gradients: &mut Gradients,
    ) -> Result<Tensor> {
        let readers: Vec<_> = self.readers().zip([dgate].into_iter().chain(&dup)).collect();
        Linear::backward_all(&readers, backend, x, gradients)
    }
}
