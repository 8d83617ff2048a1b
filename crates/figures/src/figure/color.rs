//! Colours that people with any common colour blindness can tell apart.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Color(pub [u8; 3]);

const fn hex(rgb: u32) -> Color {
    Color([(rgb >> 16) as u8, (rgb >> 8) as u8, rgb as u8])
}

pub(super) const INK: Color = hex(0x1a1a1a);
pub(super) const GREY: Color = hex(0x707070);
pub(super) const FAINT: Color = hex(0xe6e6e6);
pub(super) const WHITE: Color = hex(0xffffff);
pub(super) const ACCENT: Color = hex(0xe8590c);

/// Okabe and Ito's palette, without its yellow.
pub fn series(index: usize) -> Color {
    [0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x1a1a1a].map(hex)[index % 7]
}

/// ColorBrewer's blue-to-red scale, which is near white at one half.
pub(super) fn diverging(share: f64) -> Color {
    along(
        &[0x053061, 0x2166ac, 0x4393c3, 0x92c5de, 0xd1e5f0, 0xf7f7f7, 0xfddbc7, 0xf4a582, 0xd6604d, 0xb2182b, 0x67001f],
        share,
    )
}

/// The viridis colour scale.
pub(super) fn sequential(share: f64) -> Color {
    along(&[0x440154, 0x472d7b, 0x3b528b, 0x2c728e, 0x21918c, 0x28ae80, 0x5ec962, 0xaddc30, 0xfde725], share)
}

/// ColorBrewer's scale of blues, from near white.
pub(super) fn blues(share: f64) -> Color {
    along(&[0xf7fbff, 0xc6dbef, 0x6baed6, 0x2171b5, 0x08306b], share)
}

fn along(stops: &[u32], share: f64) -> Color {
    let place = share.clamp(0.0, 1.0) * (stops.len() - 1) as f64;
    let index = (place as usize).min(stops.len() - 2);
    hex(stops[index]).mixed(hex(stops[index + 1]), place - index as f64)
}

impl Color {
    pub fn mixed(self, other: Self, share: f64) -> Self {
        Self([0, 1, 2].map(|i| (f64::from(self.0[i]) * (1.0 - share) + f64::from(other.0[i]) * share).round() as u8))
    }

    /// The colour for legible text on this background.
    pub fn contrast(self) -> Self {
        let [r, g, b] = self.0.map(f64::from);
        if 0.299 * r + 0.587 * g + 0.114 * b > 130.0 { INK } else { WHITE }
    }
}

impl fmt::Display for Color {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{:02x}{:02x}{:02x}", self.0[0], self.0[1], self.0[2])
    }
}
