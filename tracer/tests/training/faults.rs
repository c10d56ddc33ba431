//! Planted faults, against the time that the job's own stopwatch says they cost.
//!
//! Starting PyTorch takes longer than most faults do. So one job has many of them in turn, and each test reads
//! its own steps of the one report.

use serde_json::Value;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;
use stepscope_testkit::{
    Disturbance, Sandbox, Throttle, as_ordinary_user, need, python, root, torch_cuda, without_tracing,
};

#[derive(Clone, Copy)]
enum As {
    Root,
    OrdinaryUser,
    /// With neither eBPF nor perf events, as by default.
    InDocker,
}

impl As {
    /// `stepscope run -- python`.
    fn command(self, sandbox: &Sandbox) -> Option<Command> {
        let mut command = sandbox.run(&["--simulate-gpu"]);
        match self {
            Self::Root => root()?,
            Self::OrdinaryUser => drop(as_ordinary_user(&mut command)),
            Self::InDocker => drop(without_tracing(as_ordinary_user(&mut command))),
        }
        command.arg(python()?);
        Some(command)
    }

    fn only_rank(self, sandbox: &Sandbox) -> Value {
        let report = sandbox.report();
        let method = match self {
            Self::Root => "ebpf",
            Self::OrdinaryUser => "perf",
            Self::InDocker => "proc",
        };
        assert_eq!(report["sources"]["host"]["method"], method);
        let [rank] = list(&report["ranks"]) else { panic!("not one rank: {report}") };
        rank.clone()
    }
}

fn number(value: &Value) -> i64 {
    value.as_i64().unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A server on loopback, which the job asks to `wait MILLISECONDS` or to `throttle PID`.
fn serve(throttle: Weak<Throttle>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let throttle = throttle.clone();
            std::thread::spawn(move || {
                match BufReader::new(&client).lines().next().unwrap().unwrap().split_once(' ').unwrap() {
                    ("wait", time) => std::thread::sleep(Duration::from_millis(time.parse().unwrap())),
                    (_, pid) => throttle.upgrade().into_iter().for_each(|it| it.add(pid.parse().unwrap())),
                }
                client.write_all(b"x")
            });
        }
    });
    port
}

/// What the report and the job say of one fault's steps, after the first.
struct Outcome {
    /// Time by cause, the loader's as `dataloader.storage`.
    causes: BTreeMap<String, i64>,
    wall: i64,
    /// By the job's stopwatch.
    delay: i64,
    disturbance: Disturbance,
}

impl Outcome {
    fn new(steps: &[Value], truth: &Value, disturbance: Disturbance) -> Self {
        let mut causes = BTreeMap::new();
        for (prefix, field) in [("", "waiting"), ("dataloader.", "dataloader")] {
            for (cause, time) in steps[1..].iter().flat_map(|step| step[field].as_object().unwrap()) {
                *causes.entry(format!("{prefix}{cause}")).or_default() += number(time);
            }
        }
        causes.remove("dataloader");
        let ends = list(&truth["step_ends_ns"]);
        let counted = number(&ends[0])..number(&ends[ends.len() - 1]);
        let spans = list(&truth["spans"]["delay"]).iter().map(|span| (number(&span[0]), number(&span[1])));
        let delay: i64 =
            spans.filter(|(start, _)| counted.contains(start)).map(|(start, end)| end - start).sum();
        let wall = steps[1..].iter().map(|step| number(&step["wall_ns"])).sum();
        Self { causes, wall, delay: delay - number(&truth["others_ns"]), disturbance }
    }

    fn largest(&self) -> (&str, f64) {
        self.causes
            .iter()
            .max_by_key(|(_, time)| **time)
            .map_or(("", 0.0), |(cause, &time)| (cause, time as f64))
    }

    fn assert_blames(&self, cause: &str) {
        let (first, time) = self.largest();
        let share = time / self.delay as f64;
        println!("{first} has {:.0}% of {} ms", share * 100.0, self.delay / 1_000_000);
        // Whatever the load, only the wait for a CPU can outrank the planted cause.
        let candidates = self.causes.iter().filter(|(it, _)| *it == cause || !it.ends_with("cpu_contention"));
        assert_eq!(candidates.max_by_key(|(_, time)| **time).unwrap().0, cause, "{:?}", self.causes);
        self.disturbance.judge(|| {
            assert!(
                first == cause && (0.85..1.15).contains(&share),
                "of {} ns: {:?}",
                self.delay,
                self.causes
            );
        });
    }

    fn assert_healthy(&self) {
        let (first, time) = self.largest();
        let share = time / self.wall as f64;
        println!("{first} has {:.1}% of the steps", share * 100.0);
        self.disturbance.judge(|| assert!(share < 0.05, "of {} ns: {:?}", self.wall, self.causes));
    }
}

type Outcomes = BTreeMap<&'static str, Outcome>;

