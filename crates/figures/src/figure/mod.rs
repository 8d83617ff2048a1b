//! Figures: line charts, heatmaps and graphs.
//!
//! A figure is laid out once, from measured text, into a list of shapes. It grows to fit its labels, and everything
//! that could collide inside a plot is named in a legend under it. The SVG and the PNG are two renderings of that list.

mod canvas;
mod chart;
mod color;
mod heatmap;
mod network;
mod raster;

pub use chart::{Chart, Point, Rule, Series, Style, Ticks};
pub use heatmap::{Heatmap, Mark, Panel, Scale};
pub use network::{Link, Network, Node};

use canvas::{Anchor, Canvas, LINE_HEIGHT, MARGIN, Stroke, text_width};
use color::Color;

use super::text::shortened;

pub struct Figure {
    /// The stem of the names of the figure's files.
    pub name: String,
    pub title: String,
    /// Lines under the title that say what the plot shows. They stay with the image wherever it is copied.
    findings: Vec<String>,
    /// How to read the figure.
    pub caption: String,
    body: Body,
}

pub enum Body {
    Chart(Chart),
    Heatmap(Heatmap),
    Network(Network),
}

impl From<Chart> for Body {
    fn from(chart: Chart) -> Self {
        Self::Chart(chart)
    }
}

impl From<Heatmap> for Body {
    fn from(heatmap: Heatmap) -> Self {
        Self::Heatmap(heatmap)
    }
}

impl From<Network> for Body {
    fn from(network: Network) -> Self {
        Self::Network(network)
    }
}

/// What a legend shows beside a label.
#[derive(Clone, PartialEq)]
enum Key {
    Line(Stroke),
    Marker(Color, usize),
    MarkedLine(Stroke, usize),
    Patch(Color),
    Outline(Stroke),
}

impl Figure {
    pub fn new(name: &str, title: &str, caption: &str, body: impl Into<Body>) -> Self {
        Self {
            name: name.into(),
            title: title.into(),
            findings: Vec::new(),
            caption: caption.into(),
            body: body.into(),
        }
    }

    pub fn saying(mut self, findings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.findings.extend(findings.into_iter().map(Into::into));
        self
    }

    pub fn draw(&self) -> Canvas {
        let mut canvas = Canvas::new(&self.title);
        canvas.text((MARGIN, MARGIN + 6.0), &shortened(&self.title, 110), 14.0, Anchor::Start, color::INK);
        let mut top = MARGIN + 30.0;
        for finding in &self.findings {
            canvas.text((MARGIN, top - 2.0), &shortened(finding, 130), 12.0, Anchor::Start, color::INK);
            top += LINE_HEIGHT + 2.0;
        }
        let keys = match &self.body {
            Body::Chart(chart) => chart.draw(&mut canvas, top),
            Body::Heatmap(heatmap) => heatmap.draw(&mut canvas, top),
            Body::Network(network) => network.draw(&mut canvas, top),
        };
        legend(&mut canvas, keys);
        canvas
    }
}

/// Draws the legend under the plot, wrapping its entries into rows.
fn legend(canvas: &mut Canvas, keys: Vec<(Key, String)>) {
    let (right, mut x, mut y) = (canvas.size.0 - MARGIN, MARGIN, canvas.size.1 + 6.0);
    for (key, label) in keys {
        let label = shortened(&label, 90);
        let width = 30.0 + text_width(&label, 12.0);
        if x > MARGIN && x + width > right {
            (x, y) = (MARGIN, y + LINE_HEIGHT + 2.0);
        }
        match key {
            Key::Line(stroke) => canvas.line(vec![(x, y), (x + 24.0, y)], stroke),
            Key::Marker(color, shape) => canvas.marker((x + 12.0, y), color, shape, None),
            Key::MarkedLine(stroke, shape) => {
                canvas.line(vec![(x, y), (x + 24.0, y)], stroke);
                canvas.marker((x + 12.0, y), stroke.color, shape, None);
            }
            Key::Patch(color) => canvas.rect((x + 2.0, y - 6.0), (20.0, 12.0), color, None),
            Key::Outline(stroke) => canvas.outline((x + 6.0, y - 6.0), (12.0, 12.0), stroke),
        }
        canvas.text((x + 30.0, y), &label, 12.0, Anchor::Start, color::INK);
        x += width + 20.0;
    }
}

