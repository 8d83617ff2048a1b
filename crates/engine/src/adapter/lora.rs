//! The matrices that a LoRA adapts. They are the family's own modules, as in PEFT, so a fused projection has one A.

use crate::Result;
use crate::block::Projection;
use crate::checkpoint::Architecture;
use crate::checkpoint::names::QkvNames;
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

/// A matrix of a block that a LoRA can adapt.
struct Adaptable {
    name: &'static str,
    inputs: usize,
    outputs: usize,
    parts: Vec<Part>,
}

/// The matrices of a block that a LoRA can adapt, in the order of the forward pass. Experts are left out.
fn adaptable(shape: &Architecture, block: usize) -> Vec<Adaptable> {
    let Architecture { names, width, head_dim, mlp, .. } = *shape;
    let queries = shape.query_width();
    let keys = shape.key_width();
    let whole = |name, projection, inputs, outputs| Adaptable {
        name,
        inputs,
        outputs,
        parts: vec![Part { projection, outputs: None }],
    };
    let fused = |name, third_of: &dyn Fn(usize) -> usize| {
        let outputs = queries + 2 * keys;
        let part = |(third, projection)| {
            let own = (0..outputs).filter(|&output| third_of(output) == third);
            Part { projection, outputs: Some(own.map(|output| output as u32).collect()) }
        };
        let parts = [Projection::Q, Projection::K, Projection::V].into_iter().enumerate().map(part).collect();
        Adaptable { name, inputs: width, outputs, parts }
    };
    let mut all = match names.qkv {
        QkvNames::Apart([q, k, v]) => vec![
            whole(q, Projection::Q, width, queries),
            whole(k, Projection::K, width, keys),
            whole(v, Projection::V, width, keys),
        ],
        QkvNames::Fused(name) => vec![fused(name, &|output| output / queries)],
        QkvNames::ByHead(name) => vec![fused(name, &|output| output / head_dim % 3)],
    };
    all.push(whole(names.o_proj, Projection::O, queries, width));
    if shape.mixtures[block].is_none() {
        all.push(whole(names.gate_proj, Projection::Gate, width, mlp.width));
        all.extend(mlp.is_gated.then(|| whole(names.up_proj, Projection::Up, width, mlp.width)));
        all.push(whole(names.down_proj, Projection::Down, mlp.width, width));
    }
    all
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
        let module = |Adaptable { name, inputs, outputs, .. }| {
            let path = format!("{prefix}{}.{block}.{name}", shape.names.blocks);
            Self { path, block, rank, inputs, outputs }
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
        let is_named = |own: &Adaptable| {
            let ending = format!("{}.{block}.{}", shape.names.blocks, own.name);
            path.strip_suffix(&ending).is_some_and(|prefix| shape.names.prefixes.contains(&prefix))
        };
        let found = adaptable(shape, *block).into_iter().find(is_named).ok_or_else(|| {
            input!("it adapts {path}, which is no projection of a {} block's attention or dense MLP", shape.family)
        })?;
        require!(
            [found.outputs, found.inputs] == [*outputs, *inputs],
            "it is for a {path} of {outputs} by {inputs}, but the model's is {} by {}",
            found.outputs,
            found.inputs
        );
        Ok(found.parts)
    }

    /// A key that sorts modules in the order of the forward pass, whatever the family.
    pub fn order(&self) -> (usize, Option<usize>) {
        const OF_ATTENTION: [&str; 8] =
            ["q_proj", "k_proj", "v_proj", "c_attn", "query_key_value", "o_proj", "attn.c_proj", "dense"];
        const OF_MLP: [&str; 7] =
            ["gate_proj", "c_fc", "dense_h_to_4h", "up_proj", "down_proj", "mlp.c_proj", "dense_4h_to_h"];
        (self.block, OF_ATTENTION.iter().chain(&OF_MLP).position(|ending| self.path.ends_with(ending)))
    }
}

/// What follows a module's path in the names of its two tensors.
pub(super) const A: &str = ".lora_A.weight";
pub(super) const B: &str = ".lora_B.weight";
