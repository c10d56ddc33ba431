//! Finds the mount that holds a file.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::journal::Task;

const KEPT_FOR: Duration = Duration::from_secs(5);

pub struct Mount {
    pub point: Arc<str>,
    pub is_in_memory: bool,
}

/// Each process's table, since it may have a mount namespace of its own.
#[derive(Default)]
pub struct Mounts {
    tables: FxHashMap<u32, Vec<Mount>>,
    cleared: Option<Instant>,
}

impl Mounts {
    /// `file` has no links in it, so its mount is the longest that it lies under.
    pub fn holding(&mut self, task: Task, file: &str) -> Option<&Mount> {
        if self.cleared.is_none_or(|cleared| cleared.elapsed() > KEPT_FOR) {
            *self = Self { cleared: Some(Instant::now()), ..Self::default() };
        }
        let table = self.tables.entry(task.pid).or_insert_with(|| {
            let text = fs::read(super::path(task, "mounts")).unwrap_or_default();
            String::from_utf8_lossy(&text).lines().filter_map(parse).collect()
        });
        table
            .iter()
            .filter(|mount| Path::new(file).starts_with(&*mount.point))
            .max_by_key(|mount| mount.point.len())
    }
}

fn parse(line: &str) -> Option<Mount> {
    let mut fields = line.split(' ').skip(1);
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    let point =
        escapes.iter().fold(fields.next()?.to_owned(), |point, (escape, plain)| point.replace(escape, plain));
    let is_in_memory = matches!(fields.next()?, "tmpfs" | "devtmpfs" | "devpts" | "proc" | "sysfs");
    Some(Mount { point: point.into(), is_in_memory })
}
