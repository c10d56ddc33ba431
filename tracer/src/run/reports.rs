//! What `run` prints and writes once the job has ended.

use super::output::Output;
use super::task::Task;
use super::{folder, gathering, handoff, survivors};
use crate::launches::{Choice, Launch, is_alias, task_folders};
use crate::load;
use crate::options::AnalysisOptions;
use crate::terminal::{self, notice};
use anyhow::{Context, Result};
use std::fs;
use std::io::{self, Write};
use std::path::Path;
use stepscope_analyzer::{Analysis, FlameOptions, analyze};
use stepscope_traces::Timeline;
use stepscope_traces::recording::FILE_NAME;

/// Larger launches are not merged inside the job, whose memory limit and time that would count against.
const MOST_MERGED_BYTES: u64 = 16 << 20;

pub fn write(output: &Output, options: &AnalysisOptions, command: &[String], tracer: u32) {
    let own = load::read_recording(&output.recording(), &|_| {})
        .inspect_err(|error| notice(format_args!("{error:#}")));
    let summary =
        own.map(|timeline| write_own(output, timeline, options, command, tracer)).unwrap_or_default();
    if let Some(task) = &output.task
        && let Err(error) = write_merged(output, task, &summary, options)
    {
        notice(format_args!("{error:#}"));
    }
}

/// Gives the summary, which one of several tasks holds back.
fn write_own(
    output: &Output,
    timeline: Timeline,
    options: &AnalysisOptions,
    command: &[String],
    tracer: u32,
) -> Vec<u8> {
    let job = [timeline];
    let mut analysis = analyze(&job, &[], &options.into());
    let whole = if output.task.is_some() { output.launch() } else { &output.root };
    analysis.expect_ranks_elsewhere(&how_to_merge(whole));
    let written = write_files(&analysis, &output.folder, &output.folder);
    let is_copied = output.stands_for_root() && copy_to_root(output, &output.folder, &written);
    let summary = summary(&analysis, if is_copied { &output.root } else { &output.folder }, &written);
    if output.task.is_none() {
        print(&summary);
    }
    if let Some(client) = analysis.handed_to().filter(|_| output.task.as_ref().is_none_or(|it| it.index == 0))
    {
        notice(handoff::advice(client, command));
    } else if let Some(advice) = handoff::advice_for_a_driver(&job[0]) {
        notice(format_args!("this is only the driver. {advice}"));
    }
    survivors::tell_of(&job[0], tracer);
    summary
}

/// The last task to end reports on them all. It may see only some: the folder may be its own, or its node's.
fn write_merged(output: &Output, task: &Task, own_summary: &[u8], options: &AnalysisOptions) -> Result<()> {
    let launch = output.launch();
    let Some(ended) = gathering::is_last(launch, task.index) else { return Ok(()) };
    let choice = Choice::around(&output.root, launch);
    let attempts = choice.with_context(|| format!("{} is gone", launch.display()))?.chosen;
    let recordings: Vec<_> = attempts.iter().flat_map(Launch::recordings).collect();
    let bytes: u64 = recordings.iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum();
    if recordings.len() == 1 || bytes > MOST_MERGED_BYTES {
        print(own_summary);
        if recordings.len() > 1 {
            notice(format_args!("the tasks have ended: `stepscope report {}` merges them", launch.display()));
        }
        return Ok(());
    }
    let job = load::launches(&attempts)?;
    let mut analysis = analyze(&job, &[], &options.into());
    if task.count.is_none_or(|count| ended < count as usize) {
        analysis.expect_ranks_elsewhere(&how_to_merge(launch));
    }
    // A task that has started meanwhile will report on more.
    if task_folders(launch).len() > ended {
        return Ok(());
    }
    let written = write_files(&analysis, &output.folder, launch);
    // The reports beside another job's recording are that job's.
    let roots_own = output.root.join(FILE_NAME);
    if !roots_own.exists() || is_alias(&roots_own, &recordings) {
        copy_to_root(output, launch, &written);
    }
    print(&summary(&analysis, launch, &written));
    Ok(())
}

/// Says whether it could.
fn copy_to_root(output: &Output, from: &Path, names: &[&str]) -> bool {
    let copied = names.iter().try_for_each(|name| {
        let copy = |out: &mut dyn Write| io::copy(&mut fs::File::open(from.join(name))?, out).map(drop);
        replace(&output.folder, &output.root.join(name), &copy)
    });
    copied.inspect_err(|error| notice(format_args!("{error:#}"))).is_ok()
}

fn how_to_merge(folder: &Path) -> String {
    format!("`stepscope report {}` merges the recordings that share that folder", folder.display())
}

/// Gives the names of those that it could write.
fn write_files(analysis: &Analysis, drafts: &Path, folder: &Path) -> Vec<&'static str> {
    let mut written = Vec::new();
    let mut write_file = |name, write: &dyn Fn(&mut dyn Write) -> io::Result<()>| match replace(
        drafts,
        &folder.join(name),
        write,
    ) {
        Ok(()) => written.push(name),
        Err(error) => notice(format_args!("{error:#}")),
    };
    if let Ok(graph) = analysis.flame_graph(&FlameOptions::default()) {
        write_file("report.html", &|out| analysis.write_html(&graph, out));
        write_file("flamegraph.svg", &|out| graph.write_svg(out));
    }
    write_file("report.json", &|out| analysis.report().write_json(out));
    written
}

fn replace(drafts: &Path, path: &Path, write: &dyn Fn(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    folder::replace(drafts, path, write).with_context(|| format!("cannot write {}", path.display()))
}

fn summary(analysis: &Analysis, folder: &Path, written: &[&str]) -> Vec<u8> {
    let mut summary = b"\n".to_vec();
    let _ = analysis.report().write_text(&mut summary, terminal::wants_colour(&io::stderr()));
    let folder = terminal::printable(&folder.join("").display().to_string());
    let _ = writeln!(summary, "\n{folder}  {}", written.join(" · "));
    summary
}

fn print(summary: &[u8]) {
    let _ = io::stderr().write_all(summary);
}
