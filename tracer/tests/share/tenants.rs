//! Whose each sample is.

use crate::node::{Node, devices, percent, shares};

const TWO: &str = "gpu GPU-a 80 plain\nprocess 10 1000 30\nprocess 11 2000 50\n";

fn two_users(script: &str) -> Node {
    let node = Node::new(script);
    node.process(10, "a) b", 1001, "/user.slice", &["TEAM=vision"]).process(
        11,
        "python",
        1002,
        "/user.slice",
        &[],
    );
    node
}

#[test]
fn each_gets_its_own_share_under_every_kind_of_name() {
    let node = Node::new(TWO);
    let id = "c".repeat(64);
    node.process(10, "a) b", 1001, &node.pod("ml", "train", 1), &["TEAM=vision"]);
    node.process(11, "python", 1002, &format!("/system.slice/docker-{id}.scope"), &[]);
    node.0.write(&format!("root/var/lib/docker/containers/{id}/config.v2.json"), r#"{"Name":"/lab"}"#);
    for (flags, expected) in [
        (["--by", "process"], ["a) b (10) 50/30", "python (11) 50/50"]),
        (["--by", "user"], ["ada 50/30", "bob 50/50"]),
        (["--by", "container"], ["lab 50/50", "ml/train/main 50/30"]),
        (["--by", "pod"], ["ml/train 50/30", "user bob 50/50"]),
        (["--by", "namespace"], ["ml 50/30", "user bob 50/50"]),
        (["--label-from-env", "TEAM"], ["python (11) 50/50", "vision 50/30"]),
    ] {
        let device = &node.watch(&flags)[0];
        assert_eq!(shares(device), expected);
        assert_eq!(percent(device, &device["idle_ns"]), 20);
    }
}

#[test]
fn samples_are_scaled_down_and_never_up() {
    let node = two_users(&TWO.replace(" 80 ", " 40 "));
    assert_eq!(shares(&node.watch(&["--by", "user"])[0]), ["ada 50/15", "bob 50/25"]);
    node.script(&TWO.replace(" 80 ", " 100 "));
    let device = &node.watch(&["--by", "user"])[0];
    assert_eq!(shares(device), ["ada 50/30", "bob 50/50"]);
    assert_eq!(percent(device, &device["unobserved_ns"]), 20);
}

#[test]
fn impossible_values_are_dropped_and_counted() {
    let node = two_users("");
    for value in [101, 150_000, u32::MAX] {
        node.script(&format!("gpu GPU-a 80 plain\nprocess 10 1 30\nprocess 11 1 {value}\ngpu GPU-b {value} plain\nprocess 10 1 30\n"));
        let devices = node.watch(&["--by", "user"]);
        assert_eq!(shares(&devices[0]), ["ada 50/30", "bob 50/?"]);
        assert_eq!(shares(&devices[1]), ["ada 100/?"]);
        for (device, unobserved) in devices.iter().zip([50, 100]) {
            assert_eq!(percent(device, &device["unobserved_ns"]), unobserved);
            assert_ne!(device["dropped_samples"], 0);
        }
    }
}

#[test]
fn a_pid_of_another_namespace_bills_nobody() {
    let node = two_users("gpu GPU-a 90 plain\nprocess 10 1 30\nprocess 999 1 20\nsample 11 0 40\n");
    let device = &node.watch(&["--by", "user"])[0];
    assert_eq!(shares(device), ["ada 100/30"]);
    assert_eq!(percent(device, &device["unobserved_ns"]), 60);

    // Seen from a container, the host's pid 11 is some other process than ours.
    std::fs::create_dir_all(node.0.path("root/proc/1/ns")).unwrap();
    std::os::unix::fs::symlink("pid:[4026532999]", node.0.path("root/proc/1/ns/pid")).unwrap();
    node.0.write("root/proc/10/maps", "7f00-7f01 r-xp 0 0:0 1 /usr/lib/libcuda.so.1\n");
    node.script(TWO);
    let device = &node.watch(&["--by", "user"])[0];
    assert_eq!(shares(device), ["ada 100/30"]);
    assert!(device["notes"][0].as_str().unwrap().contains("pid namespace"));
}

#[test]
fn a_reused_pid_is_another_tenant() {
    let node = two_users(TWO);
    let service = node.serve(&["--by", "user"]);
    service.wait_for_more("tenant_busy", "ada", 0.0);
    node.process(10, "sleep", 1003, "/", &[]);
    service.wait_for_more("gpu_dropped", "GPU-a", 5.0);
    assert_eq!(
        service.metric("tenant_held", "uid 1003"),
        0.0,
        "it has not opened the GPU, whatever NVML says"
    );
    let billed = service.metric("tenant_busy", "ada");
    node.0.write("root/proc/10/maps", "/usr/lib/libcuda.so.1\n");
    service.wait_for_more("tenant_busy", "uid 1003", 0.0);
    assert_eq!(service.metric("tenant_busy", "ada"), billed);
}

#[test]
fn the_mps_server_is_never_billed() {
    let node = two_users("gpu GPU-a 90 plain\nclient 10 1000 -1\nclient 11 1000 -1\nprocess 12 30 90\n");
    node.process(12, "nvidia-cuda-mps", 0, "/", &[]);
    let device = &node.watch(&["--by", "user"])[0];
    assert_eq!(shares(device), ["ada 50/?", "bob 50/?"]);
    assert!(device["notes"][0].as_str().unwrap().contains("MPS"));
}

#[test]
fn a_tenant_that_takes_the_mps_servers_name_pays_and_blinds_nobody() {
    let node = two_users(TWO);
    node.process(11, "nvidia-cuda-mps", 1002, "/", &[]);
    let device = &node.watch(&["--by", "user"])[0];
    assert_eq!(
        (shares(device), device["notes"].to_string()),
        (vec!["ada 50/30".into(), "bob 50/50".into()], "[]".into())
    );

    node.process(12, "nvidia-cuda-mps", 1003, "/", &[]);
    node.script("gpu GPU-a 90 plain\nclient 10 1000 -1\nclient 11 10 -1\nprocess 12 30 90\n");
    assert_eq!(shares(&node.watch(&["--by", "user"])[0]), ["ada 50/?", "bob 50/?"]);
    node.script("gpu GPU-a 30 plain\nprocess 10 1000 30\nprocess 12 30 -1\n");
    assert_eq!(shares(&node.watch(&["--by", "user"])[0]), ["ada 100/30"], "the server has no client now");
}

#[test]
fn not_even_root_escapes_by_the_mps_servers_name() {
    let node = two_users("gpu GPU-a 90 plain\nprocess 10 1000 30\nprocess 12 30 60\n");
    node.process(12, "nvidia-cuda-mps", 0, "/", &[]);
    let device = &node.watch(&["--by", "user"])[0];
    let shares = shares(device);
    assert!(
        shares.contains(&"ada 50/30".into()) && shares.iter().any(|it| it.ends_with("50/60")),
        "{shares:?}"
    );
}

#[test]
fn use_that_is_nobodys_leaves_a_tenants_average_unknown() {
    let node = two_users("gpu GPU-a 10 plain\nprocess 10 1000 10\n");
    let advice = || {
        let tenant = &node.watch(&[])[0]["tenants"][0];
        (tenant["average_use"].as_f64().map(|used| (used * 100.0).round()), tenant["mig_profile"].clone())
    };
    assert_eq!(advice(), (Some(10.0), "1g.10gb".into()));
    node.script("gpu GPU-a 93 plain\nprocess 10 1000 10\nsample 998 0 40\n");
    assert_eq!(advice(), (None, serde_json::Value::Null));
}

#[test]
fn counters_give_the_use_of_a_mig_instance_that_has_one_tenant() {
    let node = two_users(
        "gpu GPU-a 0 metered\ngpu MIG-1 70 instance\nplaced 5 -1 0\nprocess 10 1 -1\n\
         gpu MIG-2 40 instance\nplaced 1 -1 0\nprocess 10 1 -1\nprocess 11 1 -1\n",
    );
    let devices = node.watch_at("150ms", &["--by", "user"]);
    assert_eq!(
        devices.iter().map(shares).collect::<Vec<_>>(),
        [vec!["ada 100/70"], vec!["ada 50/?", "bob 50/?"]]
    );
    assert_eq!(percent(&devices[1], &devices[1]["idle_ns"]), 60);
    assert_eq!(devices[0]["tenants"][0]["method"], "gpm");
}

#[test]
fn more_processes_than_there_was_room_for_are_all_listed() {
    let node = Node::new(
        &(10..60)
            .fold("gpu GPU-a 50 plain\n".to_owned(), |script, pid| script + &format!("process {pid} 1 1\n")),
    );
    (10..60).for_each(|pid| _ = node.process(pid, "python", 1001, "/", &[]));
    assert_eq!(shares(&node.watch(&["--by", "user"])[0]), ["ada 100/50"]);
}

#[test]
fn mig_instances_are_devices_with_holding_and_memory_only() {
    let node =
        two_users("gpu GPU-a 0 split\ngpu MIG-1 0 instance\nprocess 10 1000 -1\ngpu MIG-2 0 instance\n");
    let devices = node.watch(&["--by", "user", "--price-per-hour", "360000"]);
    let [used, free] = devices.as_slice() else { panic!("{devices:?}") };
    assert_eq!(
        (shares(used), &used["tenants"][0]["peak_memory_bytes"]),
        (vec!["ada 100/?".into()], &1000.into())
    );
    assert_eq!(used["tenants"][0]["method"], "holding");
    let half_of_the_card = used["wall_ns"].as_f64().unwrap() / 1e9 * 50.0;
    assert!((used["tenants"][0]["cost"].as_f64().unwrap() - half_of_the_card).abs() < 0.011);
    assert_eq!(percent(free, &free["unallocated_ns"]), 100);
}

#[test]
fn an_environment_that_cannot_be_read_is_said() {
    let node = two_users(TWO);
    let notes = || node.watch(&["--label-from-env", "TEAM"])[0]["notes"].to_string();
    std::fs::remove_file(node.0.path("root/proc/10/environ")).unwrap();
    assert_eq!(notes(), "[]", "it may just have ended");
    std::fs::create_dir(node.0.path("root/proc/10/environ")).unwrap();
    assert!(notes().contains("CAP_SYS_PTRACE"));
}

#[test]
fn instances_of_a_card_of_unknown_size_pay_by_their_memory() {
    let node = two_users("gpu GPU-a 0 guarded\ngpu MIG-1 0 instance\ngpu MIG-small 0 instance\n");
    let devices = node.watch(&["--price-per-hour", "3600000"]);
    let costs = [0, 1].map(|index| devices[index]["cost"].as_f64().unwrap());
    assert_eq!((costs[0] / costs[1]).round(), 4.0);
}

#[test]
fn bad_options_are_refused_by_name() {
    let node = Node::new(TWO);
    for flag in
        ["--duration=soon", "--price-per-hour=-1", "--price-per-hour=nan", "--listen=nowhere", "--by=team"]
    {
        let output = node.share(&[flag]).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(stepscope_testkit::text(&output.stderr).contains(flag.split('=').next().unwrap()));
    }
    assert_eq!(devices(&mut node.share(&["--duration", "0.1", "--json"])).len(), 1);
}