/// About `count` round values within a range, each with its label.
fn ticks(low: f64, high: f64, count: f64, whole: bool) -> Vec<(f64, String)> {
    let rough = (high - low) / count;
    let power = 10f64.powf(rough.log10().floor());
    let step = [1.0, 2.0, 5.0].map(|m| m * power).into_iter().find(|&step| step >= rough).unwrap_or(10.0 * power);
    let step = if whole { step.max(1.0) } else { step };
    let decimals = (-step.log10().floor()).clamp(0.0, 12.0) as usize;
    let values = (0..50).map(|i| ((low / step - 1e-9).ceil() + f64::from(i)) * step + 0.0);
    let label = |value: f64| if step >= 1e6 { format!("{value:.1e}") } else { format!("{value:.decimals$}") };
    values
        .take_while(|&value| value <= high + 1e-9 * step)
        .map(|value| (value, label(value).replace('-', "−")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_legible(figure: Figure) {
        let (canvas, name) = (figure.draw(), &figure.name);
        let boxes = canvas.text_boxes();
        for (index, (text, [left, top, right, bottom])) in boxes.iter().enumerate() {
            assert!(
                *left >= 0.0 && *top >= 0.0 && *right <= canvas.size.0 && *bottom <= canvas.size.1,
                "{name}: {text} is clipped"
            );
            for (other, [l, t, r, b]) in &boxes[..index] {
                assert!(r <= left || right <= l || b <= top || bottom <= t, "{name}: {text} overlaps {other}");
            }
        }
    }

    #[test]
    fn a_chart_widens_for_the_names_on_its_axis() {
        for count in [2, 7, 16] {
            let names = (0..count).map(|number| format!("SmolLM2-{number}00M")).collect();
            let chart = Chart { x_ticks: Ticks::Named(names), ..Chart::of_shares("model", "share") };
            assert_legible(Figure::new(&format!("{count} names"), "A title", "", chart));
        }
    }

    #[test]
    fn no_text_is_clipped_or_overlaps_from_4_layers_to_64_and_2_tokens_to_200() {
        for (layers, tokens) in [(4, 2), (4, 10), (4, 200), (64, 10), (64, 200)] {
            let panel = |title: &str| Panel {
                title: title.into(),
                cells: vec![(0..=layers).map(|layer| Some(layer as f64 - 2.5)).collect(); tokens],
                marks: vec![(Mark::Column(2), "a mark with a long name".into()), (Mark::Cell(1, 1), "another".into())],
                ..Panel::default()
            };
            let rows = (0..tokens).map(|token| "wide".repeat(token % 30)).collect();
            let panels = vec![panel("frozen"), panel("with the adapter at a layer")];
            let heatmap =
                Heatmap::by_layer("the token that is restored", rows, panels, Scale::Diverging, "effect on the margin");
            assert_legible(Figure::new(&format!("heatmap {layers} by {tokens}"), &"A title ".repeat(30), "", heatmap));

            let labels: Vec<String> = (0..tokens).map(|token| "w".repeat(token % 17)).collect();
            let panels = vec![Panel::new("", (1..=tokens).map(|keys| vec![Some(0.5); keys]).collect())];
            let pattern = Heatmap::by_layer("query", labels.clone(), panels, Scale::Weights, "weight");
            assert_legible(Figure::new(
                &format!("pattern of {tokens}"),
                "",
                "",
                Heatmap { columns: labels, ..pattern },
            ));

            let node = |index: usize| Node { label: "a63.h63".into(), row: index % layers, is_shaded: false };
            let link = |to: usize| Link { from: to - 1, to, port: Some(to % 3), value: to as f64 - 3.0 };
            let network = Network {
                rows: vec!["heads 63".into(); layers],
                nodes: (0..tokens).map(node).collect(),
                links: (1..tokens).map(link).collect(),
                signs: ["up".into(), "down".into()],
            };
            assert_legible(Figure::new(&format!("network {layers} by {tokens}"), "", "", network));

            let series = |index: usize| {
                let points = (0..=layers).map(|layer| Point::new(layer as f64, -1234.5 * (index * layer) as f64));
                Series::new(format!("series {index} with a name"), index, Style::Solid, points)
            };
            let chart = Chart {
                series: (0..13).map(series).collect(),
                ..Chart::new("layer", "a rather long label for the axis")
            };
            let findings = ["A finding.".to_owned(), "A long finding. ".repeat(30)];
            assert_legible(Figure::new(&format!("chart of {layers}"), "A title", "", chart).saying(findings));
        }
    }
}
