//! Sparse dictionaries, also called sparse autoencoders. With `W_enc` and `W_dec` both held as `[features, width]`:
//!
//! ```text
//! z = the activation x, normalised as in training
//! f = act((z − s·b_dec)·W_encᵀ + b_enc)            s is 0 or 1
//! y = f·W_dec + b_dec, with the normalisation undone
//! ```
//!
//! `formats.rs` brings each published format to that form, and `check.rs` tests a dictionary on the model. The products
//! are computed on the CPU, in f32.
//!
//! ```no_run
//! use chainprobe::{dictionary::Dictionary, engine::Model, experiments::Subject};
//!
//! let model = Model::open("gpt2")?;
//! let dictionary = Dictionary::open("my-dictionary", None, &Subject::new(&model))?;
//! let mut batch = model.batch();
//! let run = batch.prompt(&model.tokenizer().ids("The capital of France is")?)?;
//! let read = batch.record(run, dictionary.site(), [3])?;
//! let features = dictionary.encode(model.run(&batch)?.get(read)?, None)?;
//! # Ok::<(), chainprobe::Error>(())
//! ```

mod check;
mod formats;
mod sites;

use std::sync::{Arc, OnceLock};

use candle_core::Device;
use rayon::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::engine::{Edit, Site, Tensor};
use crate::error::{Message, failure, message, require, set_to};
use crate::experiments::Subject;
use crate::{Result, Silent};

pub use check::{Fit, LEAST_EXPLAINED};
pub(crate) use formats::digest_of;

/// The most preactivations that are held at once.
const AT_ONCE: usize = 1 << 23;

/// A sparse dictionary for one site of a model. Clones are cheap.
#[derive(Clone)]
pub struct Dictionary(Arc<Inner>);

struct Inner {
    name: String,
    site: Site,
    /// Whether the user named the site.
    is_site_given: bool,
    /// The site that the files name, if the user named another.
    overridden: Option<Site>,
    digest: String,
    stored: Stored,
    /// What the check found. Nothing is encoded before it.
    fit: OnceLock<Fit>,
}

/// A dictionary as its files give it.
struct Stored {
    format: &'static str,
    encoder: Tensor,
    encoder_bias: Vec<f32>,
    decoder: Tensor,
    decoder_bias: Tensor,
    /// Whether s is 1.
    subtracts_bias: bool,
    activation: Activation,
    normalisation: Normalisation,
    /// Whether the dictionary was trained with a BOS before each passage.
    expects_bos: bool,
    /// Whether it was trained on TransformerLens's centred stream, if its files say.
    is_centred: Option<bool>,
}

