//! Showback of ledgers whose right sums are known.

use crate::node::{devices, sandbox};
use serde_json::{Value, json};
use stepscope_testkit::{Sandbox, succeed, text};
use stepscope_traces::ledger::{self, Gpu, Method, Record, Tenancy};

const HOUR: i64 = 3_600_000_000_000;
/// 2026-01-01.
const START: i64 = 1_767_225_600_000_000_000;

/// In each of `hours`, `zed` uses 60% and `amy` 2%.
fn write_ledger(sandbox: &Sandbox, host: &str, hours: &[i64]) {
    write_device(sandbox, host, Gpu { uuid: format!("GPU-{host}"), ..Gpu::default() }, hours);
}

fn write_device(sandbox: &Sandbox, host: &str, gpu: Gpu, hours: &[i64]) {
    let tenant = |name: &str, percent: i64, gibibytes: u64| Tenancy {
        name: name.into(),
        pids: vec![1],
        method: Method::Nvml,
        held_ns: HOUR,
        share_ns: HOUR / 2,
        busy_ns: HOUR / 100 * percent,
        peak_memory_bytes: Some(gibibytes << 30),
    };
    let mut file = ledger::HEADER.as_bytes().to_vec();
    for hour in hours {
        let record = Record {
            gpu: Gpu { name: "NVIDIA A100-SXM4-80GB".into(), host: host.into(), ..gpu.clone() },
            start_ns: START + hour * HOUR,
            end_ns: START + (hour + 1) * HOUR,
            idle_ns: HOUR / 100 * 38,
            price_per_hour: Some(2.0),
            tenants: vec![tenant("amy", 2, 3), tenant("zed", 60, 30)],
            ..Record::default()
        };
        ledger::encode(&record, &mut file).unwrap();
    }
    sandbox.write(&format!("all/{host}/2026-01-01-{}.ledger", gpu.uuid), file);
}

fn showback(sandbox: &Sandbox, flags: &[&str]) -> Vec<Value> {
    devices(sandbox.stepscope(&["showback", "all", "--json"]).args(flags))
}

fn costs(device: &Value) -> Value {
    let tenants = &device["tenants"];
    json!([
        tenants[0]["cost"],
        tenants[1]["cost"],
        device["idle_cost"],
        device["unobserved_cost"],
        device["cost"]
    ])
}

#[test]
fn holding_use_idleness_and_cost_of_several_nodes() {
    let sandbox = sandbox();
    write_ledger(&sandbox, "n1", &[0, 1, 2, 4]);
    write_ledger(&sandbox, "n2", &[0]);
    let both = showback(&sandbox, &["--idle-after", "30m"]);
    assert_eq!(costs(&both[0]), json!([0.16, 4.8, 3.04, 2.0, 10.0]));
    assert_eq!(costs(&both[1]), json!([0.04, 1.2, 0.76, 0.0, 2.0]));
    let figures = |tenant: &Value| {
        json!(
            ["name", "gpu_hours_held", "average_use", "idle_gpu_hours", "mig_profile"]
                .map(|field| &tenant[field])
        )
    };
    assert_eq!(figures(&both[0]["tenants"][0]), json!(["amy", 2.0, 0.02, 1.5, "1g.10gb"]));
    assert_eq!(figures(&both[0]["tenants"][1]), json!(["zed", 2.0, 0.6, 0.0, null]));
    assert_eq!(costs(&showback(&sandbox, &["--spread-idle"])[0]), json!([1.68, 6.32, 0.0, 2.0, 10.0]));

    let part = showback(&sandbox, &["--since", "2026-01-01T02:30+01:00", "--until", "2026-01-01T03:30"]);
    assert_eq!(part.iter().map(costs).collect::<Vec<_>>(), [json!([0.06, 1.8, 1.14, 1.0, 4.0])]);
}

