//! Kernels made of candle's tensor operations alone, for any device.
//!
//! Attention pads the segments into a few rectangular groups, so the number of launches does not grow with the batch
//! until a group outgrows the scratch memory. Norms, softmax and all backward arithmetic but products are done in f32.

mod recurrence;

use candle_core::{D, DType, Device, Tensor};
use candle_nn::ops::{sigmoid, softmax_last_dim};

use super::{
    Angles, Backend, Copying, Divergence, NORMAL_PEAK, Norm, Qkv, Rates, Recurred, Weight, indices, rope_by, select,
    soft_cap, soft_cap_back, to_host, upload,
};
use crate::Result;
use crate::checkpoint::Activation;
use crate::edit::CutMode;
use crate::layout::{Attention, Segment};
use crate::recurrence::{Recurrence, Taps};

/// A weight that must be converted is converted this many numbers at a time.
const SLAB: usize = 1 << 24;

pub(crate) struct Portable {
    device: Device,
}

impl Portable {
    pub fn new(device: Device) -> Self {
        Self { device }
    }
}

fn wide(x: &Tensor) -> Result<Tensor> {
    Ok(x.to_dtype(DType::F32)?)
}

/// On a GPU, candle multiplies only matrices whose rows or columns follow one another with no gap.
fn dense(matrix: &Tensor) -> Result<Tensor> {
    Ok(if matrix.t()?.is_contiguous() { matrix.clone() } else { matrix.contiguous()? })
}

/// `x` in rows of `norm.size`, centred if the norm centres and scaled to unit mean square, and each row's divisor.
fn standardise(x: &Tensor, norm: &Norm) -> Result<(Tensor, Tensor)> {
    let mut runs = wide(x)?.reshape(((), norm.size))?;
    if norm.centred {
        runs = runs.broadcast_sub(&runs.mean_keepdim(1)?)?;
    }
    let spread = (runs.sqr()?.mean_keepdim(1)? + f64::from(norm.eps))?.sqrt()?;
    Ok((runs.broadcast_div(&spread)?, spread))
}

