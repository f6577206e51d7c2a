//! Dominators of any graph, by the iteration of Cooper, Harvey and Kennedy.

use super::Block;

const UNREACHED: u32 = u32::MAX;

/// The dominator tree of the blocks that a start reaches.
pub(crate) struct Dominators {
    /// The reached blocks in reverse post-order.
    pub order: Vec<Block>,
    rank: Vec<u32>,
    parent: Vec<Block>,
    children: Vec<Vec<Block>>,
    /// When a walk of the tree enters and leaves each block.
    span: Vec<(u32, u32)>,
}

impl Dominators {
    pub fn new(start: Block, successors: &[Vec<Block>], predecessors: &[Vec<Block>]) -> Self {
        let count = successors.len();
        let mut order = Vec::new();
        walk(start, successors, |block, entering| order.extend((!entering).then_some(block)));
        order.reverse();
        let mut rank = vec![UNREACHED; count];
        (0..).zip(&order).for_each(|(position, block)| rank[block.index()] = position);

        let mut parent = vec![None; count];
        parent[start.index()] = Some(start);
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &block in &order[1..] {
                let done = predecessors[block.index()].iter().copied().filter(|one| parent[one.index()].is_some());
                let common = done.reduce(|mut left, mut right| {
                    while left != right {
                        let deeper = if rank[left.index()] > rank[right.index()] { &mut left } else { &mut right };
                        *deeper = parent[deeper.index()].unwrap_or(start);
                    }
                    left
                });
                changed |= std::mem::replace(&mut parent[block.index()], common) != common;
            }
        }

        let parent: Vec<Block> = parent.into_iter().map(|one| one.unwrap_or(start)).collect();
        let mut children = vec![Vec::new(); count];
        order[1..].iter().for_each(|&block| children[parent[block.index()].index()].push(block));
        let (mut span, mut clock) = (vec![(UNREACHED, 0); count], 0);
        walk(start, &children, |block, entering| {
            let (entered, left) = &mut span[block.index()];
            *(if entering { entered } else { left }) = clock;
            clock += 1;
        });
        Self { order, rank, parent, children, span }
    }

    pub fn reaches(&self, block: Block) -> bool {
        self.rank[block.index()] != UNREACHED
    }

    /// The block's place in [`Dominators::order`].
    pub fn rank(&self, block: Block) -> u32 {
        self.rank[block.index()]
    }

    /// Whether an edge goes back in reverse post-order. Every cycle has such an edge.
    pub fn retreats(&self, from: Block, to: Block) -> bool {
        self.rank[to.index()] <= self.rank[from.index()]
    }

    /// The immediate dominator. The start and unreached blocks have none.
    pub fn parent(&self, block: Block) -> Option<Block> {
        (self.reaches(block) && block != self.order[0]).then(|| self.parent[block.index()])
    }

    /// Whether every path to `below` passes `above`. A block dominates itself.
    pub fn dominates(&self, above: Block, below: Block) -> bool {
        let (outer, inner) = (self.span[above.index()], self.span[below.index()]);
        self.reaches(below) && outer.0 <= inner.0 && inner.1 <= outer.1
    }

    /// Visits each block of the tree on the way down (`true`) and on the way up.
    pub fn walk(&self, visit: impl FnMut(Block, bool)) {
        walk(self.order[0], &self.children, visit);
    }

    /// For each block, the joins where its dominance ends.
    pub fn frontiers(&self, predecessors: &[Vec<Block>]) -> Vec<Vec<Block>> {
        let mut frontiers = vec![Vec::new(); predecessors.len()];
        for &join in self.order.iter().filter(|block| predecessors[block.index()].len() > 1) {
            for &from in predecessors[join.index()].iter().filter(|&&from| self.reaches(from)) {
                let mut runner = Some(from);
                while let Some(block) = runner.filter(|&block| Some(block) != self.parent(join)) {
                    let frontier: &mut Vec<Block> = &mut frontiers[block.index()];
                    if frontier.last() == Some(&join) {
                        break;
                    }
                    frontier.push(join);
                    runner = self.parent(block);
                }
            }
        }
        frontiers
    }
}

/// Depth first, with no recursion, since a function may have a hundred thousand blocks in a row.
fn walk(start: Block, edges: &[Vec<Block>], mut visit: impl FnMut(Block, bool)) {
    let mut seen = vec![false; edges.len()];
    seen[start.index()] = true;
    visit(start, true);
    let mut path = vec![(start, edges[start.index()].iter())];
    while let Some((block, rest)) = path.last_mut() {
        if let Some(&next) = rest.find(|next| !seen[next.index()]) {
            seen[next.index()] = true;
            visit(next, true);
            path.push((next, edges[next.index()].iter()));
        } else {
            visit(*block, false);
            path.pop();
        }
    }
}
