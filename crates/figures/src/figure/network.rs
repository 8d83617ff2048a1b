//! A graph in rows, read from the bottom up. A link may end at a *port* of its node: a head's q, k or v input.

use super::Key;
use super::canvas::{Anchor, Canvas, MARGIN, Stroke, Xy, text_width};
use super::color::{self, Color, FAINT, GREY, INK, WHITE};
use crate::mean;
use crate::text::shortened;

const NODE: Xy = (62.0, 20.0);
/// The distance from one node of a row to the next, and from one row to the next.
const PITCH: Xy = (92.0, 58.0);
const LEAST_WIDTH: f64 = 700.0;
/// The room for the ports' letters under a node.
const PORT_HEIGHT: f64 = 13.0;
/// How far a link may bow sideways to miss the nodes between its ends, in order of preference.
const BOWS: [f64; 13] = [0.0, 25.0, -25.0, 55.0, -55.0, 75.0, -75.0, 100.0, -100.0, 140.0, -140.0, 190.0, -190.0];
const PORTS: [(char, Option<(f64, f64)>); 3] = [('q', Some((9.0, 4.0))), ('k', Some((3.0, 3.0))), ('v', None)];

pub struct Network {
    /// The rows' labels, from the bottom.
    pub rows: Vec<String>,
    pub nodes: Vec<Node>,
    pub links: Vec<Link>,
    /// What a positive and a negative value mean.
    pub signs: [String; 2],
}

pub struct Node {
    pub label: String,
    pub row: usize,
    pub is_shaded: bool,
}

/// An edge of the graph. `from` and `to` are indices into the nodes.
pub struct Link {
    pub from: usize,
    pub to: usize,
    /// The input of a head that the link ends at: 0 for `q`, 1 for `k` and 2 for `v`.
    pub port: Option<usize>,
    pub value: f64,
}

/// The colour for a value's sign: warm for positive, as in a heatmap.
fn sign_color(value: f64) -> Color {
    color::series(usize::from(value >= 0.0))
}

fn port_x(node_x: f64, port: Option<usize>) -> f64 {
    node_x + port.map_or(0.0, |port| (port as f64 - 1.0) * NODE.0 / 3.0)
}

/// A cubic Bézier curve, whose two inner control points have these values of x.
fn curve(from: Xy, to: Xy, [first, second]: [f64; 2]) -> Vec<Xy> {
    let rise = (from.1 - to.1) / 3.0;
    let controls = [from, (first, from.1 - rise), (second, to.1 + rise), to];
    let steps = (rise / 3.0).clamp(24.0, 60.0) as u32;
    let point = |step: u32| {
        let t = f64::from(step) / f64::from(steps);
        let weights = [(1.0 - t).powi(3), 3.0 * t * (1.0 - t).powi(2), 3.0 * t * t * (1.0 - t), t.powi(3)];
        controls
            .iter()
            .zip(weights)
            .fold((0.0, 0.0), |sum, (at, weight)| (sum.0 + weight * at.0, sum.1 + weight * at.1))
    };
    (0..=steps).map(point).collect()
}

impl Network {
    /// Each node's x. Rows are staggered, and in each a node stands near those that it is linked to.
    fn spread(&self, width: f64) -> Vec<f64> {
        let mut xs = vec![0.0; self.nodes.len()];
        for sweep in 0..4 {
            for row in 0..self.rows.len() {
                let pull = |node: usize| {
                    let own = self.links.iter().filter(|link| sweep > 0 && (link.from == node || link.to == node));
                    mean(own.map(|link| xs[link.from + link.to - node]).chain([xs[node]]))
                };
                let own = (0..self.nodes.len()).filter(|&node| self.nodes[node].row == row);
                let mut own: Vec<(usize, f64)> = own.map(|node| (node, pull(node))).collect();
                own.sort_by(|a, b| a.1.total_cmp(&b.1));

                let slot = width / own.len() as f64;
                let is_end = row == 0 || row + 1 == self.rows.len();
                // Multiples of the golden ratio keep any few rows in a run well apart.
                let stagger = if is_end { 0.0 } else { (row as f64 * 0.618).fract() - 0.5 };
                for (place, &(node, _)) in own.iter().enumerate() {
                    xs[node] = (place as f64 + 0.5) * slot + 0.8 * stagger * (slot - PITCH.0);
                }
            }
        }
        xs
    }

