//! Heads, MLPs and neurons that are ablated together, and random sets of others to compare them with.

use serde::{Deserialize, Serialize};

use super::Settings;
use crate::Result;
use crate::checkpoint::Architecture;
use crate::engine::{Edit, Site, SiteKind};
use crate::error::{require, set_to, setting};
use crate::random::Random;
use crate::settings::{Heads, List, Neurons};

/// A block, and a head or a neuron of it.
type Unit = (usize, usize);

/// Heads, MLPs and neurons that are ablated together. Each list is sorted.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Parts {
    pub heads: Vec<Unit>,
    pub mlps: Vec<usize>,
    pub neurons: Vec<Unit>,
}

impl Parts {
    pub(crate) fn is_empty(&self) -> bool {
        self.heads.is_empty() && self.mlps.is_empty() && self.neurons.is_empty()
    }

    /// The parts that the settings of these names give.
    pub(crate) fn named(
        heads: &Option<Heads>,
        mlps: &Option<List>,
        neurons: &Option<Neurons>,
        shape: &Architecture,
    ) -> Result<Self> {
        let named = Self {
            heads: heads.clone().map_or(Vec::new(), |heads| heads.0),
            mlps: mlps.clone().map_or(Vec::new(), |mlps| mlps.0),
            neurons: neurons.clone().map_or(Vec::new(), |neurons| neurons.0),
        };
        check_units("heads", SiteKind::Head, &named.heads, shape)?;
        check_units("neurons", SiteKind::Neuron, &named.neurons, shape)?;
        named.mlps.iter().try_for_each(|&block| Site::Mlp(block).check(shape).map_err(|e| e.at(setting("mlps"))))?;
        Ok(named)
    }

    /// The parts that the settings name, if any, and then the random controls.
    pub(super) fn with_controls(settings: &Settings, shape: &Architecture) -> Result<Vec<Self>> {
        let chosen = Self::named(&settings.heads, &settings.mlps, &settings.neurons, shape)?;
        let spare = settings.spare.clone().map_or(Vec::new(), |heads| heads.0);
        check_units("spare", SiteKind::Head, &spare, shape)?;
        if chosen.is_empty() {
            return Ok(Vec::new());
        }

        let mut all = vec![chosen.clone()];
        for draw in 0..settings.controls {
            let random = |purpose: &str| Random::new(settings.measuring.common.seed, purpose, &[draw]);
            all.push(Self {
                heads: other_units(
                    "heads",
                    &chosen.heads,
                    &spare,
                    |block| shape.heads_at(block),
                    &mut random("heads"),
                )?,
                mlps: other_blocks(&chosen.mlps, shape.layers, &mut random("mlps"))?,
                neurons: other_units("neurons", &chosen.neurons, &[], |_| shape.mlp.width, &mut random("neurons"))?,
            });
        }
        Ok(all)
    }

    /// Each site that holds some of these parts, with their units there.
    pub(super) fn by_site(&self) -> Vec<(Site, Vec<usize>)> {
        let mut sites: Vec<_> = self.mlps.iter().map(|&block| (Site::Mlp(block), vec![0])).collect();
        for (kind, units) in [(SiteKind::Head, &self.heads), (SiteKind::Neuron, &self.neurons)] {
            let by_block = units.chunk_by(|a, b| a.0 == b.0);
            sites.extend(by_block.map(|own| (kind.at(own[0].0), own.iter().map(|&(_, unit)| unit).collect())));
        }
        sites
    }

    pub(crate) fn zeroing(&self) -> Vec<Edit> {
        self.by_site().into_iter().map(|(site, units)| Edit::zero_units(site, units)).collect()
    }
}

/// Refuses a head or a neuron that the model lacks, naming its setting.
pub(crate) fn check_units(name: &'static str, kind: SiteKind, units: &[Unit], shape: &Architecture) -> Result<()> {
    units.iter().try_for_each(|&(block, unit)| {
        let checked = kind.at(block).check(shape).and_then(|()| kind.at(block).check_unit(unit, shape));
        checked.map_err(|e| e.at(crate::error::set_to(name, format!("{block}.{unit}"))))
    })
}

/// Draws as many other units in each block as `chosen` has there, avoiding `spare`. `count_in` gives a block's units.
fn other_units(
    noun: &'static str,
    chosen: &[Unit],
    spare: &[Unit],
    count_in: impl Fn(usize) -> usize,
    random: &mut Random,
) -> Result<Vec<Unit>> {
    let mut drawn = Vec::new();
    for own in chosen.chunk_by(|a, b| a.0 == b.0) {
        let block = own[0].0;
        let count = count_in(block);
        let mut others: Vec<_> =
            (0..count).map(|unit| (block, unit)).filter(|unit| !own.contains(unit) && !spare.contains(unit)).collect();
        require!(
            others.len() >= own.len(),
            "{} takes {} of block {block}'s {count} {noun}, which leaves too few for a control; add {}",
            crate::error::setting(noun),
            own.len(),
            set_to("controls", 0)
        );
        drawn.extend(own.iter().map(|_| random.take(&mut others)));
    }
    drawn.sort_unstable();
    Ok(drawn)
}

fn other_blocks(chosen: &[usize], layers: usize, random: &mut Random) -> Result<Vec<usize>> {
    let mut others: Vec<usize> = (0..layers).filter(|block| !chosen.contains(block)).collect();
    require!(
        others.len() >= chosen.len(),
        "{} takes {} of the {layers} blocks, which leaves too few for a control; add {}",
        setting("mlps"),
        chosen.len(),
        set_to("controls", 0)
    );
    let mut drawn: Vec<usize> = chosen.iter().map(|_| random.take(&mut others)).collect();
    drawn.sort_unstable();
    Ok(drawn)
}
