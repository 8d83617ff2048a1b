//! The places in a model where activations can be read and edited.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use crate::checkpoint::Architecture;
use crate::error::{input, require};
use crate::{Error, Result};

/// A kind of activation at a layer. In every family `Resid(l) + Attn(l) + Mlp(l)` is `Resid(l + 1)`, unless `Mid(l)` is
/// edited.
///
/// A site prints under its TransformerLens name, and parses from that or from the form `resid.3`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Site {
    /// The residual stream entering this block. Layer N is the stream leaving the last block, before the final norm.
    Resid(usize),
    /// The heads' outputs side by side: the input of this block's output projection.
    Head(usize),
    /// What this block's attention adds to the residual stream, after its post-norm if it has one.
    Attn(usize),
    /// What this block's MLP adds to the residual stream, after its post-norm if it has one.
    Mlp(usize),
    /// The heads' queries side by side, after any norm or clip and before rotation.
    Q(usize),
    /// The keys side by side, after any norm or clip and before rotation: one for each key-value head.
    K(usize),
    /// The values side by side, one for each key-value head.
    V(usize),
    /// Each head's attention weights from a position, side by side, after any cut. A read has a weight for each
    /// position of its run, and an edit for each up to the last that it edits. Weights on later positions are 0.
    Pattern(usize),
    /// The residual stream between this block's attention and its MLP. A parallel block has none.
    Mid(usize),
    /// The input of this block's down projection. A block with experts has none.
    Neuron(usize),
    /// The queries as their projection gives them, before any norm or clip. TransformerLens's `hook_q` is this.
    RawQ(usize),
    /// The keys as their projection gives them. TransformerLens's `hook_k` is this.
    RawK(usize),
}

/// A [`Site`] without its layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SiteKind {
    /// The residual stream entering a block
    Resid,
    /// What a block's attention adds to the stream
    Attn,
    /// What a block's MLP adds to the stream
    Mlp,
    /// The heads' outputs, before the output projection
    #[serde(alias = "z")]
    Head,
    /// The heads' queries, before rotation
    Q,
    /// The keys, before rotation
    K,
    /// The values
    V,
    /// The heads' attention weights
    Pattern,
    /// The residual stream between attention and the MLP
    Mid,
    /// The MLP's neurons, before the down projection
    Neuron,
    /// The queries, before any norm or clip
    #[serde(rename = "raw_q")]
    RawQ,
    /// The keys, before any norm or clip
    #[serde(rename = "raw_k")]
    RawK,
}

/// TransformerLens's name for each kind, in the order that a pass reaches them.
const HOOKS: [(SiteKind, &str); 12] = [
    (SiteKind::Resid, "hook_resid_pre"),
    (SiteKind::RawQ, "attn.hook_q"),
    (SiteKind::RawK, "attn.hook_k"),
    (SiteKind::Q, "attn.hook_q_normed"),
    (SiteKind::K, "attn.hook_k_normed"),
    (SiteKind::V, "attn.hook_v"),
    (SiteKind::Pattern, "attn.hook_pattern"),
    (SiteKind::Head, "attn.hook_z"),
    (SiteKind::Attn, "hook_attn_out"),
    (SiteKind::Mid, "hook_resid_mid"),
    (SiteKind::Neuron, "mlp.hook_post"),
    (SiteKind::Mlp, "hook_mlp_out"),
];

/// Where in a block a site lies. This is all that the planner knows of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Before the block. Later positions see an edit at this stage or at `Keys` in this same block.
    Entrance,
    /// On the way to the block's keys and values.
    Keys,
    /// On a query's way to its head's output. Later positions see an edit at this stage or at `Output` from the next
    /// block on.
    Query,
    /// From the heads' outputs on.
    Output,
}

impl SiteKind {
    pub(super) fn stage(self) -> Stage {
        match self {
            Self::Resid => Stage::Entrance,
            Self::RawK | Self::K | Self::V => Stage::Keys,
            Self::RawQ | Self::Q | Self::Pattern => Stage::Query,
            Self::Head | Self::Attn | Self::Mid | Self::Neuron | Self::Mlp => Stage::Output,
        }
    }