fn totals(sandbox: &Sandbox, flags: &[&str]) -> Value {
    showback(sandbox, flags).iter().map(|device| json!([device["uuid"], device["cost"]])).collect()
}

#[test]
fn a_node_costs_nothing_before_it_came_or_after_it_went() {
    let sandbox = sandbox();
    write_ledger(&sandbox, "down", &[0, 72]);
    write_ledger(&sandbox, "spot", &[30, 31]);
    let day = ["--since", "2026-01-02", "--until", "2026-01-03"];
    assert_eq!(totals(&sandbox, &day), json!([["GPU-down", 48.0], ["GPU-spot", 4.0]]));
    let shown = text(&succeed(sandbox.stepscope(&["showback", "all"]).args(day)).stdout);
    assert!(shown.contains("from 2026-01-02T06:00:00Z to 2026-01-02T08:00:00Z"), "{shown}");
}

#[test]
fn a_card_that_is_partitioned_for_a_while_is_paid_for_once() {
    let sandbox = sandbox();
    write_ledger(&sandbox, "n1", &[0, 4]);
    for uuid in ["MIG-1", "MIG-2"] {
        let half =
            Gpu { uuid: uuid.into(), card: Some("GPU-n1".into()), fraction: Some(0.5), ..Gpu::default() };
        write_device(&sandbox, "n1", half, &[1, 2, 5]);
    }
    assert_eq!(totals(&sandbox, &[]), json!([["GPU-n1", 4.0], ["MIG-1", 4.0], ["MIG-2", 4.0]]));
}

#[test]
fn no_ledger_in_a_folder_is_left_out_unsaid() {
    let sandbox = sandbox();
    for host in ["linked", "rotated"] {
        write_ledger(&sandbox, host, &[0]);
    }
    let rename = |from: &str, to: &str| std::fs::rename(sandbox.path(from), sandbox.path(to)).unwrap();
    rename("all/linked", "elsewhere");
    rename("all/rotated/2026-01-01-GPU-rotated.ledger", "all/rotated/a.ledger.1");
    for (target, link) in [("elsewhere", "all/linked"), ("all", "all/circle"), ("unmounted", "all/n3")] {
        std::os::unix::fs::symlink(sandbox.path(target), sandbox.path(link)).unwrap();
    }
    sandbox.write("all/old.ledger.gz", [0x1f, 0x8b]);
    sandbox.write("all/cut.journal", [0; 512]);
    assert_eq!(totals(&sandbox, &[]), json!([["GPU-linked", 2.0], ["GPU-rotated", 2.0]]));
    let shown = text(&succeed(&mut sandbox.stepscope(&["showback", "all"])).stdout);
    for words in ["all/n3 is left out", "all/old.ledger.gz is left out", "all/cut.journal: damaged"] {
        assert!(shown.contains(words), "{shown}");
    }
}

#[test]
fn lines_sum_to_the_cent_at_any_price() {
    let sandbox = sandbox();
    write_ledger(&sandbox, "n1", &[0, 2]);
    for (price, total) in [("0.01", 0.03), ("0.333", 1.0), ("1.07", 3.21), ("98.7654", 296.3)] {
        for spread in [&[][..], &["--spread-idle"]] {
            assert_eq!(
                showback(&sandbox, &[&["--price-per-hour", price], spread].concat())[0]["cost"],
                total
            );
        }
    }
}

#[test]
fn what_cannot_be_read_is_named() {
    let sandbox = sandbox();
    sandbox.write("new.ledger", "stepscope-ledger 9\n");
    sandbox.write("other.ledger", "2026-01-01 groceries\n");
    for (file, cause) in
        [("new.ledger", "format 9"), ("other.ledger", "not a ledger"), ("absent", "cannot read")]
    {
        let output = sandbox.stepscope(&["showback", file]).output().unwrap();
        let message = text(&output.stderr);
        assert!(
            output.status.code() == Some(2) && message.contains(file) && message.contains(cause),
            "{message}"
        );
    }
}
