//! A comparison as text, JSON, Markdown and HTML.

use super::setup::Setup;
use super::time::time;
use super::{Change, Diff, MEDIAN, Verdict, svg};
use crate::html::page::{self as html, Figure};
use crate::owners::{Cause, Label, LoaderCause, Owner};
use crate::report::phases::Phase;
use crate::report::terminal::SIMULATED;
use crate::report::terminal::page::{Cell, Page, Section, Style, cell, figure, plain};
use crate::text::{capitalised, duration, shortened};
use crate::{escape, markdown};
use std::io::{self, Write};

const COLUMNS: [&str; 7] = ["", "before", "after", "change", "", "99% interval", ""];
const KERNEL_ROWS: usize = 10;

impl Diff {
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        writeln!(out)
    }

    pub fn write_text(&self, out: &mut dyn Write, colour: bool) -> io::Result<()> {
        let mut page = Page { text: String::new(), colour };
        let (lead, rest) = self.summary.split_once(' ').unwrap_or_default();
        page.paragraph(plain(lead), rest);
        page.blank();
        self.sides().iter().for_each(|side| page.line([cell(Style::Dim, side)]));
        self.sections().into_iter().for_each(|section| page.headed(section));
        page.blank();
        self.notes().for_each(|(lead, note)| page.paragraph(lead, note));
        writeln!(out, "{}", page.text.trim_end())
    }

    pub fn write_markdown(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "## Before and after\n\n**{}**\n", escape::markdown(&self.summary))?;
        let [before, after] = self.sides().map(|side| escape::markdown(&side));
        writeln!(out, "- {before}\n- {after}\n")?;
        self.notes().try_for_each(|(lead, note)| markdown::remark(out, &lead, note))?;
        self.sections().iter().try_for_each(|section| markdown::table(out, section))
    }

    pub fn write_html(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut page = html::Page::new("Before and after");
        page.header(&self.sides(), if self.is_simulated() { &["simulated GPU"] } else { &[] });
        let tone = match self.verdict {
            Verdict::Faster => "good",
            Verdict::Slower => "bad",
            Verdict::NoChange | Verdict::Unknown => "neutral",
        };
        page.verdict(tone, &self.summary);
        let (change, per) = (&self.mean, format!("mean time a {}", self.unit));
        let figures = [
            ("Before", time(change.before_ns), per.clone()),
            ("After", time(change.after_ns), per),
            ("Change", relative(change), range(change).unwrap_or_default()),
        ];
        page.figures(figures.map(|(label, value, note)| Figure { label: label.into(), value, note }));
        self.bars(&mut page);
        self.notes().for_each(|(lead, note)| page.remark(&lead, note));
        for section in self.sections().iter().filter(|section| !section.rows.is_empty()) {
            page.section(&capitalised(&section.title), "");
            page.table(section);
        }
        crate::html::flame::write(&mut page, &self.flame, &self.flame_key(), true);
        page.write(out)
    }

    /// The differential flame graph.
    pub fn write_svg(&self, out: &mut dyn Write) -> io::Result<()> {
        let title = format!("What changed{}", if self.is_simulated() { " (simulated GPU)" } else { "" });
        svg::write(&self.flame, &title, &self.flame_key(), out)
    }

    /// Each run's mean as one stacked bar.
    fn bars(&self, page: &mut html::Page) {
        let owners = || {
            self.owners.iter().filter_map(|change| {
                Some((Owner::ALL.iter().map(|owner| owner.key()).find(|&key| key == change.name)?, change))
            })
        };
        let longest = self.mean.before_ns.max(self.mean.after_ns);
        page.markup("<div class=compared>");
        for (side, label) in ["Mean before", "Mean after"].into_iter().enumerate() {
            let of = |change: &Change| [change.before_ns, change.after_ns][side];
            let part = |(class, change)| {
                let (width, time) = (100.0 * of(change) / longest, time(of(change)));
                format!("<i class={class} style=width:{width:.2}% data-tip='{class} {time}'></i>")
            };
            let parts: String = owners().filter(|(_, change)| of(change) > 0.0).map(part).collect();
            page.markup(format!(
                "<span>{label}</span><div class=phases>{parts}</div><b>{}</b>",
                time(of(&self.mean))
            ));
        }
        page.markup("</div>");
        page.legend(owners().map(|(class, change)| (class, change.words.as_str())));
    }

    fn flame_key(&self) -> String {
        format!(
            "Orange takes longer than before, blue less. Width is the time a {}, in the run that has more of it.",
            self.unit
        )
    }

    fn is_simulated(&self) -> bool {
        self.before.simulated || self.after.simulated
    }

    fn sides(&self) -> [String; 2] {
        [format!("Before: {}", self.before.headline), format!("After:  {}", self.after.headline)]
    }

    fn notes(&self) -> impl Iterator<Item = (Cell, &str)> {
        let simulated = self.is_simulated().then(|| (cell(Style::Warning, "simulated:"), SIMULATED));
        simulated
            .into_iter()
            .chain(self.warnings.iter().map(|it| (cell(Style::Warning, "warning:"), it.as_str())))
    }

    fn sections(&self) -> [Section; 3] {
        let matters = |change: &&Change| {
            change.significant || change.before_ns.max(change.after_ns) >= self.mean.before_ns / 200.0
        };
        let mut parts = Vec::from_iter((self.unit != "run").then(|| row(&self.median, 0)));
        parts.push(row(&self.mean, 0));
        parts.extend(self.owners.iter().map(|owner| row(owner, 2)));
        for cause in self.causes.iter().filter(matters) {
            parts.push(row(cause, 4));
            let inside = self.dataloader.iter().filter(|_| cause.name == Cause::Dataloader.key());
            parts.extend(inside.filter(matters).map(|inside| row(inside, 6)));
        }
        let is_shown =
            |kernel: &&Change| kernel.significant || (self.verdict == Verdict::Unknown && matters(kernel));
        let kernels = self.kernels.iter().filter(is_shown).take(KERNEL_ROWS).map(|kernel| row(kernel, 0));
        [
            Section { title: format!("time a {}", self.unit), columns: COLUMNS.into(), rows: parts },
            Section {
                title: format!("kernels that changed most, per {}", self.unit),
                columns: COLUMNS.into(),
                rows: kernels.collect(),
            },
            phases(&self.before, &self.after),
        ]
    }
}

