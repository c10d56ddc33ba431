//! Ledgers whose lines are changed and checksummed again, or plainly damaged.

use crate::dice::Dice;
use std::path::Path;
use stepscope_analyzer::billing::{Billing, Tally};
use stepscope_traces::Timestamp;
use stepscope_traces::ledger::{self, Record};

const SAMPLE: &[u8] = include_bytes!("../../../traces/tests/samples/format-1.ledger");

pub fn generate(dice: &mut Dice) -> Vec<u8> {
    let mut records = Vec::new();
    ledger::read(SAMPLE, |record| records.push(record)).unwrap();
    let mut file = ledger::HEADER.as_bytes().to_vec();
    for _ in 0..dice.below(12) {
        let mut json = serde_json::to_vec(&varied(records[dice.below(records.len())].clone(), dice)).unwrap();
        match dice.below(8) {
            0 => dice.mangle(&mut json, &[b"\"", b"[[[[", b"\\u001b", b"null"]),
            1 | 2 => dice.renumber(&mut json),
            _ => {}
        }
        file.extend([format!("{:08x} ", crc32fast::hash(&json)).as_bytes(), &json, b"\n"].concat());
    }
    if dice.one_in(4) {
        dice.mangle(&mut file, &[b"\n", b"\0\0\0\0"]);
    }
    file
}

/// Changes that mostly leave it possible, so that it is summed.
fn varied(mut record: Record, dice: &mut Dice) -> Record {
    record.gpu.uuid = dice.pick(&["GPU-1", "GPU-2", "GPU-3", "MIG-1", "\u{1b}=;<"]).into();
    record.gpu.card = dice.pick(&[None, None, Some("GPU-1"), Some("MIG-1")]).map(Into::into);
    record.gpu.fraction = dice.pick(&[None, Some(0.0), Some(0.5), Some(1.0)]);
    record.price_per_hour =
        dice.pick(&[None, Some(0.0), Some(1e-300), Some(2.5), Some(Record::HIGHEST_PRICE)]);
    record.billed_by_holding = dice.one_in(2);
    record.dropped_samples = dice.wild();
    if dice.one_in(2) {
        let (one, other) = (dice.wild() as i64 & (i64::MAX / 2), dice.wild() as i64 & (i64::MAX / 2));
        (record.start_ns, record.end_ns) = (one.min(other), one.max(other));
        let wall = record.time().len();
        let mut part = || wall / dice.pick(&[1, 2, 3, 3, 7, i64::MAX]);
        record.idle_ns = part();
        for tenant in &mut record.tenants {
            (tenant.held_ns, tenant.share_ns, tenant.busy_ns) = (part(), part(), part());
        }
    }
    record.tenants.iter_mut().for_each(|tenant| tenant.peak_memory_bytes = Some(dice.wild()));
    record
}

pub fn check(file: &Path) -> bool {
    let mut records: Vec<Record> = Vec::new();
    let _ = ledger::read(&std::fs::read(file).unwrap()[..], |record| records.push(record));
    let middle = records.first().map(|record| Timestamp::from_ns(record.start_ns.midpoint(record.end_ns)));
    for billing in [Billing::default(), Billing { since: middle, spread_idle: true, ..Billing::default() }] {
        let mut tally = Tally::new(billing);
        records.iter().for_each(|record| tally.add(record));
        crate::invariants::check_tally(&tally);
    }
    records.dedup_by(|next, sum| sum.absorb(next));
    assert!(records.iter().all(|record| record.unobserved_ns() >= 0));
    !records.is_empty()
}
