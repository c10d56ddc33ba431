//! Holding, from a kubelet of the test's own. Its messages are encoded by hand from Kubernetes' `api.proto`.

use crate::node::{Node, percent, shares};
use std::os::unix::net::UnixListener;

fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let bytes = bytes.as_ref();
    [&[number << 3 | 2, bytes.len() as u8 | 0x80, (bytes.len() >> 7) as u8], bytes].concat()
}

fn devices(resource: &str, id: &str) -> Vec<u8> {
    [field(1, resource), field(2, id), field(3, field(1, [0x08, 0]))].concat()
}

fn pod(namespace: &str, name: &str, resource: &str, ids: &[&str]) -> Vec<u8> {
    field(1, [field(1, name), field(2, namespace), container("main", resource, ids)].concat())
}

fn container(name: &str, resource: &str, ids: &[&str]) -> Vec<u8> {
    let held = ids.iter().flat_map(|id| field(2, devices(resource, id)));
    field(3, field(1, name).into_iter().chain(held).collect::<Vec<_>>())
}

fn answer(path: &str) -> Vec<u8> {
    match path {
        "/v1.PodResourcesLister/List" => [
            pod("ml", "train", "nvidia.com/gpu.shared", &["GPU-a::0"]),
            pod("lab", "asleep", "nvidia.com/gpu.shared", &["GPU-a::1", "GPU-a::3"]),
            pod("net", "router", "rdma/hca", &["0"]),
        ]
        .concat(),
        "/v1.PodResourcesLister/GetAllocatableResources" => (0..4)
            .flat_map(|replica| field(1, devices("nvidia.com/gpu.shared", &format!("GPU-a::{replica}"))))
            .collect(),
        other => panic!("the kubelet has no {other}"),
    }
}

async fn serve(listener: UnixListener, mut answer: impl FnMut(&str) -> Vec<u8>) {
    let listener = tokio::net::UnixListener::from_std(listener).unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        let mut connection = h2::server::handshake(stream).await.unwrap();
        let mut unread = Vec::new();
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            assert_eq!(request.headers()["content-type"], "application/grpc");
            let message = answer(request.uri().path());
            let mut body = respond.send_response(http::Response::new(()), false).unwrap();
            body.send_data(
                [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat().into(),
                false,
            )
            .unwrap();
            let status = (http::HeaderName::from_static("grpc-status"), http::HeaderValue::from(0));
            body.send_trailers([status].into_iter().collect()).unwrap();
            // Dropping a request that is still arriving would reset its stream.
            unread.push(request);
        }
    }
}

fn node() -> Node {
    let node = Node::new("gpu GPU-a 70 plain\nprocess 10 1000 70\n");
    node.process(10, "python", 1001, &node.pod("ml", "train", 1), &[]);
    node.process(11, "sleep", 1002, &node.pod("lab", "asleep", 2), &["TEAM=speech"]);
    node
}

fn start_kubelet(node: &Node, answer: impl FnMut(&str) -> Vec<u8> + Send + 'static) {
    let socket = node.0.path("root/var/lib/kubelet/pod-resources/kubelet.sock");
    std::fs::create_dir_all(socket.parent().unwrap()).unwrap();
    let listener = UnixListener::bind(socket).unwrap();
    listener.set_nonblocking(true).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    std::thread::spawn(move || runtime.block_on(serve(listener, answer)));
}

#[test]
fn cost_follows_replicas_and_a_pod_that_never_opens_cuda_is_seen() {
    let node = node();
    start_kubelet(&node, answer);
    let device = &node.watch(&["--by", "pod", "--price-per-hour", "3600000"])[0];
    assert_eq!(shares(device), ["lab/asleep 50/0", "ml/train 25/70"], "{device}");
    assert_eq!(percent(device, &device["unallocated_ns"]), 25);
    let costs = [&device["tenants"][0]["cost"], &device["tenants"][1]["cost"], &device["unallocated_cost"]];
    let of_all = |cost: &serde_json::Value| {
        (100.0 * cost.as_f64().unwrap() / device["cost"].as_f64().unwrap()).round()
    };
    assert_eq!(costs.map(of_all), [50.0, 25.0, 25.0]);
    assert_eq!(shares(&node.watch(&["--label-from-env", "TEAM"])[0]), ["python (10) 25/70", "speech 50/0"]);
}

#[test]
fn a_kubelet_that_is_silent_is_named_and_stops_nothing() {
    let node = node();
    let _silent = UnixListener::bind(node.0.path("silent.sock")).unwrap();
    let device = &node.watch(&["--by", "pod", "--kubelet", "silent.sock"])[0];
    assert_eq!(shares(device), ["ml/train 100/70"]);
    assert!(device["notes"][0].as_str().unwrap().contains("does not answer"));
}

