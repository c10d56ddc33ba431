//! Tells of the job's processes that the shim or the Python hook cannot reach, so that their silence is not
//! taken for idleness.

mod obstacle;
mod watch;

use obstacle::Obstacle;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::mpsc::{Receiver, Sender, channel};
use stepscope_traces::recording::{Event, Sink, event};
use stepscope_traces::{Interval, Ns, SourceKind, SourceStatus, SpanKind};
use watch::UnreachedProcess;

/// Beyond this many, a job's Python processes are not remembered.
const MOST_HOOKED: usize = 4096;

pub struct Unreached {
    programs: Sender<(u32, Ns)>,
    reports: Receiver<UnreachedProcess>,
    told: FxHashSet<(Obstacle, SourceKind)>,
    /// The latest process that showed no sign of having anything to record.
    suspect: Option<UnreachedProcess>,
    /// Whether a source inside the job has spoken, or is known to be blocked.
    is_explained: bool,
    /// The processes that the hook runs in, and whether each was seen to train or compile.
    hooked: FxHashMap<u32, bool>,
    /// Children of those that are without the hook, one for each line of descent. Whether they are only tools,
    /// as a compiler's workers are, shows once their parent has trained.
    children: FxHashMap<Vec<u32>, UnreachedProcess>,
}

impl Unreached {
    /// Without a `root` it finds nothing.
    pub fn start(root: Option<u32>) -> Self {
        let ((programs, inbox), (outbox, reports)) = (channel(), channel());
        if let Some(root) = root {
            let thread = std::thread::Builder::new().name("unreached".into());
            let _ = thread.spawn(move || watch::run(root, &inbox, &outbox));
        }
        Self {
            programs,
            reports,
            told: FxHashSet::default(),
            suspect: None,
            is_explained: false,
            hooked: FxHashMap::default(),
            children: FxHashMap::default(),
        }
    }

    #[inline]
    pub fn note(&mut self, event: &Event) {
        match event {
            Event::Process(process) => drop(self.programs.send((process.pid, process.at))),
            Event::Status(status) if status.pid != 0 => {
                self.is_explained = true;
                if status.source == SourceKind::Python && self.hooked.len() < MOST_HOOKED {
                    self.hooked.insert(status.pid, false);
                }
            }
            Event::Span(span) if matches!(span.kind, SpanKind::Backward | SpanKind::Compile) => {
                self.hooked.entry(span.pid).and_modify(|trains| *trains = true);
            }
            _ => {}
        }
    }

    /// It never waits.
    pub fn drain(&mut self, sink: &mut dyn Sink) {
        while let Ok(report) = self.reports.try_recv() {
            let mut hooked_ancestors = report.ancestors.clone();
            hooked_ancestors.retain(|pid| self.hooked.contains_key(pid));
            match report.missed {
                None => self.suspect = Some(report),
                Some(SourceKind::Python)
                    if report.obstacle == Obstacle::ReplacedPythonPath && !hooked_ancestors.is_empty() =>
                {
                    self.children.entry(hooked_ancestors).or_insert(report);
                }
                Some(source) => self.tell(&report, source, sink),
            }
        }
    }

    fn tell(&mut self, report: &UnreachedProcess, source: SourceKind, sink: &mut dyn Sink) {
        let &UnreachedProcess { pid, since, obstacle, .. } = report;
        self.is_explained = true;
        let missing = if source == SourceKind::Gpu {
            // Its thread would pass for one that computes on the CPU, or waits.
            let duration = Interval::LIMIT as u64;
            sink.event(event::ThreadGap { pid, tid: pid, start: since, duration, lost: 0 }.into());
            "GPU work is not recorded"
        } else {
            "PyTorch's steps and batches are not marked"
        };
        if self.told.insert((obstacle, source)) {
            let reason = sink.text(&cause(report));
            sink.event(event::Status { pid, source, on: false, method: 0, reason }.into());
            sink.warning(&warning(missing, report));
        }
    }

    pub fn finish(mut self, sink: &mut dyn Sink) {
        self.drain(sink);
        for (ancestors, child) in std::mem::take(&mut self.children) {
            if !ancestors.iter().any(|pid| self.hooked[pid]) {
                self.tell(&child, SourceKind::Python, sink);
            }
        }
        let Some(suspect) = self.suspect.filter(|_| !self.is_explained) else { return };
        sink.warning(&warning("GPU work or marks may be missing", &suspect));
        for source in [SourceKind::Gpu, SourceKind::Python] {
            if suspect.obstacle.blocks(source) {
                sink.status(source, &SourceStatus::off(cause(&suspect)));
            }
        }
    }
}

fn cause(report: &UnreachedProcess) -> String {
    format!("{} {}", report.name, report.obstacle.cause())
}

fn warning(missing: &str, report: &UnreachedProcess) -> String {
    format!("{missing}, since {}. {}", cause(report), report.obstacle.fix())
}
