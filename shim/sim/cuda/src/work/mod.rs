//! The operations that streams and graphs hold.

mod behaviour;
mod fill;
mod kernel;
mod region;
mod transfer;

pub use behaviour::{Behaviour, Described};
pub use fill::Fill;
pub use kernel::{Function, Kernel, Shape};
pub use region::{Extent, Place, Region};
pub use transfer::Transfer;

use std::sync::Arc;

use stepscope_sim_core::tool::Work;

use crate::error::{Result, given};
use crate::handle::{Handle, new_handle};

pub const SHORTEST_NS: u64 = 1_000;

#[derive(Clone)]
pub enum Op {
    Kernel(Kernel),
    Copy(Transfer),
    Memset(Fill),
    Host(Arc<dyn Fn() + Send + Sync>),
    /// This and the rest occur only in graphs, and are no work in themselves.
    Empty,
    Allocate,
    Free,
    /// A child graph, whose nodes the replay runs.
    Graph(Handle, Arc<Graph>),
}

impl Op {
    /// What the device does for it, and for how long.
    pub fn work(&self) -> Option<(Work, u64)> {
        Some(match self {
            Self::Kernel(kernel) => {
                let Shape { grid, block, shared_bytes } = kernel.shape;
                (
                    Work::Kernel { name: kernel.function.name.as_ptr(), grid, block, shared_bytes },
                    kernel.duration_ns,
                )
            }
            Self::Copy(copy) => {
                let (from, to, asynchronous) = (copy.from.end, copy.to.end, copy.asynchronous);
                (Work::Copy { from, to, bytes: copy.bytes(), asynchronous }, copy.duration_ns())
            }
            Self::Memset(fill) => {
                let &Fill { value, asynchronous, .. } = fill;
                let memory = fill.to.end.memory;
                (Work::Memset { memory, value, bytes: fill.bytes(), asynchronous }, fill.duration_ns())
            }
            _ => return None,
        })
    }

    pub fn behaviour(&self) -> Option<&Arc<Behaviour>> {
        if let Self::Kernel(kernel) = self { kernel.behaviour.as_ref() } else { None }
    }

    pub fn blocks(&self) -> bool {
        match self {
            Self::Copy(copy) => copy.blocks(),
            Self::Memset(fill) => !fill.asynchronous && fill.to.end.memory.on_host(),
            _ => false,
        }
    }
}

#[derive(Clone)]
pub struct Node {
    pub handle: Handle,
    pub op: Op,
    /// Indices of earlier nodes.
    pub dependencies: Vec<usize>,
}

/// Its nodes are in the order they were added, which is that of their handles.
#[derive(Default, Clone)]
pub struct Graph(pub Vec<Node>);

impl Graph {
    pub fn index(&self, node: Handle) -> Option<usize> {
        self.0.binary_search_by_key(&node, |node| node.handle).ok()
    }

    pub fn add(&mut self, op: Op, dependencies: &[Handle]) -> Result<Handle> {
        let dependencies = given(dependencies.iter().map(|&node| self.index(node)).collect())?;
        let handle = new_handle();
        self.0.push(Node { handle, op, dependencies });
        Ok(handle)
    }

    /// Whether each of `nodes` is one of `tails` or comes before one.
    pub fn all_lead_to(&self, nodes: &[Handle], tails: &[Handle]) -> bool {
        let mut leads: Vec<_> = self.0.iter().map(|node| tails.contains(&node.handle)).collect();
        for (index, node) in self.0.iter().enumerate().rev() {
            for &dependency in &node.dependencies {
                leads[dependency] |= leads[index];
            }
        }
        nodes.iter().all(|&node| self.index(node).is_some_and(|index| leads[index]))
    }
}
