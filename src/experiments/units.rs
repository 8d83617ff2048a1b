//! What `scan` and `record` read at a site: all of it, some neurons, a dictionary's features, or some directions.

use candle_core::Device;

use super::ablate::check_units;
use super::setup::Session;
use crate::Result;
use crate::checkpoint::Architecture;
use crate::dictionary::{Dictionary, LEAST_EXPLAINED};
use crate::engine::{Edit, Site, SiteKind, Tensor};
use crate::error::{input, setting};
use crate::settings::{Form, List, Neurons, settings};

settings! {
    /// A sparse dictionary, and some of its features.
    pub struct DictionarySettings in "Dictionary" {
        /// A sparse autoencoder: its folder or file, or on the hub owner/name/folder
        #[rules(form(Form::Dictionary))]
        pub dictionary: Option<String>,
        /// Some of the dictionary's features: 5,17 or 0-99
        #[rules(needs(&["dictionary"]))]
        pub features: Option<List>,
        /// The dictionary's site, such as resid.8 or blocks.7.hook_resid_post
        #[rules(needs(&["dictionary"]), usually("the one that its files or its path name"))]
        pub dictionary_site: Option<String>,
        /// The least share of the variance that the dictionary must explain
        #[rules(needs(&["dictionary"]), usually(LEAST_EXPLAINED))]
        pub min_explained: Option<f64>,
    }
}

/// A dictionary that is yet to be checked, with the features that the user named.
#[derive(Clone)]
pub(crate) struct Features {
    pub dictionary: Dictionary,
    pub chosen: Option<Vec<usize>>,
    pub least_explained: f64,
}

impl DictionarySettings {
    pub(crate) fn read(&self, session: &Session) -> Result<Option<Features>> {
        let Some(name) = &self.dictionary else { return Ok(None) };
        let shape = session.checkpoint.architecture();
        let site = self.dictionary_site.as_ref().map(|name| Site::named(name, shape)).transpose()?;
        let dictionary = Dictionary::read(name, site, shape, session.progress.clone())?;
        let chosen = self.features.clone().map(|List(features)| crate::settings::distinct(features));
        chosen.as_ref().map_or(Ok(()), |chosen| dictionary.check_features(chosen))?;
        Ok(Some(Features { dictionary, chosen, least_explained: self.min_explained.unwrap_or(LEAST_EXPLAINED) }))
    }
}

impl Features {
    /// The features that were named, for a command that cannot take all of them.
    pub fn named(&self) -> Result<&[usize]> {
        self.chosen.as_deref().ok_or_else(|| input!("{} needs {} here", setting("dictionary"), setting("features")))
    }

    /// The sum of the decoder's rows for the features that were named.
    pub fn direction(&self) -> Result<Vec<f32>> {
        Ok(self.dictionary.directions(self.named()?)?.sum(0)?.to_vec1()?)
    }

    /// The edit that zeroes some features at every position but the first.
    pub fn zeroing(&self, features: &[usize]) -> Result<Edit> {
        self.dictionary.set(None, &features.iter().map(|&feature| (feature, 0.0)).collect::<Vec<_>>())
    }
}

/// Some columns of numbers that are made from a site's activations.
pub(crate) struct Units {
    pub site: Site,
    pub source: Source,
    /// The number of each column's neuron, feature or direction. `None` if the columns are all that there are.
    pub chosen: Option<Vec<usize>>,
}

pub(crate) enum Source {
    Activation,
    Dictionary(Dictionary),
    /// The coordinates along some directions of unit length, `[count, width]`.
    Directions(Tensor),
}

impl Units {
    pub fn whole(site: Site) -> Self {
        Self { site, source: Source::Activation, chosen: None }
    }

    /// Some neurons, grouped by block.
    pub fn neurons(Neurons(neurons): &Neurons, shape: &Architecture) -> Result<Vec<Self>> {
        check_units("neurons", SiteKind::Neuron, neurons, shape)?;
        let of_block = |own: &[(usize, usize)]| Self {
            chosen: Some(own.iter().map(|&(_, neuron)| neuron).collect()),
            ..Self::whole(Site::Neuron(own[0].0))
        };
        Ok(neurons.chunk_by(|a, b| a.0 == b.0).map(of_block).collect())
    }

    pub fn features(Features { dictionary, chosen, .. }: &Features) -> Self {
        Self { site: dictionary.site(), source: Source::Dictionary(dictionary.clone()), chosen: chosen.clone() }
    }

    /// The number of the neuron, feature or direction in a column.
    pub fn number(&self, column: usize) -> usize {
        self.chosen.as_ref().map_or(column, |chosen| chosen[column])
    }

    pub fn count(&self, shape: &Architecture) -> usize {
        let all =
            if let Source::Dictionary(dictionary) = &self.source { dictionary.size() } else { self.site.width(shape) };
        self.chosen.as_ref().map_or(all, Vec::len)
    }

    /// The columns, `[rows, count]`, for the site's activations `x`.
    pub fn values(&self, x: &Tensor) -> Result<Tensor> {
        Ok(match (&self.source, &self.chosen) {
            (Source::Activation, None) => x.clone(),
            (Source::Activation, Some(chosen)) => {
                x.index_select(&Tensor::from_iter(chosen.iter().map(|&unit| unit as u32), &Device::Cpu)?, 1)?
            }
            (Source::Dictionary(dictionary), chosen) => dictionary.encode(x, chosen.as_deref())?,
            (Source::Directions(directions), _) => x.matmul(&directions.t()?)?,
        })
    }
}

/// Names some features, as in `feature 5` or `features 5, 17-20`.
pub(crate) fn named_features(features: &[usize]) -> String {
    let noun = if features.len() == 1 { "feature" } else { "features" };
    format!("{noun} {}", crate::figures::shortened(&crate::tasks::table::ranges(features), 60))
}
