//! Scans an event by comparing it with those before it.
//!
//! A trace has millions of events but only a few shapes of them: the same keys, in the same order, with the
//! same punctuation and white space. The text between two values is called a *joint* here, such as
//! `, "pid": `. Comparing a joint with a known one takes a few instructions, and taking it apart takes
//! over a hundred.
//!
//! The first event of each shape is scanned in full, and its joints are added to a tree, each with the field
//! that the value after it belongs to. A later event is followed down the tree: find the child whose joint
//! comes next in the text, scan one value, and go on from that child. If no child fits, or anything is wrong
//! with a value, the event is scanned in full. So what the tree holds changes the speed and never the result.

use super::fields::{Action, Fields};
use super::json::{Scan, Scanner};
use std::ops::Range;
use wide::u8x16;

/// A longer joint takes several nodes.
const JOINT_BYTES: usize = 32;
/// The tree starts afresh beyond these, so that a file of ever new shapes costs little time and memory.
const MAX_NODES: usize = 4096;
const MAX_CHILDREN: usize = 32;

/// An index into `Shapes::nodes`. The root is nobody's child, so its index also stands for none.
type Link = u16;
const ROOT: Link = 0;

struct Node {
    joint: [u8; JOINT_BYTES],
    /// A bit for each byte of the joint.
    mask: u32,
    length: u8,
    /// What follows the joint.
    action: Action,
    sibling: Link,
    /// The first child. Those that follow `args` that were passed whole have a list of their own, the second.
    children: [Link; 2],
}

impl Node {
    fn new(text: &[u8], action: Action, sibling: Link) -> Self {
        let mut joint = [0; JOINT_BYTES];
        joint[..text.len()].copy_from_slice(text);
        let mask = ((1_u64 << text.len()) - 1) as u32;
        Self { joint, mask, length: text.len() as u8, action, sibling, children: [ROOT; 2] }
    }

    #[inline(always)]
    fn starts(&self, text: &[u8; JOINT_BYTES]) -> bool {
        let half = |bytes: &[u8; JOINT_BYTES], index: usize| u8x16::from(bytes.as_chunks::<16>().0[index]);
        let same = |index| half(text, index).simd_eq(half(&self.joint, index)).to_bitmask();
        (same(0) | same(1) << 16) & self.mask == self.mask
    }
}

pub(super) struct Shapes {
    nodes: Vec<Node>,
}

impl Default for Shapes {
    fn default() -> Self {
        Self { nodes: vec![Node::new(b"", Action::Nothing, ROOT)] }
    }
}

impl Shapes {
    /// Scans the event that `text` starts with into empty `fields`, and returns its length.
    #[inline]
    pub fn scan(&mut self, text: &[u8], fields: &mut Fields) -> Scan<usize> {
        self.follow(text, fields).map_or_else(|| self.scan_in_full(text, fields), Ok)
    }

    /// `None` unless the event has a known shape and is intact.
    #[inline(never)]
    pub fn follow(&self, text: &[u8], fields: &mut Fields) -> Option<usize> {
        // As deep as a value in `args`, so that none passes here that nests too deep.
        let mut scanner = Scanner::at_depth(text, 2);
        let nodes = &self.nodes[..];
        let mut next = nodes.first()?.children[0];
        while next != ROOT {
            let node = nodes.get(usize::from(next))?;
            if !node.starts(scanner.ahead()?) {
                next = node.sibling;
                continue;
            }
            scanner.pass(node.length.into());
            next = node.children[0];
            if let Action::Read(field) = node.action {
                fields.set(field, scanner.value_range().ok()?);
            } else if node.action == Action::End {
                return Some(scanner.position());
            } else if node.action == Action::PassArgs {
                scanner.peek().ok().filter(|&first| first == b'{')?;
                if fields.pass_args(text, &mut scanner).ok()? {
                    next = node.children[1];
                }
            }
        }
        None
    }

    #[cold]
    fn scan_in_full(&mut self, text: &[u8], fields: &mut Fields) -> Scan<usize> {
        *fields = Fields::default();
        let mut actions = Vec::new();
        let length = fields.scan(text, |action, passed| {
            if actions.len() < MAX_NODES {
                actions.push((action, passed));
            }
        })?;
        if self.learn(text, actions).is_none() {
            *self = Self::default();
        }
        Ok(length)
    }

    /// Adds the shape of an event that has been scanned. `None` if the tree is full.
    fn learn(&mut self, text: &[u8], actions: Vec<(Action, Range<usize>)>) -> Option<()> {
        let (mut parent, mut list, mut at) = (ROOT, 0, 0);
        for (action, passed) in actions {
            let mut joint = &text[at..passed.start];
            while joint.len() > JOINT_BYTES {
                (parent, list) = (self.child(parent, list, &joint[..JOINT_BYTES], Action::Nothing)?, 0);
                joint = &joint[JOINT_BYTES..];
            }
            parent = self.child(parent, list, joint, action)?;
            (list, at) = (usize::from(action == Action::PassArgs && !passed.is_empty()), passed.end);
        }
        Some(())
    }

    /// Finds the child or adds it. `None` if the tree is full.
    fn child(&mut self, parent: Link, list: usize, joint: &[u8], action: Action) -> Option<Link> {
        let first = self.nodes[usize::from(parent)].children[list];
        let mut next = first;
        for _ in 0..MAX_CHILDREN {
            if next == ROOT {
                let added = (self.nodes.len() < MAX_NODES).then_some(self.nodes.len() as Link)?;
                self.nodes.push(Node::new(joint, action, first));
                self.nodes[usize::from(parent)].children[list] = added;
                return Some(added);
            }
            let node = &self.nodes[usize::from(next)];
            if node.action == action && node.joint[..node.length.into()] == *joint {
                return Some(next);
            }
            next = node.sibling;
        }
        None
    }
}
