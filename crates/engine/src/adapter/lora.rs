//! The matrices that a LoRA adapts. They are the family's own modules, as in PEFT, so a fused projection has one A.

use crate::Result;
use crate::checkpoint::{Architecture, Projection, StoredMatrix};
use crate::error::{input, require};

/// One adapted matrix.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Module {
    /// The module's name in transformers, such as `model.layers.3.self_attn.q_proj`.
    pub path: String,
    pub block: usize,
    pub rank: usize,
    pub inputs: usize,
    pub outputs: usize,
}

/// A projection of the decoder, as all or part of a module.
#[derive(Clone)]
pub(super) struct Part {
    pub projection: Projection,
    /// The module's outputs that belong to this projection. `None` if all of them do.
    pub outputs: Option<Vec<u32>>,
}

/// The matrices of a block that a LoRA can adapt, in the order of the forward pass. Routed experts are left out.
fn adaptable(shape: &Architecture, block: usize) -> Vec<StoredMatrix> {
    [shape.mixer_matrices(block), shape.mlp_matrices(block)].concat()
}

impl Module {
    /// A module for every adaptable matrix of the block at `layer`.
    pub fn all_at(shape: &Architecture, layer: usize, rank: usize) -> Result<Vec<Self>> {
        let layers = shape.layers - shape.reentered().len();
        require!(
            layer < layers,
            "a lora adapts a block, and there is none at layer {layer}: the last is {}",
            layers - 1
        );
        let block = shape.schedule[shape.first_layer_of(layer)];
        // transformers holds this family's decoder beside a vision tower.
        let prefix = if shape.family == "gemma3" { "model.language_model." } else { shape.names.prefixes[0] };
        let module = |stored: StoredMatrix| {
            let path = format!("{prefix}{}.{block}.{}", shape.names.blocks, stored.name);
            Self { path, block, rank, inputs: stored.inputs, outputs: stored.outputs() }
        };
        Ok(adaptable(shape, block).into_iter().map(module).collect())
    }

    /// The names and shapes of A and B.
    pub fn shapes(&self) -> [(String, Vec<usize>); 2] {
        let Self { path, rank, inputs, outputs, .. } = self;
        [(format!("{path}{A}"), vec![*rank, *inputs]), (format!("{path}{B}"), vec![*outputs, *rank])]
    }

    /// The projections that this module's matrix holds. Fails if the model has no such matrix.
    pub fn parts(&self, shape: &Architecture) -> Result<Vec<Part>> {
        let Self { path, block, inputs, outputs, .. } = self;
        let blocks = shape.stored_blocks();
        require!(*block < blocks, "it adapts {path}, but the model has only blocks 0 to {}", blocks - 1);
        let is_named = |own: &StoredMatrix| {
            let ending = format!("{}.{block}.{}", shape.names.blocks, own.name);
            path.strip_suffix(&ending).is_some_and(|prefix| shape.names.prefixes.contains(&prefix))
        };
        let found = adaptable(shape, *block).into_iter().find(is_named).ok_or_else(|| {
            input!(
                "it adapts {path}, which is no projection of a {} block's attention, dense MLP or shared expert",
                shape.family
            )
        })?;
        require!(
            [found.outputs(), found.inputs] == [*outputs, *inputs],
            "it is for a {path} of {outputs} by {inputs}, but the model's is {} by {}",
            found.outputs(),
            found.inputs
        );
        let part = |&(projection, _): &(Projection, usize)| {
            let outputs = || found.outputs_of(projection).into_iter().map(|output| output as u32).collect();
            Part { projection, outputs: (found.projections.len() > 1).then(outputs) }
        };
        Ok(found.projections.iter().map(part).collect())
    }

    /// A key that sorts modules in the order of the forward pass, whatever the family.
    pub fn order(&self) -> (usize, Option<usize>) {
        const ENDINGS: &str = "q_proj k_proj v_proj c_attn query_key_value in_proj_qkv in_proj_qkvz \
            in_proj_z g_proj in_proj_b b_proj in_proj_ba in_proj_a a_proj o_proj out_proj attn.c_proj dense \
            gate_proj c_fc dense_h_to_4h up_proj down_proj mlp.c_proj dense_4h_to_h shared_expert_gate";
        (self.block, ENDINGS.split(' ').position(|ending| self.path.ends_with(ending)))
    }
}

/// What follows a module's path in the names of its two tensors.
pub(super) const A: &str = ".lora_A.weight";
pub(super) const B: &str = ".lora_B.weight";
