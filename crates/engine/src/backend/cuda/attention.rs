//! Launches `kernels/attention.cuh` and `kernels/rope.cuh`.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};

use super::driver::Argument::{self, In, Out, Real, Size};
use super::driver::Grid;
use super::launch::{aligned, alike};
use super::tables::{TILE, Tables};
use super::{Cuda, mask_arguments};
use crate::Result;
use crate::backend::{Backend, Qkv, download};
use crate::error::failure;
use crate::layout::{Attention, NONE};

/// The block size and the side of a tensor-core square. They mirror `TILE_THREADS` and `SQUARE` in the kernels.
pub(super) const THREADS: usize = 128;
const SQUARE: usize = 16;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Forward,
    Backward,
}

/// The bytes of shared memory that the tiles of `Sweep` in attention.cuh take.
pub(super) fn shared_bytes(head_dim: usize, dtype: DType, direction: Direction) -> usize {
    let tile = |columns: usize, dtype: DType| TILE * (columns * dtype.size_in_bytes() + 16);
    let padded = head_dim.next_multiple_of(SQUARE);
    // The scores and the weights, or their gradients. In f32 the two are one tile.
    let by_edge = tile(TILE, DType::F32) + if dtype == DType::F32 { 0 } else { tile(TILE, dtype) };
    let forward = 3 * tile(padded, dtype) + tile(padded, DType::F32) + by_edge;
    match direction {
        Direction::Forward => forward,
        Direction::Backward => forward + tile(padded, dtype) + by_edge,
    }
}

/// What all the attention kernels read.
pub(super) struct Inputs<'a> {
    qkv: Qkv,
    pub attention: &'a Attention,
    pub tables: &'a Tables,
    shared_bytes: usize,
}

impl Inputs<'_> {
    /// A kernel's arguments: the fields of `Attention` in attention.cuh, and then the kernel's `own`.
    pub fn arguments<'a>(&'a self, own: &[Argument<'a>]) -> Vec<Argument<'a>> {
        let Self { qkv, attention, tables, .. } = self;
        let common = [
            In(&qkv.q),
            In(&qkv.k),
            In(&qkv.v),
            In(&tables.segments),
            In(&tables.keys),
            In(&tables.cuts),
            Size(attention.heads),
            Size(attention.kv_heads),
            Size(attention.head_dim),
            Size(attention.window.min(i32::MAX as usize)),
            Real(attention.scale),
            Real(attention.score_cap.unwrap_or(0.0)),
        ];
        let dropout = mask_arguments(attention.dropout.as_ref().zip(tables.dropout_keys.as_ref()));
        [&common[..], &dropout, own].concat()
    }

    fn grid(&self, blocks: usize) -> Grid {
        Grid { blocks, threads: THREADS, shared_bytes: self.shared_bytes }
    }
}

