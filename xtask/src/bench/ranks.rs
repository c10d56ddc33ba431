//! Merging a made-up job of 1,024 ranks: a recording for each, eight to a node, and a clock for each node.

use super::statistics::{Estimate, alternate};
use super::usage::{Meter, Usage};
use crate::shell;
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::BufWriter;
use std::path::Path;
use stepscope_traces::recording::{Job, Sink, Writer, event};
use stepscope_traces::{CallKind, Ns, SpanKind, ThreadState};
use tempfile::TempDir;

const ROUNDS: usize = 6;
const MS: Ns = 1_000_000;
const START: Ns = 1000 * MS;
const NODE: u32 = 8;
/// In each step: rounds of kernels that end in a collective within the node, and then one across all ranks.
const LAYERS: u32 = 4;
const KERNELS: Ns = 11;
const STRAGGLER: u32 = 77;
const STALL: Ns = 30 * MS;
const TRANSFER: Ns = MS / 2;
const PID: u32 = 100;

pub fn run() -> Result<()> {
    let (stepscope, meter) = (shell::release_binary()?, Meter::new()?);
    let jobs = [Cluster::new(1024, 100)?, Cluster::new(1024, 10)?, Cluster::new(128, 100)?];
    let rounds = alternate(ROUNDS, &jobs, |job| job.report(&stepscope, &meter))?;
    println!("targets: under 400 MB, and CPU time linear in the events");
    for (index, job) in jobs.iter().enumerate() {
        let of =
            |figure: &dyn Fn(Usage) -> f64| Estimate::of(rounds.iter().map(|round| figure(round[index])));
        println!(
            "{} ranks, {} steps, {:.1} million events: {:.2} s, {:.0} MB, {:.0} ns of CPU an event",
            job.ranks,
            job.steps,
            job.events as f64 / 1e6,
            of(&|usage| usage.seconds),
            of(&|usage| usage.megabytes).median,
            of(&|usage| usage.cpu_seconds * 1e9 / job.events as f64),
        );
    }
    Ok(())
}

struct Cluster {
    ranks: u32,
    steps: u32,
    events: u64,
    folder: TempDir,
}

/// One rank's recording as it is written.
struct Rank {
    writer: Writer<BufWriter<File>>,
    /// How far its node's clock is ahead of `now`.
    lead: Ns,
    now: Ns,
    events: u64,
}

/// Below `limit`, and the same in every run.
fn noise(limit: Ns, seed: impl Hash) -> Ns {
    (BuildHasherDefault::<DefaultHasher>::default().hash_one(seed) % limit as u64) as Ns
}

fn lead_of(rank: u32) -> Ns {
    noise(100 * MS, rank / NODE)
}

impl Cluster {
    fn new(ranks: u32, steps: u32) -> Result<Self> {
        let folder = tempfile::tempdir_in(shell::target_folder())?;
        let mut cluster = Self { ranks, steps, events: 0, folder };
        // When the last rank arrives at each step's collective across all.
        let mut lasts = Vec::new();
        for step in 0..steps {
            let start = start_of(step, &lasts);
            lasts.extend(
                (0..ranks / NODE).map(|node| layer_ends(node, step, start)[LAYERS as usize - 1]).max(),
            );
        }
        for rank in 0..ranks {
            cluster.events += cluster.record(rank, &lasts)?;
        }
        Ok(cluster)
    }

    fn record(&self, number: u32, lasts: &[Ns]) -> Result<u64> {
        let file = File::create(self.folder.path().join(format!("{number}.stepscope")))?;
        let job = Job { start: START, host: format!("node{}", number / NODE), ..Job::default() };
        let writer = Writer::new(BufWriter::new(file), job);
        let mut rank = Rank { writer, lead: lead_of(number), now: START, events: 0 };
        rank.write(event::Process {
            pid: PID,
            rank: Some(number),
            world_size: Some(self.ranks),
            ..Default::default()
        });
        for (step, last) in (0..).zip(lasts) {
            let ends = layer_ends(number / NODE, step, start_of(step, lasts));
            rank.fetch(u64::from(step) + 1, fetch_time(number));
            for (layer, end) in (0..).zip(ends) {
                (0..KERNELS)
                    .for_each(|_| rank.launch("gemm", 7, rank.now + kernel_time(number, step, layer)));
                rank.launch("ncclDevKernel_AllGather", 8, end + noise(5000, (number, step, layer)));
            }
            rank.launch("ncclDevKernel_AllReduce", 9, last + TRANSFER + noise(5000, (number, step)));
            rank.span(SpanKind::Optimizer, 1, rank.now - 1000);
        }
        rank.writer.finish(event::End { at: rank.now + rank.lead, killed: false })?;
        Ok(rank.events)
    }

