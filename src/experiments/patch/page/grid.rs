//! The pooled effects of `patch`: what their columns are called, and which are the strongest.

use crate::engine::SiteKind;
use crate::experiments::pages::pairs::in_words;
use crate::experiments::pages::{cells, ends};
use crate::experiments::patch::{By, Checked, Direction, Method, Outcome, Patched, Role};
use crate::figures::{Cell, Shown, Table, counted, listed, row, shortened, visible};
use crate::tasks::table::ranges;

pub(super) struct Grid<'a> {
    outcome: &'a Outcome,
    columns: Vec<Column>,
}

enum Column {
    /// A head or a neuron.
    Unit(usize),
    Token {
        position: usize,
        label: String,
    },
    Role {
        role: Role,
        pairs: usize,
        /// Whether only the last of a pair's changed tokens has a role.
        last_changed_only: bool,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Effect {
    pub layer: usize,
    /// The cell's head, in a grid by head and token.
    pub head: Option<usize>,
    pub column: usize,
    pub value: f64,
    interval: Option<[f64; 2]>,
}

/// What a table or a figure calls the number in a cell.
pub(super) fn value_name(outcome: &Outcome) -> &'static str {
    if outcome.method == Method::Gradient { "estimate" } else { "effect" }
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
            Self::Unit(unit) => unit.to_string(),
            Self::Token { label, .. } => label.clone(),
            Self::Role { role: Role::Before, .. } => "the tokens before the change".into(),
            Self::Role { role: Role::Changed, last_changed_only: true, .. } => "the last changed token".into(),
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
    fn in_words(&self, interval_is_named: bool) -> String {
        in_words(self.value, self.interval, interval_is_named)
    }

    fn ends(&self) -> [Option<f64>; 2] {
        [0, 1].map(|end| self.interval.map(|ends| ends[end]))
    }
}

impl<'a> Grid<'a> {
    pub fn of(outcome: &'a Outcome) -> Self {
        let columns = match &outcome.pooling.roles {
            Some(roles) => {
                let last_changed_only = outcome.last_changed_only;
                roles
                    .iter()
                    .map(|cast| Column::Role { role: cast.role, pairs: cast.pairs, last_changed_only })
                    .collect()
            }
            None if !outcome.by.has_tokens() => {
                (0..outcome.pooled().first().map_or(0, Vec::len)).map(Column::Unit).collect()
            }
            None => {
                let labels = token_labels(&outcome.pairs.iter().collect::<Vec<_>>());
                labels.into_iter().enumerate().map(|(position, label)| Column::Token { position, label }).collect()
            }
        };
        Self { outcome, columns }
    }

    /// The label for the axis of the columns.
    pub fn axis(&self) -> &'static str {
        match self.columns.first() {
            Some(Column::Unit(_)) => self.unit(),
            Some(Column::Role { .. }) => "role",
            _ => "token",
        }
    }