fn row(change: &Change, indent: usize) -> Vec<Cell> {
    let style = if change.significant { Style::Bold } else { Style::Plain };
    let verdict = match change.verdict() {
        Verdict::Slower => "slower",
        Verdict::Faster => "faster",
        Verdict::NoChange | Verdict::Unknown => "",
    };
    vec![
        plain(" ".repeat(indent) + &shortened(&change.words, 64)),
        figure(time(change.before_ns)),
        figure(time(change.after_ns)),
        cell(style, signed(change.change_ns)).right(),
        cell(style, relative(change)).right(),
        figure(
            change
                .interval_ns
                .map(|[low, high]| format!("± {}", time((high - low) / 2.0)))
                .unwrap_or_default(),
        ),
        cell(style, verdict),
    ]
}

/// A run has each once, so they have no interval.
fn phases(before: &Setup, after: &Setup) -> Section {
    let row = |&phase: &Phase| {
        let [a, b] = [before.phases.as_ref()?, after.phases.as_ref()?].map(|phases| phases[phase.key()]);
        let cells = || {
            vec![
                plain(phase.words()),
                figure(duration(a)),
                figure(duration(b)),
                figure(signed((b - a) as f64)),
            ]
        };
        (phase != Phase::Steps && a.max(b) > 0).then(cells)
    };
    Section {
        title: "outside the steps, in all".into(),
        columns: COLUMNS[..4].into(),
        rows: Phase::ALL.iter().filter_map(row).collect(),
    }
}

/// Its size and its ratio are the mean's, whichever decides.
pub(super) fn summary(diff: &Diff) -> String {
    let change = &diff.mean;
    let times = format!("{} to {} a {}", time(change.before_ns), time(change.after_ns), diff.unit);
    let range = range(change).map(|range| format!(" ({range})")).unwrap_or_default();
    let size = 100.0 * change.change.unwrap_or(0.0).abs();
    let medians = format!("{} to {}", time(diff.median.before_ns), time(diff.median.after_ns));
    let by_median = match diff.decided_by {
        MEDIAN => format!(" Noise drowns the mean, so the median step decides: {medians}."),
        _ => String::new(),
    };
    let rest = by_median + &explanation(diff);
    match diff.verdict {
        Verdict::NoChange => format!("No change beyond noise: {times}, {}{range}.", relative(change)),
        Verdict::Unknown => {
            format!(
                "Unknown: {times}, {}, but it takes two steps in each run to tell that from noise.",
                relative(change)
            )
        }
        verdict if !diff.mean_agrees() => {
            let way = if verdict == Verdict::Slower { "Slower" } else { "Faster" };
            format!(
                "{way} in the typical step, but not in the mean: {times}, {}{range}.{rest}",
                relative(change)
            )
        }
        Verdict::Slower => format!("Slower by {size:.1}%: {times}{range}.{rest}"),
        Verdict::Faster => {
            let speed = change.before_ns / change.after_ns;
            format!("Faster by {size:.1}%: {times}{range}, which is {speed:.2}× the speed.{rest}")
        }
    }
}

/// The parts that moved most in the direction of the whole, each with what dominates it.
fn explanation(diff: &Diff) -> String {
    let direction = diff.deciding().change_ns.signum();
    let moved = |change: &Change| if change.significant { change.change_ns * direction } else { 0.0 };
    let owners = diff.owners.iter().filter(|owner| owner.name != Owner::Waiting.key());
    let mut parts: Vec<&Change> = owners.chain(&diff.causes).filter(|part| moved(part) > 0.0).collect();
    parts.sort_by(|a, b| moved(b).total_cmp(&moved(a)));
    let describe = |part: &&Change| {
        let is_inside = |change: &&Change| change.part_of == Some(part.name.as_str());
        let mut inner = diff.dataloader.iter().chain(&diff.kernels).filter(is_inside);
        let main =
            inner.find(|inner| moved(inner) > moved(part) / 2.0 && inner.name != LoaderCause::Other.key());
        let mostly =
            main.map(|inner| format!(" (mostly {})", shortened(&inner.words, 64))).unwrap_or_default();
        format!("{} {}{mostly}", part.words, signed(part.change_ns))
    };
    let large = parts.iter().take(3).filter(|part| moved(part) >= moved(parts[0]) / 5.0);
    let large: Vec<String> = large.map(describe).collect();
    if large.is_empty() { String::new() } else { format!(" It comes from {}.", large.join(", ")) }
}

fn signed(ns: f64) -> String {
    format!("{}{}", if ns < 0.0 { "-" } else { "+" }, time(ns.abs()))
}

fn relative(change: &Change) -> String {
    match change.change {
        None => "new".into(),
        Some(fraction) if fraction >= 9.0 => format!("{:.0}×", fraction + 1.0),
        Some(fraction) => format!("{:+.1}%", 100.0 * fraction),
    }
}

fn range(change: &Change) -> Option<String> {
    let [low, high] = change.interval_ns?.map(|bound| (100.0 * bound / change.before_ns).max(-100.0));
    Some(format!("99% interval {low:+.1}% to {high:+.1}%"))
}
