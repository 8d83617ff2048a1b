//! Heatmaps: panels side by side on one scale, with a label on every row and a colour bar.

use super::canvas::{Anchor, Canvas, LINE_HEIGHT, MARGIN, Stroke, text_width};
use super::color::{self, ACCENT, Color, GREY, INK, WHITE};
use super::{Key, ticks};
use crate::text::shortened;

/// The colour of a cell that has no value.
const BLANK: Color = Color([0xc8; 3]);

pub struct Heatmap {
    pub x_label: String,
    pub y_label: String,
    /// The number of the first column.
    pub first_column: usize,
    /// The columns' labels, if they are not numbered.
    pub columns: Vec<String>,
    /// The rows' labels, from the top.
    pub rows: Vec<String>,
    pub panels: Vec<Panel>,
    pub scale: Scale,
    pub bar_label: String,
    /// A value that is marked on the colour bar, with its name.
    pub bar_mark: Option<(f64, String)>,
}

#[derive(Default)]
pub struct Panel {
    pub title: String,
    /// The cells' values, as `[row][column]`.
    pub cells: Vec<Vec<Option<f64>>>,
    /// Text to write in the cells, if any.
    pub texts: Vec<Vec<String>>,
    pub marks: Vec<(Mark, String)>,
}

#[derive(Clone, Copy)]
pub enum Scale {
    /// A scale centred on 0, and as wide as the data.
    Diverging,
    Sequential(f64, f64),
    /// A scale from 0 to 1, for values that are mostly near 0.
    Weights,
}

pub enum Mark {
    /// An outline around the cell at a row and a column.
    Cell(usize, usize),
    /// Outlines of one look around several cells, each as `[row, column]`.
    Cells(Vec<[usize; 2]>),
    /// A line at the left edge of a column.
    Column(usize),
    /// A stepped line, given for each column as the number of rows above it.
    Front(Vec<usize>),
}

impl Panel {
    pub fn new(title: &str, cells: Vec<Vec<Option<f64>>>) -> Self {
        Self { title: title.into(), cells, ..Self::default() }
    }
}

fn widest<'a>(texts: impl IntoIterator<Item = &'a String>, size: f64) -> f64 {
    texts.into_iter().map(|text| text_width(text, size)).fold(0.0, f64::max)
}

impl Heatmap {
    /// A heatmap with a column for each layer.
    pub fn by_layer(y_label: &str, rows: Vec<String>, panels: Vec<Panel>, scale: Scale, bar_label: &str) -> Self {
        Self {
            x_label: "layer".into(),
            y_label: y_label.into(),
            first_column: 0,
            columns: Vec::new(),
            rows,
            panels,
            scale,
            bar_label: bar_label.into(),
            bar_mark: None,
        }
    }

    fn range(&self) -> (f64, f64) {
        let values = self.panels.iter().flat_map(|panel| panel.cells.iter().flatten().flatten());
        let extent = values.fold(0.01, |extent, value| value.abs().max(extent)).min(1e300);
        match self.scale {
            Scale::Diverging => (-extent, extent),
            Scale::Sequential(low, high) => (low, high),
            Scale::Weights => (0.0, 1.0),
        }
    }

    fn color(&self, share: f64) -> Color {
        match self.scale {
            Scale::Diverging => color::diverging(share),
            Scale::Sequential(..) => color::sequential(share),
            Scale::Weights => color::blues(share),
        }
    }

