//! Reading other tools' traces: whole processes beside Holistic Trace Analysis, and a very large trace.

use super::statistics::{Estimate, alternate};
use super::usage::{Meter, Usage, helper};
use crate::{shell, tools};
use anyhow::{Result, ensure};
use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

const ROUNDS: usize = 15;
const SETS: [&str; 2] = ["mi300-flux-compile", "v100-rank1-nccl"];
const LARGE_BYTES: u64 = 2_000_000_000;
const KERNELS_A_STEP: u64 = 2000;

const PEER: &str = "
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
print(analysis.get_temporal_breakdown(visualize=False))
";

pub fn run() -> Result<()> {
    let (meter, stepscope) = (Meter::new()?, shell::release_binary()?);
    if let Some(traces) = stepscope_testkit::real_traces() {
        let programs = [stepscope.clone(), tools::install("hta")?.join("bin/python"), helper("inflate")?];
        println!("target: 50 times as fast as Holistic Trace Analysis, in 20% of its memory");
        SETS.iter().try_for_each(|set| beside_the_peer(&meter, &programs, &traces.join(set)))?;
    }
    large_trace(&meter, &stepscope)
}

fn beside_the_peer(meter: &Meter, [stepscope, python, inflate]: &[PathBuf; 3], folder: &Path) -> Result<()> {
    let files = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    let contenders = [
        (stepscope, vec!["report".into(), "--json".into(), folder.into()]),
        (python, vec!["-c".into(), PEER.into(), folder.into()]),
        (inflate, files),
    ];
    let rounds = alternate(1 + ROUNDS, &contenders, |(program, arguments)| {
        meter.measure(program, |command| {
            command
                .args(arguments)
                .env("HTA_DISABLE_NS_ROUNDING", "1")
                .stdout(Stdio::null())
                .stderr(Stdio::null())
        })
    })?;
    // The first round fills the page cache and compiles the peer's byte code.
    let of = |figure: fn(Usage, Usage, Usage) -> f64| {
        Estimate::of(rounds[1..].iter().map(|round| figure(round[0], round[1], round[2])))
    };
    println!(
        "{}: {:.3} s and {:.0} MB\n  \
         Holistic Trace Analysis {:.2} s and {:.0} MB: {:.1} times as fast, in {:.1}% of the memory\n  \
         inflating alone {:.3} s: {:.1} times as long",
        folder.file_name().unwrap_or_default().display(),
        of(|ours, _, _| ours.seconds),
        of(|ours, _, _| ours.megabytes).median,
        of(|_, peer, _| peer.seconds),
        of(|_, peer, _| peer.megabytes).median,
        of(|ours, peer, _| peer.seconds / ours.seconds),
        of(|ours, peer, _| 100.0 * ours.megabytes / peer.megabytes).median,
        of(|_, _, floor| floor.seconds),
        of(|ours, _, floor| ours.seconds / floor.seconds),
    );
    Ok(())
}

fn large_trace(meter: &Meter, stepscope: &Path) -> Result<()> {
    let folder = tempfile::tempdir_in(shell::target_folder())?;
    let (trace, report) = (folder.path().join("large.json"), folder.path().join("report.json"));
    let kernels = write_large_trace(&trace)?;
    let out = File::create(&report)?;
    let usage =
        meter.measure(stepscope, |command| command.args(["report", "--json"]).arg(&trace).stdout(out))?;
    let report: serde_json::Value = serde_json::from_slice(&std::fs::read(report)?)?;
    ensure!(
        report["ranks"][0]["counts"]["kernels"] == kernels,
        "the report lacks some of the {kernels} kernels"
    );
    let Usage { seconds, megabytes, .. } = usage;
    println!(
        "a generated 2 GB trace of {kernels} kernels: {seconds:.1} s and {megabytes:.0} MB; target 300 MB"
    );
    Ok(())
}

/// Each kernel has a Python frame, an operator, a launch and a flow, written tighter than Kineto does.
/// Returns the number of kernels.
fn write_large_trace(path: &Path) -> Result<u64> {
    let mut out = BufWriter::with_capacity(1 << 20, File::create(path)?);
    writeln!(out, r#"{{"schemaVersion":1,"traceEvents":["#)?;
    let mut steps = 0;
    while out.stream_position()? < LARGE_BYTES {
        let first = steps * KERNELS_A_STEP + 1;
        let (start, length) = (40 * first, 40 * KERNELS_A_STEP);
        writeln!(
            out,
            r#"{{"ph":"X","cat":"user_annotation","name":"ProfilerStep#{steps}","pid":9,"tid":9,"ts":{start},"dur":{length}}},"#
        )?;
        (first..first + KERNELS_A_STEP).try_for_each(|id| write_kernel(&mut out, id))?;
        steps += 1;
    }
    writeln!(out, r#"{{"ph":"M","name":"process_name","pid":9,"args":{{"name":"python"}}}}]}}"#)?;
    out.flush()?;
    Ok(steps * KERNELS_A_STEP)
}

fn write_kernel(out: &mut impl Write, id: u64) -> std::io::Result<()> {
    let (at, kind) = (40 * id, id % 100);
    let (launched, started) = (at + 5, at + 12);
    let (host, device) = (r#""pid":9,"tid":9"#, r#""pid":0,"tid":7"#);
    writeln!(
        out,
        r#"{{"ph":"X","cat":"python_function","name":"model/layers.py({kind}): forward",{host},"ts":{at}.125,"dur":30.5,"args":{{"Python id":{id}}}}},
{{"ph":"X","cat":"cpu_op","name":"aten::operator_{kind}",{host},"ts":{at}.875,"dur":20.25,"args":{{"External id":{id}}}}},
{{"ph":"X","cat":"cuda_runtime","name":"cudaLaunchKernel",{host},"ts":{launched}.5,"dur":4.75,"args":{{"External id":{id},"correlation":{id}}}}},
{{"ph":"s","cat":"ac2g","name":"ac2g","id":{id},{host},"ts":{launched}.5}},
{{"ph":"X","cat":"kernel","name":"void at::native::elementwise_kernel<{kind}, float>(int, float*)",{device},"ts":{started}.25,"dur":25.5,"args":{{"device":0,"stream":7,"correlation":{id},"grid":[128,1,1],"block":[256,1,1]}}}},
{{"ph":"f","cat":"ac2g","name":"ac2g","id":{id},{device},"ts":{started}.25,"bp":"e"}},"#
    )
}
