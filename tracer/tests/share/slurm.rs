//! Slurm's jobs from the node's own files. The cluster tests ask a real controller.

use crate::node::{Node, percent, shares};

/// The first on the PCI bus is `/dev/nvidia1`.
const CROSSED: &str = "gpu GPU-a 0 plain\nminor 1 0 0\ngpu GPU-b 0 plain\nminor 0 0 0\n";

fn holders(node: &Node) -> Vec<String> {
    node.watch(&["--by", "job"]).iter().map(|device| shares(device).join(", ")).collect()
}

#[test]
fn a_slurm_job_holds_a_gpu_that_it_never_opens() {
    let node = Node::new("gpu GPU-a 60 plain\nprocess 10 1 60\ngpu GPU-b 0 plain\ngpu GPU-c 0 plain\n");
    node.0.write("root/etc/slurm/slurm.conf", "");
    node.process(10, "python", 1001, "/system.slice/slurmstepd.scope/job_7/step_0", &["SLURM_STEP_GPUS=0"]);
    node.process(11, "bash", 1002, "/slurm/uid_1002/job_8/step_batch", &["SLURM_JOB_GPUS=1"]);
    let devices = node.watch(&["--by", "job"]);
    assert_eq!(
        devices.iter().map(shares).collect::<Vec<_>>(),
        [vec!["job 7 100/60"], vec!["job 8 100/0"], vec![]]
    );
    assert_eq!(percent(&devices[2], &devices[2]["unallocated_ns"]), 100);
    assert_eq!(shares(&node.watch(&["--by", "user"])[1]), ["bob 100/0"]);
}

#[test]
fn a_slurm_job_holds_the_gpus_of_all_its_steps() {
    let node = Node::new("gpu GPU-a 0 plain\ngpu GPU-b 0 plain\n");
    node.0.write("root/etc/slurm/slurm.conf", "");
    node.process(10, "python", 1001, "/slurm/uid_1001/job_7/step_0", &["SLURM_STEP_GPUS=0"]);
    node.process(11, "python", 1001, "/slurm/uid_1001/job_7/step_1", &["SLURM_STEP_GPUS=1"]);
    assert_eq!(node.watch(&["--by", "job"]).iter().map(shares).collect::<Vec<_>>(), [["job 7 100/0"]; 2]);
}

#[test]
fn a_step_goes_by_its_own_gpus_in_the_order_of_the_bus() {
    let node = Node::new(CROSSED);
    let inherited = "SLURM_JOB_GPUS=1";
    node.process(10, "python", 1001, "/slurm/uid_1001/job_7/step_0", &[inherited, "SLURM_STEP_GPUS=0"]);
    node.process(11, "python", 1001, "/slurm/uid_1001/job_7/step_1", &[inherited]);
    assert_eq!(holders(&node), ["job 7 100/0", ""]);

    node.0.write("root/etc/slurm/cgroup.conf", "ConstrainDevices=yes\n");
    let files = "NodeName=n[1-2] Name=gpu File=/dev/nvidia[0-1]\nNodeName=n3 AutoDetect=nvml\n";
    node.0.write("root/etc/slurm/gres.conf", files);
    assert_eq!(holders(&node), ["", "job 7 100/0"], "it is confined to the first file of the list");
    node.0.write("root/etc/slurm/gres.conf", format!("AutoDetect=nvml\n{files}"));
    assert_eq!(holders(&node), ["job 7 100/0", ""]);
}

#[test]
fn a_cgroup_named_by_a_sluid_is_its_job() {
    let node = Node::new("gpu GPU-a 60 plain\nprocess 10 1 60\ngpu GPU-b 0 plain\n");
    let step = |sluid: &str, part: &str| format!("/system.slice/slurmstepd.scope/{sluid}/step_0/{part}");
    let (first, second) = ("sEKNKTV3WPV500", "s5K1KKYAYG5D00");
    node.process(9, "slurmstepd", 0, &step(first, "slurm"), &[]);
    node.0.write("root/proc/9/cmdline", "slurmstepd: [42.0]\0");
    node.process(10, "python", 1001, &step(first, "user/task_0"), &["SLURM_JOB_ID=41", "SLURM_STEP_GPUS=0"]);
    node.process(
        11,
        "slurmstepd",
        1002,
        &step(second, "user/task_0"),
        &["SLURM_JOB_ID=42", "SLURM_STEP_GPUS=1"],
    );
    node.0.write("root/proc/11/cmdline", "slurmstepd: [42.0]\0");
    assert_eq!(holders(&node), ["job 42 100/60", "job s5K1KKYAYG5D00 100/0"]);
}

#[test]
fn the_device_cgroup_is_believed_over_the_environment() {
    let node = Node::new(CROSSED);
    node.process(10, "python", 1001, "/", &["SLURM_JOB_GPUS=0"]);
    node.0.write("root/proc/10/cgroup", "5:devices:/slurm/uid_1001/job_7/step_batch\n");
    let rules = "root/sys/fs/cgroup/devices/slurm/uid_1001/job_7/devices.list";
    node.0.write(rules, "c 1:3 rwm\nc 195:255 rwm\nc 195:0 rwm\n");
    assert_eq!(holders(&node), ["", "job 7 100/0"]);
    node.0.write(rules, "a *:* rwm\n");
    assert_eq!(holders(&node), ["job 7 100/0", ""], "a list of what is denied cannot be read");
}

#[test]
fn a_job_that_hides_its_gpu_pays_for_the_one_that_it_opens() {
    let node = Node::new("gpu GPU-a 10 plain\nprocess 10 1 10\ngpu GPU-b 20 plain\nprocess 10 1 20\n");
    node.process(10, "python", 1001, "/slurm/uid_1001/job_7/step_batch", &[]);
    node.process(11, "bash", 1002, "/slurm/uid_1002/job_8/step_batch", &["SLURM_JOB_GPUS=1"]);
    assert_eq!(holders(&node), ["job 7 100/10", "job 7 0/20, job 8 100/0"]);
}

#[test]
fn mig_instances_go_by_their_uuids_and_not_by_slurms_numbers() {
    let node =
        Node::new("gpu GPU-a 0 split\ngpu MIG-1 0 instance\ngpu MIG-2 0 instance\ngpu GPU-b 0 plain\n");
    let environment = ["SLURM_JOB_GPUS=1", "CUDA_VISIBLE_DEVICES=MIG-2"];
    node.process(10, "bash", 1001, "/slurm/uid_1001/job_7/step_batch", &environment);
    assert_eq!(holders(&node), ["", "", "job 7 100/?"]);
}
