# Starts Slurm with two nodes, and runs a command beside it.
# Usage, inside network.sh and as process 1 of a pid namespace: sh slurm.sh UNPACKED_PACKAGES COMMAND...
set -eu
packages=$1
shift
state=$PWD/slurm
mkdir -p "$state/usr/sbin" "$state/node-a" "$state/node-b"

# The programs look for each other and for their plugins under /usr.
# The daemons read their nodes' GPUs only under their usual names.
for daemon in slurmctld slurmd slurmstepd; do ln -s $daemon-wlm "$state/usr/sbin/$daemon"; done
mount -t overlay overlay -o "lowerdir=$state/usr:$packages/usr:/usr" /usr

export SLURM_CONF="$state/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
AuthInfo=cred_expire=5
MessageTimeout=60
MailProg=/bin/true
StateSaveLocation=$state
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/%n.pid
NodeName=node-a Port=7001 CPUs=8
NodeName=node-b Port=7002 CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
# With a gres.conf, each node has three GPUs of four shards.
if [ -e gres.conf ]; then
    cp gres.conf "$state"
    sed -i -e '/^NodeName/s/$/ Gres=gpu:3,shard:12/' -e '1a GresTypes=gpu,shard' "$SLURM_CONF"
fi

slurmctld -D >"$state/login.log" 2>&1 &
node() {
    unshare --uts --time --monotonic "$2" --fork \
        sh -c "echo $1 >/proc/sys/kernel/hostname && exec slurmd -D -N $1" >"$state/$1.log" 2>&1 &
}
node node-a 1000
node node-b 5000
until [ "$(sinfo --noheader --states idle --format %D 2>/dev/null)" = 2 ]; do sleep 0.1; done
"$@"
