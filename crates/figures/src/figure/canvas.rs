//! A canvas, which grows to hold the shapes that are drawn on it, and its SVG rendering.

use std::sync::LazyLock;

use ab_glyph::{Font, FontRef};

use super::color::Color;
use crate::text::plain;

pub(super) const MARGIN: f64 = 14.0;
pub(super) const LINE_HEIGHT: f64 = 16.0;
/// The distance from the middle of a line of text down to its baseline, in ems.
pub(super) const BASELINE: f64 = 0.35;

/// DejaVu Sans is wider than the fonts that stand in for it, so a layout that fits it fits them.
pub(super) static FONT: LazyLock<FontRef<'static>> =
    LazyLock::new(|| FontRef::try_from_slice(dejavu::sans::regular()).expect("the embedded font is valid"));

/// A point in pixels from the top left, or a size in pixels.
pub type Xy = (f64, f64);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stroke {
    pub color: Color,
    pub width: f64,
    /// The lengths of a dash and of a gap.
    pub dashes: Option<(f64, f64)>,
}

/// How text is aligned on its point. The point is always at the middle of the text's height.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Anchor {
    Start,
    Middle,
    End,
    /// Centred, and reading upwards.
    Upright,
}

pub struct Text {
    pub at: Xy,
    pub text: String,
    pub size: f64,
    pub anchor: Anchor,
    pub color: Color,
}

/// A shape on a canvas. Its `tip` is the tooltip that hovering over it shows.
pub enum Shape {
    Rect { at: Xy, size: Xy, color: Color, tip: Option<String> },
    Polygon { corners: Vec<Xy>, color: Color, tip: Option<String> },
    Line(Vec<Xy>, Stroke),
    Text(Text),
}

pub struct Canvas {
    title: String,
    pub(super) shapes: Vec<Shape>,
    /// The width and height that hold all the shapes, with a margin.
    pub size: Xy,
}

pub(super) fn text_width(text: &str, size: f64) -> f64 {
    // A glyph that the font lacks comes from another font, and may be a whole em or more.
    let em = FONT.units_per_em().unwrap_or(2048.0);
    let advance =
        |c: char| Some(FONT.glyph_id(c)).filter(|id| id.0 != 0).map_or(1.2 * em, |id| FONT.h_advance_unscaled(id));
    f64::from(text.chars().map(advance).sum::<f32>() / em) * size
}

impl Stroke {
    pub fn solid(color: Color, width: f64) -> Self {
        Self { color, width, dashes: None }
    }

    pub fn dashed(self, dash: f64, gap: f64) -> Self {
        Self { dashes: Some((dash, gap)), ..self }
    }
}

impl Text {
    /// The text's bounding box: left, top, right and bottom.
    pub fn bounds(&self) -> [f64; 4] {
        let ((x, y), width, half) = (self.at, text_width(&self.text, self.size), 0.55 * self.size);
        match self.anchor {
            Anchor::Start => [x, y - half, x + width, y + half],
            Anchor::Middle => [x - width / 2.0, y - half, x + width / 2.0, y + half],
            Anchor::End => [x - width, y - half, x, y + half],
            Anchor::Upright => [x - half, y - width / 2.0, x + half, y + width / 2.0],
        }
    }
}

impl Canvas {
    pub fn new(title: &str) -> Self {
        Self { title: title.into(), shapes: Vec::new(), size: (0.0, 0.0) }
    }

    fn hold(&mut self, (x, y): Xy) {
        self.size = (self.size.0.max((x + MARGIN).ceil()), self.size.1.max((y + MARGIN).ceil()));
    }

    /// The canvas's width, in the SVG's pixels.
    pub fn width(&self) -> usize {
        self.size.0.ceil() as usize
    }

    pub(super) fn rect(&mut self, at: Xy, size: Xy, color: Color, tip: Option<String>) {
        self.hold((at.0 + size.0, at.1 + size.1));
        self.shapes.push(Shape::Rect { at, size, color, tip });
    }

    pub fn line(&mut self, points: Vec<Xy>, stroke: Stroke) {
        points.iter().for_each(|&point| self.hold(point));
        self.shapes.push(Shape::Line(points, stroke));
    }

    pub(super) fn outline(&mut self, (x, y): Xy, (width, height): Xy, stroke: Stroke) {
        self.line(
            vec![(x, y), (x + width, y), (x + width, y + height), (x, y + height), (x, y), (x + width, y)],
            stroke,
        );
    }

