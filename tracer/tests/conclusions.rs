//! What the findings name in real PyTorch jobs on the simulated GPU.

use serde_json::Value;
use stepscope_testkit::{Sandbox, assert_consistent, need, succeed, text, torch_cuda};

/// The words of each finding, after its id.
fn findings(sandbox: &Sandbox) -> Vec<String> {
    let report = sandbox.report();
    assert_consistent(&report, &text(&succeed(&mut sandbox.stepscope(&["report", "out"])).stdout));
    let words = |finding: &Value| {
        ["id", "title", "evidence", "action"].map(|it| finding[it].as_str().unwrap()).join(" ")
    };
    report["findings"].as_array().unwrap().iter().map(words).collect()
}

#[track_caller]
fn assert_says(findings: &[String], id: &str, said: &[&str], unsaid: &str) {
    let is_right = |it: &String| it.starts_with(id) && said.iter().all(|words| it.contains(words));
    assert!(findings.iter().any(is_right) && !findings.concat().contains(unsaid), "{findings:#?}");
}

#[test]
fn a_pipe_is_no_file_and_a_job_that_waits_on_it_needs_no_smaller_card() {
    let (cuda, sandbox) = (need!(torch_cuda()), Sandbox::new(env!("CARGO_BIN_EXE_stepscope")));
    sandbox.write("job.py", include_str!("jobs/conclusions/piped.py"));
    succeed(cuda.run(&sandbox, &[]).arg("job.py"));
    let findings = findings(&sandbox);
    assert_says(&findings, "host_io", &["a pipe", "ask_the_helper (job.py:"], "settings.cfg");
    assert_says(&findings, "fp32", &["bfloat16", "TF32"], "oversized_card");
}

#[test]
fn under_lightnings_fit_the_librarys_transform_is_named() {
    let (cuda, sandbox) = (need!(torch_cuda()), Sandbox::new(env!("CARGO_BIN_EXE_stepscope")));
    sandbox.write("site-packages/pictures.py", include_str!("jobs/conclusions/pictures.py"));
    let find_it = "import os, sys; sys.path.append(os.path.abspath('site-packages'))\n";
    sandbox.write("job.py", find_it.to_owned() + include_str!("jobs/conclusions/fit.py"));
    succeed(cuda.run(&sandbox, &[]).arg("job.py"));
    assert_says(&findings(&sandbox), "dataloader", &["Blur.forward (pictures.py)"], "<module> (job.py");
}