/// How the features follow from e = (z − s·b_dec)·W_encᵀ and p = e + b_enc.
enum Activation {
    Relu,
    /// relu(p), where p is strictly over the feature's threshold.
    JumpRelu {
        thresholds: Vec<f32>,
    },
    /// The k largest of p, and then relu.
    TopK(usize),
    /// relu(e·magnitude + b_enc), where e + the gate's bias is over 0.
    Gated {
        gate_bias: Vec<f32>,
        magnitudes: Vec<f32>,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Normalisation {
    None,
    /// Each activation is scaled to a norm of √width.
    ConstantNorm,
    /// Each activation loses its mean, and is divided by its standard deviation.
    LayerNorm,
    /// All activations are scaled by one factor, which takes their mean norm to √width. The files do not have it.
    AverageNorm,
}

/// What the files leave unsaid about a dictionary's input, and the check finds out.
#[derive(Clone, Copy)]
struct Input {
    is_centred: bool,
    scale: f64,
}

/// Some activations as the encoder takes them. An activation is `z·stretch + shift`, where both are `[rows, 1]`.
struct Normalised {
    z: Tensor,
    stretch: Tensor,
    shift: Tensor,
}

impl Stored {
    fn size(&self) -> usize {
        self.encoder_bias.len()
    }

    fn normalise(&self, x: &Tensor, input: Input) -> Result<Normalised> {
        let width = x.dim(1)? as f64;
        let is_centred = input.is_centred || self.normalisation == Normalisation::LayerNorm;
        let shift = (x.mean_keepdim(1)? * f64::from(is_centred))?;
        let x = x.broadcast_sub(&shift)?;
        let norms = x.sqr()?.sum_keepdim(1)?.sqrt()?;
        let (stretch, guard) = match self.normalisation {
            Normalisation::None | Normalisation::AverageNorm => ((shift.ones_like()? / input.scale)?, 0.0),
            Normalisation::ConstantNorm => ((norms / width.sqrt())?, 1e-30),
            Normalisation::LayerNorm => ((norms / (width - 1.0).sqrt())?, 1e-5),
        };
        Ok(Normalised { z: x.broadcast_div(&(&stretch + guard)?)?, stretch, shift })
    }

    /// The values of some features, or of all, `[rows, features]`.
    fn features(&self, z: &Tensor, chosen: Option<&[usize]>) -> Result<Tensor> {
        let z = if self.subtracts_bias { z.broadcast_sub(&self.decoder_bias)? } else { z.clone() };
        // Whether a feature is among the k largest depends on all the others.
        let computed = chosen.filter(|_| !matches!(self.activation, Activation::TopK(_)));
        let encoder = computed.map_or(Ok(self.encoder.clone()), |own| rows_of(&self.encoder, own))?;
        let (rows, count) = (z.dim(0)?, encoder.dim(0)?);
        let mut values = Vec::new();
        let step = (AT_ONCE / count).max(1);
        for start in (0..rows).step_by(step) {
            let products = z.narrow(0, start, step.min(rows - start))?.matmul(&encoder.t()?)?;
            let mut products: Vec<f32> = products.flatten_all()?.to_vec1()?;
            products.par_chunks_mut(count).for_each(|row| self.activate(row, computed));
            match (chosen, computed) {
                (Some(chosen), None) => {
                    values.extend(products.chunks(count).flat_map(|row| chosen.iter().map(|&own| row[own])))
                }
                _ => values.extend(products),
            }
        }
        Ok(Tensor::from_vec(values, (rows, ()), &Device::Cpu)?)
    }

    /// Turns one row of e into its features. The row has those of `chosen`, or else all.
    fn activate(&self, row: &mut [f32], chosen: Option<&[usize]>) {
        for (index, value) in row.iter_mut().enumerate() {
            let feature = chosen.map_or(index, |chosen| chosen[index]);
            let (e, bias) = (*value, self.encoder_bias[feature]);
            let (p, is_open) = match &self.activation {
                Activation::Relu | Activation::TopK(_) => (e + bias, true),
                Activation::JumpRelu { thresholds } => (e + bias, e + bias > thresholds[feature]),
                Activation::Gated { gate_bias, magnitudes } => {
                    (e * magnitudes[feature] + bias, e + gate_bias[feature] > 0.0)
                }
            };
            *value = if is_open { p.max(0.0) } else { 0.0 };
        }
        if let Activation::TopK(k) = self.activation {
            let mut active: Vec<usize> = (0..row.len()).filter(|&feature| row[feature] > 0.0).collect();
            if active.len() > k {
                active.select_nth_unstable_by(k, |&a, &b| row[b].total_cmp(&row[a]).then(a.cmp(&b)));
                active[k..].iter().for_each(|&feature| row[feature] = 0.0);
            }
        }
    }

    /// The reconstruction of `x`, with the number of active features in all its rows.
    fn reconstruct(&self, x: &Tensor, input: Input) -> Result<(Tensor, f64)> {
        let Normalised { z, stretch, shift } = self.normalise(x, input)?;
        let (rows, step) = (z.dim(0)?, (AT_ONCE / self.size()).max(1));
        let (mut decoded, mut active) = (Vec::new(), 0.0);
        for start in (0..rows).step_by(step) {
            let features = self.features(&z.narrow(0, start, step.min(rows - start))?, None)?;
            active += f64::from(features.sign()?.sum_all()?.to_scalar::<f32>()?);
            decoded.push(features.matmul(&self.decoder)?);
        }
        let y = Tensor::cat(&decoded, 0)?.broadcast_add(&self.decoder_bias)?;
        Ok((y.broadcast_mul(&stretch)?.broadcast_add(&shift)?, active))
    }
}

fn rows_of(matrix: &Tensor, rows: &[usize]) -> Result<Tensor> {
    Ok(matrix.index_select(&Tensor::from_iter(rows.iter().map(|&row| row as u32), &Device::Cpu)?, 0)?)
}

impl Dictionary {
    /// Reads a dictionary from a folder, a file or the hub (`owner/name/folder[@revision]`), and refuses it unless it fits
    /// the subject. `site` is for one whose files and path do not name its site.
    pub fn open(name: &str, site: Option<Site>, subject: &Subject) -> Result<Self> {
        Self::open_explaining(name, site, subject, LEAST_EXPLAINED)
    }

    /// As [`Dictionary::open`], with another share of the variance as the least that it must explain.
    pub fn open_explaining(name: &str, site: Option<Site>, subject: &Subject, least: f64) -> Result<Self> {
        let dictionary = Self::read(name, site, subject.shape(), Arc::new(Silent))?;
        dictionary.check(subject, &Silent, least).map(drop).map(|()| dictionary)
    }

    /// The site whose activations the dictionary encodes.
    pub fn site(&self) -> Site {
        self.0.site
    }

    /// How many features there are.
    pub fn size(&self) -> usize {
        self.0.stored.size()
    }

    /// What the check found.
    pub fn fit(&self) -> Result<&Fit> {
        self.0.fit.get().ok_or_else(|| failure!("a dictionary is used before its check"))
    }

    /// How many numbers its weights and its largest temporaries have.
    pub(crate) fn numbers(&self) -> usize {
        2 * self.0.stored.decoder.elem_count() + 3 * AT_ONCE.min(self.size() << 10)
    }

    pub(crate) fn digest(&self) -> &str {
        &self.0.digest
    }

    pub(crate) fn check_features(&self, features: &[usize]) -> Result<()> {
        require!(!features.is_empty(), "no feature is named");
        let (name, size) = (&self.0.name, self.size());
        for feature in features {
            require!(*feature < size, "{name} has no feature {feature}: its features are 0 to {}", size - 1);
        }
        Ok(())
    }

    /// Warnings of how the dictionary's use differs from its training.
    pub(crate) fn notes(&self, checkpoint: &Checkpoint) -> Result<Vec<Message>> {
        let lacks_bos = self.0.stored.expects_bos && checkpoint.tokenizer().leading_ids("", 1)?.0.is_empty();
        let of_bos = || {
            message!(
                "The dictionary was trained with a BOS, and these texts have none; {} adds one.",
                set_to("bos", "always")
            )
        };
        let of_site = |site: Site| {
            message!(
                "The dictionary's files name {}, and it is used at another site.",
                site.name_in(checkpoint.architecture())
            )
        };
        Ok(lacks_bos.then(of_bos).into_iter().chain(self.0.overridden.map(of_site)).collect())
    }

    fn normalise(&self, x: &Tensor) -> Result<Normalised> {
        let width = self.0.stored.decoder.dim(1)?;
        let fits = matches!(*x.dims(), [rows, columns] if rows > 0 && columns == width);
        require!(fits, "the dictionary's activations have shape [rows, {width}], not {:?}", x.dims());
        self.0.stored.normalise(x, self.fit()?.input())
    }

    /// The values of some features, or with `None` of all, in activations `[rows, width]`. They are `[rows, features]`.
    pub fn encode(&self, x: &Tensor, features: Option<&[usize]>) -> Result<Tensor> {
        features.map_or(Ok(()), |features| self.check_features(features))?;
        self.0.stored.features(&self.normalise(x)?.z, features)
    }

    /// What the dictionary makes of activations `[rows, width]`.
    pub fn reconstruct(&self, x: &Tensor) -> Result<Tensor> {
        self.normalise(x)?;
        Ok(self.0.stored.reconstruct(x, self.fit()?.input())?.0)
    }

    /// The decoder's rows for some features, `[features, width]`.
    pub fn directions(&self, features: &[usize]) -> Result<Tensor> {
        self.check_features(features)?;
        rows_of(&self.0.stored.decoder, features)
    }

    /// For each row of `x`, the factor by which undoing the normalisation multiplies the decoder's rows.
    pub(crate) fn stretches(&self, x: &Tensor) -> Result<Vec<f32>> {
        Ok(self.normalise(x)?.stretch.flatten_all()?.to_vec1()?)
    }

    /// An edit that adds a vector of the decoder's at every position, in the units of the features' values.
    pub(crate) fn adding(&self, vector: Vec<f32>) -> Result<Edit> {
        if self.0.stored.normalisation == Normalisation::None {
            return Ok(Edit::steer(self.site(), vector));
        }
        let (dictionary, vector) = (self.clone(), Tensor::new(vector, &Device::Cpu)?);
        let edited =
            move |x: &Tensor| -> Result<Tensor> { Ok((x + dictionary.normalise(x)?.stretch.broadcast_mul(&vector)?)?) };
        Ok(Edit::map_each(self.site(), move |x| edited(x).map_err(candle_core::Error::msg)))
    }

    /// An edit that gives some features these values, as x + (f′ − f)·W_dec, which keeps the reconstruction's error.
    /// With no `positions` it acts at every position but the first, those of generated tokens too.
    pub fn set(&self, positions: Option<Vec<usize>>, values: &[(usize, f32)]) -> Result<Edit> {
        let (features, values): (Vec<usize>, Vec<f32>) = values.iter().copied().unzip();
        require!(values.iter().all(|value| value.is_finite()), "a feature's value is NaN or infinite");
        let (dictionary, directions) = (self.clone(), self.directions(&features)?);
        let wanted = Tensor::new(values, &Device::Cpu)?;
        let edited = move |x: &Tensor| -> Result<Tensor> {
            let Normalised { z, stretch, .. } = dictionary.normalise(x)?;
            let changes = wanted.broadcast_sub(&dictionary.0.stored.features(&z, Some(&features))?)?;
            Ok((x + changes.matmul(&directions)?.broadcast_mul(&stretch)?)?)
        };
        let function = move |x: &Tensor| edited(x).map_err(candle_core::Error::msg);
        Ok(match positions {
            Some(positions) => Edit::map(self.site(), positions, function),
            None => Edit::map_after_first(self.site(), function),
        })
    }
}
