//! `stepscope showback`.

use crate::load;
use crate::options::span;
use crate::terminal::write_to;
use anyhow::{Result, bail, ensure};
use clap::Args;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use std::path::PathBuf;
use std::time::Duration;
use stepscope_analyzer::Options;
use stepscope_analyzer::billing::{Billing, Tally, each_record};
use stepscope_share::{ledger_files, read_ledgers, wall_clock};
use stepscope_traces::Timeline;
use stepscope_traces::Trace;
use stepscope_traces::ledger::Record;
use stepscope_traces::{Interval, Ns};

#[derive(Args)]
pub struct ShowbackOptions {
    /// Ledgers of any nodes, recordings of jobs that shared a GPU, or folders of either
    #[arg(required = true, value_name = "LEDGER_OR_TRACE")]
    inputs: Vec<PathBuf>,
    /// The period's start: 2026-03-01 or 2026-03-01T08:00 in UTC, a time with an offset, or 7d for 7 days ago
    #[arg(long, value_name = "WHEN", value_parser = instant)]
    since: Option<Ns>,
    /// The period's end, which is not in it
    #[arg(long, value_name = "WHEN", value_parser = instant)]
    until: Option<Ns>,
    /// What one whole GPU costs [default: the price in the ledger]
    #[arg(long, value_name = "PRICE", value_parser = price)]
    price_per_hour: Option<f64>,
    /// Spread the cost of idle time over the tenants, by what they hold
    #[arg(long)]
    spread_idle: bool,
    /// A tenant is idle while it uses less than this much of what it holds
    #[arg(long, value_name = "PERCENT", default_value_t = 15, value_parser = clap::value_parser!(u8).range(1..=100))]
    idle_below: u8,
    /// Idle time counts once it has lasted this long
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = span)]
    idle_after: Duration,
    /// Print JSON instead of text
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV instead of text
    #[arg(long)]
    csv: bool,
    /// Also write a web page to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn showback(options: &ShowbackOptions) -> Result<()> {
    ensure!(
        options.since.zip(options.until).is_none_or(|(since, until)| since < until),
        "--since must be before --until"
    );
    let billing = Billing {
        since: options.since.map(stepscope_traces::Timestamp::from_ns),
        until: options.until.map(|until| stepscope_traces::Timestamp::from_ns(until.min(wall_clock()))),
        price_per_hour: options.price_per_hour,
        spread_idle: options.spread_idle,
        idle_below: f64::from(options.idle_below) / 100.0,
        idle_after: options.idle_after.as_nanos().try_into().unwrap_or(Ns::MAX),
    };
    let (period, mut tally) = (billing.period(), Tally::new(billing));
    crate::memory::guard(&options.inputs);
    let (mut ledgers, mut traces) = (Vec::new(), Vec::new());
    for input in &options.inputs {
        match ledger_files(input, &mut tally) {
            files if files.is_empty() => traces.push(input.clone()),
            files => ledgers.extend(files),
        }
    }
    read_ledgers(&ledgers, &mut tally)?;
    if !traces.is_empty() {
        add_traces(&load::jobs(&traces)?, period, &mut tally)?;
    }
    let showback = tally.showback();
    if let Some(file) = &options.html {
        write_to(Some(file), |out| showback.write_html(out))?;
    }
    write_to(None, |out| match options {
        ShowbackOptions { json: true, .. } => showback.write_json(out),
        ShowbackOptions { csv: true, .. } => showback.write_csv(out),
        _ => showback.write_text(out),
    })
}

pub(super) fn add_traces(traces: &[Trace], period: Interval, tally: &mut Tally) -> Result<()> {
    each_record(traces, period, Options::default().room, |record| tally.add(&record));
    for trace in traces {
        let Timeline { origin, devices, .. } = &trace.timeline;
        if let Some(cause) = trace.failure() {
            bail!("cannot read {}: {cause}", origin.label);
        }
        if origin.epoch_offset.is_none() || devices.iter().all(|device| device.uuid.is_none()) {
            tally.warn(format!("{} is left out: it lacks a GPU's UUID or the wall clock", origin.label));
        } else if origin.incomplete || trace.damage().is_some() {
            tally.warn(format!("{} is incomplete", origin.label));
        }
    }
    Ok(())
}

pub(super) fn price(text: &str) -> Result<f64, String> {
    let price = text.parse().ok().filter(|price| (0.0..=Record::HIGHEST_PRICE).contains(price));
    price.ok_or_else(|| "write a number that is not negative, such as 2.50".into())
}

fn instant(text: &str) -> Result<Ns, String> {
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let ago = || {
        Timestamp::now().checked_sub(span(text).ok().filter(|_| text.ends_with(char::is_alphabetic))?).ok()
    };
    let instant = text.parse::<Timestamp>().ok().or_else(in_utc).or_else(ago);
    let nanoseconds = instant.map(|instant| instant.as_nanosecond().clamp(0, Interval::LIMIT.into()) as Ns);
    nanoseconds.ok_or_else(|| "write 2026-03-01, 2026-03-01T08:00, 2026-03-01T08:00+01:00 or 7d".into())
}
