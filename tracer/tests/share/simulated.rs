//! Jobs that time-slice the simulated GPU, against the simulator's log.

use crate::node::{Service, devices, sandbox};
use serde_json::Value;
use std::process::{Command, Stdio};
use stepscope_testkit::{Disturbance, Sandbox, succeed, text};

/// A kernel's µs, the kernels of a step, and the pause's µs.
type Load = [u32; 3];

const STEADY: [Load; 4] = [[20, 2000, 0], [50_000, 2, 0], [700, 100, 0], [5_000, 20, 0]];
const BURSTY: [Load; 4] = [[3_000, 1, 5_000], [50_000, 1, 60_000], [20, 50, 3_000], [400, 20, 30_000]];

struct Machine {
    sandbox: Sandbox,
    slice_us: u32,
    switches: bool,
}

impl Machine {
    fn new(slice_us: u32, switches: bool) -> Self {
        let sandbox = sandbox();
        ["gpu", "root"].iter().for_each(|folder| std::fs::create_dir(sandbox.path(folder)).unwrap());
        std::os::unix::fs::symlink("/proc", sandbox.path("root/proc")).unwrap();
        Self { sandbox, slice_us, switches }
    }

    fn stepscope(&self, arguments: &[&str]) -> Command {
        let mut command = self.sandbox.stepscope(arguments);
        command
            .env("STEPSCOPE_SIM_DIR", self.sandbox.path("gpu"))
            .env("STEPSCOPE_SIM_SLICE_US", self.slice_us.to_string());
        command.envs((!self.switches).then_some(("STEPSCOPE_SIM_NO_SWITCHES", "1")));
        command
    }

    /// Records each as `jobs/N`.
    fn run(&self, loads: &[Load]) {
        let start = |(index, load): (usize, &Load)| {
            let mut command = self.stepscope(&[
                "run",
                "--simulate-gpu",
                "--host",
                "off",
                "--no-stacks",
                "-o",
                &format!("jobs/{index}"),
            ]);
            command
                .args(["--", "./stepscope", "demo-job", "tenant"])
                .args(load.map(|number| number.to_string()))
                .arg("4000");
            command.stderr(Stdio::piped()).spawn().unwrap()
        };
        for job in loads.iter().enumerate().map(start).collect::<Vec<_>>() {
            let ended = job.wait_with_output().unwrap();
            assert!(ended.status.success(), "{}", text(&ended.stderr));
        }
    }

    /// For how long the process's kernels really ran, and the sum of their durations.
    fn truth(&self, pid: &Value) -> (f64, f64) {
        let log = self.sandbox.read(&format!("gpu/{pid}.jsonl"));
        log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).fold(
            (0.0, 0.0),
            |(ran, lasted), kernel| {
                let field = |name: &str| kernel[name].as_f64().unwrap();
                (ran + field("ran_ns"), lasted + field("end_ns") - field("start_ns"))
            },
        )
    }

    fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_slice(&succeed(self.sandbox.stepscope(arguments).arg("--json")).stdout).unwrap()
    }

    /// The worst tenant's error in points: from timelines, from NVML, by an equal split, by summed durations.
    fn errors(&self, loads: &[Load]) -> [f64; 4] {
        let mut share =
            self.stepscope(&["share", "--simulate-gpu", "--host-root", "root", "--ledger", "ledger"]);
        let share = Service::start(&self.sandbox, &mut share);
        self.run(loads);
        share.wait_for_more("gpu_watched", "", 0.0);
        assert!(share.stop().success());
        let [recorded, sampled] = ["jobs", "ledger"]
            .map(|input| devices(&mut self.sandbox.stepscope(&["showback", input, "--json"])).remove(0));
        let tenants = recorded["tenants"].as_array().unwrap();
        assert_eq!(tenants.len(), loads.len(), "{recorded}");
        let method = if self.switches { "context_switches" } else { "kernel_boundaries" };
        assert!(tenants.iter().all(|tenant| tenant["method"] == method), "{recorded}");
        let truths: Vec<_> = tenants.iter().map(|tenant| self.truth(&tenant["pids"][0])).collect();
        let busy: f64 = truths.iter().map(|(ran, _)| ran).sum();
        let wall = recorded["wall_ns"].as_f64().unwrap();
        assert!(busy <= wall, "the simulator ran two at once");
        let mut worst = [0.0_f64; 4];
        for (tenant, (ran, lasted)) in tenants.iter().zip(truths) {
            let by_nvml = sampled["tenants"]
                .as_array()
                .unwrap()
                .iter()
                .find(|other| other["pids"] == tenant["pids"])
                .unwrap();
            let [recorded, sampled] = [tenant, by_nvml].map(|tenant| tenant["busy_ns"].as_f64().unwrap());
            for (worst, estimate) in
                worst.iter_mut().zip([recorded, sampled, busy / loads.len() as f64, lasted])
            {
                *worst = worst.max(100.0 * (estimate - ran).abs() / wall);
            }
        }
        worst
    }
}

#[test]
fn shares_match_the_simulators_log_over_the_grid() {
    let mixed = [STEADY[1], BURSTY[0], STEADY[0], BURSTY[3]];
    let mut missed = false;
    println!("tenants  load    slice µs  timelines  NVML  equal split  summed durations");
    for (tenants, slice_us) in [(2, 2000), (3, 1000), (5, 3300), (8, 2000)] {
        for (name, loads) in [("steady", STEADY), ("bursty", BURSTY), ("mixed", mixed)] {
            let loads: Vec<Load> = loads.into_iter().cycle().take(tenants).collect();
            let [timelines, nvml, equal, summed] = Machine::new(slice_us, false).errors(&loads);
            println!(
                "{tenants:7}  {name:6}  {slice_us:8}  {timelines:9.2}  {nvml:4.1}  {equal:11.1}  {summed:16.1}"
            );
            missed |= timelines > 2.0 || nvml > 5.0;
        }
    }
    assert!(!missed);
}

