//! A showback as text, HTML and CSV.

use super::document::{Cell, Section, Style, cell, figure, plain};
use super::escape::csv;
use super::{html, terminal};
use crate::base::text::{bytes, counted, duration, percent, shortened};
use crate::billing::showback::{Cents, DeviceLine, Showback, TenantLine};
use crate::billing::tally::HOUR;
use std::io::{self, Write};
use stepscope_traces::Ns;

const UNKNOWN: &str = "unknown";
const WIDEST_NAME: usize = 48;

impl Showback {
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut page = terminal::Page::new(false);
        for (mut section, notes) in self.sections() {
            section.rows.iter_mut().flatten().for_each(|cell| cell.text = shortened(&cell.text, WIDEST_NAME));
            page.headed(section);
            notes.iter().for_each(|note| page.line([plain("  note: "), plain(note)]));
        }
        self.remarks().for_each(|remark| page.line([warning(), plain(" "), plain(remark)]));
        page.finish(out)
    }

    pub fn write_html(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut page = html::page::Page::new("GPU showback");
        page.header(&[], if self.simulated { &["simulated GPU"] } else { &[] });
        self.remarks().for_each(|remark| page.remark(&warning(), remark));
        for (section, notes) in self.sections() {
            page.section(&section.title, "");
            page.table(&section);
            notes.iter().for_each(|note| page.remark(&plain("note:"), note));
        }
        page.write(out)
    }

    /// A row for each tenant of each device, and for its idle, unallocated and unobserved time.
    pub fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(
            out,
            "host,uuid,device,simulated,line,tenant,method,hours,gpu_hours_held,hours_used,average_use,\
             idle_gpu_hours,peak_memory_bytes,mig_profile,cost,from,to"
        )?;
        let hours = |time: Ns| format!("{:.6}", time as f64 / HOUR);
        let number = |value: Option<f64>| value.map(|value| format!("{value:.6}")).unwrap_or_default();
        for device in &self.devices {
            let place = format!(
                "{},{},{},{}",
                csv(&device.host),
                csv(&device.uuid),
                csv(&device.name),
                self.simulated
            );
            let period = format!("{},{}", utc(device.start_ns), utc(device.end_ns));
            for tenant in &device.tenants {
                let cells = [
                    csv(&tenant.name),
                    tenant.method.clone(),
                    hours(tenant.held_ns),
                    number(Some(tenant.gpu_hours_held)),
                    blank_or(tenant.busy_ns.map(hours)),
                    number(tenant.average_use),
                    number(tenant.idle_gpu_hours),
                    blank_or(tenant.peak_memory_bytes),
                    blank_or(tenant.mig_profile.as_ref()),
                    blank_or(tenant.cost),
                ];
                writeln!(out, "{place},tenant,{},{period}", cells.join(","))?;
            }
            for (line, time, cost) in device.other_lines() {
                writeln!(out, "{place},{line},,,{},,,,,,,{},{period}", hours(time), blank_or(cost))?;
            }
        }
        Ok(())
    }

    fn remarks(&self) -> impl Iterator<Item = &str> {
        let empty = self.devices.is_empty().then_some("no GPU was seen in this period");
        self.warnings.iter().map(String::as_str).chain(empty)
    }

    /// Each with its notes.
    fn sections(&self) -> impl Iterator<Item = (Section, Vec<String>)> {
        let totals =
            (self.devices.len() > 1 && !self.tenants.is_empty()).then(|| (self.totals(), Vec::new()));
        totals.into_iter().chain(self.devices.iter().map(DeviceLine::section)).map(|(mut section, notes)| {
            section.title += if self.simulated { " · simulated" } else { "" };
            (section.without_empty_columns(), notes)
        })
    }

    fn totals(&self) -> Section {
        let rows = self.tenants.iter().map(|tenant| {
            let [held, used, idle] =
                [Some(tenant.gpu_hours_held), tenant.gpu_hours_used, tenant.idle_gpu_hours].map(gpu_time);
            row(&tenant.name, [held, used, idle, blank_or(tenant.cost)])
        });
        let cost = self.cost.map(|cost| format!(" · cost {cost}")).unwrap_or_default();
        Section {
            title: format!("All {}{cost}", counted(self.devices.len() as u64, "device")),
            columns: vec!["tenant", "GPU time held", "GPU time used", "long idle", "cost"],
            rows: rows.collect(),
        }
    }
}