    pub(super) fn draw(&self, canvas: &mut Canvas, top: f64) -> Vec<(Key, String)> {
        let labels: Vec<String> = self.rows.iter().map(|label| shortened(label, 44)).collect();
        let columns = self.panels.iter().flat_map(|panel| &panel.cells).map(Vec::len).max().unwrap_or(0).max(1);
        let (rows, count) = (labels.len().max(1) as f64, self.panels.len().max(1) as f64);
        // Cells grow until the panels are large enough for the text in and around them.
        let texts = self.panels.iter().flat_map(|panel| panel.texts.iter().flatten());
        let titles = self.panels.iter().map(|panel| &panel.title).chain([&self.x_label]);
        let least_width = (widest(titles, 12.0) / columns as f64).max(widest(texts, 11.0) + 8.0);
        let least_height = (widest([&self.y_label, &self.bar_label], 12.0).max(120.0) / rows).max(14.0);
        let even_width = 760.0 / count / columns as f64;
        let height = (280.0 / rows).min(28.0).max(least_height).ceil();
        // Column labels are rotated, under square cells, if they equal the row labels or are too wide to fit.
        let label_width = widest(&self.columns, 11.0) + 8.0;
        let is_crowded = label_width > even_width.max(least_width + 24.0);
        let is_upright = !self.columns.is_empty() && (is_crowded || self.columns == self.rows);
        let width = if is_upright { height } else { even_width.clamp(8.0, 36.0).max(label_width) };
        let width = width.max(least_width).ceil();

        let top = top + if self.panels.iter().any(|panel| !panel.title.is_empty()) { 20.0 } else { 0.0 };
        let mut left = (MARGIN + LINE_HEIGHT + 14.0 + widest(&labels, 11.0)).ceil();
        canvas.text((MARGIN + 6.0, top + rows * height / 2.0), &self.y_label, 12.0, Anchor::Upright, INK);
        for (row, label) in labels.iter().enumerate() {
            canvas.text((left - 6.0, top + (row as f64 + 0.5) * height), label, 11.0, Anchor::End, INK);
        }
        let mut keys = Vec::new();
        for panel in &self.panels {
            let grid = Grid { left, top, width, height, columns, rows: labels.len(), is_upright };
            self.draw_panel(canvas, panel, &grid, &labels);
            for key in grid.draw_marks(canvas, &panel.marks) {
                keys.extend((!keys.contains(&key)).then_some(key));
            }
            left += columns as f64 * width + 24.0;
        }
        keys.extend(self.draw_bar(canvas, left, top, (rows * height).min(280.0)));
        keys
    }

    fn draw_panel(&self, canvas: &mut Canvas, panel: &Panel, grid: &Grid, labels: &[String]) {
        let ((low, high), (right, bottom)) = (self.range(), grid.corner(grid.rows, grid.columns));
        for (row, (cells, label)) in panel.cells.iter().zip(labels).enumerate() {
            // A label that is a bare number needs its axis's name.
            let label =
                if label.parse::<usize>().is_ok() { format!("{} {label}", self.y_label) } else { label.clone() };
            for (column, value) in cells.iter().enumerate() {
                let color = value.map_or(BLANK, |value| self.color((value - low) / (high - low)));
                let name =
                    self.columns.get(column).cloned().unwrap_or_else(|| (self.first_column + column).to_string());
                let tip = value.map(|value| format!("{label}; {} {name}: {value:.3}", self.x_label));
                let (x, y) = grid.corner(row, column);
                canvas.rect((x, y), (grid.width, grid.height), color, tip);
                if let Some(text) = panel.texts.get(row).and_then(|texts| texts.get(column)) {
                    canvas.text(
                        (x + grid.width / 2.0, y + grid.height / 2.0),
                        text,
                        11.0,
                        Anchor::Middle,
                        color.contrast(),
                    );
                }
            }
        }
        canvas.outline((grid.left, grid.top), (right - grid.left, bottom - grid.top), Stroke::solid(GREY, 0.7));
        let (first, last) = (self.first_column as f64, (self.first_column + grid.columns - 1) as f64);
        let room = (right - grid.left) / (text_width(&last.to_string(), 11.0) + 8.0);
        let named = (self.first_column..).zip(&self.columns).map(|(number, name)| (number as f64, name.clone()));
        let numbered =
            ticks(first - 0.4, last + 0.4, room.max(1.0), true).into_iter().filter(|_| self.columns.is_empty());
        for (number, label) in named.chain(numbered) {
            let x = grid.left + (number - first + 0.5) * grid.width;
            canvas.line(vec![(x, bottom), (x, bottom + 4.0)], Stroke::solid(INK, 1.0));
            if grid.is_upright {
                canvas.text((x, bottom + 7.0 + text_width(&label, 11.0) / 2.0), &label, 11.0, Anchor::Upright, INK);
            } else {
                canvas.text((x, bottom + 14.0), &label, 11.0, Anchor::Middle, INK);
            }
        }
        let labels_height = if grid.is_upright { widest(&self.columns, 11.0) } else { 14.0 };
        canvas.text(
            ((grid.left + right) / 2.0, bottom + 20.0 + labels_height),
            &self.x_label,
            12.0,
            Anchor::Middle,
            INK,
        );
        canvas.text(((grid.left + right) / 2.0, grid.top - 12.0), &panel.title, 12.0, Anchor::Middle, INK);
    }

