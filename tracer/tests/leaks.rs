//! What stays out of the files that get passed round, and out of the reach of a shared folder's other users.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use stepscope_testkit::{ORDINARY_USER, Sandbox, need, root, succeed, text};
use stepscope_traces::SpanKind;
use stepscope_traces::recording::{self, Job, Sink, Writer, event};

const SECRET: &str = "q7Xv2LmP9zKd";

fn sandbox() -> Sandbox {
    Sandbox::new(env!("CARGO_BIN_EXE_stepscope"))
}

fn command_with_secrets() -> Vec<String> {
    let words = [
        "true",
        "--lr=0.125",
        "--db",
        "postgres://me:a/§@db.example/x",
        "-H",
        "Authorization: Basic §",
        "https://blob.example/c?sig=§",
        "--api-keys",
        "§",
        "§",
        "--unheard-of",
        "§",
    ];
    words.map(|word| word.replace('§', SECRET)).into()
}

#[test]
fn secrets_on_the_command_line_and_in_the_environment_are_not_recorded() {
    let sandbox = sandbox();
    let mut run = sandbox.run(&[]);
    let output = succeed(run.args(command_with_secrets()).env("HF_TOKEN", SECRET).env("SLURM_JOB_ID", "7"));
    let timeline =
        stepscope_traces::Trace::open(&sandbox.path("out/recording.stepscope"), &|_| {}).unwrap().timeline;
    assert_eq!(
        timeline.origin.command.join(" "),
        "true --lr=0.125 --db postgres://***@db.example/*** -H *** https://blob.example/*** --api-keys *** *** \
         --unheard-of ***"
    );
    assert!(!format!("{timeline:?}{}", text(&output.stderr)).contains(SECRET));
    for file in ["launch.json", "report.html", "report.json"].map(|name| sandbox.read(&format!("out/{name}")))
    {
        assert!(!file.is_empty() && !file.contains(SECRET));
    }
}

#[test]
fn a_recording_that_holds_secrets_shows_none() {
    let sandbox = sandbox();
    let job = Job { start: 1, command: command_with_secrets(), ..Job::default() };
    let mut writer = Writer::new(Vec::new(), job);
    let step = event::Span {
        pid: 9,
        tid: 9,
        start: 100,
        duration: 500,
        kind: SpanKind::Optimizer,
        ..Default::default()
    };
    writer.event(step.into());
    let bytes = writer.finish(event::End { at: 1000, killed: false }).unwrap();
    sandbox.write("old/recording.stepscope", bytes);
    let shown = |arguments: &str| {
        let output = succeed(&mut sandbox.stepscope(&arguments.split(' ').collect::<Vec<_>>()));
        text(&output.stdout) + &text(&output.stderr)
    };
    assert!(shown("report old --html -").contains("--lr=0.125"));
    for arguments in ["", " --html -", " --json", " --markdown"].map(|format| format!("report old{format}")) {
        assert!(!shown(&arguments).contains(SECRET), "{arguments}");
    }
}

/// Makes each name as another user's: a folder that is open to all or, every other one, a link to a folder of ours.
fn plant(sandbox: &Sandbox, names: impl IntoIterator<Item = String>) {
    fs::create_dir_all(sandbox.path("private")).unwrap();
    for (index, name) in names.into_iter().enumerate() {
        let path = sandbox.path(&name);
        if index % 2 == 0 { fs::create_dir(&path) } else { symlink(sandbox.path("private"), &path) }.unwrap();
        lchown(&path, Some(ORDINARY_USER), None).unwrap();
    }
}

/// The folders that hold a recording, as they are named from the sandbox.
fn recorded_in(sandbox: &Sandbox) -> Vec<String> {
    let found = succeed(sandbox.command("find").args(["-name", recording::FILE_NAME, "-printf", "%h\n"]));
    let mut folders: Vec<String> = text(&found.stdout).lines().map(|line| line[2..].into()).collect();
    folders.sort();
    folders
}

#[test]
fn the_default_folder_is_always_a_new_one() {
    need!(root());
    let sandbox = sandbox();
    let minute = |ahead| {
        let date =
            succeed(sandbox.command("date").args(["-d", &format!("{ahead} min"), "+stepscope-%Y%m%d-%H%M"]));
        text(&date.stdout).trim().to_owned()
    };
    let minutes: std::collections::BTreeSet<String> = (0..5).map(minute).collect();
    plant(&sandbox, minutes.into_iter().flat_map(|name| [name.clone(), name + "-2"]));
    succeed(sandbox.command("sh").args(["-c", "umask 0; ./stepscope run --host off -- true"]));
    let [folder] = &recorded_in(&sandbox)[..] else { panic!("one recording") };
    assert!(folder.ends_with("-3"), "{folder}");
    for path in
        ["", "/recording.stepscope", "/report.html"].map(|name| sandbox.path(&format!("{folder}{name}")))
    {
        assert_eq!(path.metadata().unwrap().mode() & 0o002, 0, "{path:?} is open to all");
    }
}

#[test]
fn a_jobs_tasks_share_their_folder_and_pass_over_one_that_is_planted() {
    need!(root());
    let sandbox = sandbox();
    fs::create_dir(sandbox.path("out")).unwrap();
    let names = ["stepscope-slurm-7", "stepscope-slurm-7-2", "out/slurm-7.0", "out/slurm-7.0-run-2"];
    plant(&sandbox, names.map(String::from));
    let script = "export SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2
        for task in 0 1; do for output in '' '-o out'; do
            SLURM_PROCID=$task ./stepscope run $output --host off -- true
        done; done";
    succeed(sandbox.command("sh").args(["-ec", script]));
    let tasks = |step: &str| [0, 1].map(|task| format!("{step}/task-{task}"));
    let expected = [tasks("out/slurm-7.0-run-3"), tasks("stepscope-slurm-7-3/slurm-7.0")];
    assert_eq!(recorded_in(&sandbox), expected.concat());
}

#[test]
fn nothing_is_written_through_a_link_in_a_shared_folder() {
    need!(root());
    let sandbox = sandbox();
    let victim = sandbox.write("victim", "untouched");
    fs::create_dir(sandbox.path("out")).unwrap();
    for name in [".draft", ".launch.json", "report.html", "report.json", "flamegraph.svg"] {
        symlink(&victim, sandbox.path("out").join(name)).unwrap();
    }
    plant(&sandbox, ["out/run-2", "out/run-3", "out/run-4", "out/simulator"].map(String::from));
    let refused = sandbox.run(&["--simulate-gpu"]).arg("true").output().unwrap();
    assert!(text(&refused.stderr).contains("out/simulator is not a folder of yours"), "{refused:?}");
    for _ in 0..2 {
        succeed(sandbox.run(&["--host", "off"]).arg("true").env("SLURM_JOB_ID", "7"));
    }
    assert_eq!(sandbox.read("victim"), "untouched");
    assert_eq!(recorded_in(&sandbox), ["out", "out/run-5"]);
    assert_eq!(sandbox.path("private").read_dir().unwrap().count(), 0);
}
