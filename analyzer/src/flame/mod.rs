//! Wall time by owner and stack.

pub(crate) mod fold;
mod svg;
pub(crate) mod tree;

use crate::Error;
use crate::owners::{Label, Owner};
use crate::rank::Rank;
use crate::text::printable;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use stepscope_traces::{Interval, Ns};

#[derive(Debug, Default, Clone)]
pub struct FlameOptions {
    /// Without it, all ranks are added together.
    pub rank: Option<u32>,
    /// Indices of steps, warm-up or not. Without it, all that are not warm-up.
    pub steps: Option<Range<usize>>,
}

/// Stacks whose widths sum exactly to the wall time of the chosen steps.
#[derive(Debug)]
pub struct FlameGraph {
    /// The frames above each owner, joined by `;`.
    stacks: BTreeMap<(Owner, String), Ns>,
    total: Ns,
    ranks: usize,
    /// Summed over the ranks.
    steps: usize,
    simulated: bool,
}

impl FlameGraph {
    pub(crate) fn new(ranks: &[Rank], options: &FlameOptions) -> Result<Self, Error> {
        let chosen: Vec<&Rank> =
            ranks.iter().filter(|rank| options.rank.is_none_or(|wanted| rank.number == wanted)).collect();
        if let (Some(wanted), []) = (options.rank, &chosen[..]) {
            return Err(Error::NoSuchRank(wanted));
        }
        let count = chosen.iter().map(|rank| rank.steps().count()).max().unwrap_or(0);
        if let Some(wanted) =
            options.steps.clone().filter(|wanted| wanted.is_empty() || wanted.start >= count)
        {
            return Err(Error::NoSuchSteps { wanted, count });
        }
        let mut graph =
            Self { stacks: BTreeMap::new(), total: 0, ranks: chosen.len(), steps: 0, simulated: false };
        for (capture, windows) in chosen.iter().flat_map(|rank| rank.measured(options.steps.as_ref())) {
            graph.simulated |= capture.timeline.origin.simulated;
            let opens_a_step = |window: &&Interval| {
                capture.steps.binary_search_by_key(&window.start, |step| step.time.start).is_ok()
            };
            graph.steps += windows.iter().filter(opens_a_step).count();
            for (owner, frames, time) in fold::stacks(capture, &windows) {
                graph.total = graph.total.checked_add(time).ok_or(Error::TooLong)?;
                let frames: Vec<String> = frames.iter().map(|name| frame(name)).collect();
                *graph.stacks.entry((owner, frames.join(";"))).or_default() += time;
            }
        }
        Ok(graph)
    }

    pub fn write_svg(&self, out: &mut dyn Write) -> io::Result<()> {
        svg::write(self, out)
    }

    /// One line for each stack: its frames, joined by `;`, and its nanoseconds.
    pub fn write_folded(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        for ((owner, frames), time) in &self.stacks {
            writeln!(out, "{}{}{frames} {time}", owner.key(), if frames.is_empty() { "" } else { ";" })?;
        }
        out.flush()
    }
}

/// A name that stays one frame in the folded format, whichever tool reads it.
fn frame(name: &str) -> String {
    let name = printable(name.trim_matches(' ')).replace(';', "\u{ff1b}");
    let is_number = |word: &str| word.chars().all(|c| c.is_ascii_digit() || c == '.');
    match name.trim().rsplit_once(' ') {
        _ if name.trim().is_empty() => "(unnamed)".into(),
        // A number after a space would be read as the first of a differential graph's two counts.
        Some((words, last)) if is_number(last) => format!("{words}\u{a0}{last}"),
        _ => name,
    }
}