    fn draw_bar(&self, canvas: &mut Canvas, left: f64, top: f64, height: f64) -> Option<(Key, String)> {
        let ((low, high), steps) = (self.range(), (height / 2.0).floor());
        for step in (0..steps as u32).map(f64::from) {
            canvas.rect((left, top + 2.0 * step), (14.0, 2.0), self.color(1.0 - (step + 0.5) / steps), None);
        }
        let ticks = ticks(low, high, (height / 34.0).max(3.0), false);
        let to_y = |value: f64| top + 2.0 * steps * (high - value) / (high - low);
        for (value, label) in &ticks {
            let y = to_y(*value);
            canvas.line(vec![(left + 14.0, y), (left + 18.0, y)], Stroke::solid(INK, 1.0));
            canvas.text((left + 21.0, y), label, 11.0, Anchor::Start, INK);
        }
        let x = left + 35.0 + widest(ticks.iter().map(|(_, label)| label), 11.0);
        canvas.text((x, top + height / 2.0), &self.bar_label, 12.0, Anchor::Upright, INK);

        let (value, name) = self.bar_mark.as_ref()?;
        let (y, mark) = (to_y(value.clamp(low, high)), Stroke::solid(color::series(3), 2.4));
        for stroke in [Stroke::solid(WHITE, 4.4), mark] {
            canvas.line(vec![(left - 6.0, y), (left + 14.0, y)], stroke);
        }
        Some((Key::Line(mark), name.clone()))
    }
}

/// Where a panel's cells are.
struct Grid {
    left: f64,
    top: f64,
    width: f64,
    height: f64,
    columns: usize,
    rows: usize,
    /// Whether the columns' labels read upwards.
    is_upright: bool,
}

impl Grid {
    /// A cell's top left corner.
    fn corner(&self, row: usize, column: usize) -> (f64, f64) {
        (self.left + column.min(self.columns) as f64 * self.width, self.top + row.min(self.rows) as f64 * self.height)
    }

    fn outline(&self, canvas: &mut Canvas, cells: &[[usize; 2]], color: Color) -> Key {
        let stroke = Stroke::solid(color, 2.0);
        for stroke in [Stroke::solid(WHITE, 3.6), stroke] {
            for &[row, column] in cells {
                canvas.outline(self.corner(row, column), (self.width, self.height), stroke);
            }
        }
        Key::Outline(stroke)
    }

    /// Each mark lies on a white line, so that it shows on any colour.
    fn draw_marks(&self, canvas: &mut Canvas, marks: &[(Mark, String)]) -> Vec<(Key, String)> {
        let (halo, mut keys) = (Stroke::solid(WHITE, 3.6), Vec::new());
        for (index, (mark, label)) in marks.iter().enumerate() {
            let (points, stroke) = match mark {
                &Mark::Cell(row, column) => {
                    let color = if index == 0 { INK } else { color::series(2) };
                    keys.push((self.outline(canvas, &[[row, column]], color), label.clone()));
                    continue;
                }
                Mark::Cells(cells) => {
                    keys.push((self.outline(canvas, cells, INK), label.clone()));
                    continue;
                }
                &Mark::Column(column) => (
                    vec![self.corner(0, column), self.corner(self.rows, column)],
                    Stroke::solid(INK, 1.8).dashed(5.0, 3.0),
                ),
                Mark::Front(rows) => {
                    let steps = rows
                        .iter()
                        .enumerate()
                        .flat_map(|(column, &row)| [self.corner(row, column), self.corner(row, column + 1)]);
                    (steps.collect(), Stroke::solid(ACCENT, 2.0))
                }
            };
            canvas.line(points.clone(), halo);
            canvas.line(points, stroke);
            keys.push((Key::Line(stroke), label.clone()));
        }
        keys
    }
}
