//! Packs virtual registers into few planes, so that a warp's registers stay in cache.
//!
//! Each register gets the smallest interval of operations that covers everywhere it is live, and registers whose
//! intervals are disjoint share planes. That is sound for a divergent warp too, because each lane follows a path of the
//! control-flow graph and operations write only their own lanes.

use super::builder::{Draft, Register};
use super::flow::Graph;
use crate::code::Class;

/// A guard must fit in 16 bits.
const MAX_FLAGS: u32 = 32_000;

/// 128 MiB for a warp. A slot's byte offset must fit in 32 bits.
const MAX_PLANES: u32 = 1 << 20;

/// Where each register went.
pub struct Allocation {
    /// The first plane, or the flag, of each virtual register.
    pub first: Vec<u32>,
    /// How many planes are used.
    pub planes: u32,
    /// How many flags are used.
    pub flags: u32,
}

/// The first and last operations at which a register matters.
#[derive(Clone, Copy)]
struct Interval(usize, usize);

impl Interval {
    const EMPTY: Self = Self(usize::MAX, 0);

    fn cover(&mut self, index: usize) {
        *self = Self(self.0.min(index), self.1.max(index));
    }
}

/// `starts` gives the index of each block's first operation.
pub fn allocate(
    drafts: &[Draft],
    registers: &[Register],
    graph: &Graph,
    starts: &[usize],
) -> Result<Allocation, String> {
    let intervals = intervals(drafts, registers, graph, starts);
    let mut by_start: Vec<usize> = (0..registers.len()).filter(|&id| intervals[id].0 <= intervals[id].1).collect();
    let mut by_end = by_start.clone();
    by_start.sort_unstable_by_key(|&id| intervals[id].0);
    by_end.sort_unstable_by_key(|&id| intervals[id].1);
    let mut allocation = Allocation { first: vec![0; registers.len()], planes: 0, flags: 0 };
    let (mut free, mut ending) = (<[Vec<u32>; 4]>::default(), by_end.into_iter().peekable());
    for id in by_start {
        while let Some(ended) = ending.next_if(|&other| intervals[other].1 < intervals[id].0) {
            free[registers[ended].class as usize].push(allocation.first[ended]);
        }
        let class = registers[id].class;
        allocation.first[id] = free[class as usize].pop().unwrap_or_else(|| {
            let used = if class == Class::Flag { &mut allocation.flags } else { &mut allocation.planes };
            std::mem::replace(used, *used + class.planes().max(1))
        });
    }
    if allocation.flags > MAX_FLAGS || allocation.planes > MAX_PLANES {
        return Err("too many registers are live at once".into());
    }
    Ok(allocation)
}

fn intervals(drafts: &[Draft], registers: &[Register], graph: &Graph, starts: &[usize]) -> Vec<Interval> {
    let (mut ends, mut predecessors) = (vec![0; starts.len()], vec![Vec::new(); starts.len()]);
    let mut intervals = vec![Interval::EMPTY; registers.len()];
    // Pairs of register and block: those that overwrite it, and those that read it before they do.
    let (mut killed, mut exposed) = (Vec::new(), Vec::new());
    let (mut last_killed, mut last_exposed) = (vec![usize::MAX; registers.len()], vec![usize::MAX; registers.len()]);
    for (position, &(block, _)) in graph.order.iter().enumerate() {
        ends[block] = graph.order.get(position + 1).map_or(drafts.len(), |next| starts[next.0]);
        graph.successors[block].iter().for_each(|&successor| predecessors[successor].push(block));
        for (index, draft) in drafts.iter().enumerate().take(ends[block]).skip(starts[block]) {
            for id in draft.registers_read() {
                intervals[id].cover(index);
                if last_killed[id] != block && std::mem::replace(&mut last_exposed[id], block) != block {
                    exposed.push((id, block));
                }
            }
            for id in draft.operands.iter().filter(|x| x.writes).filter_map(|x| x.place.register()) {
                intervals[id].cover(index);
                let kills = draft.guard.is_none() || registers[id].is_temporary;
                if kills && std::mem::replace(&mut last_killed[id], block) != block {
                    killed.push((id, block));
                }
            }
        }
    }
    killed.sort_unstable();
    exposed.sort_unstable();
    // Walk back from each exposed read until a block overwrites the register.
    let (mut live_into, mut stack) = (vec![usize::MAX; starts.len()], Vec::new());
    for (id, block) in exposed {
        stack.push(block);
        while let Some(block) = stack.pop() {
            if std::mem::replace(&mut live_into[block], id) == id {
                continue;
            }
            intervals[id].cover(starts[block]);
            for &predecessor in &predecessors[block] {
                intervals[id].cover(ends[predecessor].saturating_sub(1));
                if live_into[predecessor] != id && killed.binary_search(&(id, predecessor)).is_err() {
                    stack.push(predecessor);
                }
            }
        }
    }
    intervals
}
