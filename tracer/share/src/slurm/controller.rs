//! What Slurm's controller has allocated on this node, through `scontrol` and `squeue`.
//!
//! Every node of a cluster asks, so the questions are kept cheap. The node's own entry says how many GPUs are in
//! use. A job is asked about by its id: once, and again while it has no process here that would show it to be
//! running. Only if those jobs do not account for the GPUs in use is the whole queue listed.

use super::{WHOLE, hostlist};
use anyhow::{Context, Result, bail};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(5);
/// One listing may miss a job that has just ended. Jobs that are missing from this many are hidden.
const LISTINGS: u32 = 2;
/// A suspended job keeps its GPUs.
const HOLDING_STATES: &str = "--states=configuring,running,suspended,stopped,completing";
/// Slurm hands out whole GPUs, and parts of them under the other two names.
const RESOURCES: [&str; 3] = ["gpu", "shard", "mps"];

#[derive(Default)]
pub(super) struct Controller {
    /// This node's name in Slurm. `None` where Slurm has no such node with GPUs.
    pub node: Option<String>,
    /// By id.
    pub jobs: BTreeMap<String, Grant>,
    /// What is in use, if even the queue's jobs did not account for it, and in how many listings in a row.
    unexplained: Option<(String, u32)>,
}

pub(super) struct Grant {
    pub uid: u32,
    /// Slurm's number for each GPU, and how much of [`WHOLE`] the job has of it.
    pub gpus: Vec<(u32, u32)>,
    /// In the units of [`RESOURCES`], summed.
    count: u32,
}

/// One entry of a list such as `gpu:a100:2(IDX:0,3),shard:2(0/4,2/4)`.
struct Gres<'a> {
    name: &'a str,
    count: u32,
    detail: &'a str,
}

impl Controller {
    /// `present` are the jobs that have a process on the node.
    pub fn ask(&mut self, host: &str, present: &BTreeSet<String>) -> Result<()> {
        let Some((node, entry)) = self.find_node(host)? else {
            *self = Self::default();
            return Ok(());
        };
        self.node = Some(node.clone());
        let (offered, used) = (field(&entry, "Gres="), field(&entry, "GresUsed="));
        let doubtful = |id: &&String| present.contains(*id) != self.jobs.contains_key(*id);
        let doubtful: Vec<String> = self.jobs.keys().chain(present).filter(doubtful).cloned().collect();
        for id in doubtful.iter().filter(|id| id.parse::<u32>().is_ok()) {
            if !self.list(&node, offered, &[&format!("--jobs={id}")])?.contains(id) {
                self.jobs.remove(id);
            }
        }
        let in_use: u32 = gres(used).map(|gres| gres.count).sum();
        let is_explained = |this: &Self| this.jobs.values().map(|job| job.count).sum::<u32>() >= in_use;
        let listings =
            self.unexplained.take().filter(|(before, _)| before == used).map_or(0, |(_, count)| count);
        if !is_explained(self) && listings < LISTINGS {
            self.list(&node, offered, &[])?;
        }
        self.unexplained = (!is_explained(self)).then(|| (used.into(), LISTINGS.min(listings + 1)));
        Ok(())
    }

    /// Whether its `jobs` hold all of the node's GPUs that are held.
    pub fn is_complete(&self) -> bool {
        self.node.is_some() && self.unexplained.is_none()
    }

    pub fn hides_jobs(&self) -> bool {
        self.unexplained.as_ref().is_some_and(|&(_, listings)| listings == LISTINGS)
    }

    /// The node's name and its entry.
    fn find_node(&self, host: &str) -> Result<Option<(String, String)>> {
        let short = host.split('.').next().unwrap_or(host);
        let mut names = Vec::from_iter(self.node.clone());
        if names.is_empty() {
            let Some(aliases) = run("scontrol", &["show", "aliases", short])? else { return Ok(None) };
            names.extend(aliases.split_whitespace().take(1).chain([short, host]).map(String::from));
            names.dedup();
        }
        for name in names {
            if let Some(entry) = run("scontrol", &["--details", "show", "node", &name])? {
                let has_gpus = gres(field(&entry, "Gres=")).next().is_some();
                return Ok(has_gpus.then_some((name, entry)));
            }
        }
        Ok(None)
    }

    /// Gives the ids of the node's jobs that pass the `filter`, and learns what the new ones hold.
    fn list(&mut self, node: &str, offered: &str, filter: &[&str]) -> Result<Vec<String>> {
        let here = format!("--nodelist={node}");
        let arguments =
            [&["--noheader", "--all", "--format=%A %i %U", HOLDING_STATES, &here], filter].concat();
        let mut ids = Vec::new();
        for line in run("squeue", &arguments)?.unwrap_or_default().lines() {
            // The plain id of one task of an array may stand for all of them, and its label does not.
            let [id, label, uid] = line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
            if !self.jobs.contains_key(id) {
                let Some(entry) = run("scontrol", &["--details", "show", "job", label])? else { continue };
                let uid = uid.parse().with_context(|| format!("squeue gives the uid {uid}"))?;
                self.jobs.insert(id.into(), Grant::parse(uid, &entry, node, offered));
            }
            ids.push(id.into());
        }
        Ok(ids)
    }
}

