//! A rank's collectives, each with what is known of its size and of the time that its bytes took.

use crate::base::intervals::IntervalMap;
use crate::findings::job::Job;
use crate::findings::member::Member;
use crate::job::collectives::Participation;
use crate::rank::window::RankWindow;
use rustc_hash::FxHashMap;
use stepscope_traces::{DeviceOp, Interval, Ns, Span, SpanKind, ThreadId, Timestamp};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    AllReduce,
    ReduceScatter,
    AllGather,
    AllToAll,
    SendReceive,
    /// A broadcast or a reduction to one rank.
    Rooted,
    Unknown,
}

impl Kind {
    /// From the name of a call or of a kernel.
    fn of(name: &str) -> Self {
        const WORDS: [(&str, Kind); 9] = [
            ("allreduce", Kind::AllReduce),
            ("reducescatter", Kind::ReduceScatter),
            ("allgather", Kind::AllGather),
            ("alltoall", Kind::AllToAll),
            ("send", Kind::SendReceive),
            ("recv", Kind::SendReceive),
            ("broadcast", Kind::Rooted),
            ("bcast", Kind::Rooted),
            ("reduce", Kind::Rooted),
        ];
        let name = name.to_lowercase().replace('_', "");
        WORDS.iter().find(|(word, _)| name.contains(word)).map_or(Self::Unknown, |&(_, kind)| kind)
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Transfer<'j, 'a> {
    pub window: &'j RankWindow<'a>,
    pub time: Interval,
    /// The part of `time` before the last rank arrived, if the other ranks were seen.
    pub waiting: Option<Ns>,
    /// Who asked for it, and when.
    pub call: Option<(ThreadId, Timestamp)>,
    pub kind: Kind,
    /// As its call gave them; zero if unknown.
    pub bytes: u64,
    /// Whether `bytes` are what one rank adds to an all-gather, and not all that is gathered.
    is_one_part: bool,
    pub ranks: Option<u64>,
    /// Whether its kernel is named for 32-bit floats.
    pub is_fp32: bool,
}

impl Transfer<'_, '_> {
    pub fn transfer_ns(&self) -> Ns {
        self.time.len() - self.waiting.unwrap_or(0)
    }

    /// What crosses each rank's link among so many `ranks`, as nccl-tests counts it.
    pub fn bus_bytes(&self, ranks: u64) -> Option<f64> {
        let bytes = self.bytes as f64 * if self.is_one_part { ranks as f64 } else { 1.0 };
        let of_the_others = (ranks as f64 - 1.0) / ranks as f64;
        let factor = match self.kind {
            Kind::AllReduce => 2.0 * of_the_others,
            Kind::ReduceScatter | Kind::AllGather | Kind::AllToAll => of_the_others,
            Kind::Rooted => 1.0,
            // A group's sends and receives run at once, to peers that are not recorded.
            Kind::SendReceive | Kind::Unknown => return None,
        };
        (self.bytes > 0 && ranks > 1).then_some(bytes * factor)
    }
}

/// For each rank's place, its parts in the matched collectives, by start.
pub(super) fn attendance(job: &Job) -> Vec<Vec<Participation>> {
    let mut by_rank = vec![Vec::new(); job.report.ranks.len()];
    job.sample
        .iter()
        .flat_map(|it| &it.collectives)
        .flatten()
        .for_each(|&attendance| by_rank[attendance.rank].push(attendance));
    by_rank.iter_mut().for_each(|parts| parts.sort_by_key(|attendance| attendance.time.start));
    by_rank
}

/// How many they stand for in the whole run.
pub(super) fn count(transfers: &[Transfer]) -> f64 {
    transfers.iter().map(|transfer| transfer.window.weight).sum()
}

/// Those that start in its measured time.
pub(super) fn of<'j, 'a>(
    member: &Member<'j, '_, 'a>,
    attendance: &[Vec<Participation>],
) -> Vec<Transfer<'j, 'a>> {
    let attended = &attendance[member.place];
    // On the host, what was matched is the wait inside the call.
    let waiting_in = |time: Interval| {
        let later = &attended[attended.partition_point(|attendance| attendance.time.start < time.start)..];
        let begun = later.iter().take_while(|attendance| attendance.time.start < time.end);
        let inside = begun.filter(|attendance| attendance.time.end <= time.end);
        inside.max_by_key(|attendance| attendance.time.len()).map(|attendance| attendance.waiting)
    };
    let mut all = Vec::new();
    for (window, steps) in member.measured() {
        let steps = IntervalMap::union(steps);
        let own = if window.collectives.is_empty() { on_host(window) } else { on_device(window) };
        let measured = own.into_iter().filter(|transfer| steps.at(transfer.time.start).is_some());
        all.extend(measured.map(|transfer| Transfer { waiting: waiting_in(transfer.time), ..transfer }));
    }
    all
}

fn spans_of<'a>(window: &RankWindow<'a>, thread: ThreadId, kind: SpanKind) -> Vec<&'a Span> {
    window.timeline.thread(thread).spans.iter().filter(|span| span.kind == kind).collect()
}

