//! The pooled effects of `patch`: what their columns are called, and which are the strongest.

use crate::engine::SiteKind;
use crate::experiments::patch::{Outcome, Patched, Role};
use crate::report::pages::cells;
use crate::report::text::{listed, shortened, visible};
use crate::report::{Shown, Table, row};
use crate::tasks::table::ranges;

pub(super) struct Grid<'a> {
    outcome: &'a Outcome,
    columns: Vec<Column>,
}

enum Column {
    Head(usize),
    Token { position: usize, label: String },
    Role { role: Role, pairs: usize },
}

/// One cell.
#[derive(Clone, Copy)]
struct Effect {
    layer: usize,
    column: usize,
    value: f64,
    interval: Option<[f64; 2]>,
}

/// Each position's token, with the corrupt one if it differs. Where the pairs have several, the first stands for them.
pub(super) fn token_labels(pairs: &[&Patched]) -> Vec<String> {
    let Some(first) = pairs.first() else { return Vec::new() };
    let shown = |tokens: Vec<Option<&String>>| {
        let token = tokens[0].map_or(String::new(), |token| shortened(&visible(token), 16));
        if tokens.iter().all(|other| *other == tokens[0]) { token } else { format!("{token}…") }
    };
    let alignment = first.alignment();
    let label = |(position, partner): (usize, &Option<usize>)| {
        let clean = shown(pairs.iter().map(|pair| pair.tokens.get(position)).collect());
        match partner.filter(|_| alignment.changed.contains(&position)) {
            Some(at) => format!("{clean} → {}", shown(pairs.iter().map(|pair| pair.corrupt_tokens.get(at)).collect())),
            None => clean,
        }
    };
    alignment.matches.iter().enumerate().map(label).collect()
}

impl Column {
    fn label(&self) -> String {
        match self {
            Self::Head(head) => head.to_string(),
            Self::Token { label, .. } => label.clone(),
            Self::Role { role: Role::Before, .. } => "the tokens before the change".into(),
            Self::Role { role: Role::Changed, .. } => "the changed tokens".into(),
            Self::Role { role: Role::Next, .. } => "the next token".into(),
            Self::Role { role: Role::Later, .. } => "the later tokens".into(),
            Self::Role { role: Role::Last, .. } => "the last token".into(),
        }
    }

    fn position(&self) -> Option<usize> {
        if let Self::Token { position, .. } = self { Some(*position) } else { None }
    }

    fn in_a_sentence(&self) -> String {
        match self {
            Self::Token { position, label } => format!("\"{label}\" (position {position})"),
            other => other.label(),
        }
    }
}

impl Effect {
    /// `0.30`, or `0.30; 95% interval 0.25 to 0.35`.
    fn in_words(&self, interval_is_named: bool) -> String {
        let name = if interval_is_named { "95% interval " } else { "" };
        let interval = self.interval.map_or(String::new(), |[low, high]| format!("; {name}{low:.2} to {high:.2}"));
        format!("{:.2}{interval}", self.value)
    }

    fn ends(&self) -> [Option<f64>; 2] {
        [0, 1].map(|end| self.interval.map(|ends| ends[end]))
    }
}

impl<'a> Grid<'a> {
    pub fn of(outcome: &'a Outcome) -> Self {
        let columns = match &outcome.pooling.roles {
            Some(roles) => roles.iter().map(|cast| Column::Role { role: cast.role, pairs: cast.pairs }).collect(),
            None if outcome.site == SiteKind::Head => {
                (0..outcome.pooled().first().map_or(0, Vec::len)).map(Column::Head).collect()
            }
            None => {
                let labels = token_labels(&outcome.pairs.iter().collect::<Vec<_>>());
                labels.into_iter().enumerate().map(|(position, label)| Column::Token { position, label }).collect()
            }
        };
        Self { outcome, columns }
    }

