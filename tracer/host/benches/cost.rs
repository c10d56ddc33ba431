//! What each method costs the job, the rest of the machine and the tracer. `cargo xtask bench host` runs it.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use stepscope_host::{Collector, Method, probe};
use stepscope_traces::FrameKind;
use stepscope_traces::recording::{Event, Sink, TextId};

const ROUNDS: usize = 9;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Job,
    OutsideTheWindow,
    Bystander,
}

const CASES: [(&str, &str, Role); 7] = [
    ("job, syscall loop", "syscalls", Role::Job),
    ("job, pipe ping-pong", "ping-pong", Role::Job),
    ("job, page faults", "faults", Role::Job),
    ("job outside the window, ping-pong", "ping-pong", Role::OutsideTheWindow),
    ("bystander, syscall loop", "syscalls", Role::Bystander),
    ("bystander, ping-pong", "ping-pong", Role::Bystander),
    ("bystander, page faults", "faults", Role::Bystander),
];

struct Discard;

impl Sink for Discard {
    fn event(&mut self, _: Event) {}

    fn text(&mut self, _: &str) -> TextId {
        0
    }

    fn frame(&mut self, _: u32, _: FrameKind, _: &str, _: &str, _: u32) -> u32 {
        0
    }
}

fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// On one CPU, so that every message is a switch.
fn ping_pong() {
    // SAFETY: all-zero bytes are an empty set, and the size is the set's.
    unsafe {
        let mut cpus = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut cpus);
        libc::sched_setaffinity(0, size_of_val(&cpus), &cpus);
    }
    let ((mut there, mut out), (mut home, mut back)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    std::thread::spawn(
        move || while there.read_exact(&mut [0]).and_then(|()| back.write_all(&[0])).is_ok() {},
    );
    (0..30_000).try_for_each(|_| out.write_all(&[0]).and_then(|()| home.read_exact(&mut [0]))).unwrap();
}

/// Eight threads that each block a thousand times a second.
fn loader() {
    let work = || (0..1000).for_each(|_| std::thread::sleep(Duration::from_millis(1)));
    std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(work)));
}

fn work(name: &str) {
    let start = cpu_seconds();
    match name {
        "syscalls" => (0..1_000_000).for_each(|_| _ = std::os::unix::process::parent_id()),
        "faults" => std::hint::black_box(vec![0u8; 128 << 20]).chunks_mut(4096).for_each(|page| {
            std::hint::black_box(page)[0] = 1;
        }),
        "ping-pong" => ping_pong(),
        _ => loader(),
    }
    println!("{}", cpu_seconds() - start);
}

struct Cost {
    work_cpu: f64,
    tracer_share: f64,
    start: f64,
}

fn measure(method: Method, workload: &str, role: Role) -> Cost {
    let held = || {
        let mut command = Command::new("sh");
        command.args(["-c", r#"read go && exec "$@""#, "sh"]).arg(std::env::current_exe().unwrap());
        command.args(["work", workload]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
    };
    let (mut worker, idle) = (held(), held());
    let started = Instant::now();
    let (mut collector, _) =
        Collector::start(method, if role == Role::Bystander { idle.id() } else { worker.id() });
    let start = started.elapsed().as_secs_f64();
    collector.set_recording(role != Role::OutsideTheWindow);
    std::thread::sleep(Duration::from_millis(20));
    let (released, cpu) = (Instant::now(), cpu_seconds());
    writeln!(worker.stdin.as_ref().unwrap()).unwrap();
    while worker.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(10));
        collector.drain(&mut Discard);
    }
    let tracer_share = (cpu_seconds() - cpu) / released.elapsed().as_secs_f64();
    collector.finish(&mut Discard);
    idle.wait_with_output().unwrap();
    let printed = String::from_utf8(worker.wait_with_output().unwrap().stdout).unwrap();
    Cost { work_cpu: printed.trim().parse().unwrap(), tracer_share, start }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn report(method: Method) {
    println!("{method:?}: CPU time over that with no probes, median of {ROUNDS} alternating runs");
    for (title, workload, role) in CASES {
        let cpu = |method| measure(method, workload, role).work_cpu;
        println!("  {title:40}{:.2}×", median((0..ROUNDS).map(|_| cpu(method) / cpu(Method::Off))));
    }
    let costs: Vec<Cost> = (0..3).map(|_| measure(method, "loader", Role::Job)).collect();
    let share = median(costs.iter().map(|cost| cost.tracer_share));
    println!("  {:40}{:.1}% of a CPU", "tracer, 8 threads that block each ms", share * 100.0);
    println!("  {:40}{:.0} ms", "start", median(costs.iter().map(|cost| cost.start)) * 1e3);
}

fn main() {
    if let [_, mode, name] = &std::env::args().collect::<Vec<_>>()[..]
        && mode == "work"
    {
        return work(name);
    }
    for method in [Method::Ebpf, Method::Perf] {
        match probe(method) {
            Ok(()) => report(method),
            Err(cause) => println!("{method:?}: not measured: {cause}"),
        }
    }
}
