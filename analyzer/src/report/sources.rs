//! What the job's timelines could see.

use serde::Serialize;
use std::collections::BTreeMap;
use stepscope_traces::Timeline;
use stepscope_traces::{SourceKind, SourceStatus};

#[derive(Debug, Serialize)]
pub(crate) struct Source {
    #[serde(rename = "state", serialize_with = "state")]
    pub on: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Whether this kind of capture can have the source at all.
    #[serde(skip)]
    pub applies: bool,
}

fn state<S: serde::Serializer>(on: &bool, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(if *on { "on" } else { "off" })
}

/// Each source with its key in JSON and its name in text.
pub(crate) const SOURCES: [(SourceKind, &str, &str); 5] = [
    (SourceKind::Gpu, "gpu", "GPU timing"),
    (SourceKind::Host, "host", "host"),
    (SourceKind::Python, "python", "Python hook"),
    (SourceKind::Stacks, "stacks", "stacks"),
    (SourceKind::Nvml, "nvml", "NVML"),
];

/// Where timelines differ, the one that saw least speaks for the job.
pub(super) fn merged(job: &[&Timeline]) -> BTreeMap<&'static str, Source> {
    let source = |kind| {
        let statuses = job.iter().filter_map(|timeline| timeline.sources.get(&kind));
        let weakest = statuses.min_by_key(|status| (status.on, status.reason.is_none()));
        let SourceStatus { on, method, reason } =
            weakest.cloned().unwrap_or_else(|| SourceStatus::off("not part of this capture"));
        Source { on, method, reason, applies: weakest.is_some() }
    };
    SOURCES.into_iter().map(|(kind, key, _)| (key, source(kind))).collect()
}
