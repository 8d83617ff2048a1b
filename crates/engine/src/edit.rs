//! Edits: changes to a run, as values. `apply.rs` carries them out, forward and backward, and `pattern.rs` does so for
//! attention weights.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Tensor};

use super::adapter::StreamMap;
use super::linear::Update;
use super::{Adapter, LoadedAdapter, Parameter, Run, Site, SiteKind, Subspace};
use crate::Result;
use crate::checkpoint::{Architecture, Projection};
use crate::error::{input, require};

/// A change to a run, for [`Batch::branch`](super::Batch::branch).
///
/// Clones are cheap. Branches made with clones of one edit share the rows that their prompts share.
#[derive(Clone)]
pub struct Edit(pub(super) Edited);

/// An edit's content: one change, or an adapter, which becomes a change for each layer of the model where it acts.
#[derive(Clone)]
pub(super) enum Edited {
    Once(Arc<Change>),
    ByAdapter(Arc<Adapter>),
    /// An adapter whose parameters' gradients are wanted.
    InTraining(Arc<LoadedAdapter>),
}

/// What happens to a query's weights when some of its edges are cut.
///
/// The delta rule's weights are signed and have no fixed sum. So in its blocks `Renormalize` is `Drop`, and `MassMatched`
/// is refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CutMode {
    /// The edges get weight 0, and the others are scaled to sum to 1.
    Renormalize,
    /// The edges get weight 0, and the others stay as they are.
    Drop,
    /// The control for `Drop`: the edges keep their weight m, and the others are scaled by max(0, 1 − m / (1 − m)).
    MassMatched,
}

pub(super) struct Change {
    pub kind: SiteKind,
    pub layers: Range<usize>,
    /// The edited positions, sorted. `None` means every position, including any that are added later.
    pub positions: Option<Vec<usize>>,
    /// Whether a change at every position leaves out position 0.
    pub spares_first: bool,
    pub action: Action,
}

pub(super) type Closure = dyn Fn(&Tensor) -> candle_core::Result<Tensor> + Send + Sync;
/// A closure's backward pass: from its input and the gradient of its output to the gradient of its input.
pub(super) type ClosureBack = dyn Fn(&Tensor, &Tensor) -> candle_core::Result<Tensor> + Send + Sync;

pub(super) enum Action {
    Replace {
        donor: Run,
        /// The units to copy, sorted. `None` means the whole activation.
        units: Option<Vec<usize>>,
        /// The position in the donor minus the position in the edited run.
        shift: isize,
    },
    /// h ← h + U·Uᵀ·(donor − h). `shift` is as in `Replace`.
    Interchange {
        donor: Run,
        shift: isize,
        along: Subspace,
    },
    /// h ← h − U·Uᵀ·h.
    Project(Subspace),
    Add(Vec<f32>),
    /// Zeroes these units, which are sorted.
    Zero(Vec<usize>),
    /// Cuts attention edges. The map gives, for each query position, the key positions to cut.
    Cut(BTreeMap<usize, BTreeSet<usize>>, CutMode),
    /// Applies a stream or a vector adapter.
    Adapt {
        map: StreamMap,
        is_trained: bool,
    },
    /// Adds a LoRA to a block's projections. [`Pass::block_at`](super::pass::Pass::block_at) applies it, at no site.
    Update(Vec<(Projection, Update)>),
    /// Each head's output h becomes `mean + opening · (h − mean)`.
    Gate {
        /// Each head's opening: 1 leaves its output as it is, and 0 replaces it with its mean.
        openings: Parameter,
        /// The heads' mean outputs, side by side.
        means: Tensor,
    },
    Map(Box<Closure>, Option<Box<ClosureBack>>),
}

impl Action {
    /// The run that the action reads, with the position there minus the position in the edited run.
    pub fn donor(&self) -> Option<(Run, isize)> {
        match *self {
            Self::Replace { donor, shift, .. } | Self::Interchange { donor, shift, .. } => Some((donor, shift)),
            _ => None,
        }
    }
}