/// The gate of an activation function that is written as `x · gate(x)`, and the gate's derivative.
fn gate_of(activation: Activation, x: &Tensor) -> Result<(Tensor, Tensor)> {
    let square = x.sqr()?;
    let Some((a, b)) = activation.coefficients() else {
        let distribution = (x * std::f64::consts::FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?;
        let density = ((square * -0.5)?.exp()? * f64::from(NORMAL_PEAK))?;
        return Ok((distribution, density));
    };
    let [a, b] = [a, b].map(f64::from);
    let gate = sigmoid(&(x * square.affine(b, a)?)?)?;
    let slope = ((&gate * gate.affine(-1.0, 1.0)?)? * square.affine(3.0 * b, a)?)?;
    Ok((gate, slope))
}

impl Backend for Portable {
    fn device(&self) -> &Device {
        &self.device
    }

    fn linear(&self, x: &Tensor, weight: &Weight) -> Result<Tensor> {
        let (outputs, inputs) = match weight {
            Weight::Loaded(tensor) if tensor.dtype() == x.dtype() => return Ok(x.matmul(&dense(tensor)?.t()?)?),
            Weight::Loaded(tensor) => tensor.dims2()?,
            Weight::Mapped(matrix) => (matrix.rows, matrix.columns),
        };
        let step = (SLAB / inputs).max(1);
        let parts = (0..outputs).step_by(step).map(|start| {
            let count = step.min(outputs - start);
            let slab = match weight {
                Weight::Loaded(tensor) => tensor.narrow(0, start, count)?.to_dtype(x.dtype())?,
                Weight::Mapped(matrix) => {
                    upload(self, &matrix.narrow(start..start + count), x.dtype(), Copying::InTurn)?
                }
            };
            Ok(x.matmul(&slab.t()?)?)
        });
        Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1)?.contiguous()?)
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        Ok(x.broadcast_add(&y.to_dtype(x.dtype())?)?)
    }

    fn norm(&self, x: &Tensor, norm: &Norm) -> Result<Tensor> {
        let mut y = if norm.centred {
            standardise(x, norm)?.0.broadcast_mul(&norm.weight)?
        } else {
            candle_nn::ops::rms_norm(&wide(x)?.reshape(((), norm.size))?, &norm.weight, norm.eps)?
        };
        if let Some(bias) = &norm.bias {
            y = y.broadcast_add(bias)?;
        }
        Ok(y.reshape(x.shape())?.to_dtype(x.dtype())?)
    }

    fn norm_back(&self, x: &Tensor, norm: &Norm, dy: &Tensor) -> Result<Tensor> {
        let (unit, spread) = standardise(x, norm)?;
        let weighted = wide(dy)?.reshape(unit.shape())?.broadcast_mul(&norm.weight)?;
        let mut dx = (&weighted - unit.broadcast_mul(&(&weighted * &unit)?.mean_keepdim(1)?)?)?;
        if norm.centred {
            dx = dx.broadcast_sub(&weighted.mean_keepdim(1)?)?;
        }
        Ok(dx.broadcast_div(&spread)?.reshape(x.shape())?.to_dtype(x.dtype())?)
    }

    fn rope(&self, qkv: Qkv, attention: &Attention, reverse: bool) -> Result<Qkv> {
        rope_by(qkv, attention, |x, rope, positions| {
            let angles = Angles::new(rope, positions, reverse);
            let pairs = rope.frequencies.len();
            let rows: Vec<u32> = positions.iter().map(|position| position - angles.first).collect();
            let table =
                |values: &[f32]| select(&Tensor::from_slice(values, (values.len() / pairs, pairs), x.device())?, &rows);
            let heads = wide(x)?.reshape((1, rows.len(), (), attention.head_dim))?;
            let rotary = heads.narrow(3, 0, 2 * pairs)?.contiguous()?;
            let mut y = candle_nn::rotary_emb::rope_thd(&rotary, &table(&angles.cos)?, &table(&angles.sin)?)?;
            if 2 * pairs < attention.head_dim {
                y = Tensor::cat(&[y, heads.narrow(3, 2 * pairs, attention.head_dim - 2 * pairs)?], 3)?;
            }
            Ok(y.reshape(x.shape())?.to_dtype(x.dtype())?)
        })
    }

    fn attend(&self, qkv: &Qkv, attention: &Attention) -> Result<Tensor> {
        let groups = Group::all(attention, attention.layout.segments.iter().collect(), qkv.q.device())?;
        let outputs = groups.iter().map(|group| {
            let weights = group.weights(&group.queries_of(&qkv.q)?, &group.keys_of(&qkv.k)?)?;
            let weights = masked(weights, group.mask()?.as_ref())?;
            group.query_rows(&weights.to_dtype(qkv.v.dtype())?.matmul(&group.keys_of(&qkv.v)?)?)
        });
        in_query_order(&groups, outputs.collect::<Result<_>>()?)
    }

    fn attend_back(&self, qkv: &Qkv, attention: &Attention, dy: &Tensor) -> Result<Qkv> {
        let groups = Group::all(attention, attention.layout.segments.iter().collect(), qkv.q.device())?;
        let dtype = qkv.q.dtype();
        let mut dq = Vec::new();
        let mut dk = wide(&qkv.k)?.zeros_like()?;
        let mut dv = wide(&qkv.v)?.zeros_like()?;
        for group in &groups {
            let q = group.queries_of(&qkv.q)?;
            let k = group.keys_of(&qkv.k)?;
            let v = group.keys_of(&qkv.v)?;
            let dy = group.without_padding(&group.queries_of(dy)?)?;
            let probabilities = group.probabilities(&group.scores(&q, &k)?)?;
            let mask = group.mask()?;
            let weights = masked(group.cut(&probabilities)?, mask.as_ref())?;
            let dweights = masked(wide(&dy.matmul(&v.t()?)?)?, mask.as_ref())?;
            let dprobabilities = group.cut_back(&probabilities, &dweights)?;
            let centred = dprobabilities.broadcast_sub(&(&dprobabilities * &probabilities)?.sum_keepdim(D::Minus1)?)?;
            let mut dscores = (centred * &probabilities)?;
            if let Some(cap) = attention.score_cap {
                dscores = soft_cap_back(&group.scores(&q, &k)?, cap, &dscores)?;
            }
            let dscores = (dscores * f64::from(attention.scale))?.to_dtype(dtype)?;
            dq.push(group.query_rows(&dscores.matmul(&k)?)?);
            dk = group.add_to_keys(&dk, &dscores.t()?.matmul(&q)?)?;
            dv = group.add_to_keys(&dv, &weights.to_dtype(dtype)?.t()?.matmul(&dy)?)?;
        }
        Ok(Qkv { q: in_query_order(&groups, dq)?, k: dk.to_dtype(dtype)?, v: dv.to_dtype(dtype)? })
    }

    fn convolve(&self, x: &Tensor, weights: &Tensor, taps: &Taps) -> Result<Tensor> {
        let mut sums = Tensor::zeros((taps.outputs(), x.dim(1)?), DType::F32, x.device())?;
        for tap in 0..weights.dim(0)? {
            let terms = (0..taps.outputs()).flat_map(|output| taps.terms_of(output).map(move |term| (output, term)));
            let of_tap = terms.filter(|&(_, term)| taps.taps[term] as usize == tap);
            let (outputs, sources): (Vec<u32>, Vec<u32>) =
                of_tap.map(|(output, term)| (output as u32, taps.sources[term])).unzip();
            if !outputs.is_empty() {
                let products = wide(&select(x, &sources)?)?.broadcast_mul(&weights.get(tap)?)?;
                sums = sums.index_add(&indices(&outputs, x)?, &products, 0)?;
            }
        }
        Ok(sums.to_dtype(x.dtype())?)
    }

    fn recur(&self, qkv: &Qkv, rates: &Rates, recurrence: &Recurrence, from: Option<&Tensor>) -> Result<Recurred> {
        recurrence::forward(self, qkv, rates, recurrence, from)
    }

    fn recur_back(&self, qkv: &Qkv, rates: &Rates, recurrence: &Recurrence, dy: &Tensor) -> Result<(Qkv, Rates)> {
        recurrence::backward(self, qkv, rates, recurrence, dy)
    }

    fn activate(&self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let y = match activation {
            Activation::Silu => x.silu()?,
            Activation::TanhGelu => wide(x)?.gelu()?.to_dtype(x.dtype())?,
            Activation::Gelu => wide(x)?.gelu_erf()?.to_dtype(x.dtype())?,
        };
        Ok(match up {
            Some(up) => (y * up)?,
            None => y,
        })
    }

    fn activate_back(
        &self,
        activation: Activation,
        x: &Tensor,
        up: Option<&Tensor>,
        dy: &Tensor,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let dtype = x.dtype();
        let x = wide(x)?;
        let (gate, gate_slope) = gate_of(activation, &x)?;
        let y = (&x * &gate)?;
        let slope = (gate + (x * gate_slope)?)?;
        let dx = (slope.to_dtype(dtype)? * dy)?;
        Ok(match up {
            Some(up) => ((dx * up)?, Some((y.to_dtype(dtype)? * dy)?)),
            None => (dx, None),
        })
    }

    fn log_softmax(&self, logits: &Tensor) -> Result<Tensor> {
        Ok(candle_nn::ops::log_softmax(logits, 1)?)
    }

    fn divergence(&self, target: &Tensor, logits: &Tensor) -> Result<Divergence> {
        let log_p = self.log_softmax(target)?;
        let log_q = self.log_softmax(logits)?;
        let p = log_p.exp()?;
        let losses = ((log_p - &log_q)? * &p)?.sum(1)?;
        Ok(Divergence { losses: to_host(&losses)?, dlogits: (log_q.exp()? - p)? })
    }
}

