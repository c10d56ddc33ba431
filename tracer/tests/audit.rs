//! `stepscope audit` as a user runs it.

use serde_json::Value;
use stepscope_testkit::{Sandbox, succeed, text};

fn sandbox() -> Sandbox {
    Sandbox::new(env!("CARGO_BIN_EXE_stepscope"))
}

#[test]
fn a_bad_number_is_refused_by_the_name_of_its_flag() {
    let sandbox = sandbox();
    let flags = "--price-per-hour --flops-per-step --peak-tflops --tokens-per-step --samples-per-step \
        --total-steps --paid-hours --gpus-paid --runs-per-month";
    for flag in flags.split(' ') {
        for value in ["-3", "three", "NaN", "inf", ""] {
            let output = sandbox.stepscope(&["audit", "out", flag, value]).output().unwrap();
            assert_eq!(output.status.code(), Some(2), "{flag} {value}");
            assert!(text(&output.stderr).contains(flag), "{flag} {value}: {}", text(&output.stderr));
        }
    }
}

#[test]
fn the_cards_counters_reach_the_audit() {
    let sandbox = sandbox();
    succeed(
        sandbox.stepscope(&["demo", "--simulate-gpu", "-o", "out"]).env("STEPSCOPE_SIM_GPM", "80,40,60,20"),
    );
    let output = succeed(&mut sandbox.stepscope(&["audit", "out", "--json", "--price-per-hour", "3"]));
    let audit: Value = serde_json::from_slice(&output.stdout).unwrap();
    let figure = |field: &str| audit[field].as_f64().unwrap_or_else(|| panic!("no {field}: {audit:#}"));
    for (field, while_busy) in
        [("sm_activity", 0.8), ("occupancy", 0.4), ("tensor_activity", 0.6), ("memory_bandwidth", 0.2)]
    {
        assert!((figure(field) - while_busy * figure("nvml_utilisation")).abs() < 0.03, "{field}: {audit:#}");
    }
    // The simulated card draws 70 to 700 W.
    let watts = figure("energy_joules") / (figure("gpu_hours") * 3600.0);
    assert!((70.0..700.0).contains(&watts), "{watts} W");
    assert_eq!(audit["findings"][0]["id"], "dataloader");
}
