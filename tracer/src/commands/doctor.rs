//! `stepscope doctor`: tries each source for real, on small jobs of its own.

use crate::output_dir::layout;
use crate::supervise::Embedded;
use crate::terminal::printable;
use crate::{load, record};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::ffi::OsString;
use std::io::Write;
use std::process::{Command, ExitCode, Stdio};
use stepscope_host::{Elevated, Method};
use stepscope_traces::Timeline;
use stepscope_traces::{SourceKind, SpanKind};

const PYTORCH_JOB: &str = "
import torch
weight = torch.ones(8, device='cuda' if torch.cuda.is_available() else 'cpu', requires_grad=True)
weight.sum().backward()
torch.optim.SGD([weight], lr=0.1).step()
";

/// Fails only if the shim cannot be put in place: every other source has a fallback or is optional.
pub fn doctor(simulate_gpu: bool, collector: Option<Elevated>) -> Result<ExitCode> {
    let embedded = Embedded::extract();
    let shim = embedded.as_ref().map(|embedded| embedded.shim().display().to_string());
    show("shim", shim.map_err(|error| anyhow!("{error:#}")))?;
    let Ok(embedded) = embedded else { return Ok(ExitCode::FAILURE) };

    let works =
        |probe: Result<(), String>, what: &str| probe.map(|()| what.to_owned()).map_err(anyhow::Error::msg);
    let ebpf = stepscope_host::probe_with(Method::Ebpf, collector);
    show("eBPF", works(ebpf, "why each thread blocks, and who wakes it"))?;
    show(
        "perf events",
        works(stepscope_host::probe(Method::Perf), "when each thread runs, without privileges"),
    )?;
    show("stacks", works(stepscope_stacks::probe(), "sampled from outside the job"))?;

    let pytorch = trial(&["--gpu-timing", "cupti"], python_job());
    let pytorch = pytorch.as_ref().map_err(|error| anyhow!("{error:#}"));
    let shipped_cupti =
        pytorch.as_ref().ok().filter(|_| !simulate_gpu).and_then(|timeline| gpu_timing(timeline).ok());
    show("Python hook", pytorch.and_then(python_hook))?;

    let label = |name: &str| if simulate_gpu { format!("{name} (simulated)") } else { name.to_owned() };
    let time_demo = |method| {
        ensure!(
            simulate_gpu || stepscope_demo::gpu_present(),
            "there is no NVIDIA GPU here: install the driver, or give the container the GPU (`docker run --gpus all`). \
             CPU jobs and --simulate-gpu need none"
        );
        let flags = ["--gpu-timing", method, "--simulate-gpu"];
        gpu_timing(&trial(&flags[..2 + usize::from(simulate_gpu)], super::demo::demo_job()?)?)
    };
    show(&label("CUPTI"), shipped_cupti.map_or_else(|| time_demo("cupti"), Ok))?;
    show(&label("CUDA events"), time_demo("events"))?;
    show(&label("NVML"), nvml(simulate_gpu.then_some(&embedded)))?;
    Ok(ExitCode::SUCCESS)
}

fn show(source: &str, outcome: Result<String>) -> Result<()> {
    let (verdict, detail) = match outcome {
        Ok(detail) => ("works", detail),
        Err(error) => ("off", format!("{error:#}")),
    };
    Ok(writeln!(std::io::stdout(), "{verdict:<6} {source:<24} {}", printable(&detail))?)
}

fn python_job() -> Vec<OsString> {
    let exists = |name: &&str| Command::new(name).arg("-V").output().is_ok();
    let python = ["python"].into_iter().find(exists).unwrap_or("python3");
    [python, "-c", PYTORCH_JOB].map(OsString::from).into()
}

/// Profiles a job as a user would.
fn trial(flags: &[&str], job: Vec<OsString>) -> Result<Timeline> {
    let folder = tempfile::tempdir().context("cannot create a temporary folder")?;
    let mut run = Command::new(std::env::current_exe()?);
    run.args(["run", "--host", "off", "--no-stacks", "--output"])
        .arg(folder.path())
        .args(flags)
        .arg("--")
        .args(&job);
    let ended = run.stdin(Stdio::null()).output()?;
    if !ended.status.success() {
        let errors = String::from_utf8_lossy(&ended.stderr);
        if ended.status.code() == Some(127) || errors.contains("No module named 'torch'") {
            bail!("there is no PyTorch to try it on: run `stepscope doctor` in the job's environment");
        }
        let cause = errors.lines().find(|line| line.contains("Error") || line.starts_with("stepscope:"));
        bail!("{} ended with {}: {}", job[0].display(), ended.status, cause.unwrap_or("it gave no reason"));
    }
    load::read_recording(&layout::recording(folder.path()), &|_| {})
}

fn why_not(timeline: &Timeline, source: SourceKind) -> String {
    let reason = timeline.sources.get(&source).and_then(|status| status.reason.clone());
    reason.unwrap_or_else(|| "it started, but recorded nothing".to_owned())
}

fn python_hook(timeline: &Timeline) -> Result<String> {
    let mut spans = timeline.threads.iter().flat_map(|thread| &thread.spans);
    ensure!(spans.any(|span| span.kind == SpanKind::Optimizer), why_not(timeline, SourceKind::Python));
    Ok("saw PyTorch's optimizer step".to_owned())
}

fn gpu_timing(timeline: &Timeline) -> Result<String> {
    let device = timeline.devices.iter().find(|device| !device.ops.is_empty());
    let device = device.with_context(|| why_not(timeline, SourceKind::Gpu))?;
    let operations: u64 = device.ops.iter().map(|op| u64::from(op.count)).sum();
    Ok(format!("timed {operations} operations on {}", device.name.as_deref().unwrap_or("the GPU")))
}

fn nvml(simulated: Option<&Embedded>) -> Result<String> {
    let nvml =
        record::open_nvml(simulated.map(Embedded::simulated_nvml).as_deref()).map_err(anyhow::Error::msg)?;
    let device = nvml.device_by_index(0).context("NVML lists no GPU")?;
    Ok(format!("{} × {}, driver {}", nvml.device_count()?, device.name()?, nvml.sys_driver_version()?))
}
