//! Showback of ledgers whose right sums are known.

use crate::node::{devices, sandbox};
use serde_json::{Value, json};
use stepscope_testkit::{Sandbox, text};
use stepscope_traces::ledger::{self, Gpu, Method, Record, Tenancy};

const HOUR: i64 = 3_600_000_000_000;
/// 2026-01-01.
const START: i64 = 1_767_225_600_000_000_000;

/// In each of `hours`, `zed` uses 60% and `amy` 2%.
fn write_ledger(sandbox: &Sandbox, host: &str, hours: &[i64]) {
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
            gpu: Gpu {
                uuid: format!("GPU-{host}"),
                name: "NVIDIA A100-SXM4-80GB".into(),
                host: host.into(),
                ..Gpu::default()
            },
            start_ns: START + hour * HOUR,
            end_ns: START + (hour + 1) * HOUR,
            idle_ns: HOUR / 100 * 38,
            price_per_hour: Some(2.0),
            tenants: vec![tenant("amy", 2, 3), tenant("zed", 60, 30)],
            ..Record::default()
        };
        ledger::encode(&record, &mut file).unwrap();
    }
    sandbox.write(&format!("all/{host}/2026-01-01-{host}.ledger"), file);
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
