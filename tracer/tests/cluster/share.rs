//! Who holds the GPUs that Debian's Slurm hands out. They are `/dev/null` to Slurm, and NVML follows a script.

use crate::*;
use stepscope_testkit::need;

const SCRIPT: &str = r#"
await() { until eval "$1"; do sleep 0.1; done; }
export LD_LIBRARY_PATH=$PWD SCRIPTED_NVML=$PWD/nvml
watch() { "$PWD/stepscope" share --by job --interval 50ms "$@"; }

salloc --no-shell --nodelist node-a --gres gpu:1
sbatch --nodes 2 --gres gpu:1 --wrap 'srun sh -c "touch up-\$SLURMD_NODENAME; exec sleep 300"'
await '[ -e up-node-a -a -e up-node-b ]'
# It names another GPU than its own. From a pid namespace a pid is believed only with the driver loaded.
cp /bin/sleep libcuda.so
sbatch --nodelist node-b --gres gpu:1 --wrap 'echo $$ >pid; SLURM_JOB_GPUS=2 exec ./libcuda.so 300'
salloc --no-shell --nodelist node-a --gres shard:1
await '[ -s pid ] && grep -q libcuda /proc/$(cat pid)/maps'

cards() { printf 'gpu GPU-0 0 plain\nminor 2 0 0\ngpu GPU-1 30 plain\nminor 0 0 0\n%s\ngpu GPU-2 0 plain\nminor 1 0 0\n' "$1" >nvml; }
cards ""
watch --node node-a --duration 200ms --json >node-a.json
watch --node node-a --ledger ledger >/dev/null &
await 'grep -qs "job 1" ledger/node-a.journal'
scancel 1
await '! grep GPU-0 ledger/node-a.journal | tail -n 1 | grep -q "job 1"'

cards "process $(cat pid) 1000 30"
watch --node node-b --duration 200ms --json >node-b.json
mkdir -p root/proc
for process in /proc/[0-9]*; do
    [ "$(readlink $process/ns/uts)" != "$(readlink /proc/$(cat pid)/ns/uts)" ] || ln -s $process root/proc
done
(PATH=/nonexistent; watch --node node-b --duration 200ms --json --host-root root >without-slurm.json)
"#;

#[test]
fn jobs_hold_what_slurm_gave_them_with_or_without_a_process() {
    let site = need!(Site::new());
    let library = ["-shared", "-fPIC", "-o", "libnvidia-ml.so.1"];
    succeed(site.sandbox.command("cc").args(library).arg(source("share/nvml.c")));
    for minor in 0..3 {
        std::os::unix::fs::symlink("/dev/null", site.sandbox.path(&format!("nvidia{minor}"))).unwrap();
    }
    let files = site.sandbox.path("nvidia[0-2]");
    site.sandbox.write("gres.conf", format!("Name=gpu File={}\nName=shard Count=12\n", files.display()));
    site.run_with_slurm(SCRIPT);
    let holders = |file: &str| -> Vec<String> {
        let showback = site.sandbox.json(file);
        let of_device = |device: &Value| {
            let part = |tenant: &Value| {
                let part = tenant["share_ns"].as_f64().unwrap() / device["wall_ns"].as_f64().unwrap();
                format!("{} {part:.2}", tenant["name"].as_str().unwrap())
            };
            device["tenants"].as_array().unwrap().iter().map(part).collect()
        };
        showback["devices"].as_array().unwrap().iter().map(of_device).collect()
    };
    assert_eq!(holders("node-a.json"), ["job 1 1.00", "job 2 1.00", "job 4 0.25"]);
    assert_eq!(holders("node-b.json"), ["job 2 1.00", "job 3 1.00", ""]);
    // By their environments, job 2 has only its step's GPU there, and job 3 both the one it opens and the one it names.
    assert_eq!(holders("without-slurm.json"), ["job 2 1.00", "job 3 1.00", "job 3 1.00"]);
}
