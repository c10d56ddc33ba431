//! Shares from the timelines of jobs that ran on the same device.

use super::turns::{self, Contender, Turns};
use super::{MPS_NOTE, fit_within, scaled};
use crate::density::{Density, shifted};
use crate::track::Track;
use std::collections::BTreeMap;
use std::path::Path;
use stepscope_traces::ledger::{Gpu, Method, Record, Tenancy};
use stepscope_traces::{Device, Timeline};
use stepscope_traces::{Interval, Ns, Trace, UserSample};

/// Recordings of one host whose wall clocks differ by less share its monotonic clock.
const SAME_BOOT: Ns = 1_000_000_000;

/// One process on one device, and what puts its times on the wall clock.
#[derive(Clone, Copy)]
pub(crate) struct Seat<'a> {
    pub timeline: &'a Timeline,
    pub device: &'a Device,
    pub offset: Ns,
}

/// The processes of each device that has a UUID.
pub(crate) fn seats<'a>(timelines: impl Iterator<Item = &'a Timeline>) -> BTreeMap<&'a str, Vec<Seat<'a>>> {
    let mut by_uuid = BTreeMap::<_, Vec<Seat>>::new();
    for timeline in timelines {
        let own = timeline.origin.epoch_offset.unwrap_or(0);
        for (device, uuid) in
            timeline.devices.iter().filter_map(|device| Some((device, device.uuid.as_deref()?)))
        {
            let seats = by_uuid.entry(uuid).or_default();
            let same_clock = |seat: &&Seat| {
                seat.timeline.origin.host == timeline.origin.host
                    && seat.offset.abs_diff(own) < SAME_BOOT as u64
            };
            let offset = seats.iter().find(same_clock).map_or(own, |seat| seat.offset);
            let seat = Seat { timeline, device, offset };
            let is_copy = |known: &Seat| known.pid() == seat.pid() && known.recorded() == seat.recorded();
            let is_unaligned = |known: &Seat| {
                !std::ptr::eq(known.timeline, timeline)
                    && known.timeline.origin.epoch_offset.and(timeline.origin.epoch_offset).is_none()
            };
            if !seats.iter().any(|known| is_copy(known) || is_unaligned(known)) {
                seats.push(seat);
            }
        }
    }
    by_uuid
}

/// When each ran. `None` if they ran at the same time.
pub(crate) fn turns_of(seats: &[Seat]) -> Option<Vec<Turns>> {
    let mps = seats.iter().any(Seat::is_under_mps);
    (!mps).then(|| turns::split(&seats.iter().map(Seat::contender).collect::<Vec<_>>()))?
}

impl<'a> Seat<'a> {
    pub fn is_under_mps(&self) -> bool {
        self.samples().any(|sample| sample.mps)
    }

    pub fn contender(&self) -> Contender<'a> {
        Contender { device: self.device, offset: self.offset }
    }

    fn pid(&self) -> i64 {
        self.timeline.process(self.device.process).pid
    }

    fn recorded(&self) -> Interval {
        self.contender().shifted(self.timeline.origin.recorded)
    }

    fn samples(&self) -> impl Iterator<Item = &'a UserSample> {
        let (timeline, uuid) = (self.timeline, self.device.uuid.as_deref());
        timeline.gpu_users.iter().filter(move |sample| Some(timeline.names.text(sample.uuid)) == uuid)
    }

    /// The recording's folder, or the trace's file.
    fn job(&self) -> String {
        let path = Path::new(&self.timeline.origin.label);
        let folder = path.parent().filter(|_| path.ends_with(stepscope_traces::recording::FILE_NAME));
        folder
            .and_then(Path::file_name)
            .or(path.file_name())
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    }
}