fn sorted(numbers: impl IntoIterator<Item = usize>) -> Vec<usize> {
    numbers.into_iter().collect::<BTreeSet<_>>().into_iter().collect()
}

impl Edit {
    fn at(site: Site, positions: Option<Vec<usize>>, action: Action) -> Self {
        let layers = site.layer()..site.layer().saturating_add(1);
        Self(Edited::Once(Arc::new(Change { kind: site.kind(), layers, positions, spares_first: false, action })))
    }

    /// Activation patching: overwrites the activation at some positions with the `donor` run's at the same positions.
    pub fn replace(site: Site, positions: impl IntoIterator<Item = usize>, donor: Run) -> Self {
        Self::replace_shifted(site, None, positions, donor, 0)
    }

    /// Overwrites the activation, or some units of it, with the donor's from `shift` positions further on.
    #[doc(hidden)]
    pub fn replace_shifted(
        site: Site,
        units: Option<&[usize]>,
        positions: impl IntoIterator<Item = usize>,
        donor: Run,
        shift: isize,
    ) -> Self {
        let units = units.map(|units| sorted(units.iter().copied()));
        Self::at(site, Some(sorted(positions)), Action::Replace { donor, units, shift })
    }

    /// Overwrites one head's output at some positions with the donor's.
    pub fn replace_head(block: usize, head: usize, positions: impl IntoIterator<Item = usize>, donor: Run) -> Self {
        Self::replace_units(Site::Head(block), &[head], positions, donor)
    }

    /// Overwrites some of a site's [units](Site::units), which are heads or neurons, with the donor's.
    pub fn replace_units(site: Site, units: &[usize], positions: impl IntoIterator<Item = usize>, donor: Run) -> Self {
        Self::replace_shifted(site, Some(units), positions, donor, 0)
    }

    /// An interchange intervention: at some positions, the activation takes the donor's coordinates in a subspace, and
    /// keeps its own outside it.
    pub fn interchange(site: Site, positions: impl IntoIterator<Item = usize>, donor: Run, along: &Subspace) -> Self {
        Self::interchange_shifted(site, positions, donor, 0, along)
    }

    /// As [`Edit::interchange`], with the donor's activation from `shift` positions further on.
    #[doc(hidden)]
    pub fn interchange_shifted(
        site: Site,
        positions: impl IntoIterator<Item = usize>,
        donor: Run,
        shift: isize,
        along: &Subspace,
    ) -> Self {
        Self::at(site, Some(sorted(positions)), Action::Interchange { donor, shift, along: along.clone() })
    }

    /// Removes the part of the activation that lies in a subspace, at some positions.
    pub fn project(site: Site, positions: impl IntoIterator<Item = usize>, removed: &Subspace) -> Self {
        Self::at(site, Some(sorted(positions)), Action::Project(removed.clone()))
    }

    /// As [`Edit::project`] at every position, those of generated tokens too.
    pub fn project_each(site: Site, removed: &Subspace) -> Self {
        Self::at(site, None, Action::Project(removed.clone()))
    }

    /// Zeroes some of a site's [units](Site::units) at some positions.
    pub fn zero(
        site: Site,
        positions: impl IntoIterator<Item = usize>,
        units: impl IntoIterator<Item = usize>,
    ) -> Self {
        Self::at(site, Some(sorted(positions)), Action::Zero(sorted(units)))
    }

    /// Adds a vector to the activation at some positions.
    pub fn add(site: Site, positions: impl IntoIterator<Item = usize>, vector: Vec<f32>) -> Self {
        Self::at(site, Some(sorted(positions)), Action::Add(vector))
    }

    /// Adds a vector to the activation at every position, those of generated tokens too.
    pub fn steer(site: Site, vector: Vec<f32>) -> Self {
        Self::at(site, None, Action::Add(vector))
    }

    /// Acts as a vector adapter does, but at one layer even if the model loops. `v` must be as wide as the stream.
    #[doc(hidden)]
    pub fn along(layer: usize, v: &[f32], s: f32) -> Result<Self> {
        let map = StreamMap::Vector { v: Tensor::new(v, &Device::Cpu)?, s: Tensor::new(&[s], &Device::Cpu)? };
        Ok(Self::at(Site::Resid(layer), None, Action::Adapt { map, is_trained: false }))
    }