    pub(super) fn draw(&self, canvas: &mut Canvas, top: f64) -> Vec<(Key, String)> {
        let left = MARGIN + 16.0 + self.rows.iter().map(|label| text_width(label, 11.0)).fold(0.0, f64::max);
        let fullest = (0..self.rows.len()).map(|row| self.nodes.iter().filter(|node| node.row == row).count()).max();
        let width = (fullest.unwrap_or(0) as f64 * PITCH.0).max(LEAST_WIDTH);
        let row_y = |row: usize| top + NODE.1 + (self.rows.len() - 1 - row) as f64 * PITCH.1;
        let centres: Vec<Xy> =
            self.nodes.iter().zip(self.spread(width)).map(|(node, x)| (left + x, row_y(node.row))).collect();
        for (row, label) in self.rows.iter().enumerate() {
            canvas.line(vec![(left, row_y(row)), (left + width, row_y(row))], Stroke::solid(FAINT, 0.5));
            canvas.text((MARGIN, row_y(row)), label, 11.0, Anchor::Start, GREY);
        }

        // The strongest links are drawn last, and so on top.
        let mut links: Vec<&Link> = self.links.iter().collect();
        links.sort_by(|a, b| a.value.abs().total_cmp(&b.value.abs()));
        let largest = links.last().map_or(0.0, |link| link.value.abs()).max(f64::MIN_POSITIVE);
        for link in &links {
            let strength = (link.value.abs() / largest).sqrt();
            let color = WHITE.mixed(sign_color(link.value), (0.25 + 1.3 * strength).min(1.0));
            let dashes = link.port.and_then(|port| PORTS[port].1);
            let stroke = Stroke { color, width: (6.0 + 34.0 * strength).round() / 10.0, dashes };
            canvas.line(route(link, &centres, [left, left + width]), stroke);
        }
        for (index, &centre) in centres.iter().enumerate() {
            self.draw_node(canvas, index, centre);
        }

        let signs =
            [1.0, -1.0].iter().zip(&self.signs).map(|(&sign, label)| (Key::Patch(sign_color(sign)), label.clone()));
        let port = |(letter, dashes)| {
            (Key::Line(Stroke { color: GREY, width: 1.8, dashes }), format!("into a head's {letter}"))
        };
        let mut keys: Vec<_> = signs.chain(PORTS.map(port)).collect();
        keys[4].1 += ", or any other node";
        keys
    }

    fn draw_node(&self, canvas: &mut Canvas, index: usize, (x, y): Xy) {
        let node = &self.nodes[index];
        let incoming = || self.links.iter().filter(move |link| link.to == index);
        let source = |link: &Link| {
            let port = link.port.map_or(String::new(), |port| format!(" to {}", PORTS[port].0));
            format!("{}{port} {:+.3}", self.nodes[link.from].label, link.value)
        };
        let sources: Vec<String> = incoming().map(source).collect();
        let tip =
            (!sources.is_empty()).then(|| format!("Into {}: {}", node.label, shortened(&sources.join(", "), 400)));
        let corner = (x - NODE.0 / 2.0, y - NODE.1 / 2.0);
        canvas.rect(corner, NODE, if node.is_shaded { FAINT } else { WHITE }, tip);
        canvas.outline(corner, NODE, Stroke::solid(INK, 1.0));
        canvas.text((x, y), &node.label, 11.0, Anchor::Middle, INK);
        for (port, (letter, _)) in
            PORTS.iter().enumerate().filter(|&(port, _)| incoming().any(|link| link.port == Some(port)))
        {
            let (x, y) = (port_x(x, Some(port)), y + NODE.1 / 2.0 + 0.5);
            canvas.rect((x - 7.0, y), (14.0, PORT_HEIGHT), INK, None);
            canvas.text((x, y + 0.4 * PORT_HEIGHT), &letter.to_string(), 10.0, Anchor::Middle, WHITE);
        }
    }
}

/// The curve that passes behind the fewest nodes, and stays between two values of x.
fn route(link: &Link, centres: &[Xy], [left, right]: [f64; 2]) -> Vec<Xy> {
    let from = (centres[link.from].0, centres[link.from].1 - NODE.1 / 2.0);
    let under = NODE.1 / 2.0 + if link.port.is_some() { PORT_HEIGHT } else { 0.0 };
    let to = (port_x(centres[link.to].0, link.port), centres[link.to].1 + under);
    let is_hidden = |&&(x, y): &&Xy| {
        let covers = |&(node, at): &(usize, &Xy)| {
            let is_end = node == link.from || node == link.to;
            !is_end && (x - at.0).abs() < NODE.0 / 2.0 + 6.0 && (-NODE.1..NODE.1 + PORT_HEIGHT).contains(&(y - at.1))
        };
        x < left || x > right || centres.iter().enumerate().any(|node| covers(&node))
    };
    let gentle = BOWS.into_iter().filter(|bow| bow.abs() <= 0.9 * (from.1 - to.1));
    // A curve crosses over halfway, late or early.
    let controls = gentle.flat_map(|bow| [[from.0, to.0], [from.0; 2], [to.0; 2]].map(|xs| xs.map(|x| x + bow)));
    controls
        .map(|xs| curve(from, to, xs))
        .min_by_key(|points| points.iter().filter(is_hidden).count())
        .unwrap_or_default()
}
