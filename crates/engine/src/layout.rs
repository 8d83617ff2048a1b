//! Who attends to whom in one block: the tree of rows, in the form that the kernels take.

use std::any::Any;
use std::ops::Range;
use std::sync::OnceLock;

use super::dropout::Mask;
use super::edit::CutMode;
use super::recurrence::Recurrence;
use crate::checkpoint::{Architecture, Mixer, Rope};

/// Marks the absence of a row.
pub(crate) const NONE: u32 = u32::MAX;

/// The most queries in a segment. Longer segments waste more on masked scores, and shorter ones gather keys more often.
pub(super) const SEGMENT: usize = 32;

/// Which of a block's rows attend to which. The rows are numbered from 0 here.
pub struct Layout {
    /// The position of each row.
    pub positions: Vec<u32>,
    /// The parent of each row, or [`NONE`].
    pub parents: Vec<u32>,
    /// The rows whose output is wanted, in rising order.
    pub queries: Vec<u32>,
    /// The segments that cover the queries, in order. The delta rule needs none.
    pub segments: Vec<Segment>,
    /// The attention edges that are cut, sorted by query.
    pub cuts: Vec<Cut>,
}

/// Consecutive queries, each the child of the one before.
pub struct Segment {
    /// The segment's queries, as indices into [`Layout::queries`].
    pub queries: Range<usize>,
    /// The rows from the first that any of these queries sees to the last query's own.
    pub keys: Vec<u32>,
    /// The position of `keys[0]`.
    pub first_position: usize,
}

/// The edges cut from one query.
#[derive(PartialEq)]
pub struct Cut {
    /// The query, as an index into [`Layout::queries`].
    pub query: usize,
    /// The distinct positions of the keys that are cut, in rising order.
    pub keys: Vec<usize>,
    pub mode: CutMode,
}

/// All that a mixer's kernels need besides the tensors. A value must be used with one backend only.
///
/// The delta rule is attention with other weights, so for it `heads`, `kv_heads` and `head_dim` describe the values.
pub struct Attention {
    pub layout: Layout,
    /// The delta rule's way through the layout, in a block that has that rule.
    pub recurrence: Option<Recurrence>,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub window: usize,
    pub scale: f32,
    /// The soft cap of the scaled attention scores, which a tanh applies.
    pub score_cap: Option<f32>,
    pub rope: Option<Rope>,
    /// Dropout of the weights after any cuts, with a hash key for each query. Weights that are read do not show it.
    pub dropout: Option<Mask>,
    /// Bytes that a kernel may use for temporaries.
    pub scratch: usize,
    /// The backend's own form of this layout, built when first needed.
    #[cfg_attr(not(any(feature = "cuda", feature = "emulate-cuda")), expect(dead_code))]
    pub prepared: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Attention {
    pub fn new(shape: &Architecture, layer: usize, layout: Layout, scratch: usize) -> Self {
        Self::keeping(shape, layer, layout, &[], scratch)
    }

    /// As [`Attention::new`], and a delta rule keeps its states after the rows `kept`.
    pub fn keeping(shape: &Architecture, layer: usize, layout: Layout, kept: &[u32], scratch: usize) -> Self {
        let recurrence = shape.delta_rule(layer).map(|rule| Recurrence::new(rule, &layout, kept, scratch));
        let layout = if recurrence.is_some() { layout } else { layout.in_segments(shape.window(layer)) };
        Self::of(shape, layer, layout, recurrence, scratch)
    }

    /// As [`Attention::new`], from a layout that has its segments already, or from a recurrence.
    pub fn of(
        shape: &Architecture,
        layer: usize,
        layout: Layout,
        recurrence: Option<Recurrence>,
        scratch: usize,
    ) -> Self {
        let heads = shape.heads_of(shape.mixer(layer));
        let (scale, rope) = match shape.mixer(layer) {
            Mixer::Softmax(softmax) => (softmax.scale, softmax.rope.clone()),
            Mixer::Delta(_) => (1.0, None),
        };
        Self {
            layout,
            recurrence,
            heads: heads.count,
            kv_heads: heads.values,
            head_dim: heads.value_dim,
            window: shape.window(layer),
            scale,
            score_cap: shape.score_cap,
            rope,
            dropout: None,
            scratch,
            prepared: OnceLock::new(),
        }
    }
}

impl Layout {
    /// A layout with no segments yet, and no cuts.
    pub fn new(positions: Vec<u32>, parents: Vec<u32>, queries: Vec<u32>) -> Self {
        Self { positions, parents, queries, segments: Vec::new(), cuts: Vec::new() }
    }

    /// The layout with the segments of softmax attention over a window.
    pub fn in_segments(self, window: usize) -> Self {
        let Self { positions, parents, queries, .. } = &self;
        let mut segments = Vec::new();
        let mut start = 0;
        for path in queries.chunk_by(|&parent, &child| parents[child as usize] == parent) {
            for part in path.chunks(SEGMENT) {
                let first_position = (positions[part[0] as usize] as usize + 1).saturating_sub(window);
                let last = part[part.len() - 1];
                let mut keys: Vec<u32> =
                    self.ancestors(last).take(positions[last as usize] as usize + 1 - first_position).collect();
                keys.reverse();
                segments.push(Segment { queries: start..start + part.len(), keys, first_position });
                start += part.len();
            }
        }
        Self { segments, ..self }
    }

    /// A row, then its parent, and so on to its root.
    pub fn ancestors(&self, row: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(row), |&row| Some(self.parents[row as usize]).filter(|&parent| parent != NONE))
    }

    /// The row at each position from 0 to that of `row`.
    pub fn path_to(&self, row: u32) -> Vec<u32> {
        let mut path: Vec<u32> = self.ancestors(row).collect();
        path.reverse();
        path
    }

    pub fn query_positions(&self) -> Vec<u32> {
        self.queries.iter().map(|&row| self.positions[row as usize]).collect()
    }

    pub fn cut(&self, query: usize) -> Option<&Cut> {
        self.cuts.binary_search_by_key(&query, |cut| cut.query).ok().map(|index| &self.cuts[index])
    }
}

impl Segment {
    /// The indices into `keys` that one of the segment's queries sees.
    pub fn visible(&self, query: usize, window: usize) -> Range<usize> {
        let end = self.keys.len() - (self.queries.end - query) + 1;
        end.saturating_sub(window)..end
    }

    /// Re-indexes each head's weights on `keys` by position, from 0 to the query's, one head after another.
    pub fn by_position<'a>(&self, query: usize, heads: impl Iterator<Item = &'a [f32]>) -> Vec<f32> {
        let seen = self.visible(query, usize::MAX).end;
        let mut weights = Vec::new();
        for head in heads {
            weights.extend(std::iter::repeat_n(0.0, self.first_position));
            weights.extend(&head[..seen]);
        }
        weights
    }

    /// The indices into `keys` that a cut removes, of those that its query sees.
    pub fn severed<'a>(&self, cut: &'a Cut, window: usize) -> impl Iterator<Item = usize> + use<'a> {
        let first = self.first_position;
        let visible = self.visible(cut.query, window);
        cut.keys.iter().filter_map(move |key| key.checked_sub(first).filter(|index| visible.contains(index)))
    }
}
