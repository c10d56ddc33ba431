//! Finds the mount that holds a file.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::process_table::Task;

const KEPT_FOR: Duration = Duration::from_secs(5);

pub struct Mount {
    id: u32,
    pub point: Arc<str>,
    pub is_in_memory: bool,
}

/// Each process's table, since it may have a mount namespace of its own.
#[derive(Default)]
pub struct Mounts {
    tables: FxHashMap<u32, Vec<Mount>>,
    /// Each is looked for once, since some are in no table.
    sought: FxHashSet<u32>,
    cleared: Option<Instant>,
}

impl Mounts {
    /// `file` has no links in it, so its mount is the longest that it lies under.
    pub fn holding(&mut self, task: Task, file: &str, descriptor: u32) -> Option<&Mount> {
        if self.cleared.is_none_or(|cleared| cleared.elapsed() > KEPT_FOR) {
            *self = Self { cleared: Some(Instant::now()), ..Self::default() };
        }
        // The job may have mounted something, or entered a namespace, since its table was read.
        let is_new =
            |id| self.tables.get(&task.pid).is_some_and(|table| table.iter().all(|mount| mount.id != id));
        if let Some(id) = mount_id(task, descriptor).filter(|&id| is_new(id))
            && self.sought.insert(id)
        {
            self.tables.remove(&task.pid);
        }
        let table = self.tables.entry(task.pid).or_insert_with(|| {
            let text = fs::read(super::path(task, "mountinfo")).unwrap_or_default();
            String::from_utf8_lossy(&text).lines().filter_map(parse).collect()
        });
        table
            .iter()
            .filter(|mount| Path::new(file).starts_with(&*mount.point))
            .max_by_key(|mount| mount.point.len())
    }
}

fn mount_id(task: Task, descriptor: u32) -> Option<u32> {
    let text = super::read(task, &format!("fdinfo/{descriptor}"))?;
    text.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim().parse().ok()
}

fn parse(line: &str) -> Option<Mount> {
    let mut fields = line.split(' ');
    let id = fields.next()?.parse().ok()?;
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    let point =
        escapes.iter().fold(fields.nth(3)?.to_owned(), |point, (escape, plain)| point.replace(escape, plain));
    let is_in_memory = matches!(
        fields.skip_while(|&field| field != "-").nth(1)?,
        "tmpfs" | "devtmpfs" | "devpts" | "proc" | "sysfs"
    );
    Some(Mount { id, point: point.into(), is_in_memory })
}
