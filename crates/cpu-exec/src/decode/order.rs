//! The order of blocks in which "run the lanes that are furthest behind" reconverges a warp.
//!
//! It is a weak topological order (Bourdoncle 1993): a block follows all its predecessors but for back edges, and each
//! loop is contiguous, so lanes that leave a loop wait for those still in it. Among such orders it keeps close to the
//! text's. A loop gets one back edge, at its end, so that lanes also finish each iteration together.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Loops nest no deeper in any real program, and each level costs a pass over its blocks.
const MAX_DEPTH: usize = 256;

const NONE: usize = usize::MAX;

enum Task {
    Place(usize),
    /// Order these blocks, ignoring edges to the header of the loop that they make.
    Region(Vec<usize>, Option<usize>),
    /// Give the loop that began at this index of the order its one back edge.
    Close(usize),
}

/// The reachable blocks in order, each with whether it is in a loop. Adds blocks that only jump back to a header.
pub fn order(successors: &mut Vec<Vec<usize>>) -> Result<Vec<(usize, bool)>, String> {
    let (mut order, mut depth) = (Vec::<(usize, bool)>::new(), 0);
    let mut local = vec![NONE; successors.len()];
    let mut tasks = vec![Task::Region(reachable(successors), None)];
    while let Some(task) = tasks.pop() {
        match task {
            Task::Place(block) => order.push((block, depth > 0)),
            Task::Region(blocks, header) => {
                if header.is_some() {
                    depth += 1;
                    tasks.push(Task::Close(order.len()));
                }
                if depth > MAX_DEPTH {
                    return Err(format!("loops nest more than {MAX_DEPTH} deep"));
                }
                blocks.iter().enumerate().for_each(|(index, &block)| local[block] = index);
                let inside = |&to: &usize| local.get(to).copied().filter(|&index| index != NONE && Some(to) != header);
                let edges: Vec<Vec<_>> =
                    blocks.iter().map(|&from| successors[from].iter().filter_map(inside).collect()).collect();
                blocks.iter().for_each(|&block| local[block] = NONE);
                tasks.extend(sorted_components(&edges).into_iter().rev().map(|(members, entry)| match members[..] {
                    [only] if !edges[only].contains(&only) => Task::Place(blocks[only]),
                    _ => Task::Region(members.iter().map(|&index| blocks[index]).collect(), Some(blocks[entry])),
                }));
            }
            Task::Close(start) => {
                let (header, last) = (order[start].0, order.len() - 1);
                if order[start..last].iter().any(|&(block, _)| successors[block].contains(&header)) {
                    let latch = successors.len();
                    for &(block, _) in &order[start..] {
                        successors[block].iter_mut().filter(|to| **to == header).for_each(|to| *to = latch);
                    }
                    successors.push(vec![header]);
                    order.push((latch, true));
                }
                depth -= 1;
            }
        }
    }
    Ok(order)
}

fn reachable(successors: &[Vec<usize>]) -> Vec<usize> {
    let (mut seen, mut stack) = (vec![false; successors.len()], vec![0]);
    while let Some(block) = stack.pop() {
        if !std::mem::replace(&mut seen[block], true) {
            stack.extend(&successors[block]);
        }
    }
    (0..seen.len()).filter(|&block| seen[block]).collect()
}

/// The strongly connected components in topological order, each with its sorted members and its first entry.
fn sorted_components(edges: &[Vec<usize>]) -> Vec<(Vec<usize>, usize)> {
    let (component, count) = components(edges);
    let (mut members, mut waiting, mut entry) = (vec![Vec::new(); count], vec![0; count], vec![NONE; count]);
    for (from, targets) in edges.iter().enumerate() {
        members[component[from]].push(from);
        for &to in targets.iter().filter(|&&to| component[to] != component[from]) {
            waiting[component[to]] += 1;
            entry[component[to]] = entry[component[to]].min(to);
        }
    }
    let mut ready: BinaryHeap<_> =
        (0..count).filter(|&id| waiting[id] == 0).map(|id| Reverse(members[id][0])).collect();
    let mut sorted = Vec::with_capacity(count);
    while let Some(Reverse(first)) = ready.pop() {
        let id = component[first];
        let own = std::mem::take(&mut members[id]);
        for next in own.iter().flat_map(|&from| &edges[from]).map(|&to| component[to]).filter(|&next| next != id) {
            waiting[next] -= 1;
            if waiting[next] == 0 {
                ready.push(Reverse(members[next][0]));
            }
        }
        sorted.push((own, if entry[id] == NONE { first } else { entry[id] }));
    }
    sorted
}

/// Each node's strongly connected component, and their number, by Tarjan's algorithm without recursion.
fn components(edges: &[Vec<usize>]) -> (Vec<usize>, usize) {
    let (mut number, mut lowest, mut component) =
        (vec![NONE; edges.len()], vec![0; edges.len()], vec![NONE; edges.len()]);
    let (mut visited, mut count, mut open) = (0, 0, Vec::new());
    for root in 0..edges.len() {
        let mut path = Vec::from_iter((number[root] == NONE).then_some((root, 0)));
        while let Some((node, edge)) = path.pop() {
            if edge == 0 {
                (number[node], lowest[node]) = (visited, visited);
                visited += 1;
                open.push(node);
            }
            if let Some(&next) = edges[node].get(edge) {
                path.push((node, edge + 1));
                if number[next] == NONE {
                    path.push((next, 0));
                } else if component[next] == NONE {
                    lowest[node] = lowest[node].min(number[next]);
                }
                continue;
            }
            if lowest[node] == number[node] {
                while component[node] == NONE
                    && let Some(member) = open.pop()
                {
                    component[member] = count;
                }
                count += 1;
            } else if let Some(&(parent, _)) = path.last() {
                lowest[parent] = lowest[parent].min(lowest[node]);
            }
        }
    }
    (component, count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocks(successors: &[&[usize]]) -> Vec<usize> {
        let mut successors = successors.iter().map(|list| list.to_vec()).collect();
        order(&mut successors).unwrap().into_iter().map(|(block, _)| block).collect()
    }

    #[test]
    fn a_cold_block_moves_before_its_join() {
        assert_eq!(blocks(&[&[3, 1], &[2], &[], &[2]]), [0, 1, 3, 2]);
    }

    #[test]
    fn a_loop_is_contiguous_and_has_one_back_edge() {
        // Block 2 leaves the loop, and both 3 and 4 go back to 1.
        assert_eq!(blocks(&[&[1], &[2, 3], &[], &[1, 4], &[1]]), [0, 1, 3, 4, 5, 2]);
    }

    #[test]
    fn a_loop_with_two_entries_is_ordered() {
        assert_eq!(blocks(&[&[1, 2], &[2], &[1, 3], &[], &[0]]), [0, 1, 2, 3]);
    }
}
