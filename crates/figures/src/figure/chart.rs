//! Line charts with intervals, and rules that mark a value on either axis.

use super::canvas::{Anchor, Canvas, LINE_HEIGHT, MARGIN, Stroke, text_width};
use super::color::{self, FAINT, GREY, INK};
use super::{Key, ticks};
use crate::text::brief;

const SIZE: (f64, f64) = (560.0, 300.0);
const MOST_WIDTH: f64 = 3000.0;
/// A series with more points than this has no markers.
const MARKED: usize = 70;
const Y_TICKS: f64 = 7.0;

#[derive(Default)]
pub struct Chart {
    pub x_label: String,
    pub x_ticks: Ticks,
    pub y_label: String,
    /// Values that the y axis spans, whatever the data.
    pub y_span: Vec<f64>,
    pub series: Vec<Series>,
    pub rules: Vec<(Rule, String)>,
}

#[derive(Default, PartialEq)]
pub enum Ticks {
    /// Ticks at whole numbers, for depths, layers or steps.
    #[default]
    Whole,
    Any,
    /// Ticks at 1, 2 and 5 times each power of ten. Every x is positive.
    Logarithmic,
    /// Ticks with short names, at x = 0, 1 and so on.
    Named(Vec<String>),
    /// This many positions from x = 0, without ticks. The legend names them.
    Unnamed(usize),
}

pub struct Series {
    label: String,
    /// The index of the series' colour and marker shape.
    look: usize,
    style: Style,
    points: Vec<Point>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Solid,
    Dashed,
    /// Markers that are not joined.
    Scatter,
}

pub struct Point {
    x: f64,
    y: f64,
    interval: Option<[f64; 2]>,
}

#[derive(Clone, Copy)]
pub enum Rule {
    Horizontal(f64),
    /// A vertical line at an x value, with the index of its colour.
    Vertical(f64, usize),
    /// A shaded range of x.
    Band(f64, f64),
}

impl Point {
    pub fn new(x: f64, y: f64) -> Self {
        Self { x, y, interval: None }
    }

    pub fn within(self, interval: Option<[f64; 2]>) -> Self {
        Self { interval, ..self }
    }
}

impl Series {
    pub fn new(label: impl Into<String>, look: usize, style: Style, points: impl IntoIterator<Item = Point>) -> Self {
        Self { label: label.into(), look, style, points: points.into_iter().collect() }
    }

    /// A series with one value for each layer, from 0.
    pub fn by_layer(
        label: impl Into<String>,
        look: usize,
        style: Style,
        values: impl IntoIterator<Item = f64>,
    ) -> Self {
        Self::new(label, look, style, (0..).zip(values).map(|(layer, value)| Point::new(f64::from(layer), value)))
    }
}

/// The range of some values, with a little room at each end.
fn span(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
    let (low, high) = if low <= high { (low.max(-1e300), high.min(1e300)) } else { (0.0, 1.0) };
    let room = if high - low > 1e-9 * high.abs() { 0.04 * (high - low) } else { 0.5_f64.max(0.04 * high.abs()) };
    (low - room, high + room)
}

/// The y axis's range. If values go visibly under 0, so does a tick, or they would be read as 0.
fn with_negative_tick(values: &[f64]) -> (f64, f64) {
    let (low, high) = span(values.iter().copied());
    let is_negative = values.iter().any(|&value| value < -0.01 * (high - low));
    let has_negative_tick = |low: &f64| ticks(*low, high, Y_TICKS, false).first().is_some_and(|(tick, _)| *tick < 0.0);
    let mut lower = (0..100).map(|step| low - 0.01 * f64::from(step) * (high - low));
    (if is_negative { lower.find(has_negative_tick).unwrap_or(low) } else { low }, high)
}

impl Chart {
    pub fn new(x_label: &str, y_label: &str) -> Self {
        Self { x_label: x_label.into(), y_label: y_label.into(), ..Self::default() }
    }

    /// A chart with a y axis from 0 to 1.
    pub fn of_shares(x_label: &str, y_label: &str) -> Self {
        Self { y_span: vec![0.0, 1.0], ..Self::new(x_label, y_label) }
    }

    /// Where a value lies on the x axis.
    fn along(&self, x: f64) -> f64 {
        if self.x_ticks == Ticks::Logarithmic { x.max(1e-9).log10() } else { x }
    }

    fn spans(&self) -> [(f64, f64); 2] {
        let (mut xs, mut ys) = (Vec::new(), self.y_span.clone());
        for point in self.series.iter().flat_map(|series| &series.points) {
            xs.push(self.along(point.x));
            ys.extend(point.interval.into_iter().flatten().chain([point.y]));
        }
        match &self.x_ticks {
            Ticks::Named(names) => xs.extend([-0.3, names.len() as f64 - 0.7]),
            Ticks::Unnamed(count) => xs.extend([-0.5, *count as f64 - 0.5]),
            Ticks::Whole | Ticks::Any | Ticks::Logarithmic => {}
        }
        for (rule, _) in &self.rules {
            match *rule {
                Rule::Horizontal(y) => ys.push(y),
                Rule::Vertical(x, _) => xs.push(x),
                Rule::Band(from, to) => xs.extend([from, to]),
            }
        }
        [span(xs.into_iter()), with_negative_tick(&ys)]
    }

    /// The plot's width, which grows so that the names along an x axis of this range do not overlap.
    fn width(&self, x_range: f64) -> f64 {
        let Ticks::Named(names) = &self.x_ticks else { return SIZE.0 };
        let widest = names.iter().map(|name| text_width(name, 11.0)).fold(0.0, f64::max);
        ((widest + 8.0) * x_range).clamp(SIZE.0, MOST_WIDTH)
    }