/// See [`Backend::attention_weights`].
pub(super) fn attention_weights(qkv: &Qkv, attention: &Attention, queries: &[usize]) -> Result<Vec<Vec<f32>>> {
    let layout = &attention.layout;
    let wanted = |segment: &&Segment| queries.iter().any(|query| segment.queries.contains(query));
    let mut found = vec![Vec::new(); queries.len()];
    for group in Group::all(attention, layout.segments.iter().filter(wanted).collect(), qkv.q.device())? {
        let weights = to_host(&group.weights(&group.queries_of(&qkv.q)?, &group.keys_of(&qkv.k)?)?)?;
        for (segment, weights) in group.segments.iter().zip(weights.chunks(attention.heads * group.height * group.span))
        {
            for (&query, out) in queries.iter().zip(&mut found).filter(|(query, _)| segment.queries.contains(query)) {
                let heads = weights.chunks(group.height * group.span);
                *out =
                    segment.by_position(query, heads.map(|head| &head[(query - segment.queries.start) * group.span..]));
            }
        }
    }
    Ok(found)
}

/// Segments of similar size, each padded to `height` queries and `span` keys by repeating its last query and key.
struct Group<'a> {
    attention: &'a Attention,
    segments: Vec<&'a Segment>,
    height: usize,
    span: usize,
    device: &'a Device,
}

