//! Stacks merged into the frames that a flame graph draws.

use super::FlameGraph;
use crate::catalog::owners::{Label, Owner};
use rustc_hash::FxHashMap;
use std::borrow::Cow;
use std::collections::BTreeMap;

#[derive(Debug, Clone)]
pub(crate) struct Block {
    pub name: String,
    pub owner: Owner,
    /// Zero for an owner.
    pub depth: usize,
    pub left: f64,
    pub width: f64,
    /// The frame's time, with all that it calls, in each of the graphs.
    pub times: [f64; 2],
}

/// The widest frames, each before those that it calls.
#[derive(Debug, Default)]
pub(crate) struct Tree {
    pub blocks: Vec<Block>,
    pub width: f64,
    pub is_pruned: bool,
}

#[derive(Default)]
struct Node<'a> {
    name: &'a str,
    width: f64,
    times: [f64; 2],
    children: Vec<usize>,
}

impl FlameGraph {
    /// What turns a width into the time of a mean step, or of a mean rank if there are no steps.
    pub(crate) fn per_step(&self) -> f64 {
        1.0 / (if self.steps > 0 { self.steps } else { self.ranks.max(1) }) as f64
    }
}

impl Tree {
    const MOST_BLOCKS: usize = 20_000;

    /// Lays one or two graphs, each multiplied by its factor, over each other. A stack is as wide as in the
    /// graph in which it is wider, so that one that vanished still shows.
    pub fn new(graphs: &[(&FlameGraph, f64)]) -> Self {
        let mut stacks = BTreeMap::<(Owner, Cow<str>), [f64; 2]>::new();
        for (side, (graph, factor)) in graphs.iter().enumerate() {
            for ((owner, frames), &time) in &graph.stacks {
                let frames = if graphs.len() > 1 { without_lines(frames).into() } else { frames.into() };
                stacks.entry((*owner, frames)).or_default()[side] += time as f64 * factor;
            }
        }
        let nodes = merge(&stacks);
        let mut widths: Vec<f64> = nodes.iter().map(|node| node.width).collect();
        widths.sort_unstable_by(|a, b| b.total_cmp(a));
        let too_narrow = widths.get(Self::MOST_BLOCKS).copied();
        let mut tree = Self { is_pruned: too_narrow.is_some(), ..Self::default() };
        for &owner in Owner::ALL {
            tree.lay_out(&nodes, owner, too_narrow.unwrap_or(0.0));
            tree.width += nodes[owner.index()].width;
        }
        tree
    }

    fn lay_out(&mut self, nodes: &[Node], owner: Owner, too_narrow: f64) {
        let mut pending = vec![(owner.index(), 0, self.width)];
        while let Some((index, depth, left)) = pending.pop() {
            let Node { name, width, times, ref children } = nodes[index];
            if width <= too_narrow {
                continue;
            }
            self.blocks.push(Block { name: name.into(), owner, depth, left, width, times });
            let mut children = children.clone();
            children.sort_by(|&a, &b| nodes[b].width.total_cmp(&nodes[a].width));
            let first = pending.len();
            children.into_iter().fold(left, |left, child| {
                pending.push((child, depth + 1, left));
                left + nodes[child].width
            });
            pending[first..].reverse();
        }
    }
}

/// An edit between two runs moves every line below it, and the same code must still be the same frame.
fn without_lines(frames: &str) -> String {
    let strip = |frame: &str| match frame.strip_suffix(')').and_then(|rest| rest.rsplit_once(':')) {
        Some((place, line)) if line.parse::<u32>().is_ok() => format!("{place})"),
        _ => frame.into(),
    };
    frames.split(';').map(strip).collect::<Vec<_>>().join(";")
}

/// The first nodes are the owners.
fn merge<'s>(stacks: &'s BTreeMap<(Owner, Cow<str>), [f64; 2]>) -> Vec<Node<'s>> {
    let mut nodes: Vec<Node> =
        Owner::ALL.iter().map(|owner| Node { name: owner.key(), ..Node::default() }).collect();
    let mut known = FxHashMap::default();
    for ((owner, frames), &[before, after]) in stacks {
        let mut path = vec![owner.index()];
        for name in frames.split(';').filter(|name| !name.is_empty()) {
            let parent = path[path.len() - 1];
            path.push(*known.entry((parent, name)).or_insert_with(|| {
                let index = nodes.len();
                nodes.push(Node { name, ..Node::default() });
                nodes[parent].children.push(index);
                index
            }));
        }
        for index in path {
            let node = &mut nodes[index];
            node.width += before.max(after);
            node.times = [node.times[0] + before, node.times[1] + after];
        }
    }
    nodes
}
