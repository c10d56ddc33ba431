//! The built-in training loop.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use stepscope_testkit::{Sandbox, succeed, wait_until};

fn demo(sandbox: &Sandbox) -> Command {
    fs::create_dir(sandbox.path("temporary")).unwrap();
    let mut command = sandbox.stepscope(&["demo", "--simulate-gpu", "-o", "out"]);
    command.env("TMPDIR", sandbox.path("temporary"));
    command
}

fn has_images(sandbox: &Sandbox) -> bool {
    let mut entries = fs::read_dir(sandbox.path("temporary")).unwrap().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().starts_with("stepscope-demo-"))
}

#[test]
fn the_demo_is_starved_by_its_loader_and_cleans_up() {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    succeed(&mut demo(&sandbox));
    assert!(!has_images(&sandbox));

    let report = sandbox.report();
    let [rank] = &report["ranks"].as_array().unwrap()[..] else { panic!("{report:#}") };
    let steps = rank["steps"].as_array().unwrap();
    assert_eq!((steps.len(), rank["step_source"].as_str()), (40, Some("marker")));
    let log = sandbox.read(&format!("out/simulator/{}.jsonl", rank["pid"]));
    assert_eq!(rank["counts"]["kernels"], log.matches(r#""kind":"kernel""#).count());
    let total = |pointer| steps.iter().filter_map(|step| step.pointer(pointer)?.as_u64()).sum::<u64>();
    assert!(total("/waiting/dataloader") > total("/waiting_ns") / 2, "{rank:#}");
    assert!(total("/waiting/dataloader") > total("/wall_ns") / 5, "{rank:#}");
    assert_eq!(report["findings"][0]["id"], "dataloader");
    assert!(!report["findings"].to_string().contains("oversized_card"));
}

#[test]
fn a_demo_that_is_ended_early_cleans_up_too() {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    let mut child = demo(&sandbox).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the demo has made its images", || has_images(&sandbox));
    // SAFETY: it is our child, which has not been waited for.
    unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    assert!(!has_images(&sandbox));
}