impl Cuda {
    /// Checks and aligns the kernels' inputs. `None` if the heads are too wide for this card's shared memory.
    fn inputs<'a>(&self, qkv: &Qkv, attention: &'a Attention, direction: Direction) -> Result<Option<Inputs<'a>>> {
        let shared_bytes = shared_bytes(attention.head_dim, qkv.q.dtype(), direction);
        if shared_bytes > self.driver.shared_memory() {
            return Ok(None);
        }
        let Attention { ref layout, heads, kv_heads, head_dim, .. } = *attention;
        let fits = qkv.q.dims() == [layout.queries.len(), heads * head_dim]
            && qkv.k.dim(1)? == kv_heads * head_dim
            && qkv.k.dim(0)? >= layout.positions.len()
            && qkv.k.dtype() == qkv.q.dtype()
            && attention.dropout.as_ref().is_none_or(|mask| mask.keys.len() == layout.queries.len());
        if !fits {
            return Err(failure!("{:?} and {:?} do not fit their layout", qkv.q, qkv.k));
        }
        let qkv = Qkv { q: aligned(&qkv.q)?, k: aligned(&qkv.k)?, v: alike(&qkv.v, &qkv.k)? };
        Ok(Some(Inputs { qkv, attention, tables: self.tables(attention)?, shared_bytes }))
    }

    pub(super) fn launch_rope(&self, qkv: Qkv, attention: &Attention, reverse: bool) -> Result<Qkv> {
        let Some(rope) = &attention.rope else { return Ok(qkv) };
        let tables = self.tables(attention)?;
        let pairs = rope.frequencies.len();
        let rotated = |x: &Tensor, heads: usize, positions: &Tensor| -> Result<Tensor> {
            let rows = positions.elem_count();
            let out = self.empty(&[rows, heads * attention.head_dim], x.dtype())?;
            let x = alike(x, &out)?;
            let arguments = [
                In(&x),
                In(positions),
                In(&tables.frequencies),
                Out(&out),
                Size(rows),
                Size(heads),
                Size(attention.head_dim),
                Size(pairs),
                Real(rope.amplitude),
                Real(if reverse { -1.0 } else { 1.0 }),
            ];
            self.launch("rope", x.dtype(), Grid::of_packs(rows * pairs), &arguments)?;
            Ok(out)
        };
        let q = rotated(&qkv.q, attention.heads, &tables.query_positions)?;
        let k = rotated(&qkv.k, attention.kv_heads, &tables.positions)?;
        Ok(Qkv { q, k, v: qkv.v })
    }

    pub(super) fn launch_attend(&self, qkv: &Qkv, attention: &Attention) -> Result<Tensor> {
        let Some(inputs) = self.inputs(qkv, attention, Direction::Forward)? else {
            return self.portable.attend(qkv, attention);
        };
        let out = self.empty_like(&qkv.q)?;
        let grid = inputs.grid(attention.layout.segments.len() * attention.heads);
        match self.variant_for(attention, out.dtype(), Direction::Forward) {
            Some(variant) => self.launch_one_pass(&variant, &inputs, &out)?,
            None => self.launch("attend", out.dtype(), grid, &inputs.arguments(&[Out(&out)]))?,
        }
        Ok(out)
    }

    pub(super) fn launch_attend_back(&self, qkv: &Qkv, attention: &Attention, dy: &Tensor) -> Result<Qkv> {
        let Some(inputs) = self.inputs(qkv, attention, Direction::Backward)? else {
            return self.portable.attend_back(qkv, attention, dy);
        };
        let dy = alike(dy, &qkv.q)?;
        match self.variant_for(attention, dy.dtype(), Direction::Backward) {
            Some(variant) => self.launch_gradients(&variant, &inputs, &dy),
            None => self.attend_back_in_waves(&inputs, &dy),
        }
    }

    /// Each segment has gradients of its own for its keys, which for all segments would grow with the square of a
    /// prompt's length. So a launch takes a wave of as many segments as the scratch memory holds, and at least one.
    fn attend_back_in_waves(&self, inputs: &Inputs, dy: &Tensor) -> Result<Qkv> {
        let Attention { ref layout, kv_heads, head_dim, scratch, .. } = *inputs.attention;
        let padded = head_dim.next_multiple_of(SQUARE);
        let waves = inputs.tables.waves(self, layout, scratch / (2 * kv_heads * padded * size_of::<f32>()))?;
        // Several waves are added up in f32, and rounded once.
        let sums = if waves.len() > 1 { DType::F32 } else { dy.dtype() };

        let (mut dqs, mut dk, mut dv) = (Vec::new(), None, None);
        for wave in waves {
            let dq = self.empty(&[wave.queries, dy.dim(1)?], dy.dtype())?;
            let dk_by_place = self.empty(&[wave.places, kv_heads, padded], DType::F32)?;
            let dv_by_place = self.empty_like(&dk_by_place)?;
            let own = [In(dy), Out(&dq), Out(&dk_by_place), Out(&dv_by_place), Size(wave.segments.start)];
            self.launch(
                "attend_back",
                dy.dtype(),
                inputs.grid(wave.segments.len() * kv_heads),
                &inputs.arguments(&own),
            )?;
            dqs.push(dq);
            for (total, by_place) in [(&mut dk, dk_by_place), (&mut dv, dv_by_place)] {
                let by_row = self.sum_rows(&by_place, &wave.sources, head_dim, sums)?;
                *total = Some(total.as_ref().map_or(Ok(by_row.clone()), |total| self.add(total, &by_row))?);
            }
        }
        let rounded =
            |total: Option<Tensor>| self.convert(&total.ok_or_else(|| failure!("attention has no query"))?, dy.dtype());
        Ok(Qkv { k: rounded(dk)?, v: rounded(dv)?, q: Tensor::cat(&dqs, 0)? })
    }

    pub(super) fn launch_read_weights(
        &self,
        qkv: &Qkv,
        attention: &Attention,
        queries: &[usize],
    ) -> Result<Vec<Vec<f32>>> {
        let segments = &attention.layout.segments;
        let segment_of = |query: usize| segments.partition_point(|segment| segment.queries.end <= query);
        // For each segment that has a requested query, the output offset of each of its queries' weights.
        let mut places = BTreeMap::<usize, [u32; TILE]>::new();
        let mut starts = Vec::new();
        let mut total = 0;
        for &query in queries {
            let segment = &segments[segment_of(query)];
            let place = &mut places.entry(segment_of(query)).or_insert([NONE; TILE])[query - segment.queries.start];
            if *place == NONE {
                *place = total as u32;
                total += attention.heads * segment.keys.len();
            }
            starts.push(*place as usize);
        }
        let Some(inputs) = self.inputs(qkv, attention, Direction::Forward)?.filter(|_| total < NONE as usize) else {
            return self.portable.attention_weights(qkv, attention, queries);
        };

        let chosen: Vec<u32> = places.keys().map(|&segment| segment as u32).collect();
        let places: Vec<u32> = places.into_values().flatten().collect();
        let grid = inputs.grid(chosen.len() * attention.heads);
        let [chosen, places] = self.upload_lists([&chosen, &places])?;
        let out = self.empty(&[total], DType::F32)?;
        self.launch("read_weights", qkv.q.dtype(), grid, &inputs.arguments(&[In(&chosen), In(&places), Out(&out)]))?;

        let weights: Vec<f32> = download(&out)?;
        let of_query = |(&query, start): (&usize, usize)| {
            let segment = &segments[segment_of(query)];
            let heads = weights[start..].chunks(segment.keys.len()).take(attention.heads);
            segment.by_position(query, heads)
        };
        Ok(queries.iter().zip(starts).map(of_query).collect())
    }
}
