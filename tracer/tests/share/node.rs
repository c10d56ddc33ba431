//! A made-up node: its `/proc`, `/etc` and `/var` are a folder, and its NVML follows a script.

use serde_json::Value;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, ExitStatus};
use stepscope_testkit::{Sandbox, succeed, wait_until};

pub const HOSTILE: &str = "=a;<b>&\"c\"\\</script>\n\x1b[31m";

pub struct Node(pub Sandbox);

pub fn sandbox() -> Sandbox {
    Sandbox::new(env!("CARGO_BIN_EXE_stepscope"))
}

impl Node {
    pub fn new(script: &str) -> Self {
        let node = Self(sandbox());
        let source = node.0.write("nvml.c", include_str!("nvml.c"));
        succeed(node.0.command("cc").args(["-shared", "-fPIC", "-o", "libnvidia-ml.so.1"]).arg(source));
        node.0.write("root/etc/passwd", "ada:x:1001:1::/:/bin/sh\nbob:x:1002:1::/:/bin/sh\n");
        fs::create_dir(node.0.path("root/proc")).unwrap();
        node.script(script);
        node
    }

    fn replace(&self, path: &str, contents: &str) {
        fs::rename(self.0.write(&format!("{path}.new"), contents), self.0.path(path)).unwrap();
    }

    pub fn script(&self, script: &str) {
        self.replace("script", script);
    }

    /// Each uid's processes start at another time.
    pub fn process(&self, pid: u32, command: &str, uid: u32, cgroup: &str, environment: &[&str]) -> &Self {
        let file = |name: &str, contents: &str| self.replace(&format!("root/proc/{pid}/{name}"), contents);
        file("status", &format!("Name:\tx\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n"));
        file("cgroup", &format!("0::{cgroup}\n"));
        file("environ", &environment.join("\0"));
        file("stat", &format!("{pid} ({command}) S{} {uid} 0", " 0".repeat(18)));
        self
    }

    /// Gives the cgroup of the pod's container `main`.
    pub fn pod(&self, namespace: &str, name: &str, number: u32) -> String {
        let (uid, id) = (format!("{number:08}-0000-0000-0000-000000000000"), format!("{number:064}"));
        fs::create_dir_all(self.0.path(&format!("root/var/log/pods/{namespace}_{name}_{uid}"))).unwrap();
        self.0.write(&format!("root/var/log/containers/{name}_{namespace}_main-{id}.log"), "");
        format!("/kubepods/burstable/pod{uid}/{id}")
    }

    pub fn share(&self, flags: &[&str]) -> Command {
        self.share_at("50ms", flags)
    }

    fn share_at(&self, interval: &str, flags: &[&str]) -> Command {
        let mut command =
            self.0.stepscope(&["share", "--host-root", "root", "--node", "n1", "--interval", interval]);
        // Any Slurm on the machine is not this node's.
        command.env("PATH", self.0.path("bin")).env_remove("SLURM_CONF");
        command
            .args(flags)
            .env("LD_LIBRARY_PATH", self.0.path(""))
            .env("SCRIPTED_NVML", self.0.path("script"));
        command
    }

    /// The devices, after a short watch.
    pub fn watch(&self, flags: &[&str]) -> Vec<Value> {
        self.watch_at("50ms", flags)
    }

    pub fn watch_at(&self, interval: &str, flags: &[&str]) -> Vec<Value> {
        devices(self.share_at(interval, flags).args(["--duration", "300ms", "--json"]))
    }

    pub fn serve(&self, flags: &[&str]) -> Service {
        Service::start(&self.0, &mut self.share(flags))
    }
}

/// Runs a command that prints a showback, all of whose times and costs must add up.
pub fn devices(command: &mut Command) -> Vec<Value> {
    let showback: Value = serde_json::from_slice(&succeed(command).stdout).unwrap();
    let devices = showback["devices"].as_array().unwrap().clone();
    for device in &devices {
        let tenants = || device["tenants"].as_array().unwrap().iter();
        let times =
            tenants().map(|tenant| &tenant["busy_ns"]).chain([&device["idle_ns"], &device["unobserved_ns"]]);
        assert_eq!(times.filter_map(Value::as_u64).sum::<u64>(), device["wall_ns"], "{device}");
        let cents = |cost: &Value| cost.as_f64().map(|cost| (cost * 100.0).round() as i64);
        let others = ["idle_cost", "unallocated_cost", "unobserved_cost"].map(|line| &device[line]);
        let lines = tenants().map(|tenant| &tenant["cost"]).chain(others);
        assert_eq!(lines.map(cents).sum::<Option<i64>>(), cents(&device["cost"]), "{device}");
    }
    devices
}

pub fn percent(device: &Value, time: &Value) -> i64 {
    (100.0 * time.as_f64().unwrap() / device["wall_ns"].as_f64().unwrap()).round() as i64
}

/// Each tenant as `NAME HOLDS/USES`, in percent of the device.
pub fn shares(device: &Value) -> Vec<String> {
    let line = |tenant: &Value| {
        let uses = if tenant["busy_ns"].is_null() {
            "?".into()
        } else {
            percent(device, &tenant["busy_ns"]).to_string()
        };
        format!("{} {}/{uses}", tenant["name"].as_str().unwrap(), percent(device, &tenant["share_ns"]))
    };
    device["tenants"].as_array().unwrap().iter().map(line).collect()
}

/// A server of the test's own, on loopback, which is killed when dropped.
pub struct Service {
    pub child: Child,
    pub address: String,
}

impl Service {
    pub fn start(sandbox: &Sandbox, share: &mut Command) -> Self {
        let log = fs::File::create(sandbox.path("log")).unwrap();
        let mut service = Self {
            child: share.args(["--listen", "0"]).stderr(log).spawn().unwrap(),
            address: String::new(),
        };
        wait_until("it listens", || {
            sandbox.read("log").contains("/metrics") || service.child.try_wait().unwrap().is_some()
        });
        let log = sandbox.read("log");
        service.address =
            log.split_once("http://").and_then(|(_, url)| url.split('/').next()).expect(&log).into();
        assert!(service.address.starts_with("127.0.0.1:"));
        service
    }

    /// The body, or nothing unless the status is 200.
    pub fn get(&self, path: &str) -> String {
        let Ok(mut stream) = TcpStream::connect(&self.address) else { return String::new() };
        let mut answer = String::new();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut answer))
            .unwrap();
        answer
            .split_once("\r\n\r\n")
            .filter(|(head, _)| head.contains(" 200 "))
            .map_or("", |(_, body)| body)
            .into()
    }

    /// The sum of the series of this name that have `label`.
    pub fn metric(&self, name: &str, label: &str) -> f64 {
        let metrics = self.get("/metrics");
        let series = metrics
            .lines()
            .filter(|line| line.starts_with(&format!("stepscope_{name}")) && line.contains(label));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub fn wait_for_more(&self, name: &str, label: &str, amount: f64) {
        let before = self.metric(name, label);
        wait_until(&format!("{name} of {label} grows"), || self.metric(name, label) > before + amount);
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: it is our own child, and has not been reaped.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    pub fn stop(mut self) -> ExitStatus {
        self.signal(libc::SIGTERM);
        self.child.wait().unwrap()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
