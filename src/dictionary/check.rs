//! Whether a dictionary fits a model and a site. A wrong convention or layer gives features that look plausible, so
//! every use begins with this check, on passages that the frozen model wrote. Position 0 is left out.
//!
//! ```text
//! variance explained = 1 − Σ |x − y|² / Σ |x − the mean of x|²
//! loss recovered     = (loss with zeros − loss with y) / (loss with zeros − loss with x)
//! ```

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Dictionary, Input, Normalisation};
use crate::Result;
use crate::checkpoint::NormKind;
use crate::engine::{Edit, Site, SiteKind, Tensor};
use crate::error::{input, require, setting};
use crate::experiments::{Journal, Subject, passages};
use crate::figures::percent;

/// By default, a dictionary that explains less of the variance than this is refused.
pub const LEAST_EXPLAINED: f64 = 0.3;
const PASSAGES: usize = 8;
const PASSAGE_TOKENS: usize = 64;

/// How well a dictionary fits a model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fit {
    /// The format of the dictionary's files.
    pub format: String,
    /// Its site, by TransformerLens's name.
    pub site: String,
    /// How many features it has.
    pub features: usize,
    /// The mean number of active features at a token.
    pub l0: f64,
    /// The share of the activations' variance that the reconstruction explains.
    pub variance_explained: f64,
    /// The share of the loss from zeroing the site that the reconstruction wins back. `None` if zeroing costs nothing.
    pub loss_recovered: Option<f64>,
    /// The losses with the activation, with its reconstruction and with zeros.
    pub losses: [f64; 3],
    /// Whether each activation loses its mean first, as in TransformerLens's processed weights.
    pub is_centred: bool,
    /// The factor by which activations are multiplied first. It is 1, unless the files call for one and do not give it.
    pub scale: f64,
    /// The tokens of the passages that these figures are from.
    pub passages: Vec<Vec<u32>>,
}

/// How much of some activations' variance is explained, given an input convention.
struct Trial {
    input: Input,
    explained: f64,
    l0: f64,
    /// The slope of the reconstructions' means over their coordinates, on the activations'.
    share_of_mean: f64,
}

impl Fit {
    pub(super) fn input(&self) -> Input {
        Input { is_centred: self.is_centred, scale: self.scale }
    }
}

impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { site, features, l0, .. } = self;
        let explained = percent(self.variance_explained);
        write!(
            f,
            "On text that the model wrote, the dictionary of {site} has {l0:.1} of {features} features active, and explains {explained} of the variance."
        )?;
        if let Some(recovered) = self.loss_recovered {
            write!(f, " Spliced in, it recovers {} of the loss.", percent(recovered))?;
        }
        if self.is_centred {
            write!(f, " It seems to have been trained on centred activations, so they are centred for it.")?;
        }
        if self.scale != 1.0 {
            write!(f, " Its files lack their scale factor, which is estimated as {:.4}.", self.scale)?;
        }
        Ok(())
    }
}

fn sum_of_squares(x: &Tensor) -> Result<f64> {
    Ok(x.to_dtype(candle_core::DType::F64)?.sqr()?.sum_all()?.to_scalar()?)
}

/// The activations at some sites, each `[tokens, width]`, without each passage's first token.
fn activations(subject: &Subject, text: &[Vec<u32>], sites: &[Site]) -> Result<Vec<Tensor>> {
    let mut batch = subject.model.batch();
    let mut reads = vec![Vec::new(); sites.len()];
    for passage in text {
        let run = subject.prompt(&mut batch, passage)?;
        for (&site, reads) in sites.iter().zip(&mut reads) {
            reads.push(batch.record(run, site, 1..passage.len())?);
        }
    }
    let results = subject.run(&batch)?;
    let joined = |reads: Vec<_>| {
        Ok(Tensor::cat(&reads.into_iter().map(|read| results.get(read)).collect::<Result<Vec<_>>>()?, 0)?)
    };
    reads.into_iter().map(joined).collect()
}

