use crate::*;
use stepscope_testkit::{Disturbance, Sandbox, need, real_traces, text};

#[test]
fn two_runs_of_one_job_are_alike_and_a_planted_slowdown_is_explained() {
    let sandbox = sandbox();
    let runs = [("first", 1_500_000), ("second", 1_500_000), ("slow", 1_650_000)];
    let ([first, _, slow], disturbance) =
        Disturbance::during(|| runs.map(|(folder, kernel_ns)| record(&sandbox, folder, 150, kernel_ns)));
    disturbance.judge(|| compare_runs(&sandbox, first, slow));
}

/// `first` and `slow` are the steps of those runs by their own clocks.
fn compare_runs(sandbox: &Sandbox, first: f64, slow: f64) {
    let same = json_of(sandbox, &["diff", "first", "second", "--json", "--fail-if-slower", "5%"]);
    assert_eq!((&same["verdict"], &same["warnings"]), (&json!("no_change"), &json!([])), "{same:#}");

    let diff = json_of(sandbox, &["diff", "first", "slow", "--json", "--fail-if-slower", "50%"]);
    assert_eq!(diff["verdict"], "slower", "{diff:#}");
    assert!((diff["median"]["change"].as_f64().unwrap() - (slow / first - 1.0)).abs() < 0.02, "{diff:#}");
    let compute = &diff["owners"][0];
    assert!(
        compute["significant"] == true && (compute["change"].as_f64().unwrap() - 0.1).abs() < 0.02,
        "{diff:#}"
    );
    assert!(diff["summary"].as_str().unwrap().contains("It comes from compute +2."), "{diff:#}");

    let gate = sandbox.stepscope(&["diff", "first", "slow", "--fail-if-slower", "5%"]).output().unwrap();
    assert_eq!(gate.status.code(), Some(1));
    assert!(text(&gate.stdout).starts_with("Slower by") && text(&gate.stderr).contains("the limit is 5.0%"));
    assert!(sandbox.read("stepscope-diff.svg").contains("simulated GPU"));
    stdout(sandbox, &["diff", "slow", "first", "--fail-if-slower", "0%"]);
}

#[test]
fn loader_workers_explain_why_the_real_resnet_got_faster() {
    let traces = need!(real_traces());
    let [before, after] =
        ["resnet50-workers0", "resnet50-workers4"].map(|name| traces.join(name).display().to_string());
    let diff = json_of(&sandbox(), &["diff", &before, &after, "--json"]);
    assert_eq!([&diff["verdict"], &diff["causes"][0]["name"]], ["faster", "dataloader"]);
}

#[test]
fn bad_input_is_refused_by_name() {
    let sandbox = sandbox();
    write_hostile_trace(&sandbox, "a.json", 1000);
    let cases = [
        ("diff a.json missing", "missing"),
        ("diff a.json a.json --fail-if-slower -5%", "--fail-if-slower"),
        ("diff a.json a.json --fail-if-slower NaN", "--fail-if-slower"),
        ("diff a.json a.json --samples-per-step 32,0", "--samples-per-step"),
        ("diff a.json a.json -o no/such.svg", "no/such.svg"),
        ("export a.json --format pprof --table steps", "--table"),
        ("report a.json --html no/such.html", "no/such.html"),
    ];
    for (arguments, named) in cases {
        let output = sandbox.stepscope(&[]).args(arguments.split(' ')).output().unwrap();
        assert!(
            output.status.code() == Some(2) && text(&output.stderr).contains(named),
            "{arguments}: {output:?}"
        );
    }
}
