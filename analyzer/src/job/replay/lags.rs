//! How much later than in the recording each operation lets others start, kept only while one may ask.

use super::graph::{Graph, OPS_IN_A_PAGE};
use stepscope_traces::Ns;

pub(super) struct Lags<'g> {
    graph: &'g Graph,
    /// Empty until one of its operations has run, and again once none is needed.
    pages: Vec<Vec<Ns>>,
    held: Vec<usize>,
}

impl<'g> Lags<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        Self { graph, pages: vec![Vec::new(); graph.needed_until.len()], held: Vec::new() }
    }

    /// Zero for one that has yet to run.
    #[inline]
    pub fn of(&self, op: usize) -> Ns {
        self.pages[op / OPS_IN_A_PAGE].get(op % OPS_IN_A_PAGE).copied().unwrap_or(0)
    }

    /// `launched` operations came before this one.
    #[inline]
    pub fn set(&mut self, op: usize, lag: Ns, launched: usize) {
        if self.pages[op / OPS_IN_A_PAGE].is_empty() {
            self.open(op / OPS_IN_A_PAGE, launched);
        }
        self.pages[op / OPS_IN_A_PAGE][op % OPS_IN_A_PAGE] = lag;
    }

    #[cold]
    fn open(&mut self, page: usize, launched: usize) {
        for done in self.held.extract_if(.., |&mut held| self.graph.needed_until[held] < launched) {
            self.pages[done] = Vec::new();
        }
        self.pages[page] = vec![0; OPS_IN_A_PAGE];
        self.held.push(page);
    }
}