impl Dictionary {
    /// Measures the fit, and refuses a dictionary that explains under `least` of the variance, or that is clearly for a
    /// neighbouring layer. `cache` keeps the passages.
    pub(crate) fn check(&self, subject: &Subject, cache: &dyn Journal, least: f64) -> Result<&Fit> {
        let (subject, shape) = (&subject.without_journal(), subject.shape());
        let (name, site, stored) = (&self.0.name, self.site(), &self.0.stored);
        let text =
            passages::sampled(&subject.frozen(), cache, "held-out", PASSAGES, PASSAGE_TOKENS.min(shape.context))?;

        subject.progress.begin("Checking the dictionary");
        let neighbours = [site.layer().wrapping_sub(1), site.layer() + 1].map(|layer| site.kind().at(layer));
        let is_alike = |other: &Site| other.check(shape).is_ok() && other.width(shape) == site.width(shape);
        let sites: Vec<Site> = [site].into_iter().chain(neighbours.into_iter().filter(is_alike)).collect();
        // A model whose norms subtract the mean is blind to it, so its dictionaries may have been trained without it.
        let is_in_stream = matches!(site.kind(), SiteKind::Resid | SiteKind::Mid | SiteKind::Attn | SiteKind::Mlp);
        let may_be_centred = is_in_stream && matches!(shape.norm, NormKind::Layer | NormKind::LayerWithoutWeights);
        let trials = activations(subject, &text, &sites)?
            .iter()
            .map(|x| self.best_trial(x, may_be_centred))
            .collect::<Result<Vec<_>>>()?;

        let Trial { input, explained, l0, .. } = trials[0];
        let at = |site: &Site| site.name_in(shape);
        let is_far_better = |(_, other): &(&Site, &Trial)| {
            other.explained >= least.max(explained + 0.05) && 1.0 - other.explained < 0.5 * (1.0 - explained)
        };
        if let Some((other, trial)) =
            sites.iter().zip(&trials).skip(1).find(is_far_better).filter(|_| !self.0.is_site_given)
        {
            return Err(input!(
                "{name} explains {} of the variance at {}, but {} at {}, so its layer is likely off by one; give {}",
                percent(explained),
                at(&site),
                percent(trial.explained),
                at(other),
                crate::error::set_to("dictionary_site", at(other))
            ));
        }
        require!(
            explained >= least,
            "{name} explains {} of the variance at {}, with {l0:.1} features active, so it does not fit. It is likely of another \
             model or fine-tune, is of another site ({}), or needs a scale factor that its files lack. If it is just weak, lower {}",
            if explained < 0.0 { "none".into() } else { percent(explained) },
            at(&site),
            setting("dictionary_site"),
            setting("min_explained")
        );

        let own = self.clone();
        let spliced =
            move |x: &Tensor| own.0.stored.reconstruct(x, input).map(|(y, _)| y).map_err(candle_core::Error::msg);
        let loss = |edit: Option<Edit>| {
            passages::perplexity_of(&subject.clone().with_edits(Vec::from_iter(edit)), &text).map(f64::ln)
        };
        let clean = loss(None)?;
        let with_reconstruction = loss(Some(Edit::map_after_first(site, spliced)))?;
        let with_zeros = loss(Some(Edit::map_after_first(site, Tensor::zeros_like)))?;
        Ok(self.0.fit.get_or_init(|| Fit {
            format: stored.format.into(),
            site: at(&site),
            features: self.size(),
            l0,
            variance_explained: explained,
            loss_recovered: (with_zeros - clean > 1e-3)
                .then(|| (with_zeros - with_reconstruction) / (with_zeros - clean)),
            losses: [clean, with_reconstruction, with_zeros],
            is_centred: input.is_centred,
            scale: input.scale,
            passages: text,
        }))
    }

    /// The trial on activations as they are, or on centred ones if those may be meant and seem to be.
    ///
    /// An activation's mean over its coordinates is often too small to move the variance explained, and yet changes which
    /// features fire. A dictionary that never saw that mean reconstructs almost none of it, which tells it from one that did.
    fn best_trial(&self, x: &Tensor, may_be_centred: bool) -> Result<Trial> {
        let stated = self.0.stored.is_centred;
        if !may_be_centred || stated.is_some() || self.0.stored.normalisation == Normalisation::LayerNorm {
            return self.trial(x, may_be_centred && stated == Some(true));
        }
        let (plain, centred) = (self.trial(x, false)?, self.trial(x, true)?);
        let is_blind_to_mean = plain.share_of_mean.abs() < 0.15 * plain.explained;
        let gain = centred.explained - plain.explained;
        Ok(if gain > 0.05 || (is_blind_to_mean && gain > -0.01) { centred } else { plain })
    }

    fn trial(&self, x: &Tensor, is_centred: bool) -> Result<Trial> {
        let (stored, (rows, width)) = (&self.0.stored, x.dims2()?);
        let mut input = Input { is_centred, scale: 1.0 };
        if stored.normalisation == Normalisation::AverageNorm {
            let mean_norm: f32 = stored.normalise(x, input)?.z.sqr()?.sum(1)?.sqrt()?.mean_all()?.to_scalar()?;
            input.scale = (width as f64).sqrt() / f64::from(mean_norm);
        }
        let (y, active) = stored.reconstruct(x, input)?;
        let variance = sum_of_squares(&x.broadcast_sub(&x.mean_keepdim(0)?)?)?;
        let (means, reconstructed) = (x.mean(1)?, y.mean(1)?);
        let share_of_mean =
            f64::from((reconstructed * &means)?.sum_all()?.to_scalar::<f32>()?) / sum_of_squares(&means)?;
        Ok(Trial {
            input,
            explained: 1.0 - sum_of_squares(&(x - y)?)? / variance,
            l0: active / rows as f64,
            share_of_mean,
        })
    }
}