    /// This kind of site at a layer.
    pub fn at(self, layer: usize) -> Site {
        match self {
            Self::Resid => Site::Resid(layer),
            Self::Head => Site::Head(layer),
            Self::Attn => Site::Attn(layer),
            Self::Mlp => Site::Mlp(layer),
            Self::Q => Site::Q(layer),
            Self::K => Site::K(layer),
            Self::V => Site::V(layer),
            Self::Pattern => Site::Pattern(layer),
            Self::Mid => Site::Mid(layer),
            Self::Neuron => Site::Neuron(layer),
            Self::RawQ => Site::RawQ(layer),
            Self::RawK => Site::RawK(layer),
        }
    }

    /// How many layers have this kind of site: N + 1 for the residual stream, and otherwise N.
    pub fn layers(self, architecture: &Architecture) -> usize {
        architecture.layers + usize::from(self == Self::Resid)
    }

    /// The width of one token's activation. A pattern is this wide for each key.
    pub fn width(self, architecture: &Architecture) -> usize {
        match self {
            Self::Resid | Self::Attn | Self::Mid | Self::Mlp => architecture.width,
            Self::RawQ | Self::Q | Self::Head => architecture.query_width(),
            Self::RawK | Self::K | Self::V => architecture.key_width(),
            Self::Pattern => architecture.heads,
            Self::Neuron => architecture.mlp.width,
        }
    }

    /// How many *units* (heads, key heads or neurons) lie side by side in the site. Any other site is one unit.
    pub fn units(self, architecture: &Architecture) -> usize {
        match self {
            Self::Resid | Self::Attn | Self::Mid | Self::Mlp => 1,
            Self::RawQ | Self::Q | Self::Pattern | Self::Head => architecture.heads,
            Self::RawK | Self::K | Self::V => architecture.kv_heads,
            Self::Neuron => architecture.mlp.width,
        }
    }

    #[doc(hidden)]
    pub fn has_heads(self) -> bool {
        matches!(self, Self::RawQ | Self::RawK | Self::Q | Self::K | Self::V | Self::Pattern | Self::Head)
    }

    /// How many query heads share each of the site's key-value heads, if several do.
    #[doc(hidden)]
    pub fn queries_per_key(self, architecture: &Architecture) -> Option<usize> {
        let sharing = architecture.heads / architecture.kv_heads;
        (matches!(self, Self::RawK | Self::K | Self::V) && sharing > 1).then_some(sharing)
    }

    #[doc(hidden)]
    pub fn check_unit(self, unit: usize, architecture: &Architecture) -> Result<()> {
        let count = self.units(architecture);
        let noun = match self {
            _ if self.queries_per_key(architecture).is_some() => "key head",
            Self::Neuron => "neuron",
            _ if self.has_heads() => "head",
            _ => "unit",
        };
        require!(unit < count, "{noun} {unit} is out of range: a block has 0 to {}", count - 1);
        Ok(())
    }
}

impl Site {
    /// The site's kind.
    pub fn kind(self) -> SiteKind {
        self.parts().0
    }

    /// The site's layer.
    pub fn layer(self) -> usize {
        self.parts().1
    }

    fn parts(self) -> (SiteKind, usize) {
        match self {
            Self::Resid(layer) => (SiteKind::Resid, layer),
            Self::Q(layer) => (SiteKind::Q, layer),
            Self::K(layer) => (SiteKind::K, layer),
            Self::V(layer) => (SiteKind::V, layer),
            Self::Pattern(layer) => (SiteKind::Pattern, layer),
            Self::Head(layer) => (SiteKind::Head, layer),
            Self::Attn(layer) => (SiteKind::Attn, layer),
            Self::Mid(layer) => (SiteKind::Mid, layer),
            Self::Neuron(layer) => (SiteKind::Neuron, layer),
            Self::Mlp(layer) => (SiteKind::Mlp, layer),
            Self::RawQ(layer) => (SiteKind::RawQ, layer),
            Self::RawK(layer) => (SiteKind::RawK, layer),
        }
    }

