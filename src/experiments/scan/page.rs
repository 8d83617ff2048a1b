//! The page of `scan`.

use super::{Context, DETAILED, Kind, Outcome, Unit};
use crate::error::setting;
use crate::experiments::streaming::cut_note;
use crate::figures::{
    Bar, CROWD, Cell, Chart, Figure, Page, Point, Series, Shaded, ShadedText, Shown, Style, Table, Ticks, brief,
    counted, row, visible,
};
use crate::saved::Saved;

/// How many units the figure has.
const DRAWN: usize = 6;

impl Kind {
    fn noun(self) -> &'static str {
        match self {
            Self::Neuron => "neuron",
            Self::Feature => "feature",
            Self::Direction => "direction",
        }
    }

    fn name(self, Unit { layer, unit, class, .. }: &Unit) -> String {
        match (self, class) {
            (Self::Neuron, _) => format!("neuron {layer}.{unit}"),
            (Self::Feature, _) => format!("feature {unit}"),
            (Self::Direction, Some(class)) => format!("the direction toward {class:?} at layer {layer}"),
            (Self::Direction, None) => format!("direction {unit} at layer {layer}"),
        }
    }
}

/// A share in percent, with enough digits for a rare feature.
fn share(frequency: f64) -> String {
    format!("{}%", brief(100.0 * frequency))
}

fn in_place(context: &Context) -> String {
    context
        .excerpt
        .as_ref()
        .map_or(format!("[{}]", visible(&context.token)), |excerpt| excerpt.ending_at(context.position))
}

fn answer(saved: &Saved, outcome: &Outcome) -> String {
    let Outcome { unit_kind, units, .. } = outcome;
    let corpus =
        format!("On {} of {}", counted(outcome.token_count, "token"), counted(outcome.passage_count, "passage"));
    let subject = saved.subject();
    if let [unit] = &units[..] {
        let name = unit_kind.name(unit);
        return match unit.top.first() {
            Some(top) => format!(
                "{corpus}, {name} of {subject} is above 0 at {} of them, and highest, {}, at \"{}\".",
                share(unit.frequency),
                brief(top.activation.into()),
                visible(&top.token)
            ),
            None => format!("{corpus}, {name} of {subject} is always 0."),
        };
    }
    let firing = units.iter().filter(|unit| unit.frequency > 0.0).count();
    format!(
        "{corpus}, {firing} of the {} of {subject} that were scanned rise above 0.",
        counted(units.len(), unit_kind.noun())
    )
}

pub(crate) fn page(saved: &Saved, outcome: &Outcome) -> Page {
    let Outcome { unit_kind, units, .. } = outcome;
    let mut notes = vec!["Each passage's first token is left out. Top contexts show where a unit is highest, and not all that it responds to.".into()];
    notes.extend((units.len() > DETAILED).then(|| {
        let flag = setting(if *unit_kind == Kind::Feature {
            "features"
        } else if *unit_kind == Kind::Neuron {
            "neurons"
        } else {
            "layers"
        });
        format!("units.csv and top.csv have them all. For shaded contexts, name at most {DETAILED} units with {flag}.")
    }));

    let of_unit = |unit: &Unit| {
        let top = unit.top.first();
        row![
            unit.layer,
            unit.unit,
            unit.class.clone(),
            Cell::Number(unit.frequency, 5),
            unit.mean,
            top.map(|top| top.activation),
            top.map(in_place)
        ]
    };
    let shown = if units.len() <= CROWD { Shown::Everywhere } else { Shown::OnPage };
    let contexts = units.iter().flat_map(|unit| {
        unit.top.iter().map(|top| {
            row![
                unit.layer,
                unit.unit,
                top.passage,
                top.position,
                top.activation,
                Cell::Token(top.token.clone()),
                top.excerpt.as_ref().map(|_| in_place(top))
            ]
        })
    });
    let of_one = if units.len() == 1 && units[0].top.len() <= CROWD { Shown::Everywhere } else { Shown::OnPage };
    let tables = vec![
        Table::new("units", shown, "layer, unit, class, frequency, mean, highest, context", units.iter().map(of_unit)),
        Table::new("top", of_one, "layer, unit, passage, position, activation, token, context", contexts),
    ];
    Page {
        answer: answer(saved, outcome),
        cautions: cut_note(outcome.cut, outcome.passage_count).iter().map(ToString::to_string).collect(),
        notes,
        tables,
        figures: figure(saved, outcome).into_iter().collect(),
        shaded: units.iter().filter_map(|unit| shaded(*unit_kind, unit)).collect(),
        ..Page::default()
    }
}

fn shaded(kind: Kind, unit: &Unit) -> Option<Shaded> {
    let histogram = unit.histogram.as_ref()?;
    let bins = histogram.bins();
    let height = |count: usize| (1.0 + count as f64).ln();
    let tallest = height(bins.iter().map(|&(_, count)| count).max().unwrap_or(0));
    let bar = |&(low, count): &(f64, usize)| Bar {
        label: format!("{} to {}: {}", brief(low), brief(low + histogram.width), counted(count, "token")),
        height: (100.0 * height(count) / tallest).round() / 100.0,
        is_negative: low < 0.0,
    };

    let quoted = |tokens: &[String]| tokens.iter().map(|token| visible(token)).collect::<Vec<_>>().join("  ");
    let mut notes = Vec::new();
    if let Some(promoted) = &unit.promoted {
        notes.push(format!("By the direct path, it raises: {}", quoted(&promoted.raised)));
        notes.push(format!("It lowers: {}", quoted(&promoted.lowered)));
    }
    if let Some((first, last)) = bins.first().zip(bins.last()) {
        let (low, high) = (brief(first.0), brief(last.0 + histogram.width));
        notes.push(format!(
            "The histogram has the activations that are not 0, from {low} to {high}, with logarithmic heights."
        ));
    }

    let values = unit.top.iter().flat_map(|top| &top.excerpt).flat_map(|excerpt| excerpt.values.iter().flatten());
    let full = values.map(|value| value.abs()).fold(0.0, f32::max);
    let text = |top: &Context| {
        let label = format!("passage {}, position {}: {}", top.passage, top.position, brief(top.activation.into()));
        Some(ShadedText::new(&label, top.excerpt.as_ref()?.shaded(), full))
    };
    Some(Shaded {
        title: format!("{}: above 0 at {} of tokens", kind.name(unit), share(unit.frequency)),
        notes,
        bars: bins.iter().map(bar).collect(),
        texts: unit.top.iter().filter_map(text).collect(),
    })
}

fn figure(saved: &Saved, outcome: &Outcome) -> Option<Figure> {
    let mut chart = Chart { x_ticks: Ticks::Any, ..Chart::new("activation", "log10 of the number of tokens") };
    let drawn = outcome
        .units
        .iter()
        .filter(|unit| !unit.top.is_empty())
        .filter_map(|unit| Some((unit, unit.histogram.as_ref()?)));
    for (look, (unit, histogram)) in drawn.take(DRAWN).enumerate() {
        let filled = histogram.bins().into_iter().filter(|&(_, count)| count > 0);
        let points = filled.map(|(low, count)| Point::new(low + histogram.width / 2.0, (count as f64).log10()));
        chart.series.push(Series::new(outcome.unit_kind.name(unit), look, Style::Solid, points));
    }
    let caption = "How many tokens have each activation, for the first few units. Each unit has bins of its own width.";
    (!chart.series.is_empty())
        .then(|| Figure::new("histogram", &format!("Activations in {}", saved.subject()), caption, chart))
}
