//! Draws the ratios to the fastest peer as bars, in SVG.

use std::fmt::Write;

const LEFT: f64 = 330.0;
const WIDTH: f64 = 360.0;
const ROW: f64 = 24.0;

/// Each row has its title, the fastest peer, and how many times as fast gradlo is. The scale is
/// logarithmic, so a bar to the left is a loss of the same factor.
pub fn draw(rows: &[(String, String, f64)]) -> String {
    let x = |ratio: f64| LEFT + WIDTH * (ratio.clamp(0.25, 16.0) / 0.25).log2() / 6.0;
    let bottom = 40.0 + ROW * rows.len() as f64;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='820' height='{}' font-family='sans-serif' \
         font-size='13'>\n<rect width='100%' height='100%' fill='white'/>\n<text x='{}' y='22' \
         text-anchor='middle' font-weight='bold'>How many times as fast as the fastest \
         peer</text>\n",
        bottom + 28.0,
        x(2.0),
    );
    for tick in [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0] {
        let (x, colour) = (x(tick), if tick == 1.0 { "black" } else { "#ddd" });
        let _ = writeln!(
            svg,
            "<path d='M{x} 34V{bottom}' stroke='{colour}'/><text x='{x}' y='{}' \
             text-anchor='middle'>{tick}×</text>",
            bottom + 18.0
        );
    }
    for (at, (title, peer, ratio)) in rows.iter().enumerate() {
        let (top, ends) = (40.0 + ROW * at as f64, [x(ratio.min(1.0)), x(ratio.max(1.0))]);
        let [title, peer] = [title, peer].map(|text| text.replace(['`', '<', '&'], ""));
        let _ = writeln!(
            svg,
            "<text x='{}' y='{y}' text-anchor='end'>{title}</text><rect x='{:.1}' y='{top}' \
             width='{:.1}' height='16' fill='{}'/><text x='{:.1}' y='{y}'>{ratio:.2}× \
             {peer}</text>",
            LEFT - 8.0,
            ends[0],
            ends[1] - ends[0],
            if *ratio < 1.0 { "#d55e00" } else { "#0072b2" },
            ends[1] + 6.0,
            y = top + 13.0,
        );
    }
    svg + "</svg>\n"
}