impl DeviceLine {
    fn other_lines(&self) -> [(&'static str, Ns, Option<Cents>); 3] {
        [
            ("idle", self.idle_ns, self.idle_cost),
            ("unallocated", self.unallocated_ns, self.unallocated_cost),
            ("unobserved", self.unobserved_ns, self.unobserved_cost),
        ]
    }

    fn section(&self) -> (Section, Vec<String>) {
        let columns = vec![
            "tenant",
            "GPU time held",
            "holds",
            "uses",
            "average use",
            "long idle",
            "peak memory",
            "cost",
            "method",
            "fits MIG",
        ];
        let mut rows: Vec<_> = self.tenants.iter().map(|tenant| tenant.row(self.wall_ns)).collect();
        // What is left by rounding earns no line.
        for (line, time, cost) in self
            .other_lines()
            .into_iter()
            .filter(|&(_, time, cost)| time > self.wall_ns / 10_000 || cost.is_some_and(|cost| cost.0 > 0))
        {
            let share = percent(time, self.wall_ns);
            let (holds, uses) =
                if line == "unallocated" { (share.as_str(), "") } else { ("", share.as_str()) };
            rows.push(row(&format!("({line})"), ["", holds, uses, "", "", "", &blank_or(cost), "", ""]));
        }
        let time = format!("{} from {} to {}", duration(self.wall_ns), utc(self.start_ns), utc(self.end_ns));
        let parts = [&self.host, &self.name, &self.uuid, &time].map(String::clone);
        let cost = self.cost.map(|cost| format!("cost {cost}"));
        let parts: Vec<String> = parts.into_iter().filter(|part| !part.is_empty()).chain(cost).collect();
        let dropped = (self.dropped_samples > 0).then(|| {
            format!(
                "{} dropped as impossible or of no known process",
                counted(self.dropped_samples, "sample")
            )
        });
        (
            Section { title: parts.join(" · "), columns, rows },
            self.notes.iter().cloned().chain(dropped).collect(),
        )
    }
}

impl TenantLine {
    fn row(&self, wall: Ns) -> Vec<Cell> {
        let known = |text: Option<String>| text.unwrap_or_else(|| UNKNOWN.into());
        let figures = [
            gpu_time(Some(self.gpu_hours_held)),
            percent(self.share_ns, wall),
            known(self.busy_ns.map(|busy| percent(busy, wall))),
            blank_or(self.average_use.map(|fraction| format!("{:.0}%", fraction * 100.0))),
            blank_or(self.idle_gpu_hours.filter(|&hours| hours > 0.0).map(|hours| gpu_time(Some(hours)))),
            known(self.peak_memory_bytes.map(bytes)),
            blank_or(self.cost),
            self.method.clone(),
            blank_or(self.mig_profile.as_ref()),
        ];
        row(&self.name, figures)
    }
}

fn row<const N: usize>(name: &str, figures: [impl AsRef<str>; N]) -> Vec<Cell> {
    std::iter::once(plain(name)).chain(figures.map(figure)).collect()
}

fn warning() -> Cell {
    cell(Style::Warning, "warning:")
}

fn utc(time: i64) -> String {
    blank_or(jiff::Timestamp::from_second(time / 1_000_000_000).ok())
}

fn gpu_time(hours: Option<f64>) -> String {
    hours.map_or_else(|| UNKNOWN.into(), |hours| duration((hours * HOUR).round() as Ns))
}

fn blank_or(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
