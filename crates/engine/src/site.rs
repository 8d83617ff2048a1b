//! The places in a model where activations can be read and edited.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use crate::checkpoint::{Architecture, Heads, Projection};
use crate::error::{input, require};
use crate::{Error, Result};

/// A kind of activation at a layer. In every family `Resid(l) + Attn(l) + Mlp(l)` is `Resid(l + 1)`, unless `Mid(l)` is
/// edited.
///
/// A block of a hybrid model may have the gated delta rule in attention's place. It has all of attention's sites, and its
/// attention weights are signed.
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
    /// The gate on the heads' outputs, before its sigmoid or SiLU. A block has one if it has the delta rule, and in
    /// Qwen's hybrid models every block has.
    Gate(usize),
    /// The delta rule's log α, one for each head: the logarithm of the share of its state that the head keeps.
    LogDecay(usize),
    /// The delta rule's β, one for each head: how strongly the token is written into the head's state.
    Beta(usize),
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
    /// The queries, before any convolution, norm or clip
    #[serde(rename = "raw_q")]
    RawQ,
    /// The keys, before any convolution, norm or clip
    #[serde(rename = "raw_k")]
    RawK,
    /// In a hybrid model, the gate on the heads' outputs
    Gate,
    /// In a hybrid model, the logarithm of the delta rule's decay
    #[serde(rename = "log_decay")]
    LogDecay,
    /// In a hybrid model, the delta rule's write strength
    Beta,
}

/// Each kind's hook name, in the order that a pass reaches them. All but the gate's and the delta rule's are
/// TransformerLens's.
const HOOKS: [(SiteKind, &str); 15] = [
    (SiteKind::Resid, "hook_resid_pre"),
    (SiteKind::RawQ, "attn.hook_q"),
    (SiteKind::RawK, "attn.hook_k"),
    (SiteKind::Gate, "attn.hook_gate"),
    (SiteKind::Q, "attn.hook_q_normed"),
    (SiteKind::K, "attn.hook_k_normed"),
    (SiteKind::V, "attn.hook_v"),
    (SiteKind::LogDecay, "attn.hook_log_decay"),
    (SiteKind::Beta, "attn.hook_beta"),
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
            Self::Gate => Site::Gate(layer),
            Self::LogDecay => Site::LogDecay(layer),
            Self::Beta => Site::Beta(layer),
        }
    }

    /// How many layers have this kind of site: N + 1 for the residual stream, and otherwise N.
    pub fn layers(self, architecture: &Architecture) -> usize {
        architecture.layers + usize::from(self == Self::Resid)
    }

    /// The width of one token's activation. In a hybrid model it is the greatest of any layer: see [`Site::width`].
    pub fn width(self, architecture: &Architecture) -> usize {
        (0..architecture.layers).map(|layer| self.at(layer).width(architecture)).max().unwrap_or(0)
    }

    /// How many units the site has. In a hybrid model it is the greatest number of any layer: see [`Site::units`].
    pub fn units(self, architecture: &Architecture) -> usize {
        (0..architecture.layers).map(|layer| self.at(layer).units(architecture)).max().unwrap_or(0)
    }

    #[doc(hidden)]
    pub fn has_heads(self) -> bool {
        !matches!(self, Self::Resid | Self::Attn | Self::Mid | Self::Neuron | Self::Mlp)
    }

    /// How many query heads share each of the site's key heads in softmax attention, if several do.
    #[doc(hidden)]
    pub fn queries_per_key(self, architecture: &Architecture) -> Option<usize> {
        let softmax = (0..architecture.layers).find(|&layer| architecture.delta_rule(layer).is_none())?;
        self.at(softmax).heads_per_unit(architecture)
    }

    /// The sites of this kind, by layer. The gate and the delta rule's sites are left out where a block lacks them.
    #[doc(hidden)]
    pub fn sites(self, architecture: &Architecture) -> Result<Vec<Site>> {
        let mut sites: Vec<Site> = (0..self.layers(architecture)).map(|layer| self.at(layer)).collect();
        if sites.iter().any(|site| !site.is_missing_from_mixer(architecture)) {
            sites.retain(|site| !site.is_missing_from_mixer(architecture));
        }
        sites.iter().try_for_each(|site| site.check(architecture)).map(|()| sites)
    }
}

