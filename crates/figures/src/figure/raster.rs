//! A canvas as PNG. plotters fills the shapes at twice the final size, and averaging smooths their edges. Glyphs are
//! placed here, since plotters drops their side bearings.

use ab_glyph::{Font, point};
use plotters::prelude::{BitMapBackend, DrawingBackend, RGBColor};
use plotters::style::Color as _;

use super::canvas::{Anchor, BASELINE, Canvas, FONT, Shape, Stroke, Text, Xy, text_width};
use super::color::Color;
use crate::error::failure;
use crate::{Error, Result};

/// PNG pixels per SVG pixel, unless that would give more than `MOST_PIXELS` in all.
const SCALE: f64 = 2.0;
const MOST_PIXELS: f64 = 8e6;

struct Raster<'a> {
    backend: BitMapBackend<'a>,
    scale: f64,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    failure!("cannot draw a figure: {cause}")
}

fn paint(Color([r, g, b]): Color) -> RGBColor {
    RGBColor(r, g, b)
}

impl Canvas {
    pub fn png(&self) -> Result<Vec<u8>> {
        let scale = SCALE.min((MOST_PIXELS / (self.size.0 * self.size.1)).sqrt());
        let [width, height] = [self.size.0, self.size.1].map(|length| (length * scale).ceil() as usize);
        let mut large = vec![255; 4 * 3 * width * height];
        let backend = BitMapBackend::with_buffer(&mut large, (2 * width as u32, 2 * height as u32));
        let mut raster = Raster { backend, scale: 2.0 * scale };
        self.shapes.iter().try_for_each(|shape| raster.shape(shape))?;
        drop(raster);

        let mut pixels = vec![0; 3 * width * height];
        for (row, two_rows) in pixels.chunks_mut(3 * width).zip(large.chunks(12 * width)) {
            let (upper, lower) = two_rows.split_at(6 * width);
            for ((pixel, a), b) in row.chunks_exact_mut(3).zip(upper.chunks_exact(6)).zip(lower.chunks_exact(6)) {
                for c in 0..3 {
                    pixel[c] =
                        ((u16::from(a[c]) + u16::from(a[c + 3]) + u16::from(b[c]) + u16::from(b[c + 3])) / 4) as u8;
                }
            }
        }
        let mut file = Vec::new();
        let mut encoder = png::Encoder::new(&mut file, width as u32, height as u32);
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::Fast);
        encoder.set_adaptive_filter(png::AdaptiveFilterType::Adaptive);
        encoder.write_header().and_then(|mut writer| writer.write_image_data(&pixels)).map_err(failed)?;
        Ok(file)
    }
}

impl Raster<'_> {
    fn pixel(&self, (x, y): Xy) -> (i32, i32) {
        ((x * self.scale).round() as i32, (y * self.scale).round() as i32)
    }

    fn shape(&mut self, shape: &Shape) -> Result<()> {
        match shape {
            Shape::Rect { at, size, color, .. } => {
                let (from, to) = (self.pixel(*at), self.pixel((at.0 + size.0, at.1 + size.1)));
                self.backend.draw_rect(from, to, &paint(*color), true).map_err(failed)
            }
            Shape::Polygon { corners, color, .. } => self.polygon(corners, *color),
            Shape::Line(points, stroke) => self.line(points, stroke),
            Shape::Text(text) => self.text(text),
        }
    }

    fn polygon(&mut self, corners: &[Xy], color: Color) -> Result<()> {
        let corners: Vec<_> = corners.iter().map(|&corner| self.pixel(corner)).collect();
        self.backend.fill_polygon(corners, &paint(color)).map_err(failed)
    }

    /// Each dash, or each segment of a solid line, is a thin rectangle.
    fn line(&mut self, points: &[Xy], &Stroke { color, width, dashes }: &Stroke) -> Result<()> {
        let mut travelled = 0.0;
        for (&(x, y), to) in points.iter().zip(points.iter().skip(1)) {
            let length = (to.0 - x).hypot(to.1 - y);
            if !(length > 0.0 && length < 1e6) {
                continue;
            }
            let (dx, dy, half) = ((to.0 - x) / length, (to.1 - y) / length, width / 2.0);
            let pieces: Vec<Xy> = dashes.map_or(vec![(-half, length + half)], |(dash, gap)| {
                let starts = (0..).map(|i| f64::from(i) * (dash + gap) - travelled % (dash + gap));
                starts
                    .take_while(|&start| start < length)
                    .map(|start| (start.max(0.0), (start + dash).min(length)))
                    .collect()
            });
            for (start, end) in pieces.into_iter().filter(|(start, end)| start < end) {
                let corner = |(along, across): Xy| (x + along * dx - across * dy, y + along * dy + across * dx);
                self.polygon(&[(start, half), (end, half), (end, -half), (start, -half)].map(corner), color)?;
            }
            travelled += length;
        }
        Ok(())
    }

    fn text(&mut self, Text { at, text, size, anchor, color }: &Text) -> Result<()> {
        let ((x, y), size) = (self.pixel(*at), size * self.scale);
        let lead = match anchor {
            Anchor::Start => 0.0,
            Anchor::Middle | Anchor::Upright => 0.5,
            Anchor::End => 1.0,
        };
        let height = size as f32 * FONT.height_unscaled() / FONT.units_per_em().unwrap_or(2048.0);
        let (mut pen, mut outcome) = (-lead * text_width(text, size), Ok(()));
        for c in text.chars() {
            let glyph = FONT.glyph_id(c).with_scale_and_position(height, point(pen as f32, (BASELINE * size) as f32));
            pen += text_width(c.encode_utf8(&mut [0; 4]), size);
            let Some(outline) = FONT.outline_glyph(glyph) else { continue };
            let corner = outline.px_bounds().min;
            outline.draw(|across, down, cover| {
                let (across, down) = (corner.x as i32 + across as i32, corner.y as i32 + down as i32);
                let place = if *anchor == Anchor::Upright { (x + down, y - across) } else { (x + across, y + down) };
                if cover > 0.01 && outcome.is_ok() {
                    outcome =
                        self.backend.draw_pixel(place, paint(*color).mix(f64::from(cover.min(1.0))).to_backend_color());
                }
            });
        }
        outcome.map_err(failed)
    }
}
