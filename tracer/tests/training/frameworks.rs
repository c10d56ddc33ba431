//! The cases of `jobs/training/check.py`, which runs the same ones on a real GPU.

use serde::Deserialize;
use stepscope_testkit::{Disturbance, assert_consistent, need, succeed, text, torch_cuda};

#[derive(Debug, Deserialize)]
struct Check {
    name: String,
    holds: bool,
    figures: String,
    is_timed: bool,
}

fn check(case: &str) {
    let (sandbox, cuda) = (crate::sandbox(), need!(torch_cuda()));
    let mut command = sandbox.command(cuda.python);
    command.args(["check.py", case, "--simulate", "--json", "--out", "runs", "--stepscope", "./stepscope"]);
    // The two compiled jobs share their kernels.
    command
        .envs(cuda.variables)
        .env("TORCHINDUCTOR_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/inductor"));
    let ended = crate::run(&sandbox, &mut command);
    let checks: Vec<Check> = serde_json::from_str(ended.lines.last().unwrap()).unwrap();
    checks.iter().for_each(|check| println!("{case}: {}: {}", check.name, check.figures));

    let assert_all_hold = |timed: bool| {
        let missed: Vec<_> = checks.iter().filter(|check| check.is_timed == timed && !check.holds).collect();
        assert!(missed.is_empty(), "{missed:#?}");
    };
    assert_all_hold(false);
    for run in sandbox.path("runs").read_dir().unwrap() {
        let out = run.unwrap().path().join("out");
        let report =
            |flags: &[&str]| text(&succeed(sandbox.stepscope(&["report"]).arg(&out).args(flags)).stdout);
        assert_consistent(&report(&["--json"]).parse().unwrap(), &report(&[]));
    }
    ended.disturbances.into_iter().reduce(Disturbance::or).unwrap().judge(|| assert_all_hold(true));
}

macro_rules! cases {
    ($module:ident: $($case:ident,)*) => {
        mod $module {
            $(#[test] fn $case() { super::check(stringify!($case)) })*
        }
    };
}

cases! { steps_and_phases:
    trainer_behind,
    trainer_ahead,
    lightning_behind,
    lightning_ahead,
    nano_behind,
    nano_ahead,
    compiled_behind,
    compiled_ahead,
    graph_behind,
    graph_ahead,
}

cases! { predictions:
    trainer_without_workers,
    trainer_nan_filter,
    lightning_one_worker,
    graph_without_workers,
    reading_the_loss,
    sleep,
    sleep_before_host_work,
    garbage_collection,
    pageable_copies,
    checkpoints,
    evaluation,
}