    pub fn unit(&self) -> &'static str {
        match self.outcome.site {
            SiteKind::Neuron => "neuron",
            _ if self.outcome.has_mixed_units => "unit",
            _ if self.outcome.queries_per_key.is_some() => "key head",
            _ => "head",
        }
    }

    pub fn labels(&self) -> Vec<String> {
        self.columns.iter().map(Column::label).collect()
    }

    /// The cells that have a value.
    pub fn effects(&self) -> impl Iterator<Item = Effect> {
        let known = cells(self.outcome.pooled()).filter(|&(_, column, _)| column < self.columns.len());
        known.filter_map(|(row, column, &value)| {
            let (layer, head) = self.outcome.place(row);
            Some(Effect { layer, head, column, value: value?, interval: self.outcome.pooling.interval(row, column) })
        })
    }

    /// The table headers that locate a cell.
    fn place_header(&self) -> String {
        let units = format!("block, {}", self.unit().replace(' ', "_"));
        let line = if self.outcome.place(0).1.is_some() { &units } else { "layer" };
        match self.columns.first() {
            Some(Column::Unit(_)) => units,
            Some(Column::Role { .. }) => format!("{line}, role, pairs"),
            _ => format!("{line}, position, token"),
        }
    }

    fn row(&self, effect: &Effect) -> Vec<Cell> {
        let [low, high] = effect.ends();
        let column = match &self.columns[effect.column] {
            Column::Unit(unit) => row![*unit],
            Column::Token { position, label } => row![*position, &**label],
            role @ Column::Role { pairs, .. } => row![role.label(), *pairs],
        };
        let head = effect.head.map(Cell::from).into_iter().collect();
        [row![effect.layer], head, column, row![effect.value, low, high]].concat()
    }

    pub fn table(&self) -> Table {
        let header = format!("{}, {}, low, high", self.place_header(), value_name(self.outcome));
        Table::new("pooled", Shown::OnPage, &header, self.effects().map(|effect| self.row(&effect)))
    }

    /// The exact effects of the cells that were checked, largest in magnitude first, each with its estimate.
    fn exact(&self) -> Vec<(Effect, f64)> {
        let known = self.outcome.checked.iter().filter(|checked| checked.column < self.columns.len());
        let exact = |&Checked { row, column, estimate, exact }: &Checked| {
            let (layer, head) = self.outcome.place(row);
            (Effect { layer, head, column, value: exact.value, interval: exact.interval() }, estimate)
        };
        let mut cells: Vec<_> = known.map(exact).collect();
        cells.sort_by(|a, b| b.0.value.abs().total_cmp(&a.0.value.abs()));
        cells
    }

    /// A clause that names the strongest cells that were checked exactly, and a table of them all.
    pub fn checked(&self) -> Option<(String, Table)> {
        let cells = self.exact();
        let named = |(rank, (effect, _)): (usize, &(Effect, f64))| {
            format!("{} ({})", self.cell_name(effect), effect.in_words(rank == 0))
        };
        let finding = format!(
            "of the {} of {} with the largest estimates, exact patching finds the strongest at {}",
            counted(cells.len(), "cell"),
            self.outcome.site,
            listed(cells.iter().take(3).enumerate().map(named))
        );
        let rows = cells.iter().map(|(effect, estimate)| [self.row(effect), row![*estimate]].concat());
        let header = format!("{}, exact, low, high, estimate", self.place_header());
        (!cells.is_empty()).then(|| (finding, Table::new("checked", Shown::Everywhere, &header, rows)))
    }

    /// The name of a cell that was checked.
    pub fn checked_name(&self, checked: &Checked) -> String {
        let cell = self
            .exact()
            .into_iter()
            .find(|(effect, estimate)| (effect.column, *estimate) == (checked.column, checked.estimate));
        cell.map_or(String::new(), |(effect, _)| self.cell_name(&effect))
    }

    fn cell_name(&self, effect: &Effect) -> String {
        match self.outcome.by {
            By::Token => format!("{} in layer {}", self.columns[effect.column].in_a_sentence(), effect.layer),
            _ => format!("{} {}", self.unit(), self.unit_name(effect)),
        }
    }

    fn unit_name(&self, effect: &Effect) -> String {
        match effect.head {
            Some(head) => format!("{}.{head} at {}", effect.layer, self.columns[effect.column].in_a_sentence()),
            None => format!("{}.{}", effect.layer, effect.column),
        }
    }

    /// A clause that names the strongest effects, and a table of them.
    pub fn strongest(&self) -> (String, Table) {
        let (finding, table) = if self.outcome.by == By::Token { self.of_tokens() } else { self.of_units() };
        match self.effects().next() {
            Some(_) => (finding, table),
            None => ("the changes in margin cancel, so there is no pooled effect".into(), table),
        }
    }

    /// How far a cell takes the margin towards the other prompt's.
    fn progress(&self, effect: &Effect) -> f64 {
        if self.outcome.direction == Direction::Restore { effect.value } else { -effect.value }
    }

    fn of_units(&self) -> (String, Table) {
        let mut ranked: Vec<Effect> = self.effects().collect();
        ranked.sort_by(|a, b| self.progress(b).total_cmp(&self.progress(a)));
        let named =
            |effect: &Effect, is_first: bool| format!("{} ({})", self.unit_name(effect), effect.in_words(is_first));
        let most = listed(ranked.iter().take(3).enumerate().map(|(rank, effect)| named(effect, rank == 0)));
        let opposed = ranked.iter().skip(3).rev().take(2).filter(|effect| self.progress(effect) <= -0.005);
        let opposed = listed(opposed.map(|effect| named(effect, false)));
        let opposed =
            if opposed.is_empty() { opposed } else { format!(", and the largest opposite effect is at {opposed}") };
        let rows = ends(&ranked).map(|(rank, effect)| [row![rank + 1], self.row(effect)].concat());
        let table = Table::new(
            "strongest",
            Shown::Everywhere,
            &format!("rank, {}, {}, low, high", self.place_header(), value_name(self.outcome)),
            rows,
        );
        let units = format!("{}s", self.unit());
        let finding = match self.outcome.direction {
            Direction::Restore => format!("{units} {most} restore the most{opposed}"),
            Direction::Corrupt => format!("corrupting {units} {most} loses the most{opposed}"),
        };
        match self.outcome.site {
            SiteKind::Head | SiteKind::Neuron => (finding, table),
            site => (format!("at {site}, {finding}"), table),
        }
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
            let held = curves[peak.column].iter().filter(|effect| self.progress(effect) >= 0.5);
            let layers: Vec<usize> = held.map(|effect| effect.layer).collect();
            let noun = if layers.len() > 1 { "layers" } else { "layer" };
            let place = self.columns[peak.column].in_a_sentence();
            (!layers.is_empty()).then(|| format!("{place} in {noun} {}", ranges(&layers)))
        };
        let holders: Vec<String> = peaks.iter().filter_map(holder).collect();
        let finding = if site == SiteKind::Resid && (1..=4).contains(&holders.len()) {
            let verb = if self.outcome.direction == Direction::Restore { "held at" } else { "lost by corrupting" };
            format!("half the effect or more is {verb} {}", listed(holders))
        } else {
            strongest
        };
        let rows = peaks.iter().map(|peak| {
            let (column, [low, high]) = (&self.columns[peak.column], peak.ends());
            row![column.position(), column.label(), peak.layer, peak.value, low, high]
        });
        let header = format!("position, token, peak_layer, {}, low, high", value_name(self.outcome));
        (finding, Table::new("strongest", Shown::Everywhere, &header, rows))
    }
}