    fn report(&self, stepscope: &Path, meter: &Meter) -> Result<Usage> {
        let scratch = tempfile::tempdir_in(shell::target_folder())?;
        let (json, html) = (scratch.path().join("report.json"), scratch.path().join("report.html"));
        let out = File::create(&json)?;
        let usage = meter.measure(stepscope, |command| {
            command.args(["report", "--json", "--html"]).args([&html, self.folder.path()]).stdout(out)
        })?;
        self.check(&serde_json::from_slice(&std::fs::read(json)?)?)?;
        Ok(usage)
    }

    fn check(&self, report: &Value) -> Result<()> {
        let list = |name: &str| report[name].as_array().into_iter().flatten();
        let stragglers: Vec<Value> = list("stragglers").map(|it| json!([it["rank"], it["cause"]])).collect();
        ensure!(stragglers == [json!([STRAGGLER, "waits on storage"])], "the stragglers are {stragglers:?}");
        let is_right = |clock: &&Value| {
            let planted = clock["ranks"][0]["first"].as_u64().map(|rank| lead_of(rank as u32) - lead_of(0));
            clock["offset_ns"]
                .as_i64()
                .zip(planted)
                .is_some_and(|(found, planted)| (found - planted).abs() < 20_000)
        };
        let right = list("clocks").filter(is_right).count();
        ensure!(right + 1 == (self.ranks / NODE) as usize, "only {right} clocks were found to within 20 µs");
        Ok(())
    }
}

fn start_of(step: u32, lasts: &[Ns]) -> Ns {
    lasts[..step as usize].last().map_or(START, |last| last + TRANSFER)
}

fn fetch_time(rank: u32) -> Ns {
    MS + if rank == STRAGGLER { STALL } else { 0 }
}

fn kernel_time(rank: u32, step: u32, layer: u32) -> Ns {
    1_900_000 + noise(200_000, (rank, step, layer))
}

/// When the collectives within a node end, in a step that starts then.
fn layer_ends(node: u32, step: u32, start: Ns) -> Vec<Ns> {
    let mut now = start;
    let end = |layer| {
        let work =
            |rank| KERNELS * kernel_time(rank, step, layer) + if layer == 0 { fetch_time(rank) } else { 0 };
        now += (node * NODE..(node + 1) * NODE).map(work).max().unwrap_or(0) + TRANSFER;
        now
    };
    (0..LAYERS).map(end).collect()
}

impl Rank {
    fn write(&mut self, event: impl Into<event::Event>) {
        self.events += 1;
        self.writer.event(event.into());
    }

    /// From `start` until now.
    fn span(&mut self, kind: SpanKind, id: u64, start: Ns) {
        let (start, duration) = (start + self.lead, (self.now - start) as u64);
        self.write(event::Span { pid: PID, tid: PID, start, duration, kind, id, ..Default::default() });
    }

    fn fetch(&mut self, batch: u64, length: Ns) {
        let start = self.now;
        self.now += length;
        for (at, state) in [(start, ThreadState::Storage), (self.now, ThreadState::Running)] {
            self.write(event::State { pid: PID, tid: PID, at: at + self.lead, state, ..Default::default() });
        }
        [SpanKind::Fetch, SpanKind::Produce].into_iter().for_each(|kind| self.span(kind, batch, start));
    }

    fn launch(&mut self, name: &str, stream: u32, end: Ns) {
        let (name, correlation) = (self.writer.text(name), self.events as u32);
        let (start, duration) = (self.now + self.lead, (end - self.now) as u64);
        let kind = CallKind::Launch;
        self.write(event::Call { pid: PID, tid: PID, start, kind, correlation, ..Default::default() });
        self.write(event::DeviceOp {
            pid: PID,
            stream,
            start,
            duration,
            name,
            correlation,
            count: 1,
            ..Default::default()
        });
        self.now = end;
    }
}
