//! The whole timeline as a Perfetto trace: a group of tracks for each rank's device and for each process.

mod messages;

use super::{Member, Place, each_track, extents, members};
use crate::Analysis;
use crate::base::text::printable;
use crate::job::collectives::CommonClock;
use crate::render::tracks::{Slice, Track};
use messages::{Annotation, Counter, Event, Interned, InternedData, Packet, Trace, TrackDescriptor};
use prost::Message;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::io::{self, Write};
use stepscope_traces::{DeviceSample, Interval, Timestamp};

/// A counter's name, its unit, and its value in a sample.
type Gauge = (&'static str, &'static str, fn(&DeviceSample) -> Option<f64>);

const GAUGES: [Gauge; 5] = [
    ("utilisation", "%", |sample| sample.utilisation_percent.map(f64::from)),
    ("memory used", "GB", |sample| sample.memory_used_bytes.map(|bytes| bytes as f64 / 1e9)),
    ("power", "W", |sample| sample.power_milliwatts.map(|power| f64::from(power) / 1e3)),
    ("SM clock", "MHz", |sample| sample.sm_clock_mhz.map(f64::from)),
    ("temperature", "°C", |sample| sample.temperature_celsius.map(f64::from)),
];

/// Each with the ends of its open slices.
type Layers = Vec<(u64, Vec<Timestamp>)>;

struct Writer<'o> {
    out: &'o mut dyn Write,
    /// By the place of a trace: what makes its times count from the job's first instant.
    offsets: FxHashMap<usize, i128>,
    declared: u64,
    /// By parent and name.
    groups: FxHashMap<(Option<u64>, String), u64>,
    /// By trace, parent and name. A track goes on from one window to the next.
    tracks: BTreeMap<(usize, u64, String), Layers>,
    categories: FxHashMap<String, u64>,
    names: FxHashMap<String, u64>,
}

pub(super) fn write(analysis: &Analysis, out: &mut dyn Write) -> io::Result<()> {
    let (clock, extents) = (CommonClock::new(&analysis.report.clocks), extents(analysis));
    let offsets = members(analysis).map(|member| (member.trace.source, clock.offset(member.trace)));
    let mut offsets: FxHashMap<usize, i128> = offsets.collect();
    let zero = offsets
        .iter()
        .map(|(source, offset)| offset + i128::from(extents[source].start.ns()))
        .min()
        .unwrap_or(0);
    offsets.values_mut().for_each(|offset| *offset -= zero);
    let (groups, tracks, categories, names) = Default::default();
    let mut writer = Writer { out, offsets, declared: 0, groups, tracks, categories, names };
    writer.packet(Packet { sequence_flags: messages::INCREMENTAL_STATE_CLEARED, ..Packet::default() })?;
    each_track(analysis, |place, track| writer.track(place, &track))?;
    for ((source, ..), layers) in std::mem::take(&mut writer.tracks) {
        layers
            .into_iter()
            .try_for_each(|(uuid, mut open)| writer.end_slices(source, uuid, &mut open, Timestamp::MAX))?;
    }
    members(analysis).try_for_each(|member| writer.gauges(member, extents[&member.trace.source]))
}

fn device_title(Member { number, trace, .. }: Member) -> String {
    let device = trace.ordinal.map_or_else(|| "cpu".into(), |ordinal| format!("cuda:{ordinal}"));
    format!("rank {number} {device}{}", if trace.timeline.origin.simulated { " (simulated)" } else { "" })
}

/// The number of `text`, and its definition if it is new.
fn intern(known: &mut FxHashMap<String, u64>, text: &str) -> (u64, Vec<Interned>) {
    known.get(text).map(|&iid| (iid, Vec::new())).unwrap_or_else(|| {
        let iid = known.len() as u64 + 1;
        known.insert(text.into(), iid);
        (iid, vec![Interned { iid, name: printable(text) }])
    })
}

