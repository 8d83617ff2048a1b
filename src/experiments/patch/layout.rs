//! What the rows and columns of a grid of effects are.

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};

use crate::Result;
use crate::checkpoint::Architecture;
use crate::engine::SiteKind;
use crate::error::{require, set_to};
use crate::experiments::contrast::{Alignment, Role};
use crate::experiments::pairs::TokenizedPairs;
use crate::experiments::restore::{Column, Line};

/// What one cell of a grid patches.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "kebab-case")]
pub enum By {
    /// The whole activation, at one token
    Token,
    /// One head, at every token
    Head,
    /// One head, at one token
    HeadToken,
    /// One neuron, at every token
    Neuron,
}

pub(super) struct Layout {
    pub site: SiteKind,
    pub by: By,
    pub lines: Vec<Line>,
    /// Whether the pairs change at different positions, so that their tokens are pooled by role.
    pub by_role: bool,
    units: usize,
}

impl By {
    pub(crate) fn usual(site: SiteKind) -> Self {
        if site.has_heads() { Self::Head } else { Self::Token }
    }

    /// Whether the grid's columns are tokens.
    pub(crate) fn has_tokens(self) -> bool {
        matches!(self, Self::Token | Self::HeadToken)
    }
}

impl Layout {
    pub fn new(site: SiteKind, by: Option<By>, shape: &Architecture, given: &TokenizedPairs) -> Result<Self> {
        let by = by.unwrap_or(By::usual(site));
        let is_by_head = matches!(by, By::Head | By::HeadToken);
        require!(
            site.has_heads() || !is_by_head,
            "{} has no heads; give {}, or {}",
            set_to("site", site),
            set_to("site", "head"),
            set_to("by", "token")
        );
        require!(
            site == SiteKind::Neuron || by != By::Neuron,
            "{} is for {}, and not for {site}",
            set_to("by", "neuron"),
            set_to("site", "neuron")
        );
        if site == SiteKind::Pattern {
            given.require_even(set_to("site", "pattern"))?;
        }
        site.sites(shape)?;
        let units = site.units(shape);
        let mut lines = Line::each_layer(site, shape);
        if by == By::HeadToken {
            lines = lines.iter().flat_map(|line| (0..units).map(|unit| Line { unit: Some(unit), ..*line })).collect();
        }
        let pairs = given.pairs();
        let by_role = by.has_tokens() && pairs.iter().any(|pair| pair.alignment != pairs[0].alignment);
        Ok(Self { site, by, lines, by_role, units })
    }

    /// The columns to patch in one pair: each unit, or each token alone and then each role that has several tokens.
    pub fn columns(&self, alignment: &Alignment) -> Vec<Column> {
        if !self.by.has_tokens() {
            return (0..self.units).map(Column::Unit).collect();
        }
        let tokens = (0..alignment.matches.len()).map(|position| vec![position]);
        let roles = Role::ALL.iter().map(|&role| alignment.positions(role));
        tokens.chain(roles.filter(|positions| self.by_role && positions.len() > 1)).map(Column::Tokens).collect()
    }

    /// Sets to NaN those of a pair's effects, `[line][column]`, whose head or site the model lacks.
    pub fn mark_gaps(&self, effects: &mut [Vec<f32>], alignment: &Alignment, shape: &Architecture) {
        let columns = self.columns(alignment);
        for (line, effects) in self.lines.iter().zip(effects) {
            let gaps = effects.iter_mut().zip(&columns).filter(|(_, column)| !line.has(column, shape));
            gaps.for_each(|(effect, _)| *effect = f32::NAN);
        }
    }

    /// What a column of the pooled grid patches in one pair. `None` if the pair has no token in that role.
    pub fn pooled_column(&self, column: usize, alignment: &Alignment) -> Option<Column> {
        if self.by_role {
            let positions = alignment.positions(Role::ALL[column]);
            return (!positions.is_empty()).then_some(Column::Tokens(positions));
        }
        Some(if self.by.has_tokens() { Column::Tokens(vec![column]) } else { Column::Unit(column) })
    }
}

/// Each role's effect, from the effects at one line's [`Layout::columns`].
pub(super) fn role_effects(alignment: &Alignment, columns: &[f32]) -> Vec<Option<f32>> {
    let mut joint = columns[alignment.matches.len()..].iter().copied();
    let effect = |role: Role| match alignment.positions(role)[..] {
        [] => None,
        [position] => Some(columns[position]),
        _ => joint.next(),
    };
    Role::ALL.map(effect).map(|effect| effect.filter(|effect| !effect.is_nan())).into()
}