impl<'a> Group<'a> {
    fn all(attention: &'a Attention, mut segments: Vec<&'a Segment>, device: &'a Device) -> Result<Vec<Self>> {
        let class = |segment: &Segment| (segment.queries.len().ilog2() / 2, segment.keys.len().max(32).ilog2());
        segments.sort_by_key(|segment| class(segment));
        let mut groups = Vec::new();
        for alike in segments.chunk_by(|a, b| class(a) == class(b)) {
            let height = alike.iter().map(|segment| segment.queries.len()).max().unwrap_or(1);
            let span = alike.iter().map(|segment| segment.keys.len()).max().unwrap_or(1);
            let numbers = 6 * (attention.heads * height * (span + attention.head_dim))
                + 6 * (span * attention.kv_heads * attention.head_dim);
            let chunks = alike.chunks((attention.scratch / (4 * numbers)).max(1));
            groups.extend(chunks.map(|chunk| Self { attention, segments: chunk.to_vec(), height, span, device }));
        }
        Ok(groups)
    }

    /// Every slot's segment and query, and whether the slot is the query's own rather than padding.
    fn slots(&self) -> impl Iterator<Item = (&'a Segment, usize, bool)> {
        self.segments.iter().flat_map(|&segment| {
            let wanted = segment.queries.start..segment.queries.start + self.height;
            wanted.map(move |query| (segment, query.min(segment.queries.end - 1), query < segment.queries.end))
        })
    }

