//! The places in a model where activations can be read and edited.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Architecture;
use crate::error::{input, require};
use crate::{Error, Result};

/// A kind of activation at a layer. In every family `Resid(l) + Attn(l) + Mlp(l)` is `Resid(l + 1)`.
///
/// A site prints under its TransformerLens name, and parses from that or from the form `resid.3`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Site {
    /// The stream entering this block. Layer N is the stream leaving the last block, before the final norm.
    Resid(usize),
    /// The heads' outputs side by side: the input of this block's output projection.
    Head(usize),
    /// What this block's attention adds to the stream, after its post-norm if it has one.
    Attn(usize),
    /// What this block's MLP adds to the stream, after its post-norm if it has one.
    Mlp(usize),
}

/// A [`Site`] without its layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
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
    Head,
}

/// Where in a block a site lies. This is all that the planner knows of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// On the way to the block's keys and values. Every row that enters the block has the site, and later positions see
    /// an edit of it in this same block.
    Keys,
    /// On the query's way. Only the rows that pass through the block have the site, and later positions see an edit of
    /// it from the next block on.
    Query,
}

impl SiteKind {
    pub(super) fn stage(self) -> Stage {
        match self {
            Self::Resid => Stage::Keys,
            Self::Head | Self::Attn | Self::Mlp => Stage::Query,
        }
    }

    /// This kind of site at a layer.
    pub fn at(self, layer: usize) -> Site {
        match self {
            Self::Resid => Site::Resid(layer),
            Self::Head => Site::Head(layer),
            Self::Attn => Site::Attn(layer),
            Self::Mlp => Site::Mlp(layer),
        }
    }

    /// How many layers have this kind of site: N + 1 for the stream, and otherwise N.
    pub fn layers(self, architecture: &Architecture) -> usize {
        architecture.layers + usize::from(self == Self::Resid)
    }

    /// The width of one token's activation.
    pub fn width(self, architecture: &Architecture) -> usize {
        if self == Self::Head { architecture.query_width() } else { architecture.width }
    }
}

impl Site {
    /// The site's kind.
    pub fn kind(self) -> SiteKind {
        match self {
            Self::Resid(_) => SiteKind::Resid,
            Self::Head(_) => SiteKind::Head,
            Self::Attn(_) => SiteKind::Attn,
            Self::Mlp(_) => SiteKind::Mlp,
        }
    }

    /// The site's layer.
    pub fn layer(self) -> usize {
        let (Self::Resid(layer) | Self::Head(layer) | Self::Attn(layer) | Self::Mlp(layer)) = self;
        layer
    }

    pub(super) fn stage(self) -> Stage {
        self.kind().stage()
    }

    /// Sorts sites in the order that a pass reaches them.
    pub(super) fn order(self) -> impl Ord {
        let within_block = match self {
            Self::Resid(_) => 0,
            Self::Head(_) => 1,
            Self::Attn(_) => 2,
            Self::Mlp(_) => 3,
        };
        (self.layer(), within_block)
    }

    pub(crate) fn check(self, architecture: &Architecture) -> Result<()> {
        let kind = self.kind();
        let layer = self.layer();
        let count = kind.layers(architecture);
        require!(layer < count, "layer {layer} is out of range: this model has {kind} at layers 0 to {}", count - 1);
        Ok(())
    }
}

impl fmt::Display for SiteKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hook = match self {
            Self::Resid(_) => "hook_resid_pre",
            Self::Head(_) => "attn.hook_z",
            Self::Attn(_) => "hook_attn_out",
            Self::Mlp(_) => "hook_mlp_out",
        };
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
            match hook {
                "resid" | "hook_resid_pre" => Some(Self::Resid(layer)),
                "hook_resid_post" => Some(Self::Resid(layer + 1)),
                "head" | "attn.hook_z" => Some(Self::Head(layer)),
                "attn" | "hook_attn_out" => Some(Self::Attn(layer)),
                "mlp" | "hook_mlp_out" => Some(Self::Mlp(layer)),
                _ => None,
            }
        };
        parse().ok_or_else(|| input!("{text:?} is not a site, such as resid.3, mlp.3 or blocks.3.hook_resid_pre"))
    }
}
