"""Reads the exports in the current folder with their makers' own libraries, and prints what they hold."""

import bisect
import gzip
import json
import os
import runpy
from collections import Counter, defaultdict
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket, TrackEvent

OWNERS = ["compute", "communication", "copy", "waiting", "unknown"]


def parsed(message, data):
    message.ParseFromString(data)
    size = message.ByteSize()
    message.DiscardUnknownFields()
    assert message.ByteSize() == size, "a field is not in the format's definition"
    return message


def pprof():
    profile = runpy.run_path(os.environ["PPROF_PROTO"])["Profile"]()
    text = parsed(profile, gzip.decompress(Path("pprof").read_bytes())).string_table
    assert text[0] == ""
    assert [(text[it.type], text[it.unit]) for it in profile.sample_type] == [("wall", "nanoseconds")]
    functions = {function.id: text[function.name] for function in profile.function}
    frames = {location.id: functions[location.line[0].function_id] for location in profile.location}
    owners = Counter()
    for sample in profile.sample:
        owners[frames[sample.location_id[-1]]] += sample.value[0]
    names = {frames[sample.location_id[0]] for sample in profile.sample}
    return {"owners": owners, "names": list(names), "comments": [text[it] for it in profile.comment]}


def timeline(events):
    """Events are (rank, lane, category, name, start, end). Owners are summed inside steady steps."""
    steps, owners = defaultdict(list), Counter()
    for rank, _, category, _, start, end in events:
        if category == "steady":
            steps[rank].append((start, end))
    for rank, lane, category, _, start, end in events:
        if lane == "owner":
            windows = steps[rank] or [(start, end)]
            first = max(bisect.bisect(windows, (start,)) - 1, 0)
            owners[category] += sum(max(min(end, b) - max(start, a), 0) for a, b in windows[first:])
    kernels = [name for _, lane, category, name, *_ in events if lane == "op" and category != "copy"]
    return {"owners": owners, "kernels": len(kernels), "names": list(set(kernels))}


def perfetto():
    packets = parsed(Trace(), Path("perfetto").read_bytes()).packet
    assert packets[0].sequence_flags == TracePacket.SEQ_INCREMENTAL_STATE_CLEARED
    tracks, names, categories, counters = {}, {}, {}, set()
    open_slices, clocks, flows, events = defaultdict(list), Counter(), defaultdict(list), []
    for packet in packets:
        assert packet.trusted_packet_sequence_id
        names.update((it.iid, it.name) for it in packet.interned_data.event_names)
        categories.update((it.iid, it.name) for it in packet.interned_data.event_categories)
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert track.uuid not in tracks and (not track.parent_uuid or track.parent_uuid in tracks)
            tracks[track.uuid] = track
        if not packet.HasField("track_event"):
            continue
        event, now = packet.track_event, packet.timestamp
        track = tracks[event.track_uuid]
        assert now >= clocks[track.uuid], "slices on a track do not nest"
        clocks[track.uuid] = now
        lane = {"time": "owner", "stream": "op"}.get(track.name.split()[0], track.name)
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            open_slices[track.uuid].append((categories[event.category_iids[0]], names[event.name_iid], now))
            for flow in event.flow_ids:
                flows[flow].append(lane)
        elif event.type == TrackEvent.TYPE_SLICE_END:
            events.append((track.parent_uuid, lane, *open_slices[track.uuid].pop(), now))
        else:
            assert event.type == TrackEvent.TYPE_COUNTER and track.HasField("counter")
            counters.add(track.name)
    assert not any(open_slices.values())
    linked = sum(sorted(lanes) == ["GPU calls", "op"] for lanes in flows.values())
    return {**timeline(events), "linked": linked, "counters": list(counters)}


def steps(rows):
    for row in rows:
        assert sum(row[f"{owner}_ns"] for owner in OWNERS) == row["wall_ns"]
        assert sum(time for name, time in row.items() if name.startswith("waiting_")) == 2 * row["waiting_ns"]
    steady = [row for row in rows if not row["warmup"]]
    return {
        "owners": {owner: sum(row[f"{owner}_ns"] for row in steady) for owner in OWNERS},
        "dataloader": sum(row["waiting_dataloader_ns"] for row in steady),
    }


def kernels(rows):
    owners = {owner: sum(row["wall_ns"] for row in rows if row["owner"] == owner) for owner in OWNERS}
    return {"owners": owners, "names": [row["name"] for row in rows]}


def events(rows):
    columns = ["rank", "kind", "category", "name", "start_ns"]
    return timeline([(*map(row.get, columns), row["start_ns"] + row["duration_ns"]) for row in rows])


found = {"pprof": pprof(), "perfetto": perfetto()}
for table in [steps, kernels, events]:
    for extension, read in [("parquet", pyarrow.parquet.read_table), ("csv", pyarrow.csv.read_csv)]:
        file = f"{table.__name__}.{extension}"
        found[file] = table(read(file).to_pylist())
print(json.dumps(found))