/// Gives `take` a record for each stretch of `period` in which the same traces watched a device. Where they have more
/// events than there is room for, the stretches are cut shorter.
pub fn each_record(traces: &[Trace], period: Interval, room: u64, mut take: impl FnMut(Record)) {
    let timed: Vec<(&Trace, Ns)> =
        traces.iter().filter_map(|it| Some((it, it.timeline.origin.epoch_offset?))).collect();
    let on_wall_clock = |&(trace, epoch): &(&Trace, Ns)| {
        trace.blocks().into_iter().map(move |(time, count)| (shifted(time, epoch), count))
    };
    let density = Density::new(timed.iter().flat_map(on_wall_clock));
    for part in density.split(period, room) {
        let time = density.widened(part, room / 16);
        let windows: Vec<Timeline> =
            timed.iter().map(|(trace, epoch)| trace.read(shifted(time, -epoch))).collect();
        records_in(&windows, part).into_iter().for_each(&mut take);
    }
}

fn records_in(timelines: &[Timeline], period: Interval) -> Vec<Record> {
    let mut records = Vec::new();
    for (uuid, seats) in seats(timelines.iter()) {
        let card = Card::new(uuid, &seats);
        let mut cuts: Vec<Ns> =
            seats.iter().flat_map(|seat| [seat.recorded().start, seat.recorded().end]).collect();
        cuts.sort_unstable();
        let stretches =
            cuts.windows(2).filter_map(|cuts| Interval::new(cuts[0], cuts[1]).intersection(period));
        records.extend(stretches.filter_map(|time| card.record(time)));
    }
    records
}

/// What the timelines say of one device.
struct Card<'a> {
    gpu: Gpu,
    seats: &'a [Seat<'a>],
    names: Vec<String>,
    /// For each seat. Empty if they ran at the same time.
    ran: Vec<(Method, Track)>,
    /// When some kernel was under way, or may have been.
    not_idle: Track,
}

impl<'a> Card<'a> {
    fn new(uuid: &str, seats: &'a [Seat<'a>]) -> Self {
        let Seat { timeline, device, .. } = seats[0];
        let jobs: Vec<String> = seats.iter().map(Seat::job).collect();
        let name = |(seat, job): (&Seat, &String)| match jobs.iter().filter(|&other| other == job).count() {
            1 => job.clone(),
            _ => format!("{job} ({})", seat.pid()),
        };
        let occupied = |seat: &Seat| {
            let contender = seat.contender();
            let gaps = seat.device.gaps.iter().map(|&gap| contender.shifted(gap));
            gaps.chain(contender.claimed()).collect::<Vec<_>>()
        };
        let ran = turns_of(seats).into_iter().flatten().map(|turns| (turns.method, Track::union(turns.ran)));
        Self {
            gpu: Gpu {
                uuid: uuid.into(),
                name: device.name.clone().unwrap_or_default(),
                host: timeline.origin.host.clone().unwrap_or_default(),
                memory_bytes: device.memory_bytes,
                card: None,
                fraction: mig_fraction(device),
                simulated: timeline.origin.simulated,
            },
            seats,
            names: seats.iter().zip(&jobs).map(name).collect(),
            ran: ran.collect(),
            not_idle: Track::union(seats.iter().flat_map(occupied)),
        }
    }

    fn record(&self, time: Interval) -> Option<Record> {
        let present = || self.seats.iter().enumerate().filter(|(_, seat)| seat.recorded().encloses(time));
        let witness = present().map(|(_, seat)| seat).max_by_key(|seat| seat.samples().count())?;
        let (wall, concurrent) = (time.len(), self.ran.is_empty());
        let mut sampled = self.sampled(witness, time);
        let own = |(index, seat): (usize, &Seat)| {
            let pid = seat.pid() as u32;
            let ran = self.ran.get(index).filter(|_| !seat.device.ops.is_empty());
            let sampled = sampled.remove(&pid).unwrap_or_default();
            let (method, busy_ns) =
                ran.map_or((sampled.method, sampled.busy_ns), |(method, ran)| (*method, ran.covered(time)));
            Tenancy {
                name: self.names[index].clone(),
                pids: vec![pid],
                method,
                held_ns: wall,
                busy_ns,
                ..sampled
            }
        };
        let mut tenants: Vec<Tenancy> = present().map(own).collect();
        let mut record =
            Record { gpu: self.gpu.clone(), start_ns: time.start, end_ns: time.end, ..Record::default() };
        // In a pid namespace, NVML's pids may be the job's own under other numbers.
        let knows_pids = witness.samples().any(|sample| i64::from(sample.pid) == witness.pid());
        sampled.retain(|&pid, _| knows_pids && self.seats.iter().all(|seat| seat.pid() != i64::from(pid)));
        let mut busy = self.not_idle.covered(time);
        if !sampled.is_empty() {
            busy = busy.max(sampled_busy(witness, time).unwrap_or(wall));
            tenants.extend(sampled.into_values());
            discount_stretching(busy, &mut tenants);
            record.notes.push("a process without a timeline was here too, so shares are less exact".into());
        }
        fit_within(busy, tenants.iter_mut().map(|tenant| &mut tenant.busy_ns));
        let held = tenants.iter().map(|tenant| i128::from(tenant.held_ns)).sum::<i128>().max(wall.into());
        tenants.iter_mut().for_each(|tenant| tenant.share_ns = scaled(wall, tenant.held_ns, held));
        tenants.sort_by(|a, b| a.name.cmp(&b.name));
        record.notes.extend(concurrent.then(|| MPS_NOTE.into()));
        Some(Record { idle_ns: wall - busy, billed_by_holding: concurrent, tenants, ..record })
    }

    /// What NVML told `witness` of each process.
    fn sampled(&self, witness: &Seat, time: Interval) -> BTreeMap<u32, Tenancy> {
        let mut tenants = BTreeMap::<u32, Tenancy>::new();
        for sample in witness.samples() {
            let Some(within) = witness.contender().shifted(sample.time).intersection(time) else { continue };
            let percent = sample.busy_percent.filter(|&percent| percent <= 100 && !self.ran.is_empty());
            let new = || Tenancy {
                name: format!("pid {}", sample.pid),
                pids: vec![sample.pid],
                ..Tenancy::default()
            };
            let tenant = tenants.entry(sample.pid).or_insert_with(new);
            tenant.method = percent.map_or(tenant.method, |_| Method::Nvml);
            tenant.held_ns = (tenant.held_ns + within.len()).min(time.len());
            tenant.busy_ns =
                (tenant.busy_ns + scaled(within.len(), percent.unwrap_or(0).into(), 100)).min(time.len());
            tenant.peak_memory_bytes = tenant.peak_memory_bytes.max(sample.memory_bytes);
        }
        tenants
    }
}

