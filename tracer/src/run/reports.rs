//! What `run` prints and writes once the job has ended.

use super::output::Output;
use super::{handoff, survivors};
use crate::cli::AnalysisOptions;
use crate::commands::write_to;
use crate::load;
use crate::terminal::{self, notice};
use std::io::{self, Write};
use stepscope_analyzer::{FlameOptions, analyze};

pub fn write(output: &Output, options: &AnalysisOptions, command: &[String]) {
    let job = match load::read_recording(&output.recording(), &|_| {}) {
        Ok(timeline) => [timeline],
        Err(error) => return notice(format_args!("{error:#}")),
    };
    let analysis = analyze(&job, &options.into());
    let report = analysis.report();

    let mut written = Vec::new();
    let mut write_file = |name, write: &dyn Fn(&mut dyn Write) -> io::Result<()>| {
        let path = output.folder.join(name);
        match write_to(Some(&path), write) {
            Ok(()) => written.push(name),
            Err(error) => {
                notice(format_args!("{error:#}"));
                // Half a file would only fail in another program.
                let _ = std::fs::remove_file(path);
            }
        }
    };
    if let Ok(graph) = analysis.flame_graph(&FlameOptions::default()) {
        write_file("report.html", &|out| analysis.write_html(&graph, out));
        write_file("flamegraph.svg", &|out| graph.write_svg(out));
    }
    write_file("report.json", &|out| report.write_json(out));

    let mut summary = b"\n".to_vec();
    let _ = report.write_text(&mut summary, terminal::wants_colour(&io::stderr()));
    let folder = terminal::printable(&output.folder.join("").display().to_string());
    let _ = writeln!(summary, "\n{folder}  {}", written.join(" · "));
    let _ = io::stderr().write_all(&summary);
    if let Some(client) = analysis.handed_to() {
        notice(handoff::advice(client, command));
    }
    survivors::tell_of(&job[0]);
}