impl Writer<'_> {
    fn packet(&mut self, packet: Packet) -> io::Result<()> {
        self.out.write_all(
            &Trace { packet: Some(Packet { trusted_packet_sequence_id: 1, ..packet }) }.encode_to_vec(),
        )
    }

    fn event(
        &mut self,
        source: usize,
        at: Timestamp,
        event: Event,
        interned_data: Option<InternedData>,
    ) -> io::Result<()> {
        self.packet(Packet {
            timestamp: Some(u64::try_from(self.offsets[&source] + i128::from(at.ns())).unwrap_or(0)),
            track_event: Some(event),
            interned_data,
            sequence_flags: messages::NEEDS_INCREMENTAL_STATE,
            ..Packet::default()
        })
    }

    fn declare(&mut self, parent_uuid: Option<u64>, name: &str, counter: Option<Counter>) -> io::Result<u64> {
        self.declared += 1;
        let descriptor = TrackDescriptor {
            uuid: self.declared,
            name: printable(name),
            parent_uuid,
            counter,
            child_ordering: messages::EXPLICIT_ORDER,
            sibling_order_rank: self.declared as i32,
        };
        self.packet(Packet { track_descriptor: Some(descriptor), ..Packet::default() })?;
        Ok(self.declared)
    }

    fn group(&mut self, parent: Option<u64>, name: String) -> io::Result<u64> {
        let key = (parent, name);
        if let Some(&known) = self.groups.get(&key) {
            return Ok(known);
        }
        let uuid = self.declare(parent, &key.1, None)?;
        self.groups.insert(key, uuid);
        Ok(uuid)
    }

    fn parent(&mut self, place: Place) -> io::Result<u64> {
        let Some(thread) = place.thread.map(|thread| place.timeline.thread(thread)) else {
            return self.group(None, place.rank.map(device_title).unwrap_or_default());
        };
        let (process, names) = (place.timeline.process(place.process), &place.timeline.names);
        let rank = place.rank.map(|member| format!("rank {} ", member.number)).unwrap_or_default();
        let title = format!("{rank}process {} {}", process.pid, names.text(process.name));
        let process = self.group(None, title.trim_end().into())?;
        self.group(
            Some(process),
            format!("thread {} {}", thread.tid, names.text(thread.name)).trim_end().into(),
        )
    }

    /// Slices on a track must nest. Those that overlap otherwise go on namesakes, which Perfetto draws as one.
    fn track(&mut self, place: Place, track: &Track) -> io::Result<()> {
        let key = (place.source, self.parent(place)?, track.name());
        let (parent, mut layers) = (Some(key.1), self.tracks.remove(&key).unwrap_or_default());
        for slice in &track.slices {
            for (uuid, open) in &mut layers {
                self.end_slices(place.source, *uuid, open, slice.time.start)?;
            }
            // Work that happens to run within other work is no part of it.
            let encloses = |&end: &Timestamp| track.stream.is_none() && slice.time.end <= end;
            let index =
                layers.iter().position(|(_, open)| open.last().is_none_or(encloses)).unwrap_or(layers.len());
            if index == layers.len() {
                layers.push((self.declare(parent, &track.name(), None)?, Vec::new()));
            }
            self.begin(place, layers[index].0, slice)?;
            layers[index].1.push(slice.time.end);
        }
        self.tracks.insert(key, layers);
        Ok(())
    }

    fn begin(&mut self, place: Place, track_uuid: u64, slice: &Slice) -> io::Result<()> {
        let (category, event_categories) = intern(&mut self.categories, slice.category);
        let (name, event_names) = intern(&mut self.names, &slice.name);
        let bytes = (slice.bytes > 0).then(|| Annotation { name: "bytes".into(), uint_value: slice.bytes });
        let event = Event {
            kind: messages::SLICE_BEGIN,
            track_uuid,
            category_iids: vec![category],
            name_iid: Some(name),
            debug_annotations: bytes.into_iter().collect(),
            flow_ids: slice.launch.map(|call| place.launch_id(call)).into_iter().collect(),
            double_counter_value: None,
        };
        let is_new = !(event_categories.is_empty() && event_names.is_empty());
        self.event(
            place.source,
            slice.time.start,
            event,
            is_new.then_some(InternedData { event_categories, event_names }),
        )
    }

    fn end_slices(
        &mut self,
        source: usize,
        track_uuid: u64,
        open: &mut Vec<Timestamp>,
        until: Timestamp,
    ) -> io::Result<()> {
        while let Some(end) = open.pop_if(|&mut end| end <= until) {
            self.event(
                source,
                end,
                Event { kind: messages::SLICE_END, track_uuid, ..Event::default() },
                None,
            )?;
        }
        Ok(())
    }

    fn gauges(&mut self, member: Member, time: Interval) -> io::Result<()> {
        let timeline = member.trace.timeline;
        let uuid = member.trace.device.and_then(|device| timeline.names.find(device.uuid.as_ref()?));
        for (name, unit, read) in GAUGES {
            let samples = timeline
                .telemetry
                .iter()
                .filter(|sample| Some(sample.uuid) == uuid && (time.start..=time.end).contains(&sample.at));
            let mut values = samples.filter_map(|sample| Some((sample.at, read(sample)?))).peekable();
            if values.peek().is_none() {
                continue;
            }
            let parent = self.group(None, device_title(member))?;
            let track_uuid = self.declare(Some(parent), name, Some(Counter { unit_name: unit.into() }))?;
            for (at, value) in values {
                let event = Event {
                    kind: messages::COUNTER,
                    track_uuid,
                    double_counter_value: Some(value),
                    ..Event::default()
                };
                self.event(member.trace.source, at, event, None)?;
            }
        }
        Ok(())
    }
}