/// A kernel has the size of the call inside which it was launched.
fn on_device<'j, 'a>(window: &'j RankWindow<'a>) -> Vec<Transfer<'j, 'a>> {
    let (mut calls, mut kernels) = (FxHashMap::default(), FxHashMap::default());
    let mut describer = Describer::new(window);
    let transfer = |op: &DeviceOp| {
        let call = op.launch.map(|launch| (launch.thread, window.timeline.call(launch).time.start));
        let span = call.and_then(|(thread, at)| {
            let spans = calls.entry(thread).or_insert_with(|| spans_of(window, thread, SpanKind::Collective));
            let latest = spans[..spans.partition_point(|span| span.time.start <= at)].last();
            latest.filter(|span| span.time.contains(at)).copied()
        });
        let &mut (kind, is_fp32) = kernels.entry(op.name).or_insert_with(|| {
            let name = window.timeline.names.text(op.name);
            (Kind::of(name), name.contains("_f32") || name.contains("_float"))
        });
        let unknown = Span { amount: op.bytes, name: op.name, ..Span::default() };
        Transfer { call, is_fp32, ..describer.describe(span.unwrap_or(&unknown), kind, op.time) }
    };
    window.collectives.iter().map(transfer).collect()
}

/// The calls that last as long as their collective: those that a wait lies in, and those on a backend's thread.
fn on_host<'j, 'a>(window: &'j RankWindow<'a>) -> Vec<Transfer<'j, 'a>> {
    let (mut all, mut describer) = (Vec::new(), Describer::new(window));
    for (thread, _) in window.host.threads(window.process) {
        let waits = IntervalMap::union(
            spans_of(window, thread, SpanKind::CollectiveWait).iter().map(|span| span.time),
        );
        for span in spans_of(window, thread, SpanKind::Collective) {
            if Some(thread) != window.trainer || waits.covered(span.time) > 0 {
                let call = Some((thread, span.time.start));
                all.push(Transfer { call, ..describer.describe(span, Kind::Unknown, span.time) });
            }
        }
    }
    all
}

/// Reads each name once.
struct Describer<'j, 'a> {
    window: &'j RankWindow<'a>,
    names: FxHashMap<stepscope_traces::Name, (Kind, bool)>,
}

impl<'j, 'a> Describer<'j, 'a> {
    fn new(window: &'j RankWindow<'a>) -> Self {
        Self { window, names: FxHashMap::default() }
    }

    /// The call's name says best what it is, as an all-to-all's kernel only sends and receives. The end of a
    /// group says nothing, which leaves the `kernel`'s kind.
    fn describe(&mut self, call: &Span, kernel: Kind, time: Interval) -> Transfer<'j, 'a> {
        let &mut (named, is_pytorchs) = self.names.entry(call.name).or_insert_with(|| {
            let name = self.window.timeline.names.text(call.name);
            (Kind::of(name), name.contains(['_', ':']))
        });
        let kind = if named == Kind::Unknown { kernel } else { named };
        Transfer {
            window: self.window,
            time,
            waiting: None,
            call: None,
            kind,
            bytes: call.amount,
            // PyTorch's calls are sized by their input, and NCCL's own by their larger buffer.
            is_one_part: kind == Kind::AllGather && is_pytorchs,
            ranks: Some(call.id).filter(|&ranks| ranks > 0),
            is_fp32: false,
        }
    }
}