    /// What a column is.
    pub fn axis(&self) -> &'static str {
        match self.columns.first() {
            Some(Column::Head(_)) => "head",
            Some(Column::Role { .. }) => "role",
            _ => "token",
        }
    }

    pub fn labels(&self) -> Vec<String> {
        self.columns.iter().map(Column::label).collect()
    }

    /// The cells that have a value.
    fn effects(&self) -> impl Iterator<Item = Effect> {
        let known = cells(self.outcome.pooled()).filter(|&(_, column, _)| column < self.columns.len());
        known.filter_map(|(layer, column, &value)| {
            Some(Effect { layer, column, value: value?, interval: self.outcome.pooling.interval(layer, column) })
        })
    }

    pub fn table(&self) -> Table {
        let rows = self.effects().map(|effect| {
            let [low, high] = effect.ends();
            let column = match &self.columns[effect.column] {
                Column::Head(head) => row![*head],
                Column::Token { position, label } => row![*position, &**label],
                role @ Column::Role { pairs, .. } => row![role.label(), *pairs],
            };
            [row![effect.layer], column, row![effect.value, low, high]].concat()
        });
        let place = match self.columns.first() {
            Some(Column::Head(_)) => "block, head",
            Some(Column::Role { .. }) => "layer, role, pairs",
            _ => "layer, position, token",
        };
        Table::new("pooled", Shown::OnPage, &format!("{place}, effect, low, high"), rows)
    }

    /// The finding in a clause, and the table that shows it.
    pub fn strongest(&self) -> (String, Table) {
        let (finding, table) = if self.outcome.site == SiteKind::Head { self.of_heads() } else { self.of_tokens() };
        match self.effects().next() {
            Some(_) => (finding, table),
            None => ("the changes in margin cancel, so there is no pooled effect".into(), table),
        }
    }

    fn of_heads(&self) -> (String, Table) {
        let mut ranked: Vec<Effect> = self.effects().collect();
        ranked.sort_by(|a, b| b.value.total_cmp(&a.value));
        let named = |effect: &Effect, is_first: bool| {
            format!("{}.{} ({})", effect.layer, effect.column, effect.in_words(is_first))
        };
        let most = listed(ranked.iter().take(3).enumerate().map(|(rank, effect)| named(effect, rank == 0)));
        let least = listed(ranked.iter().rev().take(2).map(|effect| named(effect, false)));
        let ends = ranked.iter().enumerate().filter(|&(rank, _)| rank < 8 || rank + 4 >= ranked.len());
        let rows = ends.map(|(rank, effect)| {
            let [low, high] = effect.ends();
            row![rank + 1, effect.layer, effect.column, effect.value, low, high]
        });
        let table = Table::new("strongest", Shown::Everywhere, "rank, block, head, effect, low, high", rows);
        (format!("heads {most} restore the most, and {least} the least"), table)
    }

    fn of_tokens(&self) -> (String, Table) {
        let site = self.outcome.site;
        let mut curves = vec![Vec::new(); self.columns.len()];
        self.effects().for_each(|effect| curves[effect.column].push(effect));
        let peak = |curve: &Vec<Effect>| curve.get(crate::stats::argmax(curve.iter().map(|e| e.value.abs()))).copied();
        let mut peaks: Vec<Effect> = curves.iter().filter_map(peak).collect();
        peaks.sort_by(|a, b| b.value.abs().total_cmp(&a.value.abs()));
        peaks.truncate(10);
        let strongest = peaks.first().map_or(String::new(), |peak| {
            let place = self.columns[peak.column].in_a_sentence();
            format!("the strongest {site} effect is at {place} in layer {} ({})", peak.layer, peak.in_words(true))
        });
        peaks.retain(|peak| peak.value != 0.0);
        peaks.sort_by_key(|peak| peak.column);

        let holder = |peak: &Effect| {
            let held = curves[peak.column].iter().filter(|effect| effect.value >= 0.5);
            let layers: Vec<usize> = held.map(|effect| effect.layer).collect();
            let noun = if layers.len() > 1 { "layers" } else { "layer" };
            let place = self.columns[peak.column].in_a_sentence();
            (!layers.is_empty()).then(|| format!("{place} in {noun} {}", ranges(&layers)))
        };
        let holders: Vec<String> = peaks.iter().filter_map(holder).collect();
        let finding = if site == SiteKind::Resid && (1..=4).contains(&holders.len()) {
            format!("half the effect or more is held at {}", listed(holders))
        } else {
            strongest
        };
        let rows = peaks.iter().map(|peak| {
            let (column, [low, high]) = (&self.columns[peak.column], peak.ends());
            row![column.position(), column.label(), peak.layer, peak.value, low, high]
        });
        (finding, Table::new("strongest", Shown::Everywhere, "position, token, peak_layer, effect, low, high", rows))
    }
}