impl Site {
    /// The width of one token's activation, or 0 if the layer is out of range. A pattern is this wide for each key.
    pub fn width(self, architecture: &Architecture) -> usize {
        let of_heads = |width: fn(Heads) -> usize| self.heads(architecture).map_or(0, width);
        match self.kind() {
            SiteKind::Resid | SiteKind::Attn | SiteKind::Mid | SiteKind::Mlp => architecture.width,
            SiteKind::RawQ | SiteKind::Q => of_heads(Heads::query_width),
            SiteKind::RawK | SiteKind::K => of_heads(Heads::key_width),
            SiteKind::V => of_heads(Heads::value_width),
            SiteKind::Head | SiteKind::Gate => of_heads(Heads::output_width),
            SiteKind::Pattern | SiteKind::LogDecay | SiteKind::Beta => of_heads(|heads| heads.count),
            SiteKind::Neuron => architecture.mlp.width,
        }
    }

    /// How many *units* (heads, key heads or neurons) lie side by side in the site. Any other site is one unit.
    pub fn units(self, architecture: &Architecture) -> usize {
        let of_heads = |count: fn(Heads) -> usize| self.heads(architecture).map_or(0, count);
        match self.kind() {
            SiteKind::Resid | SiteKind::Attn | SiteKind::Mid | SiteKind::Mlp => 1,
            SiteKind::RawQ | SiteKind::Q => of_heads(|heads| heads.queries),
            SiteKind::RawK | SiteKind::K => of_heads(|heads| heads.keys),
            SiteKind::V => of_heads(|heads| heads.values),
            SiteKind::Neuron => architecture.mlp.width,
            _ => of_heads(|heads| heads.count),
        }
    }

    /// The heads of the site's block. `None` if there is no such block, or its mixer lacks this site.
    fn heads(self, architecture: &Architecture) -> Option<Heads> {
        let exists = self.layer() < architecture.layers && !self.is_missing_from_mixer(architecture);
        exists.then(|| architecture.heads_of(architecture.mixer(self.layer())))
    }

    /// Whether the site is one that only some mixers have, and this block's has not.
    #[doc(hidden)]
    pub fn is_missing_from_mixer(self, architecture: &Architecture) -> bool {
        let is_delta = architecture.delta_rule(self.layer()).is_some();
        let is_gated =
            || architecture.names.qkv.iter().any(|fused| fused.projections.contains(&Projection::OutputGate));
        match self {
            Self::Gate(_) => !is_delta && !is_gated(),
            Self::LogDecay(_) | Self::Beta(_) => !is_delta,
            _ => false,
        }
    }

    /// How many heads share each of the site's units, if several do. Such a unit is called a *key head*.
    #[doc(hidden)]
    pub fn heads_per_unit(self, architecture: &Architecture) -> Option<usize> {
        let heads = self.heads(architecture).filter(|_| self.kind().has_heads())?;
        Some(heads.count / self.units(architecture)).filter(|&sharing| sharing > 1)
    }

    #[doc(hidden)]
    pub fn check_unit(self, unit: usize, architecture: &Architecture) -> Result<()> {
        let count = self.units(architecture);
        let noun = match self {
            _ if self.heads_per_unit(architecture).is_some() => "key head",
            Self::Neuron(_) => "neuron",
            _ if self.kind().has_heads() => "head",
            _ => "unit",
        };
        require!(unit < count, "{noun} {unit} is out of range: block {} has 0 to {}", self.layer(), count - 1);
        Ok(())
    }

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
            Self::Gate(layer) => (SiteKind::Gate, layer),
            Self::LogDecay(layer) => (SiteKind::LogDecay, layer),
            Self::Beta(layer) => (SiteKind::Beta, layer),
        }
    }

    pub(super) fn stage(self, architecture: &Architecture) -> Stage {
        match self.kind() {
            SiteKind::Resid => Stage::Entrance,
            // The delta rule's convolution carries a raw query to the next few positions.
            SiteKind::RawQ if architecture.delta_rule(self.layer()).is_some() => Stage::Keys,
            SiteKind::RawK | SiteKind::K | SiteKind::V | SiteKind::LogDecay | SiteKind::Beta => Stage::Keys,
            SiteKind::RawQ | SiteKind::Q | SiteKind::Gate | SiteKind::Pattern => Stage::Query,
            SiteKind::Head | SiteKind::Attn | SiteKind::Mid | SiteKind::Neuron | SiteKind::Mlp => Stage::Output,
        }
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
            !self.is_missing_from_mixer(architecture),
            "block {layer} of this {family} model has no `{kind}` site, which belongs to {}",
            if kind == SiteKind::Gate { "the delta rule and to Qwen3.5's attention" } else { "the delta rule" }
        );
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
        f.write_str(&format!("{self:?}").to_lowercase().replace("raw", "raw_").replace("log", "log_"))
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
