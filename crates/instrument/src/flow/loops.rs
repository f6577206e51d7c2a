//! Which loops each block is in.

use super::{Block, Dominators, Graph};

/// The natural loops of a function, each known by its header.
pub(crate) struct Loops {
    /// For each block, its innermost loop.
    innermost: Vec<Option<Block>>,
    /// For each header, the loop round its own.
    outer: Vec<Option<Block>>,
    after: Dominators,
}

impl Loops {
    /// `None` if some cycle can be entered in two places.
    pub fn new(graph: &Graph) -> Option<Self> {
        let (mut innermost, mut outer) = (vec![None; graph.len()], vec![None; graph.len()]);
        for &header in &graph.order {
            let mut pending: Vec<_> = latches(graph, header).collect();
            if !pending.iter().all(|&latch| graph.dominators.dominates(header, latch)) {
                return None;
            } else if !pending.is_empty() {
                outer[header.index()] = innermost[header.index()].replace(header);
            }
            while let Some(block) = pending.pop() {
                if innermost[block.index()].replace(header) != Some(header) {
                    pending.extend(&graph.predecessors[block.index()]);
                }
            }
        }
        Some(Self { innermost, outer, after: graph.post_dominators(&graph.successors) })
    }

    /// How many loops a block is in.
    pub fn depth(&self, block: Block) -> usize {
        std::iter::successors(self.innermost[block.index()], |header| self.outer[header.index()]).count()
    }

    /// Whether every loop that one block is in holds another.
    pub fn encloses(&self, block: Block, other: Block) -> bool {
        let own = self.innermost[block.index()];
        let mut around = std::iter::successors(self.innermost[other.index()], |header| self.outer[header.index()]);
        own.is_none() || around.any(|header| Some(header) == own)
    }

    /// The nearest dominator from which a thread must get to a block, in the same iteration of the same loop.
    pub fn inevitable_from(&self, graph: &Graph, block: Block) -> Option<Block> {
        let own = self.innermost[block.index()];
        let mut above = std::iter::successors(graph.dominators.parent(block), |&one| graph.dominators.parent(one));
        let is_on_every_lap =
            own.iter().flat_map(|&header| latches(graph, header)).all(|latch| graph.dominators.dominates(block, latch));
        above
            .find(|one| self.innermost[one.index()] == own)
            .filter(|&one| is_on_every_lap && self.after.dominates(block, one))
    }
}

fn latches(graph: &Graph, header: Block) -> impl Iterator<Item = Block> {
    graph.predecessors[header.index()].iter().copied().filter(move |&from| graph.dominators.retreats(from, header))
}
