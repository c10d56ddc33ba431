//! Steps inferred from seeded jobs whose true steps are known.

use rand::{Rng, SeedableRng, rngs::StdRng};
use stepscope_analyzer::{Options, Survey};
use stepscope_traces::{
    Call, CallKind, CallRef, CopyDirection, Device, DeviceOp, Interval, Ns, OpKind, Process, Thread,
    ThreadId, Timeline, Timestamp,
};

const SEEDS: u64 = 24;

fn nanos(start: i64, end: i64) -> Interval {
    Interval::new(Timestamp::from_ns(start), Timestamp::from_ns(end))
}

/// One thread launching onto one stream.
struct Job {
    random: StdRng,
    timeline: Timeline,
    host: Ns,
    device: Ns,
    /// When each planted step's work ended.
    step_ends: Vec<Ns>,
}

/// A transformer's kernels in the order of their launches: a stem, layers, a head, and as many backwards.
struct Model {
    kernels: Vec<String>,
    /// Where the forward pass ends.
    forward: usize,
}

impl Model {
    fn new(random: &mut StdRng) -> Self {
        let layers = random.random_range(4..40);
        let mut run = |prefix: &str, kinds: u32, most: usize| -> Vec<String> {
            (0..random.random_range(3..most))
                .map(|_| format!("{prefix}_{}", random.random_range(0..kinds)))
                .collect()
        };
        let repeated = |layer: Vec<String>| vec![layer; layers].concat();
        let forward = [run("embed", 9, 6), repeated(run("forward", 8, 20)), run("head", 9, 6)].concat();
        let backward = [repeated(run("backward", 12, 30)), run("update", 9, 6)].concat();
        Self { forward: forward.len(), kernels: [forward, backward].concat() }
    }
}

impl Job {
    fn new(seed: u64) -> (Self, Model) {
        let mut random = StdRng::seed_from_u64(seed);
        let mut timeline = Timeline::default();
        timeline.add_process(Process::default());
        timeline.add_thread(Thread::default());
        timeline.devices.push(Device::default());
        let model = Model::new(&mut random);
        (Self { random, timeline, host: 0, device: 0, step_ends: Vec::new() }, model)
    }

    fn call(&mut self, kind: CallKind, until: Ns) -> CallRef {
        let calls = &mut self.timeline.threads[0].calls;
        calls.push(Call { time: nanos(self.host, until), kind, ..Call::default() });
        self.host = until.max(self.host) + 1000;
        CallRef { thread: ThreadId(0), index: calls.len() as u32 - 1 }
    }

    fn run(&mut self, name: &str, kind: OpKind, launch: CallRef) {
        let start = self.device.max(self.host) + 1000;
        self.device = start + self.random.random_range(10_000..30_000);
        let (time, name) = (nanos(start, self.device), self.timeline.names.intern(name));
        let op = DeviceOp { time, kind, name, launch: Some(launch), count: 1, ..DeviceOp::default() };
        self.timeline.devices[0].ops.push(op);
    }

    fn launch(&mut self, kernels: &[impl AsRef<str>]) {
        for kernel in kernels {
            let launch = self.call(CallKind::Launch, self.host + 4000);
            self.run(kernel.as_ref(), OpKind::Kernel, launch);
        }
    }

    /// Waits for the device, makes a batch and copies it over.
    fn load(&mut self) {
        self.call(CallKind::Sync, self.device);
        self.host += self.random.random_range(500_000..600_000);
        let launch = self.call(CallKind::Copy(CopyDirection::HostToDevice), self.host + 4000);
        self.run("Memcpy HtoD", OpKind::Copy(CopyDirection::HostToDevice), launch);
    }

    fn steps(&mut self, count: usize, mut step: impl FnMut(&mut Self, usize)) {
        for index in 0..count {
            step(self, index);
            self.step_ends.push(self.device);
        }
    }

    /// The ends of the inferred steps.
    fn inferred(&mut self) -> Vec<Ns> {
        self.timeline.origin.recorded = nanos(0, self.device.max(self.host));
        let survey = Survey::new(std::slice::from_ref(&self.timeline).to_vec(), &Options::default()).unwrap();
        let analysis = survey.analyze().unwrap();
        let report = serde_json::to_value(analysis.report()).unwrap();
        let steps = report["ranks"][0]["steps"].as_array().unwrap();
        assert_eq!(report["ranks"][0]["step_source"], if steps.is_empty() { "none" } else { "inferred" });
        steps
            .iter()
            .map(|step| step["start_ns"].as_i64().unwrap() + step["wall_ns"].as_i64().unwrap())
            .collect()
    }

    /// All but `spare` of the planted steps are found, each ending within a few kernels of where it should.
    #[track_caller]
    fn assert_finds_the_steps(&mut self, seed: u64, spare: usize) {
        let (inferred, planted) = (self.inferred(), &self.step_ends);
        let is_planted = |end: &Ns| planted.iter().any(|planted| (planted - end).abs() < 100_000);
        let found_enough = (planted.len() - spare..=planted.len()).contains(&inferred.len());
        assert!(
            found_enough && inferred.iter().all(is_planted),
            "seed {seed}: {inferred:?}, not {planted:?}"
        );
    }
}

#[test]
fn steps_are_found_and_their_layers_are_not() {
    for seed in 0..SEEDS {
        for loads in [true, false] {
            let (mut job, model) = Job::new(seed);
            job.steps(3 + seed as usize % 20, |job, _| {
                loads.then(|| job.load());
                job.launch(&model.kernels);
            });
            assert_eq!(job.inferred(), job.step_ends, "seed {seed}");
        }
    }
}