    /// Zeroes the output of some heads of a block, at every position.
    pub fn zero_heads(block: usize, heads: impl IntoIterator<Item = usize>) -> Self {
        Self::zero_units(Site::Head(block), heads)
    }

    /// Zeroes some of a site's units, at every position.
    #[doc(hidden)]
    pub fn zero_units(site: Site, units: impl IntoIterator<Item = usize>) -> Self {
        Self::at(site, None, Action::Zero(sorted(units)))
    }

    /// Cuts attention edges, each a (query, key) pair of positions, in all heads of some blocks. In one block, all of a
    /// run's cuts from one query must have the same mode.
    pub fn cut(blocks: Range<usize>, edges: impl IntoIterator<Item = (usize, usize)>, mode: CutMode) -> Self {
        let mut keys = BTreeMap::<usize, BTreeSet<usize>>::new();
        for (query, key) in edges {
            keys.entry(query).or_default().insert(key);
        }
        let positions = Some(sorted(keys.keys().copied()));
        let change = Change {
            kind: SiteKind::Pattern,
            layers: blocks,
            positions,
            spares_first: false,
            action: Action::Cut(keys, mode),
        };
        Self(Edited::Once(Arc::new(change)))
    }

    /// Applies an adapter, at every position.
    pub fn adapt(adapter: &Adapter) -> Self {
        Self(Edited::ByAdapter(Arc::new(adapter.clone())))
    }

    /// As [`Edit::adapt`], with the parameters as they are when the batch runs.
    #[doc(hidden)]
    pub fn train(adapter: &LoadedAdapter) -> Self {
        Self(Edited::InTraining(Arc::new(adapter.clone())))
    }

    /// Puts a gate on each head of a block. An opening of 1 leaves the head as it is, and 0 puts its mean in its place.
    #[doc(hidden)]
    pub fn gate(block: usize, openings: &Parameter, means: &Tensor) -> Self {
        Self::at(Site::Head(block), None, Action::Gate { openings: openings.clone(), means: means.clone() })
    }

