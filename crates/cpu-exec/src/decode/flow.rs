//! Basic blocks, and the branches between them.

use std::ops::Range;

use capsan_ptx::{Function, Instruction, Label, Operand, Statement, Type};

use super::builder::{Builder, Site, reads};
use super::order::order;
use crate::FaultKind;
use crate::code::lanes;
use crate::routines::control;
use crate::run::{Stop, Wait};

/// The blocks of a function. The first is empty, and holds the prologue.
pub struct Graph<'a> {
    /// The blocks in the text. Any later ones were added by ordering, and only jump.
    blocks: Vec<Block<'a>>,
    /// For each block: the targets of its branch, then the block that it falls into.
    pub successors: Vec<Vec<usize>>,
    /// The reachable blocks as they are laid out, each with whether it is in a loop.
    pub order: Vec<(usize, bool)>,
}

struct Block<'a> {
    statements: Range<usize>,
    branch: Option<&'a Instruction<'a>>,
    falls_through: bool,
}

impl<'a> Graph<'a> {
    pub fn of(function: &'a Function<'a>) -> Result<Self, String> {
        let statements = function.statements();
        let mut blocks = vec![Block { statements: 0..0, branch: None, falls_through: true }];
        let (mut labelled, mut tables) = (vec![None; function.labels.len()], vec![None; function.labels.len()]);
        let (mut start, mut is_empty) = (0, true);
        for (index, statement) in statements.iter().enumerate() {
            match statement {
                Statement::Label(label) => {
                    if !is_empty {
                        blocks.push(Block { statements: start..index, branch: None, falls_through: true });
                        (start, is_empty) = (index, true);
                    }
                    labelled[label.0 as usize] = Some(blocks.len());
                }
                Statement::BranchTargets(label, targets) => tables[label.0 as usize] = Some(&targets[..]),
                Statement::Instruction(instruction) => {
                    let (is_branch, falls_through) =
                        (matches!(instruction.opcode, "bra" | "brx"), instruction.guard.is_some());
                    is_empty = is_branch || (!falls_through && matches!(instruction.opcode, "ret" | "exit" | "trap"));
                    if is_empty {
                        let statements = start..index + usize::from(!is_branch);
                        blocks.push(Block { statements, branch: is_branch.then_some(instruction), falls_through });
                        start = index + 1;
                    }
                }
                _ => {}
            }
        }
        blocks.push(Block { statements: start..statements.len(), branch: None, falls_through: false });
        let mut successors = Vec::with_capacity(blocks.len());
        for (index, block) in blocks.iter().enumerate() {
            let targets = |branch: &Instruction| -> Option<Vec<usize>> {
                let labels: &[Label] = match &branch.operands[..] {
                    [Operand::Label(label)] if branch.opcode == "bra" => std::slice::from_ref(label),
                    [_, Operand::Label(table)] if branch.opcode == "brx" => tables[table.0 as usize]?,
                    _ => return None,
                };
                labels.iter().map(|label| labelled[label.0 as usize]).collect()
            };
            let no_target = |branch: &Instruction| format!("the branch on line {} has no target", branch.line);
            let mut next =
                block.branch.map_or(Ok(Vec::new()), |branch| targets(branch).ok_or_else(|| no_target(branch)))?;
            next.extend(block.falls_through.then_some(index + 1));
            successors.push(next);
        }
        let order = order(&mut successors)?;
        Ok(Self { blocks, successors, order })
    }
}

impl<'a> Builder<'a> {
    /// Lowers the function, and gives the index of each block's first operation.
    pub fn lower_blocks(&mut self, graph: &Graph<'a>) -> Vec<usize> {
        let mut starts = vec![0; graph.successors.len()];
        for (index, &(id, in_loop)) in graph.order.iter().enumerate() {
            (starts[id], self.block_start) = (self.drafts.len(), self.drafts.len());
            (self.site, self.charged) = (Site { block: id, in_loop }, self.position);
            let (successors, next) = (&graph.successors[id][..], graph.order.get(index + 1).map(|next| next.0));
            let block = graph.blocks.get(id);
            if id == 0 {
                self.prologue();
            }
            for statement in block.map_or(&[][..], |block| &self.function.statements()[block.statements.clone()]) {
                match statement {
                    Statement::Instruction(instruction) => self.lower_with(instruction, Self::lower),
                    Statement::Other(directive) => self.labels.1 = super::steps::Label::of(directive).or(self.labels.1),
                    _ => {}
                }
            }
            match (block.and_then(|block| block.branch), successors) {
                (Some(branch), _) => self.lower_with(branch, |builder| builder.branch(successors, next)),
                (None, &[only]) => self.jump_from_glue(only, next),
                (None, _) if id + 1 == graph.blocks.len() => self.epilogue(),
                (None, _) => {}
            }
        }
        // Every operation has one after it to take its position from, and no lane can run past the end.
        self.begin_glue();
        for _ in 0..2 {
            self.fail(FaultKind::InvalidPc);
        }
        starts
    }

    fn jump_from_glue(&mut self, target: usize, next: Option<usize>) {
        self.begin_glue();
        self.jump(target, next);
    }

    /// Jumps under the current guard, unless the target is the next block anyway.
    fn jump(&mut self, target: usize, next: Option<usize>) {
        if next != Some(target) {
            self.emit(&control::BRANCH, Vec::new()).target = Some(target);
        }
    }

    fn branch(&mut self, successors: &[usize], next: Option<usize>) -> Option<()> {
        self.modifiers.ignore(&["uni", "idx"]);
        let Some((flag, negated)) = self.guard else { return self.take_branch(successors, next) };
        let (&fallen_into, targets) = successors.split_last()?;
        if self.instruction.opcode == "bra" && next != Some(targets[0]) {
            self.jump(targets[0], None);
            self.guard = None;
            self.jump(fallen_into, next);
            return Some(());
        }
        self.guard = Some((flag, !negated));
        self.jump(fallen_into, None);
        self.guard = None;
        self.take_branch(targets, next)
    }

    fn take_branch(&mut self, targets: &[usize], next: Option<usize>) -> Option<()> {
        if self.instruction.opcode == "bra" {
            self.jump(targets[0], next);
            return Some(());
        }
        // Each lane goes to its entry in a table of jumps that follows.
        let (index, len) = (self.input(0, Type::U32)?, targets.len() as u64);
        self.control(vec![reads(index)], move |cx, ip, arguments, mask| {
            cx.leave(ip.wrapping_add(1), mask);
            for lane in lanes(mask) {
                let index = Some(cx.get(arguments[0], lane)).filter(|&index| index < len);
                let index = index.ok_or_else(|| Stop::new(lane, FaultKind::InvalidPc))?;
                cx.park(ip.wrapping_add(1 + index as usize), 1 << lane, Wait::Ready);
            }
            Ok(cx.choose())
        });
        targets.iter().for_each(|&target| self.jump(target, None));
        Some(())
    }
}