    pub(super) fn draw(&self, canvas: &mut Canvas, top: f64) -> Vec<(Key, String)> {
        let [(x_low, x_high), (y_low, y_high)] = self.spans();
        let y_ticks = ticks(y_low, y_high, Y_TICKS, false);
        let left =
            MARGIN + LINE_HEIGHT + 14.0 + y_ticks.iter().map(|(_, label)| text_width(label, 11.0)).fold(0.0, f64::max);
        let width = self.width(x_high - x_low);
        let (right, bottom) = (left + width, top + SIZE.1);
        let to_x = |x: f64| (left + width * (self.along(x) - x_low) / (x_high - x_low)).clamp(left, right);
        let to_y = |y: f64| (bottom - SIZE.1 * (y - y_low) / (y_high - y_low)).clamp(top, bottom);

        for (rule, label) in &self.rules {
            if let Rule::Band(from, to) = *rule {
                canvas.rect((to_x(from), top), ((to_x(to) - to_x(from)).max(2.0), SIZE.1), FAINT, Some(label.clone()));
            }
        }
        for (y, label) in &y_ticks {
            canvas.line(vec![(left, to_y(*y)), (right, to_y(*y))], Stroke::solid(FAINT, 0.7));
            canvas.text((left - 6.0, to_y(*y)), label, 11.0, Anchor::End, INK);
        }
        let x_ticks = match &self.x_ticks {
            Ticks::Named(names) => (0..).zip(names).map(|(x, name)| (f64::from(x), name.clone())).collect(),
            Ticks::Unnamed(_) => Vec::new(),
            Ticks::Logarithmic => {
                let all =
                    (-3..=3).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power + 3) / 1000.0));
                all.filter(|&x| (x_low..=x_high).contains(&self.along(x))).map(|x| (x, x.to_string())).collect()
            }
            _ => ticks(x_low, x_high, 10.0, self.x_ticks == Ticks::Whole),
        };
        for (x, label) in x_ticks {
            canvas.line(vec![(to_x(x), bottom), (to_x(x), bottom + 4.0)], Stroke::solid(INK, 1.0));
            canvas.text((to_x(x), bottom + 14.0), &label, 11.0, Anchor::Middle, INK);
        }
        canvas.line(vec![(left, top), (left, bottom), (right, bottom)], Stroke::solid(INK, 1.0));
        canvas.text(((left + right) / 2.0, bottom + 34.0), &self.x_label, 12.0, Anchor::Middle, INK);
        canvas.text((MARGIN + 6.0, (top + bottom) / 2.0), &self.y_label, 12.0, Anchor::Upright, INK);

        let (mut rule_keys, mut patterns) = (Vec::new(), [(6.0, 4.0), (2.0, 3.0), (12.0, 4.0)].into_iter().cycle());
        for (rule, label) in &self.rules {
            let (ends, color) = match *rule {
                Rule::Horizontal(y) => (vec![(left, to_y(y)), (right, to_y(y))], GREY),
                Rule::Vertical(x, look) => (vec![(to_x(x), top), (to_x(x), bottom)], color::series(look)),
                Rule::Band(..) => {
                    rule_keys.push((Key::Patch(FAINT), label.clone()));
                    continue;
                }
            };
            let stroke = Stroke { color, width: 1.3, dashes: patterns.next() };
            canvas.line(ends, stroke);
            rule_keys.push((Key::Line(stroke), label.clone()));
        }

        // Series with intervals stand a little apart, so that their bars do not hide each other.
        let has_bars = |series: &&Series| series.points.iter().any(|point| point.interval.is_some());
        let barred = self.series.iter().filter(has_bars).count() as f64;
        let mut shifts = (0..).map(|i| (f64::from(i) - (barred - 1.0) / 2.0) * (24.0 / barred).min(4.0));
        let mut keys = Vec::new();
        for series in &self.series {
            let shift = if has_bars(&series) && self.x_ticks != Ticks::Logarithmic {
                shifts.next().unwrap_or(0.0)
            } else {
                0.0
            };
            keys.push((series.draw(canvas, self, &|x, y| (to_x(x) + shift, to_y(y))), series.label.clone()));
        }
        keys.into_iter().chain(rule_keys).filter(|(_, label)| !label.is_empty()).collect()
    }
}

impl Series {
    fn draw(&self, canvas: &mut Canvas, chart: &Chart, place: &dyn Fn(f64, f64) -> (f64, f64)) -> Key {
        let color = color::series(self.look);
        let solid = Stroke::solid(color, 1.8);
        let stroke = if self.style == Style::Dashed { solid.dashed(6.0, 4.0) } else { solid };
        if self.style != Style::Scatter {
            canvas.line(self.points.iter().map(|point| place(point.x, point.y)).collect(), stroke);
        }
        let marked = self.points.len() <= MARKED || self.style == Style::Scatter;
        for &Point { x, y, interval } in self.points.iter().filter(|_| marked) {
            let mut tip = format!("{}; {} {}: {y:.3}", self.label, chart.x_label, brief(x));
            if let Some([low, high]) = interval {
                canvas.line(vec![place(x, low), place(x, high)], Stroke::solid(color, 1.0));
                tip += &format!(" ({low:.3} to {high:.3})");
            }
            canvas.marker(place(x, y), color, self.look, Some(tip));
        }
        match self.style {
            Style::Scatter => Key::Marker(color, self.look),
            _ if marked => Key::MarkedLine(stroke, self.look),
            _ => Key::Line(stroke),
        }
    }
}
