//! `circuit.json`: every edge's score, and whether it is in the circuit, in the form that the MIB benchmark reads.

use std::collections::HashSet;

use serde_json::json;

use crate::checkpoint::Architecture;
use crate::engine::SiteKind;
use crate::engine::edges::Graph;
use crate::error::{Message, message, set_to};

pub(super) const FILE: &str = "circuit.json";

pub(super) fn adapter_note() -> Message {
    message!(
        "The MIB benchmark cannot read this circuit.json: the adapter is a node of the graph, \
    and MIB's graphs have only the input, heads, MLPs and logits. An adapter of {} adds no node.",
        set_to("kind", "lora")
    )
}

pub(super) fn hybrid_note() -> Message {
    message!(
        "This circuit.json is in the MIB benchmark's form, but MIB's code has no blocks with the delta rule. Its `n_heads` is \
         the most that any block has."
    )
}

/// The file's bytes. `circuit` is sorted. The text is written edge by edge, since a large model has millions.
pub(super) fn file(shape: &Architecture, graph: &Graph, scores: &[f64], circuit: &[usize]) -> Vec<u8> {
    let cfg = json!({
        "n_layers": shape.layers, "n_heads": SiteKind::Head.units(shape), "parallel_attn_mlp": shape.parallel_residual, "d_model": shape.width,
    });
    let used: HashSet<_> = circuit.iter().map(|&edge| graph.ends(edge).0).collect();
    let sources = graph.sources.iter().map(|source| (source.to_string(), used.contains(source)));
    let nodes = sources.chain([("logits".to_owned(), !circuit.is_empty())]);
    let nodes: serde_json::Map<_, _> = nodes.map(|(name, in_graph)| (name, json!({ "in_graph": in_graph }))).collect();

    let mut text = format!(r#"{{"cfg":{cfg},"nodes":{},"edges":{{"#, json!(nodes));
    for (edge, &score) in scores.iter().enumerate() {
        let (source, destination) = graph.ends(edge);
        let in_graph = circuit.binary_search(&edge).is_ok();
        let comma = if edge == 0 { "" } else { "," };
        text += &format!(r#"{comma}"{source}->{destination}":{{"score":{:e},"in_graph":{in_graph}}}"#, score as f32);
    }
    (text + "}}\n").into_bytes()
}