impl Grant {
    /// A job's name can imitate these lines. All are taken, so that it can only add to its own bill.
    fn parse(uid: u32, entry: &str, node: &str, offered: &str) -> Self {
        let is_here = |line: &&str| hostlist::names(field(line, "Nodes=")).iter().any(|name| name == node);
        let total = |name| gres(offered).filter(|gres| gres.name == name).map(|gres| gres.count).sum::<u32>();
        let part =
            |held: u32, of: u32| (u64::from(WHOLE) * u64::from(held.min(of)) / u64::from(of.max(1))) as u32;
        let mut grant = Self { uid, gpus: Vec::new(), count: 0 };
        let lines = entry.lines().filter(|line| line.trim_start().starts_with("Nodes=")).filter(is_here);
        for Gres { name, count, detail } in lines.flat_map(|line| gres(field(line, "GRES="))) {
            grant.count += count;
            if let Some(ranges) = detail.strip_prefix("IDX:") {
                let each = if name == "gpu" { WHOLE } else { part(count, total(name) / total("gpu").max(1)) };
                grant.gpus.extend(hostlist::numbers(ranges).filter_map(|n| Some((n.parse().ok()?, each))));
                continue;
            }
            // Since 23.11 a part is given as what the job has of each GPU in turn.
            let parts = detail.split(',').map(|pair| {
                pair.split_once('/').and_then(|(held, of)| Some(part(held.parse().ok()?, of.parse().ok()?)))
            });
            grant
                .gpus
                .extend((0..).zip(parts).filter_map(|(n, part)| Some((n, part.filter(|&part| part > 0)?))));
        }
        grant
    }
}

/// The value of the first word that starts with `key`.
fn field<'a>(text: &'a str, key: &str) -> &'a str {
    text.split_whitespace().find_map(|word| word.strip_prefix(key)).unwrap_or_default()
}

fn gres(list: &str) -> impl Iterator<Item = Gres<'_>> {
    hostlist::items(list).filter_map(|item| {
        let (head, detail) =
            item.strip_suffix(')').and_then(|item| item.rsplit_once('(')).unwrap_or((item, ""));
        let name = head.split(':').next().filter(|name| RESOURCES.contains(name))?;
        Some(Gres { name, count: head.rsplit(':').next()?.parse::<u16>().ok()?.into(), detail })
    })
}

/// What the program printed. `None` if it is not installed, or Slurm has no such node or job.
fn run(program: &str, arguments: &[&str]) -> Result<Option<String>> {
    let (mut output, input) = io::pipe()?;
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input);
    // These would filter or reshape the answer.
    let is_option = |name: &str| name.starts_with("SQUEUE_") || name.starts_with("SCONTROL_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_option)) {
        command.env_remove(name);
    }
    let mut child = match command.spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        child => child.with_context(|| format!("cannot run {program}"))?,
    };
    drop(command);
    let (sender, answer) = std::sync::mpsc::channel();
    let reader = std::thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        _ = sender.send(output.read_to_end(&mut bytes).map(|_| bytes));
    });
    let Some(Ok(bytes)) = reader.ok().and_then(|_| answer.recv_timeout(PATIENCE).ok()) else {
        _ = (child.kill(), child.wait());
        bail!("{program} does not answer");
    };
    let text = String::from_utf8_lossy(&bytes).into_owned();
    match child.wait()?.success() {
        true => Ok(Some(text)),
        false if text.contains("Invalid job id") || text.trim_end().ends_with(" not found") => Ok(None),
        false => bail!("{program}: {}", text.lines().last().unwrap_or("it failed")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_holds_what_its_line_for_this_node_says() {
        let held = |gres: &str| {
            let entry = format!(
                "JobId=7\n   JOB_GRES=gpu:4\n     Nodes=g[01-02] CPU_IDs=0-3 Mem=0 GRES={gres}\n     \
                 Nodes=g03 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:1)\n"
            );
            Grant::parse(0, &entry, "g02", "gpu:a100:4(S:0-1),shard:a100:16(S:0-1),mps:400").gpus
        };
        assert_eq!(held("nic:1(IDX:1),gpu:a100:3(IDX:0,2-3)"), [(0, WHOLE), (2, WHOLE), (3, WHOLE)]);
        assert_eq!(held("shard:a100:3(0/4,1/4,2/4,0/4)"), [(1, WHOLE / 4), (2, WHOLE / 2)]);
        assert_eq!(held("mps:20(IDX:3)"), [(3, WHOLE / 5)]);
        assert_eq!(held(""), []);
    }
}