    pub(super) fn stage(self) -> Stage {
        self.kind().stage()
    }

    /// A key that sorts sites in the order of the forward pass.
    pub(super) fn order(self) -> impl Ord {
        (self.layer(), HOOKS.iter().position(|(kind, _)| *kind == self.kind()))
    }

    /// This site, with `RawQ` or `RawK` turned into `Q` or `K` if the model has no norm or clip between the two.
    #[doc(hidden)]
    pub fn merged(self, architecture: &Architecture) -> Self {
        match self {
            _ if architecture.qk_norm.is_some() || architecture.clip_qkv.is_some() => self,
            Self::RawQ(layer) => Self::Q(layer),
            Self::RawK(layer) => Self::K(layer),
            _ => self,
        }
    }

    /// Whether the site comes after a clip of the queries, keys and values. TransformerLens has no hook there.
    fn is_clipped(self, architecture: &Architecture) -> bool {
        matches!(self, Self::Q(_) | Self::K(_) | Self::V(_)) && architecture.clip_qkv.is_some()
    }

    /// The name that TransformerLens gives this activation in a model.
    #[doc(hidden)]
    pub fn name_in(self, architecture: &Architecture) -> String {
        let name = self.to_string();
        let unnormed = name.trim_end_matches("_normed");
        match self {
            // TransformerLens has no block N, and calls the stream there the last block's output.
            Self::Resid(layer) if layer == architecture.layers => format!("blocks.{}.hook_resid_post", layer - 1),
            _ if self.is_clipped(architecture) => format!("{unnormed}_clipped"),
            _ if architecture.qk_norm.is_none() => unnormed.into(),
            _ => name,
        }
    }

    /// Parses a name, and refuses one of TransformerLens's that means an activation for which this model has no site.
    #[doc(hidden)]
    pub fn named(name: &str, architecture: &Architecture) -> Result<Self> {
        let site: Self = name.parse()?;
        require!(
            !(name.contains("hook_") && site.is_clipped(architecture)),
            "in this model, TransformerLens's {name} comes before a clip, where there is no site; {}.{} is after it",
            site.kind(),
            site.layer()
        );
        Ok(site)
    }

    #[doc(hidden)]
    pub fn check(self, architecture: &Architecture) -> Result<()> {
        let kind = self.kind();
        let layer = self.layer();
        let count = kind.layers(architecture);
        require!(
            layer < count,
            "layer {layer} is out of range: this model has the site `{kind}` at layers 0 to {}",
            count - 1
        );
        let family = &architecture.family;
        require!(
            kind != SiteKind::Mid || !architecture.parallel_residual,
            "this {family} model has no `mid` site: its attention and its MLP both read `resid`"
        );
        require!(
            kind != SiteKind::Neuron || architecture.mixtures[architecture.schedule[layer]].is_none(),
            "block {layer} of this {family} model has no `neuron` site, since each token goes through other experts; use `mlp`"
        );
        Ok(())
    }
}

impl fmt::Display for SiteKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase().replace("raw", "raw_"))
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hook = HOOKS.iter().find(|(kind, _)| *kind == self.kind()).map_or("", |(_, hook)| hook);
        write!(f, "blocks.{}.{hook}", self.layer())
    }
}

impl FromStr for Site {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (hook, layer) = match text.strip_prefix("blocks.") {
                Some(rest) => rest.split_once('.').map(|(layer, hook)| (hook, layer))?,
                None => text.split_once('.')?,
            };
            let layer = usize::from(layer.parse::<u16>().ok()?);
            if hook == "hook_resid_post" {
                return Some(Self::Resid(layer + 1));
            }
            let (kind, _) = HOOKS.iter().find(|(kind, own)| *own == hook || kind.to_string() == hook)?;
            Some(kind.at(layer))
        };
        parse().ok_or_else(|| input!("{text:?} is not a site, such as resid.3, mlp.3 or blocks.3.hook_resid_pre"))
    }
}
