//! Feeds the accounts a month of readings of 8 GPUs, while their 64 tenants come and go. A reading stands
//! for a minute, so that this ends soon; the ledger's five-minute sums are as many as at one a second.
//! The arguments are the folder for the ledger and the number of days.

use anyhow::{Context, Result};
use std::fs;
use std::path::Path;
use std::time::Duration;
use stepscope_share::{Accounts, By, Load, Options, ProcessLoad, Reading};
use stepscope_traces::{Interval, Timestamp};

const SECOND: i64 = 1_000_000_000;
const STEP: i64 = 60;
const DAY: i64 = 86_400;
/// 2026-01-01.
const START: i64 = 1_767_225_600;
/// Each tenant lasts as long, and they end in turn.
const LIFE: i64 = 64 * 900;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let root = tempfile::tempdir()?;
    let days: i64 = arguments.get(1).map_or(Ok(30), |days| days.parse())?;
    fs::create_dir(root.path().join("proc"))?;
    let mut accounts = Accounts::open(&Options {
        by: By::Process,
        label: None,
        root: root.path().into(),
        kubelet: None,
        host: "node".into(),
        price_per_hour: Some(2.5),
        ledger: Some(arguments.first().map_or_else(|| root.path().join("ledger"), Into::into)),
        listen: None,
        interval: Duration::from_secs(STEP as u64),
        expire_after: Duration::from_secs(300),
    })?;
    for second in (0..days * DAY).step_by(STEP as usize) {
        if second % (LIFE / 64) == 0 {
            (0..64).try_for_each(|tenant| start_process(root.path(), pid(tenant, second)))?;
        }
        let start = Timestamp::from_ns((START + second) * SECOND);
        let time = Interval::new(start, start + STEP * SECOND);
        accounts.enter(time.into(), (0..8).map(|gpu| reading(gpu, second)).collect(), &mut Vec::new());
        if [DAY, days * DAY].contains(&(second + STEP)) {
            println!("memory after day {}: {}", (second + STEP) / DAY, resident()?);
        }
    }
    accounts.close()
}

fn pid(tenant: i64, second: i64) -> u32 {
    (1000 + (second + tenant * LIFE / 64) / LIFE * 64 + tenant) as u32
}

fn start_process(root: &Path, pid: u32) -> Result<()> {
    let folder = root.join(format!("proc/{pid}"));
    fs::create_dir_all(&folder)?;
    Ok(fs::write(folder.join("stat"), format!("{pid} (python) S{}", " 1".repeat(19)))?)
}

fn reading(gpu: i64, second: i64) -> Reading {
    let (mut reading, mut load) = (Reading::default(), Load::default());
    (reading.gpu.uuid, reading.gpu.name) = (format!("GPU-{gpu:036}"), "NVIDIA H100 80GB HBM3".into());
    (load.busy_percent, load.per_process) = (Some(80.0), true);
    for tenant in gpu * 8..gpu * 8 + 8 {
        let process = ProcessLoad {
            listed: true,
            busy_percent: ((tenant + second) % 17) as f64,
            memory_bytes: Some(5 << 30),
            ..ProcessLoad::default()
        };
        load.processes.insert(pid(tenant, second), process);
    }
    reading.load = Some(load);
    reading
}

fn resident() -> Result<String> {
    let status = fs::read_to_string("/proc/self/status")?;
    Ok(stepscope_process::field("VmRSS:", &status).context("no VmRSS")?.into())
}
