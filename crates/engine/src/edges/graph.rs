//! Sources, destinations and the edges between them. Edges are numbered destination by destination.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use crate::checkpoint::{Architecture, Projection};
use crate::error::require;
use crate::{Result, SiteKind};

/// A component that writes to the residual stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    /// The token embeddings.
    Input,
    /// What a stream or a vector adapter adds.
    Adapter(Use),
    Head {
        block: usize,
        head: usize,
    },
    Mlp {
        block: usize,
    },
}

/// One of the times that an adapter acts. Only in a loop is there more than one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Use {
    First,
    Again { layer: usize },
}

/// An input that reads the residual stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Destination {
    Adapter(Use),
    Head { block: usize, head: usize, input: Input },
    Mlp { block: usize },
    Logits,
}

/// One of an attention head's three inputs: query, key or value.
///
/// A hybrid model's heads read the stream in more ways. The output gate belongs to the query's input, and the delta
/// rule's decay and β to the key's. So a head's three inputs are all that it reads.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, VariantArray, EnumMessage,
)]
#[serde(rename_all = "lowercase")]
pub enum Input {
    Q,
    K,
    V,
}

/// The graph of a model. Both lists are in the order of the forward pass, so a prefix of `sources` feeds a destination.
pub struct Graph {
    pub sources: Vec<Source>,
    pub destinations: Vec<Destination>,
    /// The layers at which an adapter edits the residual stream.
    adapted: Vec<usize>,
    /// For each destination, the numbers of its edges: one for each of the sources that feed it, in order.
    edges: Vec<Range<usize>>,
}

impl Input {
    pub const ALL: [Self; 3] = [Self::Q, Self::K, Self::V];

    pub fn site(self) -> SiteKind {
        match self {
            Self::Q => SiteKind::Q,
            Self::K => SiteKind::K,
            Self::V => SiteKind::V,
        }
    }

    /// The sites besides [`Input::site`] that are computed from this input, in a block that has them.
    pub fn further_sites(self) -> &'static [SiteKind] {
        match self {
            Self::Q => &[SiteKind::Gate],
            Self::K => &[SiteKind::LogDecay, SiteKind::Beta],
            Self::V => &[],
        }
    }

    /// The input that one of a mixer's projections reads.
    pub(super) fn of(projection: Projection) -> Self {
        match projection {
            Projection::Q | Projection::OutputGate => Self::Q,
            Projection::K | Projection::Decay | Projection::Beta => Self::K,
            _ => Self::V,
        }
    }
}

impl Destination {
    /// The component that this destination is an input of. `None` for the logits.
    pub fn node(self) -> Option<Source> {
        match self {
            Self::Adapter(which) => Some(Source::Adapter(which)),
            Self::Head { block, head, .. } => Some(Source::Head { block, head }),
            Self::Mlp { block } => Some(Source::Mlp { block }),
            Self::Logits => None,
        }
    }
}

impl Graph {
    /// Builds the graph. Refuses a model whose residual stream is not the sum of its sources' writes and of constants.
    pub fn new(shape: &Architecture, adapted: Vec<usize>) -> Result<Self> {
        let family = &shape.family;
        let way_out = "`paths` and `patch` are exact there";
        require!(
            !(0..shape.layers).any(|layer| shape.ends_a_pass(layer)),
            "this {family} model has no exact graph of edges, since it normalises the whole stream between its passes; {way_out}"
        );
        require!(
            !(shape.post_norm && shape.output_bias),
            "this {family} model has no exact graph of edges, since its post-norm rescales attention's bias, which is no \
             head's write; {way_out}"
        );
        let mut graph = Self { sources: vec![Source::Input], destinations: Vec::new(), adapted, edges: Vec::new() };
        for block in 0..=shape.layers {
            if let Some(which) = graph.adapter_at(block) {
                graph.add_destination(Destination::Adapter(which), graph.sources.len());
                graph.sources.push(Source::Adapter(which));
            }
            if block < shape.layers {
                graph.add_block(block, shape);
            }
        }
        graph.add_destination(Destination::Logits, graph.sources.len());
        Ok(graph)
    }

    pub(super) fn adapter_at(&self, layer: usize) -> Option<Use> {
        let place = self.adapted.iter().position(|&own| own == layer)?;
        Some(if place == 0 { Use::First } else { Use::Again { layer } })
    }

    fn add_block(&mut self, block: usize, shape: &Architecture) {
        let before = self.sources.len();
        let heads = 0..shape.heads_at(block);
        for input in Input::ALL {
            heads.clone().for_each(|head| self.add_destination(Destination::Head { block, head, input }, before));
        }
        self.sources.extend(heads.map(|head| Source::Head { block, head }));
        self.add_destination(
            Destination::Mlp { block },
            if shape.parallel_residual { before } else { self.sources.len() },
        );
        self.sources.push(Source::Mlp { block });
    }

