//! The metrics and the files of `deploy/`, against the real tools.

use crate::node::{HOSTILE, Node, Service, sandbox};
use serde_json::Value;
use std::fs::{self, File};
use stepscope_testkit::{need, repository, succeed, text, tool, wait_until};

fn deployed(name: &str) -> String {
    fs::read_to_string(repository().join("deploy").join(name)).unwrap()
}

#[test]
fn prometheus_scrapes_it_and_every_panel_has_data() {
    let tools = need!(tool("prometheus/usr/bin"));
    let node = Node::new("gpu GPU-a 60 plain\nprocess 10 1000 50\nprocess 11 1000 2\n");
    node.process(10, "python", 1001, &node.pod("ml", "train", 1), &[]);
    node.process(11, "python", 1002, "/", &[&format!("TEAM={HOSTILE}")]);
    let share = node.serve(&["--by", "pod", "--label-from-env", "TEAM", "--price-per-hour", "2"]);
    share.wait_for_more("tenant_busy", "train", 0.0);
    let metrics = File::open(node.0.write("metrics", share.get("/metrics"))).unwrap();
    succeed(node.0.command(tools.join("promtool")).args(["check", "metrics"]).stdin(metrics));

    let target = format!(
        "{{job_name: share, scrape_interval: 1s, static_configs: [{{targets: ['{}']}}]}}",
        share.address
    );
    node.0.write("prometheus.yml", format!("scrape_configs: [{target}]"));
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut command = node.0.command(tools.join("prometheus"));
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={address}"),
    ]);
    let prometheus = Service {
        child: command.stderr(File::create(node.0.path("prometheus.log")).unwrap()).spawn().unwrap(),
        address,
    };
    let query = |expression: &str| {
        let encoded: String = expression.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let answer =
            serde_json::from_str::<Value>(&prometheus.get(&format!("/api/v1/query?query={encoded}")));
        answer.unwrap_or_default()["data"]["result"].as_array().cloned().unwrap_or_default()
    };
    let dashboard: Value = serde_json::from_str(&deployed("grafana-dashboard.json")).unwrap();
    for target in
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let expression =
            target["expr"].as_str().unwrap().replace("$__rate_interval", "1m").replace("$__range", "1m");
        wait_until(&expression, || !query(&expression.replace("$node", ".*")).is_empty());
    }
    let series =
        query(r#"stepscope_tenant_busy_seconds_total{UUID="GPU-a", gpu="0", Hostname="n1", hostname="n1"}"#);
    let labelled = |name: &str, value: &str| series.iter().any(|series| series["metric"][name] == value);
    assert!(
        labelled("tenant", HOSTILE) && labelled("pod", "train") && labelled("namespace", "ml"),
        "{series:?}"
    );
}

#[test]
fn the_alert_passes_its_unit_test() {
    let promtool = need!(tool("prometheus/usr/bin/promtool"));
    succeed(
        sandbox().command(promtool).args(["test", "rules"]).arg(repository().join("deploy/alerts.test.yml")),
    );
}

#[test]
fn the_unit_and_the_daemon_set_give_options_that_exist() {
    let sandbox = sandbox();
    let help = text(&succeed(&mut sandbox.stepscope(&["share", "--help"])).stdout);
    let files = deployed("stepscope-share.service") + &deployed("daemonset.yaml");
    let options: Vec<&str> = files.split([' ', '\n', '=']).filter(|word| word.starts_with("--")).collect();
    assert!(
        options.len() > 5 && options.iter().all(|option| help.contains(&format!("{option} "))),
        "{options:?}"
    );
}
