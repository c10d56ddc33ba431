//! The differential flame graph.
//!
//! inferno's is as wide as the second run alone, which hides the very stacks that a fix removed.

use crate::base::text::shortened;
use crate::diff::summary::time;
use crate::job::flame::tree::{Block, Tree};
use crate::render::escape::html;
use std::io::{self, Write};

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const ROW: usize = 17;
const HEADING: usize = 56;
const CHARACTER_WIDTH: f64 = 7.3;

pub(super) fn write(tree: &Tree, title: &str, key: &str, out: &mut dyn Write) -> io::Result<()> {
    let scale = (WIDTH - 2.0 * MARGIN) / tree.width;
    let visible = || tree.blocks.iter().filter(|block| block.width * scale >= 0.2);
    let height = HEADING + ROW * visible().map(|block| block.depth + 2).max().unwrap_or(0);
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="monospace" font-size="12">"#
    )?;
    writeln!(out, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
    writeln!(
        out,
        r#"<text x="{MARGIN}" y="22" font-size="17">{title}</text><text x="{MARGIN}" y="42">{key}</text>"#
    )?;
    for Block { name, depth, left, width, times: [before, after], .. } in visible() {
        let (x, y, width) = (MARGIN + left * scale, height - ROW * (depth + 1) - ROW / 2, width * scale);
        write!(out, "<g><title>{}: {} before, {} after</title>", html(name), time(*before), time(*after))?;
        let fill = colour(*before, *after);
        write!(
            out,
            r#"<rect x="{x:.2}" y="{y}" width="{width:.2}" height="{ROW}" fill="{fill}" stroke="white" stroke-width="0.5"/>"#
        )?;
        if let room @ 4.. = ((width - 6.0) / CHARACTER_WIDTH) as usize {
            write!(
                out,
                r#"<text x="{:.2}" y="{}">{}</text>"#,
                x + 3.0,
                y + 12,
                html(&shortened(name, room))
            )?;
        }
        writeln!(out, "</g>")?;
    }
    writeln!(out, "</svg>")
}

/// Orange for more time and blue for less, the stronger the more the frame changed.
fn colour(before: f64, after: f64) -> String {
    let change = (after - before) / before.max(after);
    let (base, strength) = match change {
        ..-0.02 => ([86.0, 180.0, 233.0], (-change).sqrt()),
        0.02.. => ([224.0, 112.0, 31.0], change.sqrt()),
        _ => ([163.0, 169.0, 177.0], 0.35),
    };
    let [r, g, b] = base.map(|channel: f64| (255.0 - (255.0 - channel) * strength) as u8);
    format!("#{r:02x}{g:02x}{b:02x}")
}