#[test]
fn replicas_stay_the_same_size_while_the_device_plugin_restarts() {
    let (node, mut calls) = (node(), 0);
    start_kubelet(&node, move |path| {
        calls += 1;
        if path.ends_with("List") || calls == 2 { answer(path) } else { Vec::new() }
    });
    let mut watch = node.share(&["--by", "pod", "--duration", "1s", "--json"]);
    assert_eq!(shares(&crate::node::devices(&mut watch)[0]), ["lab/asleep 50/0", "ml/train 25/70"]);
    assert!(node.watch(&["--by", "pod"])[0]["notes"].to_string().contains("how many replicas"));
}

#[test]
fn a_container_does_not_pay_for_another_of_its_pod() {
    let node = node();
    start_kubelet(&node, |path| {
        let [main, spare] = [("main", "GPU-a::0"), ("spare", "GPU-a::1")]
            .map(|(name, id)| container(name, "nvidia.com/gpu", &[id]));
        let pods = field(1, [field(1, "train"), field(2, "ml"), main, spare].concat());
        if path.ends_with("List") { pods } else { answer(path) }
    });
    assert_eq!(
        shares(&node.watch(&["--by", "container"])[0]),
        ["ml/train/main 25/70", "ml/train/spare 25/0"]
    );
}

#[test]
fn a_pod_whose_pids_cannot_be_seen_is_not_called_idle() {
    let node = node();
    start_kubelet(&node, answer);
    std::fs::create_dir_all(node.0.path("root/proc/1/ns")).unwrap();
    std::os::unix::fs::symlink("pid:[4026532999]", node.0.path("root/proc/1/ns/pid")).unwrap();
    assert_eq!(shares(&node.watch(&["--by", "pod"])[0]), ["lab/asleep 50/?", "ml/train 25/?"]);
}

fn claim(name: &str, device: Vec<u8>) -> Vec<u8> {
    let claim = field(5, [field(2, "claim"), field(3, "ml"), field(4, device)].concat());
    field(1, [field(1, name), field(2, "ml"), field(3, [field(1, "main"), claim].concat())].concat())
}

fn claimed(driver: &str, device: &str) -> Vec<u8> {
    [field(2, driver), field(3, "n1"), field(4, device)].concat()
}

fn holders(node: &Node, pods: Vec<u8>) -> Vec<String> {
    start_kubelet(node, move |path| if path.ends_with("List") { pods.clone() } else { Vec::new() });
    let devices = node.watch(&["--by", "pod"]);
    let line =
        |device| format!("{}; {}", shares(device).join(", "), percent(device, &device["unallocated_ns"]));
    devices.iter().map(line).collect()
}

#[test]
fn claims_are_paid_for_by_the_pods_that_share_them() {
    let node =
        Node::new("gpu GPU-a 0 plain\nminor 1 0 0\ngpu GPU-b 0 plain\nminor 0 0 0\ngpu GPU-c 0 plain\n");
    let pods = [
        claim("one", claimed("gpu.nvidia.com", "gpu-0")),
        claim("two", claimed("gpu.nvidia.com", "gpu-0")),
        claim("older", field(1, field(1, "k8s.gpu.nvidia.com/device=gpu-1"))),
        claim("other", claimed("gpu.example.com", "gpu-2")),
        pod("net", "router", "nvidia.com/rdma", &["2"]),
    ];
    assert_eq!(holders(&node, pods.concat()), ["ml/older 100/0; 0", "ml/one 50/0, ml/two 50/0; 0", "; 100"]);
}

#[test]
fn mig_instances_are_known_by_gkes_ids_and_by_claims() {
    let node = Node::new(
        "gpu GPU-a 0 split\nminor 3 0 0\ngpu MIG-1 0 instance\nplaced 7 0 0\ngpu MIG-2 0 instance\nplaced 1 1 0\n\
         gpu MIG-3 0 instance\nplaced 8 2 0\ngpu MIG-4 0 instance\nplaced 9 3 0\n\
         gpu MIG-5 0 instance\nplaced 10 -1 0\nprocess 10 1 -1\n",
    );
    node.process(10, "python", 1001, &node.pod("ml", "unplaced", 1), &[]);
    let pods = [
        pod("gke", "whole", "nvidia.com/gpu", &["nvidia3/gi1"]),
        pod("gke", "shared", "nvidia.com/gpu", &["nvidia3/gi7/vgpu1"]),
        claim("new", claimed("gpu.nvidia.com", "gpu-3-mig-1g10gb-19-2")),
        claim("old", claimed("gpu.nvidia.com", "gpu-3-mig-19-3-1")),
        claim("unplaced", claimed("gpu.nvidia.com", "gpu-3-mig-1g10gb-19-4")),
    ];
    let expected = ["gke/shared", "gke/whole", "ml/new", "ml/old", "ml/unplaced"];
    assert_eq!(holders(&node, pods.concat()), expected.map(|pod| format!("{pod} 100/?; 0")));
}