#[test]
fn context_switches_are_exact_and_need_no_neighbours_timeline() {
    let machine = Machine::new(2000, true);
    let [error, ..] = machine.errors(&[STEADY[3], STEADY[1]]);
    assert!(error < 0.1, "{error}");
    let solo = machine.json(&["report", "jobs/0"])["ranks"][0]["summary"]["solo_step_ns"].as_f64().unwrap();
    assert!((99e6..130e6).contains(&solo), "its kernels take 100 ms a step, not {solo} ns");

    let rank = &machine.json(&["report", "jobs/0"])["ranks"][0];
    assert_eq!(rank["top_kernels"][0]["wall_ns"], rank["summary"]["compute_ns"]);
    let folded = text(&succeed(&mut machine.sandbox.stepscope(&["flamegraph", "jobs/0", "--folded"])).stdout);
    let widths = folded.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
    assert_eq!(widths.sum::<u64>(), rank["summary"]["wall_ns"]);
}

#[test]
fn a_report_moves_neighbours_slices_from_compute_to_contention() {
    let machine = Machine::new(2000, false);
    machine.run(&[STEADY[3], STEADY[1]]);
    let warns = |report: &Value| report["warnings"].to_string().contains("another process uses");
    let alone = machine.json(&["report", "jobs/0"]);
    assert!(warns(&alone), "{}", alone["warnings"]);
    let beside = machine.json(&["report", "jobs/0", "--beside", "jobs/1"]);
    assert!(!warns(&beside), "{}", beside["warnings"]);

    let per_step = |report: &Value, path: &str| {
        let summary = &report["ranks"][0]["summary"];
        summary.pointer(path).unwrap().as_f64().unwrap() / summary["steps"].as_f64().unwrap() / 1e6
    };
    assert!(per_step(&alone, "/compute_ns") > 130.0);
    assert!((96.0..104.0).contains(&per_step(&beside, "/compute_ns")), "its kernels take 100 ms a step");
    assert!(per_step(&beside, "/waiting/gpu_contention") > 30.0);

    // The neighbour has no timeline here, so NVML stands in.
    let device = &devices(&mut machine.sandbox.stepscope(&["showback", "jobs/0", "--json"]))[0];
    let [own, other] = device["tenants"].as_array().unwrap().as_slice() else { panic!("{device}") };
    let error = (own["busy_ns"].as_f64().unwrap() - machine.truth(&own["pids"][0]).0)
        / device["wall_ns"].as_f64().unwrap();
    assert!(error.abs() < 0.12 && other["method"] == "nvml", "{error}: {device}");
}

#[test]
fn processes_that_live_for_less_than_an_interval_are_billed() {
    let machine = Machine::new(2000, false);
    let watch = ["share", "--simulate-gpu", "--host-root", "root", "--by", "user", "--ledger", "ledger"];
    let share = Service::start(&machine.sandbox, &mut machine.stepscope(&watch));
    let jobs = "for job in $(seq 14); do ./stepscope demo-job tenant 5000 10 0 400; done";
    let run = ["run", "--simulate-gpu", "--host", "off", "--no-stacks", "-o", "job", "--", "sh", "-c", jobs];
    let (_, disturbance) = Disturbance::during(|| succeed(&mut machine.stepscope(&run)));
    share.wait_for_more("gpu_watched", "", 1.0);
    assert!(share.stop().success());
    let logs =
        std::fs::read_dir(machine.sandbox.path("gpu")).unwrap().map(|entry| entry.unwrap().file_name());
    let pids = logs.filter_map(|name| name.to_str()?.strip_suffix(".jsonl")?.parse::<u32>().ok());
    let ran: f64 = pids.map(|pid| machine.truth(&pid.into()).0).sum();
    let tenant = &devices(&mut machine.sandbox.stepscope(&["showback", "ledger", "--json"]))[0]["tenants"][0];
    let billed = tenant["busy_ns"].as_f64().unwrap() / ran;
    println!(
        "{:.1}% of {:.1} s is billed, at an average use of {}",
        billed * 100.0,
        ran / 1e9,
        tenant["average_use"]
    );
    disturbance.judge(|| {
        assert!((0.95..1.05).contains(&billed) && tenant["average_use"].as_f64().unwrap() > 0.7, "{tenant}");
    });
}

#[test]
fn a_recording_follows_a_mig_instance_under_its_own_uuid() {
    let machine = Machine::new(2000, false);
    let mut run =
        machine.stepscope(&["run", "--simulate-gpu", "--host", "off", "--no-stacks", "-o", "job", "--"]);
    run.args(["./stepscope", "demo-job", "tenant", "5000", "10", "0", "1500"]).env("STEPSCOPE_SIM_MIG", "1");
    succeed(&mut run);
    let device = &devices(&mut machine.sandbox.stepscope(&["showback", "job", "--json"]))[0];
    assert!(device["uuid"].as_str().unwrap().starts_with("MIG-"), "{device}");
    assert!(
        device["tenants"][0]["peak_memory_bytes"].is_u64(),
        "NVML was not asked for its processes: {device}"
    );
}

#[test]
fn the_demo_shows_three_tenants() {
    let shown = text(&succeed(&mut sandbox().stepscope(&["demo", "--shared"])).stdout);
    for words in
        ["  inference ", "  notebook ", "  training ", "simulated", "GPU contention", "on a GPU of its own"]
    {
        assert!(shown.contains(words), "{shown}");
    }
}