#[test]
fn warm_up_and_kernels_that_vary_are_tolerated() {
    for seed in 0..SEEDS {
        let (mut job, model) = Job::new(seed);
        for _ in 0..job.random.random_range(0..3000) {
            let candidate = job.random.random_range(0..40);
            job.launch(&[format!("autotune_{candidate}")]);
        }
        job.steps(12 + seed as usize, |job, index| {
            job.load();
            for kernel in &model.kernels {
                match job.random.random_range(0..200) {
                    0 => {}
                    1 => job.launch(&["other_algorithm"]),
                    2 => job.launch(&[kernel, "occasional"]),
                    _ => job.launch(&[kernel]),
                }
            }
            if index % 4 == 0 {
                job.launch(&["log_mean", "log_norm"]);
            }
        });
        job.assert_finds_the_steps(seed, 2);
    }
}

#[test]
fn evaluation_between_steps_does_not_become_the_step() {
    for seed in 0..SEEDS {
        let (mut job, model) = Job::new(seed);
        job.steps(50, |job, index| {
            if index % 10 == 9 {
                job.load();
                job.launch(&[&model.kernels[..model.forward]; 3].concat());
            }
            job.load();
            job.launch(&model.kernels);
        });
        let inferred = job.inferred();
        let planted = inferred.iter().filter(|end| job.step_ends.contains(end)).count();
        assert!(
            planted >= 40 && inferred.len() <= planted + 5,
            "seed {seed}: {planted} of {}",
            inferred.len()
        );
    }
}

#[test]
fn accumulated_batches_make_one_step() {
    for seed in 0..SEEDS {
        let (mut job, model) = Job::new(seed);
        job.steps(6, |job, _| {
            for _ in 0..2 + seed % 5 {
                job.load();
                job.launch(&model.kernels);
            }
            job.launch(&["fused_adam_kernel"]);
        });
        job.assert_finds_the_steps(seed, 0);
    }
}

#[test]
fn a_capture_that_starts_and_ends_inside_steps_keeps_the_whole_ones() {
    for seed in 0..SEEDS {
        let (mut job, model) = Job::new(seed);
        job.launch(&model.kernels[model.kernels.len() / 2..]);
        job.steps(4, |job, _| {
            job.load();
            job.launch(&model.kernels);
        });
        job.load();
        job.launch(&model.kernels[..model.kernels.len() / 3]);
        assert_eq!(job.inferred(), job.step_ends, "seed {seed}");
    }
}

#[test]
fn each_replay_of_a_graph_is_a_step() {
    let (mut job, _) = Job::new(1);
    job.steps(20, |job, _| {
        let replay = job.call(CallKind::GraphLaunch, job.host + 9000);
        (0..50).for_each(|_| job.run("same_kernel", OpKind::Kernel, replay));
    });
    assert_eq!(job.inferred(), job.step_ends);
}

#[test]
fn a_plain_loop_has_steps_however_few_its_kernels() {
    for kernels in [&["a"][..], &["a", "b", "c"], &["a", "a", "b", "b"], &["a"; 12]] {
        let (mut job, _) = Job::new(2);
        job.launch(&["initialise"]);
        job.steps(30, |job, _| {
            job.call(CallKind::Sync, job.device);
            job.launch(kernels);
        });
        job.assert_finds_the_steps(kernels.len() as u64, 1);
    }
}

#[test]
fn one_or_two_passes_give_no_steps() {
    for seed in 0..SEEDS {
        for (passes, trains) in [(1, true), (1, false), (2, true), (2, false)] {
            let (mut job, model) = Job::new(seed);
            job.steps(passes, |job, _| {
                job.load();
                job.launch(if trains { &model.kernels } else { &model.kernels[..model.forward] });
            });
            assert_eq!(job.inferred(), [0; 0], "seed {seed}, {passes} passes, training: {trains}");
        }
    }
}

#[test]
fn a_capture_of_nothing_but_layers_gives_no_steps() {
    let block = ["cudnn_conv_fprop", "batch_norm_forward", "relu"];
    let per_parameter = ["at::native::add", "at::native::mul", "at::native::add", "at::native::add"];
    let layer = [&["flash_fwd"][..], &["gemm"; 30]].concat();
    let transformer = layer.repeat(6);
    let cases = [
        (&block[..], false, false),
        (&per_parameter, false, false),
        (&layer, true, false),
        (&block, true, true),
        (&transformer, true, true),
    ];
    for (kernels, loads, are_steps) in cases {
        let (mut job, _) = Job::new(3);
        (job.timeline.origin.starts_late, job.timeline.origin.ends_early) = (true, true);
        job.steps(20, |job, _| {
            loads.then(|| job.load());
            job.launch(kernels);
        });
        assert_eq!(job.inferred(), if are_steps { job.step_ends.clone() } else { Vec::new() }, "{kernels:?}");
    }
}

#[test]
fn giving_each_layer_its_weights_is_no_loop_of_steps() {
    let random = ["at::native::distribution_elementwise_grid_stride_kernel", "at::native::FillFunctor"];
    for (loads, kernels) in [(true, &[][..]), (true, &random), (false, &random)] {
        let (mut job, _) = Job::new(4);
        job.steps(12, |job, _| {
            loads.then(|| job.load());
            job.launch(kernels);
        });
        assert_eq!(job.inferred(), [0; 0], "{kernels:?}");
    }
}

#[test]
fn launches_in_no_order_give_no_steps() {
    for seed in 0..SEEDS {
        let (mut job, _) = Job::new(seed);
        let kinds = job.random.random_range(2..200);
        for _ in 0..job.random.random_range(100..5000) {
            let kind = job.random.random_range(0..kinds);
            job.launch(&[format!("kernel_{kind}")]);
        }
        assert_eq!(job.inferred(), [0; 0], "seed {seed}, {kinds} kinds");
    }
}
