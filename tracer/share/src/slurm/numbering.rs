//! Which device Slurm means by a number.
//!
//! It counts GPUs in the order of the PCI bus, as NVML and CUDA do. The exception is a node whose `gres.conf` lists
//! device files in place of detecting them, and whose jobs are confined to those files: there a number is a
//! place in that list. Where cards are partitioned it counts MIG instances too, in an order that it tells nobody.

use super::hostlist;
use crate::device_id::{CardId, DeviceId};
use crate::node::Node;
use crate::nvml::Reading;
use std::path::{Path, PathBuf};

const FOLDERS: [&str; 3] = ["etc/slurm", "run/slurm/conf", "etc/slurm-llnl"];

pub(super) enum Numbering {
    Pci,
    /// The minor number of each.
    Files(Vec<u32>),
    Unknown,
}

impl Numbering {
    /// `name` is the node's in Slurm.
    pub fn of(node: &Node, name: &str, devices: &[Reading]) -> Self {
        if devices.iter().any(|device| device.card.mig_instance.is_some()) {
            return Self::Unknown;
        }
        let chosen = std::env::var_os("SLURM_CONF").and_then(|file| Some(Path::new(&file).parent()?.into()));
        let mut folders = chosen.into_iter().chain(FOLDERS.map(|folder| node.path(folder)));
        let files = folders.find(|folder: &PathBuf| folder.join("gres.conf").exists()).and_then(|folder| {
            let read = |file| std::fs::read_to_string(folder.join(file)).ok();
            confining_files(&read("gres.conf")?, &read("cgroup.conf")?, name)
        });
        files.map_or(Self::Pci, Self::Files)
    }

    pub fn device(&self, number: u32) -> DeviceId {
        let card = match self {
            Self::Pci => Some(CardId::Index(number)),
            Self::Files(minors) => minors.get(number as usize).copied().map(CardId::Minor),
            Self::Unknown => None,
        };
        card.map_or(DeviceId::Unknown, DeviceId::Whole)
    }
}

fn setting<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = line.split('#').next()?.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.trim_matches('"'))
}

fn confining_files(gres: &str, cgroup: &str, node: &str) -> Option<Vec<u32>> {
    cgroup
        .lines()
        .find_map(|line| setting(line, "ConstrainDevices"))
        .filter(|on| on.eq_ignore_ascii_case("yes"))?;
    let names_node = |list| hostlist::names(list).iter().any(|name| name == node);
    let lines: Vec<&str> =
        gres.lines().filter(|line| setting(line, "NodeName").is_none_or(names_node)).collect();
    // The node's own line overrules the one for all.
    let detection =
        lines.iter().filter_map(|line| Some((setting(line, "NodeName"), setting(line, "AutoDetect")?)));
    if detection.max().is_some_and(|(_, method)| !method.eq_ignore_ascii_case("off")) {
        return None;
    }
    let mut files = Vec::new();
    for line in lines.into_iter().filter(|line| setting(line, "Name") == Some("gpu")) {
        // Slurm sorts by where a GPU's own entry is among its links, and then by file.
        let place = setting(line, "Links").and_then(|links| links.split(',').position(|link| link == "-1"));
        for file in hostlist::names(setting(line, "File")?) {
            files.push((place.unwrap_or(usize::MAX), file.rsplit_once("/nvidia")?.1.parse().ok()?));
        }
    }
    files.sort_unstable();
    (!files.is_empty()).then(|| files.into_iter().map(|(_, minor)| minor).collect())
}
