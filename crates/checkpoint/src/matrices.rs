//! The matrices of a block as a checkpoint stores them, and which of the decoder's projections each one holds.

use super::names::{Fused, experts};
use super::{Architecture, Mixer};

/// One of the linear maps that a block applies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Projection {
    Q,
    K,
    V,
    /// The gate on the heads' outputs.
    OutputGate,
    /// The delta rule's write strength, before its sigmoid.
    Beta,
    /// The delta rule's decay, before its softplus.
    Decay,
    O,
    /// The MLP's projection that is activated. In a block with experts, the MLP is the shared expert.
    Gate,
    Up,
    Down,
    /// The gate on the shared expert's output.
    SharedGate,
}

/// One linear module of a block in transformers. It may hold several projections.
#[derive(Debug, Clone)]
pub struct StoredMatrix {
    /// The module's name within its block.
    pub name: &'static str,
    pub inputs: usize,
    pub has_bias: bool,
    /// The projections in their stored order, each with its number of outputs.
    pub projections: Vec<(Projection, usize)>,
    /// The outputs come in this many groups, and each group has an equal part of every projection.
    pub groups: usize,
}

impl StoredMatrix {
    fn whole(name: &'static str, projection: Projection, inputs: usize, outputs: usize, has_bias: bool) -> Self {
        Self { name, inputs, has_bias, projections: vec![(projection, outputs)], groups: 1 }
    }

    pub fn outputs(&self) -> usize {
        self.projections.iter().map(|(_, outputs)| outputs).sum()
    }

    /// The matrix's outputs that belong to one of its projections, in rising order.
    pub fn outputs_of(&self, projection: Projection) -> Vec<usize> {
        let group = self.projections.iter().flat_map(|&(own, outputs)| std::iter::repeat_n(own, outputs / self.groups));
        let owners = group.cycle().take(self.outputs());
        owners.enumerate().filter_map(|(output, owner)| (owner == projection).then_some(output)).collect()
    }
}

#[doc(hidden)]
impl Architecture {
    /// The matrices of a stored block's mixer, in the order of the forward pass.
    pub fn mixer_matrices(&self, block: usize) -> Vec<StoredMatrix> {
        let mixer = &self.mixers[block];
        let heads = self.heads_of(mixer);
        let (inputs, o_proj, input_bias, output_bias) = match mixer {
            Mixer::Softmax(_) => (self.names.qkv, self.names.o_proj, self.qkv_bias, self.output_bias),
            Mixer::Delta(_) => (self.names.delta.inputs, self.names.delta.o_proj, false, false),
        };
        let outputs = |projection: Projection| match projection {
            Projection::Q => heads.query_width(),
            Projection::K => heads.key_width(),
            Projection::V => heads.value_width(),
            Projection::Beta | Projection::Decay => heads.count,
            _ => heads.output_width(),
        };
        let matrix = |&Fused { name, projections, is_by_head }: &Fused| StoredMatrix {
            name,
            inputs: self.width,
            has_bias: input_bias,
            projections: projections.iter().map(|&projection| (projection, outputs(projection))).collect(),
            groups: if is_by_head { heads.queries } else { 1 },
        };
        let output = StoredMatrix::whole(o_proj, Projection::O, heads.output_width(), self.width, output_bias);
        inputs.iter().map(matrix).chain([output]).collect()
    }

    /// The matrices of the MLP that every token goes through: a stored block's dense one, or its shared expert if any.
    pub fn mlp_matrices(&self, block: usize) -> Vec<StoredMatrix> {
        let Self { names, width, mlp, .. } = *self;
        let ([gate, up, down], neurons) = match self.mixtures[block].map(|mixture| mixture.shared) {
            None => ([names.gate_proj, names.up_proj, names.down_proj], mlp.width),
            Some(Some(neurons)) => (experts::SHARED, neurons),
            Some(None) => return Vec::new(),
        };
        let mut all = vec![StoredMatrix::whole(gate, Projection::Gate, width, neurons, mlp.has_bias)];
        if mlp.is_gated {
            all.push(StoredMatrix::whole(up, Projection::Up, width, neurons, mlp.has_bias));
        }
        all.push(StoredMatrix::whole(down, Projection::Down, neurons, width, mlp.has_bias));
        if self.mixtures[block].is_some() {
            all.push(StoredMatrix::whole(experts::SHARED_GATE, Projection::SharedGate, width, 1, false));
        }
        all
    }
}