    fn key_rows(&self) -> Vec<u32> {
        let padded = |segment: &&'a Segment| {
            let keys = &segment.keys;
            (0..self.span).map(move |index| keys[index.min(keys.len() - 1)])
        };
        self.segments.iter().flat_map(padded).collect()
    }

    /// Gathers the queries, from `[queries, heads · d]` to `[segments, kv_heads, heads / kv_heads · height, d]`.
    fn queries_of(&self, x: &Tensor) -> Result<Tensor> {
        let Attention { heads, kv_heads, head_dim, .. } = *self.attention;
        let rows: Vec<u32> = self.slots().map(|(_, query, _)| query as u32).collect();
        let by_head = select(x, &rows)?.reshape(((), self.height, heads, head_dim))?.transpose(1, 2)?.contiguous()?;
        Ok(by_head.reshape((self.segments.len(), kv_heads, (), head_dim))?)
    }

    /// The inverse of [`Group::queries_of`], with the padding left in: `[segments · height, heads · d]`.
    fn query_rows(&self, y: &Tensor) -> Result<Tensor> {
        let Attention { heads, head_dim, .. } = *self.attention;
        let by_query = y.reshape(((), heads, self.height, head_dim))?.transpose(1, 2)?.contiguous()?;
        Ok(by_query.reshape(((), heads * head_dim))?)
    }

    /// Gathers the group's keys or values, from `[rows, kv_heads · d]` to `[segments, kv_heads, span, d]`.
    fn keys_of(&self, x: &Tensor) -> Result<Tensor> {
        let shape = ((), self.span, self.attention.kv_heads, self.attention.head_dim);
        Ok(select(x, &self.key_rows())?.reshape(shape)?.transpose(1, 2)?.contiguous()?)
    }

    /// The backward pass of [`Group::keys_of`], added to `total`.
    fn add_to_keys(&self, total: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let rows = wide(dy)?.transpose(1, 2)?.contiguous()?.reshape(((), total.dim(1)?))?;
        Ok(total.index_add(&indices(&self.key_rows(), total)?, &rows, 0)?)
    }

    /// One number for each slot, as `[segments, 1, height, 1]`.
    fn per_slot(&self, value: impl Fn(&Segment, usize, bool) -> f32) -> Result<Tensor> {
        let values: Vec<f32> = self.slots().map(|(segment, query, own)| value(segment, query, own)).collect();
        Ok(Tensor::from_vec(values, (self.segments.len(), 1, self.height, 1), self.device)?)
    }

    fn without_padding(&self, x: &Tensor) -> Result<Tensor> {
        let own = self.per_slot(|_, _, own| f32::from(own))?.to_dtype(x.dtype())?;
        Ok(x.reshape(((), self.attention.heads, self.height, x.dim(3)?))?.broadcast_mul(&own)?.reshape(x.shape())?)
    }

    /// 1 at each edge that is cut in this mode, as `[segments, 1, height, span]`; `None` if there is no such edge.
    fn severed(&self, mode: CutMode) -> Result<Option<Tensor>> {
        let mut marks = Vec::new();
        for (slot, (segment, query, _)) in self.slots().enumerate() {
            if let Some(cut) = self.attention.layout.cut(query).filter(|cut| cut.mode == mode) {
                marks.resize(self.segments.len() * self.height * self.span, 0f32);
                segment.severed(cut, self.attention.window).for_each(|key| marks[slot * self.span + key] = 1.0);
            }
        }
        let shape = (self.segments.len(), 1, self.height, self.span);
        Ok((!marks.is_empty()).then(|| Tensor::from_vec(marks, shape, self.device)).transpose()?)
    }

    /// The factors of any dropout, as `[segments, heads, height, span]`.
    fn mask(&self) -> Result<Option<Tensor>> {
        let Attention { dropout: Some(mask), heads, .. } = self.attention else { return Ok(None) };
        let mut factors = Vec::new();
        for (segment, query, _) in self.slots() {
            let own_key = segment.visible(query, usize::MAX).end - 1;
            for key in (0..*heads).map(|head| mask.of_head(query, head)) {
                factors.extend((0..self.span).map(|index| mask.factor(key, own_key.saturating_sub(index))));
            }
        }
        let by_slot = Tensor::from_vec(factors, (self.segments.len(), self.height, *heads, self.span), self.device)?;
        Ok(Some(by_slot.transpose(1, 2)?.contiguous()?))
    }

    /// The attention weights in f32, `[segments, kv_heads, heads / kv_heads · height, span]`.
    fn weights(&self, q: &Tensor, k: &Tensor) -> Result<Tensor> {
        self.cut(&self.probabilities(&self.scores(q, k)?)?)
    }

    /// Reshapes a tensor shaped like the attention weights to `[segments, heads, height, span]`.
    fn by_head(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.reshape(((), self.attention.heads, self.height, self.span))?)
    }

    /// The attention scores, scaled and capped, in f32 and in the shape of the weights.
    fn scores(&self, q: &Tensor, k: &Tensor) -> Result<Tensor> {
        let scaled = (wide(&q.matmul(&k.t()?)?)? * f64::from(self.attention.scale))?;
        match self.attention.score_cap {
            Some(cap) => soft_cap(&scaled, cap),
            None => Ok(scaled),
        }
    }

    /// The softmax, which leaves out the edges that are cut with renormalising.
    fn probabilities(&self, scores: &Tensor) -> Result<Tensor> {
        let window = self.attention.window;
        let keys = Tensor::arange(0f32, self.span as f32, self.device)?;
        let from = self.per_slot(|segment, query, _| segment.visible(query, window).start as f32)?;
        let to = self.per_slot(|segment, query, _| segment.visible(query, window).end as f32)?;
        let mut open = wide(&(from.broadcast_le(&keys)? * to.broadcast_gt(&keys)?)?)?;
        if let Some(cut) = self.severed(CutMode::Renormalize)? {
            open = (open - cut)?;
        }
        let masked = self.by_head(scores)?.broadcast_add(&open.log()?)?;
        Ok(softmax_last_dim(&masked)?.reshape(scores.shape())?)
    }

    /// Turns probabilities into weights, by applying the `Drop` and `MassMatched` cuts.
    fn cut(&self, probabilities: &Tensor) -> Result<Tensor> {
        let mut weights = self.by_head(probabilities)?;
        if let Some(cut) = self.severed(CutMode::Drop)? {
            weights = weights.broadcast_mul(&cut.affine(-1.0, 1.0)?)?;
        }
        if let Some(spared) = self.severed(CutMode::MassMatched)? {
            let mass = weights.broadcast_mul(&spared)?.sum_keepdim(3)?;
            weights = (weights * matching_factors(&spared, &mass)?)?;
        }
        Ok(weights.reshape(probabilities.shape())?)
    }

    /// The backward pass of [`Group::cut`]. A query has one cut mode, so the order of the two modes does not matter.
    fn cut_back(&self, probabilities: &Tensor, dweights: &Tensor) -> Result<Tensor> {
        let mut gradient = self.by_head(dweights)?;
        if let Some(cut) = self.severed(CutMode::Drop)? {
            gradient = gradient.broadcast_mul(&cut.affine(-1.0, 1.0)?)?;
        }
        if let Some(spared) = self.severed(CutMode::MassMatched)? {
            let probabilities = self.by_head(probabilities)?;
            let mass = probabilities.broadcast_mul(&spared)?.sum_keepdim(3)?;
            let others = (probabilities * &gradient)?.broadcast_mul(&spared.affine(-1.0, 1.0)?)?.sum_keepdim(3)?;
            let slope = (wide(&mass.lt(0.5)?)?.neg()? / mass.minimum(0.5)?.affine(-1.0, 1.0)?.sqr()?)?;
            let through_mass = (others * slope)?.broadcast_mul(&spared)?;
            gradient = ((gradient * matching_factors(&spared, &mass)?)? + through_mass)?;
        }
        Ok(gradient.reshape(dweights.shape())?)
    }
}

/// Some weights, or their gradient, times a [`Group::mask`].
fn masked(weights: Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
    let Some(mask) = mask else { return Ok(weights) };
    Ok((mask.reshape(weights.shape())? * weights)?)
}

/// What [`CutMode::MassMatched`] multiplies each weight by, where the spared edges hold `mass`.
fn matching_factors(spared: &Tensor, mass: &Tensor) -> Result<Tensor> {
    let mass = mass.minimum(0.5)?;
    let of_others = (mass.affine(-2.0, 1.0)? / mass.affine(-1.0, 1.0)?)?;
    Ok(of_others.broadcast_mul(&spared.affine(-1.0, 1.0)?)?.broadcast_add(spared)?)
}

/// Joins the groups' padded rows and puts them back in the layout's order.
fn in_query_order(groups: &[Group], parts: Vec<Tensor>) -> Result<Tensor> {
    let slots = groups.iter().flat_map(Group::slots).zip(0..);
    let mut order: Vec<(usize, u32)> =
        slots.filter_map(|((_, query, own), slot)| own.then_some((query, slot))).collect();
    order.sort_unstable();
    select(&Tensor::cat(&parts, 0)?, &order.into_iter().map(|(_, slot)| slot).collect::<Vec<_>>())
}
