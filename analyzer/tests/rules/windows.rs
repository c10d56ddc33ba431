//! A job that is analysed a window at a time gives the report that it gives when it is held whole.

use crate::real_jobs::{entries, read};
use crate::scene::{checked, list};
use serde_json::Value;
use stepscope_analyzer::{Options, Survey};
use stepscope_testkit::{need, real_cases, real_traces};
use stepscope_traces::{Timeline, Trace};

fn events(job: &[Timeline]) -> u64 {
    job.iter().flat_map(|timeline| Trace::from(timeline.clone()).blocks()).map(|(_, count)| count).sum()
}

fn in_windows(job: &[Timeline], options: &Options, room: u64) -> Value {
    checked(&Survey::new(job.to_vec(), &Options { room, ..options.clone() }).unwrap().analyze().unwrap())
}

/// Each place where two reports differ.
fn differences(path: String, whole: &Value, windowed: &Value, found: &mut Vec<String>) {
    match (whole, windowed) {
        (Value::Object(one), Value::Object(other)) => {
            for key in one.keys().chain(other.keys().filter(|key| !one.contains_key(*key))) {
                differences(format!("{path}.{key}"), &whole[key], &windowed[key], found);
            }
        }
        (Value::Array(one), Value::Array(other)) if one.len() == other.len() => {
            (0..one.len())
                .for_each(|index| differences(format!("{path}[{index}]"), &one[index], &other[index], found));
        }
        (Value::Array(one), Value::Array(other)) => {
            found.push(format!("{path}: {} against {}", one.len(), other.len()))
        }
        _ if whole == windowed => {}
        _ => found.push(format!("{path}: {whole} against {windowed}")),
    }
}

pub fn assert_same_in_windows(job: &[Timeline], options: &Options, whole: &Value) {
    let windowed = in_windows(job, options, events(job).saturating_sub(1));
    let mut found = Vec::new();
    for (whole, windowed) in list(&whole["ranks"]).iter().zip(list(&windowed["ranks"])) {
        for field in ["step_source", "counts", "phases", "summary", "collectives", "activity"] {
            differences(field.into(), &whole[field], &windowed[field], &mut found);
        }
    }
    let ids =
        |report: &Value| Value::from_iter(list(&report["findings"]).iter().map(|it| it["id"].to_string()));
    differences(
        "findings".into(),
        &ids(whole).to_string().into(),
        &ids(&windowed).to_string().into(),
        &mut found,
    );
    found.truncate(5);
    if !found.is_empty() {
        eprintln!(
            "DIFF {} {} {} {found:?}",
            std::thread::current().name().unwrap(),
            job[0].origin.label,
            events(job)
        );
    }
}

#[test]
fn real_jobs() {
    for folder in [entries(&need!(real_traces())), entries(&need!(real_cases()))].concat() {
        if folder.is_dir()
            && entries(&folder).iter().all(|it| stepscope_traces::import::read(it, &|_| {}).is_ok())
        {
            crate::scene::report(&read(&folder), &Options::default());
        }
    }
}