    fn add_destination(&mut self, destination: Destination, feeding: usize) {
        self.edges.push(self.edge_count()..self.edge_count() + feeding);
        self.destinations.push(destination);
    }

    pub fn edge_count(&self) -> usize {
        self.edges.last().map_or(0, |edges| edges.end)
    }

    /// The numbers of the edges into a destination. The i-th of them comes from the graph's i-th source.
    pub(super) fn edges_into(&self, destination: Destination) -> Range<usize> {
        let place = self.destinations.iter().position(|&own| own == destination);
        place.map_or(0..0, |place| self.edges[place].clone())
    }

    pub fn ends(&self, edge: usize) -> (Source, Destination) {
        let place = self.edges.partition_point(|edges| edges.end <= edge);
        (self.sources[edge - self.edges[place].start], self.destinations[place])
    }

    /// The members of `edges` that lie on a path of such edges from the input to the logits, in rising order.
    pub fn pruned(&self, edges: &[usize]) -> Vec<usize> {
        let mut edges = edges.to_vec();
        edges.sort_unstable();

        let mut is_fed = HashSet::from([Some(Source::Input)]);
        edges.retain(|&edge| {
            let (source, destination) = self.ends(edge);
            let stays = is_fed.contains(&Some(source));
            is_fed.extend(stays.then_some(destination.node()));
            stays
        });

        let mut is_read = HashSet::from([None]);
        edges.reverse();
        edges.retain(|&edge| {
            let (source, destination) = self.ends(edge);
            let stays = is_read.contains(&destination.node());
            is_read.extend(stays.then_some(Some(source)));
            stays
        });
        edges.reverse();
        edges
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input => f.write_str("input"),
            Self::Adapter(Use::First) => f.write_str("adapter"),
            Self::Adapter(Use::Again { layer }) => write!(f, "adapter{layer}"),
            Self::Head { block, head } => write!(f, "a{block}.h{head}"),
            Self::Mlp { block } => write!(f, "m{block}"),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.node()) {
            (Self::Head { input, .. }, Some(node)) => write!(f, "{node}<{}>", input.site()),
            (_, Some(node)) => node.fmt(f),
            (_, None) => f.write_str("logits"),
        }
    }
}

impl FromStr for Source {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mlp = || Some(Self::Mlp { block: text.strip_prefix('m')?.parse::<u16>().ok()?.into() });
        let head = || {
            let (block, head) = text.strip_prefix('a')?.split_once(".h")?;
            Some(Self::Head { block: block.parse::<u16>().ok()?.into(), head: head.parse().ok()? })
        };
        let again =
            || Some(Self::Adapter(Use::Again { layer: text.strip_prefix("adapter")?.parse::<u16>().ok()?.into() }));
        match text {
            "input" => Ok(Self::Input),
            "adapter" => Ok(Self::Adapter(Use::First)),
            _ => mlp().or_else(head).or_else(again).ok_or(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::random::Random;

    fn graph(config: serde_json::Value, adapter_layer: Option<usize>) -> Graph {
        Graph::new(&Architecture::from_config(&config).unwrap(), adapter_layer.into_iter().collect()).unwrap()
    }

    #[test]
    fn three_real_shapes_have_their_known_numbers_of_edges() {
        let pythia =
            json!({"model_type": "gpt_neox", "num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 768});
        let smol = json!({
            "model_type": "llama", "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576,
        });
        let counts = [json!({"model_type": "gpt2"}), pythia, smol].map(|config| graph(config, None).edge_count());
        assert_eq!(counts, [32_491, 32_347, 123_211]);
    }

    #[test]
    fn pruning_equals_dropping_loose_ends_until_none_is_left() {
        let mut random = Random::new(0, "pruning", &[]);
        let mut survivors = 0;
        for case in 0..200 {
            let graph =
                graph(json!({"model_type": "gpt2", "n_layer": 3, "n_head": 2}), (case % 2 == 0).then_some(case % 4));
            let mut edges: Vec<usize> = (0..graph.edge_count()).filter(|_| random.below(8) == 0).collect();
            let found = graph.pruned(&edges);
            for _ in 0..20 {
                let ends: Vec<_> = edges.iter().map(|&edge| graph.ends(edge)).collect();
                let is_fed = |source| source == Source::Input || ends.iter().any(|(_, to)| to.node() == Some(source));
                let is_read = |node: Option<Source>| node.is_none() || ends.iter().any(|(from, _)| Some(*from) == node);
                edges.retain(|&edge| is_fed(graph.ends(edge).0) && is_read(graph.ends(edge).1.node()));
            }
            assert_eq!(found, edges);
            survivors += found.len();
        }
        assert!(survivors > 200);
    }
}