fn profile(user: As, device: &str, faults: &[&'static str]) -> Option<Outcomes> {
    let sandbox = crate::sandbox();
    let mut command = user.command(&sandbox)?;
    let throttle =
        faults.contains(&"throttled_worker").then(|| Throttle::to_percent(5)).flatten().map(Arc::new);
    let port = serve(throttle.as_ref().map(Arc::downgrade).unwrap_or_default());
    command.args(["faults.py", device]).args(faults).env("PORT", port.to_string());
    if device == "cuda" {
        command.envs(torch_cuda()?.variables);
    }
    let ended = crate::run(&sandbox, &mut command);

    let rank = user.only_rank(&sandbox);
    let truths: Vec<Value> = faults.iter().map(|fault| sandbox.json(&format!("{fault}.json"))).collect();
    let count = |truth: &Value| list(&truth["step_ends_ns"]).len();
    let (mut steps, mut outcomes) = (list(&rank["steps"]), Outcomes::new());
    assert_eq!(steps.len(), truths.iter().map(count).sum::<usize>());
    for ((&fault, truth), disturbance) in faults.iter().zip(&truths).zip(ended.disturbances) {
        let mut outcome = Outcome::new(steps.split_off(..count(truth)).unwrap(), truth, disturbance);
        // Each of these phases is one fault's alone.
        for (_, phase) in
            [("evaluation", "eval"), ("checkpoint", "checkpoint")].iter().filter(|it| it.0 == fault)
        {
            *outcome.causes.entry((*phase).into()).or_default() +=
                number(&rank["phases"][format!("{phase}_ns")]);
        }
        outcomes.insert(fault, outcome);
    }
    if throttle.is_none() {
        outcomes.remove("throttled_worker");
    }
    Some(outcomes)
}

/// The cause of a job that must have none.
const HEALTHY: &str = "";

fn check(outcomes: &Option<Outcomes>, fault: &str, cause: &str) {
    let outcome = need!(need!(outcomes).get(fault));
    if cause == HEALTHY { outcome.assert_healthy() } else { outcome.assert_blames(cause) }
}

/// One job as root and one as an ordinary user, and a test of each for each of its faults.
macro_rules! job {
    ($name:ident on $device:literal { $($fault:ident: $cause:expr,)* }) => {
        mod $name {
            job!(with_ebpf, As::Root, $device, $($fault: $cause,)*);
            job!(as_an_ordinary_user, As::OrdinaryUser, $device, $($fault: $cause,)*);
        }
    };
    ($module:ident, $user:expr, $device:literal, $($fault:ident: $cause:expr,)*) => {
        mod $module {
            use crate::faults::*;
            static OUTCOMES: LazyLock<Option<Outcomes>> =
                LazyLock::new(|| profile($user, $device, &[$(stringify!($fault)),*]));
            $(#[test] fn $fault() { check(&OUTCOMES, stringify!($fault), $cause) })*
        }
    };
}

job!(on_the_gpu on "cuda" {
    healthy_in_process: HEALTHY,
    healthy_workers: HEALTHY,
    healthy_hidden_loader: HEALTHY,
    in_process_cpu: "dataloader.worker_cpu",
    in_process_sleep: "dataloader.sleep",
    brisk_server: "dataloader.network",
    synchronisation: "sync",
    host_work: "host_cpu",
    sleep: "sleep",
    remote_logging: "network",
    slow_pipe: "host_io",
    evaluation: "eval",
    checkpoint: "checkpoint",
    garbage_collection: "gc",
    gil_holder: "lock",
    worker_cpu: "dataloader.worker_cpu",
    storage_reads: "dataloader.storage",
    major_faults: "dataloader.storage",
    slow_server: "dataloader.network",
    sleeping_stream: "dataloader.sleep",
    crowded_worker: "dataloader.cpu_contention",
    throttled_worker: "dataloader.cpu_contention",
    worker_startup: "dataloader.worker_startup",
    heavy_batches: "dataloader.transfer",
});

job!(with_proc_alone, As::InDocker, "cuda",
    storage_reads: "dataloader.storage",
    major_faults: "dataloader.storage",
);

// By itself, since a queue is taken for a loader only in a thread that has no other.
job!(without_a_dataloader on "cuda" {
    own_loader: "dataloader.network",
});

job!(on_the_cpu on "cpu" {
    healthy_in_process: HEALTHY,
    healthy_workers: HEALTHY,
    in_process_cpu: "dataloader.worker_cpu",
    slow_server: "dataloader.network",
    evaluation: "eval",
    checkpoint: "checkpoint",
    garbage_collection: "gc",
    gil_holder: "lock",
});

fn jax(user: As) {
    let sandbox = crate::sandbox();
    let mut command = need!(user.command(&sandbox));
    let (_, disturbance) = Disturbance::during(|| crate::run(&sandbox, command.arg("jax_faults.py")));
    let (rank, stopwatch) = (user.only_rank(&sandbox), sandbox.json("stopwatch.json"));
    let waiting = &rank["summary"]["waiting"];
    disturbance.judge(|| {
        // The stopwatch of a compilation takes in the first run of what was compiled.
        for (cause, least) in [("dataloader", 0.85), ("compile", 0.65)] {
            let share = waiting[cause].as_f64().unwrap_or(0.0) / number(&stopwatch[cause]) as f64;
            println!("{cause} has {:.0}%", share * 100.0);
            assert!((least..1.15).contains(&share), "{waiting} against {stopwatch}");
        }
        assert!(waiting["lock"].as_i64().unwrap_or(0) < number(&stopwatch["dataloader"]) / 20, "{waiting}");
    });
}

#[test]
fn jax_with_ebpf() {
    jax(As::Root);
}

#[test]
fn jax_as_an_ordinary_user() {
    jax(As::OrdinaryUser);
}