    /// A circle, a square, a triangle or a diamond, so that series differ in more than colour.
    pub(super) fn marker(&mut self, (x, y): Xy, color: Color, shape: usize, tip: Option<String>) {
        let (sides, radius, turn) = [(16, 3.6, 0.0), (4, 4.4, 0.5), (3, 5.0, 0.0), (4, 4.6, 0.0)][shape % 4];
        let angles = (0..sides).map(|side| (f64::from(side) + turn) * std::f64::consts::TAU / f64::from(sides));
        let corners = angles.map(|angle| (x + radius * angle.sin(), y - radius * angle.cos())).collect();
        self.shapes.push(Shape::Polygon { corners, color, tip });
    }

    pub fn text(&mut self, at: Xy, text: &str, size: f64, anchor: Anchor, color: Color) {
        let text = Text { at, text: plain(text).replace('\n', "↵"), size, anchor, color };
        let [_, _, right, bottom] = text.bounds();
        self.hold((right, bottom));
        self.shapes.extend((!text.text.is_empty()).then_some(Shape::Text(text)));
    }

    #[cfg(test)]
    pub(super) fn text_boxes(&self) -> Vec<(&str, [f64; 4])> {
        let texts =
            self.shapes.iter().filter_map(|shape| if let Shape::Text(text) = shape { Some(text) } else { None });
        texts.map(|text| (text.text.as_str(), text.bounds())).collect()
    }

    /// Renders the canvas as SVG. With `for_page`, shapes carry their tooltips, and the root has no namespace.
    pub fn svg(&self, for_page: bool) -> String {
        let ((width, height), title) = (self.size, escaped(&self.title));
        let namespace = if for_page { "" } else { r#" xmlns="http://www.w3.org/2000/svg""# };
        let mut svg = format!(
            "<svg{namespace} width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" role=\"img\" \
             aria-label=\"{title}\" font-family=\"DejaVu Sans, Helvetica, Arial, sans-serif\">\n\
             <rect width=\"{width}\" height=\"{height}\" fill=\"#fff\"/>\n"
        );
        let list = |points: &[Xy]| points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ");
        let tipped = |tip: &Option<String>| {
            tip.as_ref().filter(|_| for_page).map_or(String::new(), |tip| format!(r#" data-tip="{}""#, escaped(tip)))
        };
        for shape in &self.shapes {
            svg += &match shape {
                Shape::Rect { at: (x, y), size: (w, h), color, tip } => {
                    let [x, y, w, h] = [x, y, w, h].map(|length| (length * 10.0).round() / 10.0);
                    format!(r#"<rect x="{x}" y="{y}" width="{w}" height="{h}" fill="{color}"{}/>"#, tipped(tip))
                }
                Shape::Polygon { corners, color, tip } => {
                    format!(r#"<polygon points="{}" fill="{color}"{}/>"#, list(corners), tipped(tip))
                }
                Shape::Line(points, Stroke { color, width, dashes }) => {
                    let dashes =
                        dashes.map_or(String::new(), |(dash, gap)| format!(r#" stroke-dasharray="{dash} {gap}""#));
                    let points = list(points);
                    format!(
                        r#"<polyline points="{points}" fill="none" stroke="{color}" stroke-width="{width}"{dashes}/>"#
                    )
                }
                Shape::Text(Text { at: (x, y), text, size, anchor, color }) => {
                    let placing = match anchor {
                        Anchor::Start => String::new(),
                        Anchor::Middle => r#" text-anchor="middle""#.into(),
                        Anchor::End => r#" text-anchor="end""#.into(),
                        Anchor::Upright => format!(r#" text-anchor="middle" transform="rotate(-90 {x:.1} {y:.1})""#),
                    };
                    let (y, text) = (y + BASELINE * size, escaped(text));
                    format!(r#"<text x="{x:.1}" y="{y:.1}" font-size="{size}" fill="{color}"{placing}>{text}</text>"#)
                }
            };
            svg.push('\n');
        }
        // Without this, viewers draw hairlines between the cells of a heatmap.
        svg.replacen('\n', "\n<style>rect{shape-rendering:crispEdges}</style>\n", 1) + "</svg>\n"
    }
}

fn escaped(text: &str) -> String {
    let text = plain(text).replace('\n', "↵");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