    /// Passes the activation at some positions through a function of your own.
    ///
    /// The function takes and returns an f32 tensor `[positions, width]` on the CPU, in rising order of position. It may
    /// be called more than once, when a batch is too large for one pass, so it should not keep state. No gradient
    /// can be read through it.
    pub fn map(
        site: Site,
        positions: impl IntoIterator<Item = usize>,
        function: impl Fn(&Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self::at(site, Some(sorted(positions)), Action::Map(Box::new(function), None))
    }

    /// As [`Edit::map`] at every position, those of generated tokens too. The function is given any number of a run's
    /// positions at a time, so it must treat each row on its own.
    pub fn map_each(
        site: Site,
        function: impl Fn(&Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self::at(site, None, Action::Map(Box::new(function), None))
    }

    /// As [`Edit::map_each`], but for position 0, whose activations are like no others.
    #[doc(hidden)]
    pub fn map_after_first(
        site: Site,
        function: impl Fn(&Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        let (kind, layers, action) =
            (site.kind(), site.layer()..site.layer() + 1, Action::Map(Box::new(function), None));
        Self(Edited::Once(Arc::new(Change { kind, layers, positions: None, spares_first: true, action })))
    }

    /// As [`Edit::map`], or with no `positions` as [`Edit::map_each`], but gradients pass. `backward` is given the
    /// function's input and the gradient of its output, and returns the gradient of its input.
    pub fn map_with_backward(
        site: Site,
        positions: Option<Vec<usize>>,
        function: impl Fn(&Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static,
        backward: impl Fn(&Tensor, &Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self::at(site, positions.map(sorted), Action::Map(Box::new(function), Some(Box::new(backward))))
    }
}

impl Change {
    /// The first site at which the change acts. Only a cut acts at more than one.
    pub fn site(&self) -> Site {
        self.kind.at(self.layers.start)
    }

    pub fn is_closure(&self) -> bool {
        matches!(self.action, Action::Map(..))
    }

    /// Whether no gradient can pass the change.
    pub fn is_opaque(&self) -> bool {
        matches!(self.action, Action::Map(_, None))
    }

    /// Whether the change needs attention weights to be stored. A cut does not, since the kernels apply it.
    pub fn edits_weights(&self) -> bool {
        self.kind == SiteKind::Pattern && !matches!(self.action, Action::Cut(..))
    }

    pub fn has_parameters(&self) -> bool {
        match &self.action {
            Action::Adapt { is_trained, .. } => *is_trained,
            Action::Update(updates) => updates.iter().any(|(_, update)| update.is_trained),
            action => matches!(action, Action::Gate { .. }),
        }
    }

    pub fn touches(&self, position: usize) -> bool {
        let at_every_position = position > 0 || !self.spares_first;
        self.positions.as_ref().map_or(at_every_position, |positions| positions.binary_search(&position).is_ok())
    }

    /// The width of the rows that the change acts on. A pattern's rows reach to the last edited position.
    pub fn width(&self, architecture: &Architecture) -> usize {
        let last = self.positions.iter().flatten().last().copied().unwrap_or(0);
        self.site().width(architecture) * if self.kind == SiteKind::Pattern { last + 1 } else { 1 }
    }

    pub fn check(&self, architecture: &Architecture, length: usize) -> Result<()> {
        require!(!self.layers.is_empty(), "the band {}:{} has no blocks", self.layers.start, self.layers.end);
        self.kind.at(self.layers.end - 1).check(architecture)?;
        check_positions(self.positions.as_deref().unwrap_or_default(), length)?;
        let needs_width = matches!(self.action, Action::Add(_) | Action::Map(..));
        require!(
            !(needs_width && self.kind == SiteKind::Pattern && self.positions.is_none()),
            "a pattern's width grows with its position, so this edit of one must name its positions"
        );
        let width = self.width(architecture);
        let check_units =
            |units: &[usize]| units.iter().try_for_each(|&unit| self.site().check_unit(unit, architecture));
        match &self.action {
            Action::Replace { units, shift, .. } => {
                check_units(units.as_deref().unwrap_or_default())?;
                require!(
                    *shift == 0 || self.kind != SiteKind::Pattern,
                    "a pattern cannot be moved to another position"
                );
            }
            Action::Interchange { along: subspace, .. } | Action::Project(subspace) => {
                require!(
                    self.kind != SiteKind::Pattern,
                    "a pattern's width grows with its position, so it has no directions"
                );
                let own = subspace.width();
                require!(own == width, "the directions have {own} numbers each, and {} has {width}", self.site());
            }
            Action::Map(_, Some(_)) => {
                require!(self.kind != SiteKind::Pattern, "no gradient can pass a function of a pattern");
            }
            Action::Zero(units) => check_units(units)?,
            Action::Add(vector) => {
                require!(vector.len() == width, "the added vector has {} numbers, not {width}", vector.len());
                require!(vector.iter().all(|x| x.is_finite()), "the added vector holds NaN or infinity");
            }
            Action::Cut(edges, mode) => {
                let is_delta = |layer: &usize| architecture.delta_rule(*layer).is_some();
                if let (CutMode::MassMatched, Some(block)) = (mode, self.layers.clone().find(is_delta)) {
                    return Err(input!(
                        "a mass-matched cut has no meaning in block {block} of this {} model: the delta rule's weights \
                         are signed, and have no mass to match",
                        architecture.family
                    ));
                }
                for (query, keys) in edges {
                    require!(keys.last() <= Some(query), "position {query} has no edge to a later position to cut");
                }
            }
            Action::Adapt { .. } | Action::Update(_) | Action::Gate { .. } | Action::Map(_, None) => {}
        }
        Ok(())
    }
}

pub(super) fn check_positions(positions: &[usize], length: usize) -> Result<()> {
    for &position in positions {
        require!(position < length, "position {position} is out of range: the run has {length} tokens");
    }
    Ok(())
}