/// How much of its card a MIG instance is. Its name is the card's, then `MIG` and its profile.
fn mig_fraction(device: &Device) -> Option<f64> {
    const SLICES: f64 = 7.0;
    let (card, profile) = device.name.as_ref()?.split_once(" MIG ")?;
    let whole =
        crate::cards::Card::find(card, None).map(|card| f64::from(card.memory_gb) * f64::from(1 << 30));
    let by_memory = device.memory_bytes.zip(whole).map(|(part, whole)| part as f64 / whole);
    let by_slices = || Some(f64::from(profile.split_once('g')?.0.parse::<u8>().ok()?) / SLICES);
    Some(by_memory.or_else(by_slices)?.min(1.0))
}

/// The whole device's busy time, by NVML.
fn sampled_busy(seat: &Seat, time: Interval) -> Option<Ns> {
    let samples = seat.timeline.telemetry.iter().filter(|sample| {
        Some(seat.timeline.names.text(sample.uuid)) == seat.device.uuid.as_deref()
            && time.contains(sample.at.saturating_add(seat.offset))
    });
    let percents: Vec<Ns> =
        samples.filter_map(|sample| Some(sample.utilisation_percent?.min(100).into())).collect();
    (!percents.is_empty()).then(|| scaled(time.len(), percents.iter().sum(), 100 * percents.len() as Ns))
}

/// Kernel boundaries do not show the slices of a process without a timeline, so those come off their shares.
fn discount_stretching(busy: Ns, tenants: &mut [Tenancy]) {
    let stretched = |tenant: &Tenancy| tenant.method == Method::KernelBoundaries;
    let others = tenants.iter().filter(|tenant| !stretched(tenant));
    let rest = others.map(|tenant| tenant.busy_ns).fold(0, Ns::saturating_add);
    let times = tenants.iter_mut().filter(|tenant| stretched(tenant)).map(|tenant| &mut tenant.busy_ns);
    fit_within((busy - rest).max(0), times);
}
