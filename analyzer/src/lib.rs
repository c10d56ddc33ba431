//! Timelines in, report out. Nothing here does I/O or knows which tool saw an event.
#![allow(dead_code)]

mod inference;
mod rank;
mod stragglers;

use rank::{Capture, Rank, Step};
use std::io::{self, Write};
use std::ops::Range;
use stepscope_traces::{Interval, SpanKind, Timeline};

#[derive(Debug, Default, Clone)]
pub struct Options {
    /// The range that makes a step. Without it, the timeline's own `step_on` applies.
    pub step_on: Option<String>,
    /// More kernel names that are communication.
    pub communication: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the job has no rank {0}")]
    NoSuchRank(u32),
}

pub struct Analysis<'a> {
    ranks: Vec<Rank<'a>>,
    report: Report,
}

#[derive(Debug, serde::Serialize)]
pub struct Report {
    schema: u32,
    ranks: Vec<serde_json::Value>,
}

pub fn analyze<'a>(job: &'a [Timeline], _options: &Options) -> Analysis<'a> {
    let mut ranks = Vec::new();
    for timeline in job {
        for device in &timeline.devices {
            let steps = inference::infer_steps(timeline, device).unwrap_or_default();
            let steps = steps.into_iter().map(|time| Step { time, warmup: false }).collect();
            let collectives =
                device.ops.iter().filter(|op| timeline.names.text(op.name).starts_with("nccl")).collect();
            let capture =
                Capture { timeline, process: device.process, device: Some(device), steps, collectives };
            ranks.push(Rank { number: ranks.len() as u32, captures: vec![capture] });
        }
    }
    let _ = stragglers::compare(&ranks);
    let entries = ranks.iter().map(|rank| serde_json::json!({"rank": rank.number})).collect();
    Analysis { ranks, report: Report { schema: 1, ranks: entries } }
}

impl Analysis<'_> {
    pub fn report(&self) -> &Report {
        &self.report
    }

    pub fn flame_graph(&self, options: &FlameOptions) -> Result<FlameGraph, Error> {
        match options.rank {
            Some(number) if self.ranks.iter().all(|rank| rank.number != number) => {
                Err(Error::NoSuchRank(number))
            }
            _ => Ok(FlameGraph {}),
        }
    }
}

impl Report {
    pub fn write_text(&self, out: &mut dyn Write, _colour: bool) -> io::Result<()> {
        writeln!(out, "{} ranks", self.ranks.len())
    }

    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        writeln!(out)
    }
}

#[derive(Debug, Default, Clone)]
pub struct FlameOptions {
    pub rank: Option<u32>,
    pub steps: Option<Range<usize>>,
}

pub struct FlameGraph {}

impl FlameGraph {
    pub fn write_svg(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "<svg/>")
    }

    pub fn write_folded(&self, out: &mut dyn Write) -> io::Result<()> {
        out.flush()
    }
}

pub struct StepCounter {
    completed: u64,
}

impl StepCounter {
    pub fn new(_step_on: Option<&str>) -> Self {
        Self { completed: 0 }
    }

    pub fn observe(&mut self, kind: SpanKind, _name: &str, _id: u64, _time: Interval) {
        self.completed += u64::from(kind == SpanKind::Optimizer);
    }

    pub fn completed(&self) -> u64 {
        self.completed
    }
}
