//! Static single assignment as a side table: which definition each read of a register sees.

use std::ops::Range;

use capsan_ptx::{Function, Parameter, Reg};

use super::{At, Block, Graph, instruction};

/// One definition of one register. Values are numbered so that each comes after those that dominate it, phis aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Value(pub u32);

impl Value {
    pub const UNDEFINED: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Where a value comes from.
#[derive(Clone, Debug)]
pub(crate) enum Definition {
    /// A register that nothing has written.
    Undefined,
    /// A `.reg` parameter.
    Parameter(Reg),
    /// A destination. If the instruction is guarded, the register may keep the value `kept`.
    Instruction { at: At, reg: Reg, kept: Option<Value> },
    /// A join, with the value that each predecessor brings.
    Phi { block: Block, reg: Reg, inputs: Vec<(Block, Value)> },
}

impl Definition {
    pub fn register(&self) -> Option<Reg> {
        match *self {
            Self::Undefined => None,
            Self::Parameter(reg) | Self::Instruction { reg, .. } | Self::Phi { reg, .. } => Some(reg),
        }
    }
}

/// The values of one function.
pub(crate) struct Values {
    definitions: Vec<Definition>,
    reads: Vec<(Reg, Value)>,
    read_spans: Vec<Range<u32>>,
    write_spans: Vec<Range<u32>>,
    used: Vec<bool>,
}

impl Values {
    pub fn new(function: &Function<'_>, graph: &Graph) -> Self {
        let statements = function.statements().len();
        let mut values = Self {
            definitions: vec![Definition::Undefined],
            reads: Vec::new(),
            read_spans: vec![0..0; statements],
            write_spans: vec![0..0; statements],
            used: Vec::new(),
        };
        values.rename(function, graph, &place_phis(function, graph));
        values.mark_used(function);
        values
    }

    pub fn len(&self) -> usize {
        self.definitions.len()
    }

    pub fn all(&self) -> impl Iterator<Item = Value> + use<> {
        (0..self.len() as u32).map(Value)
    }

    pub fn definition(&self, value: Value) -> &Definition {
        &self.definitions[value.index()]
    }

    /// Whether any instruction but a move reads the value, directly or through phis and moves.
    pub fn is_used(&self, value: Value) -> bool {
        self.used[value.index()]
    }

    /// The value that a statement sees in a register that it reads.
    pub fn read(&self, at: At, reg: Reg) -> Option<Value> {
        self.pairs(at).iter().find(|(read, _)| *read == reg).map(|&(_, value)| value)
    }

    /// All that a statement reads, its guard included.
    pub fn reads(&self, at: At) -> impl Iterator<Item = Value> {
        self.pairs(at).iter().map(|&(_, value)| value)
    }

    /// The values that a statement defines, in the order of its destinations.
    pub fn writes(&self, at: At) -> impl Iterator<Item = Value> + use<> {
        self.write_spans[at].clone().map(Value)
    }

    /// The values that one is computed from.
    pub fn inputs(&self, value: Value) -> Vec<Value> {
        match self.definition(value) {
            Definition::Undefined | Definition::Parameter(_) => Vec::new(),
            Definition::Instruction { at, kept, .. } => self.reads(*at).chain(*kept).collect(),
            Definition::Phi { inputs, .. } => inputs.iter().map(|&(_, input)| input).collect(),
        }
    }

    fn pairs(&self, at: At) -> &[(Reg, Value)] {
        let span = &self.read_spans[at];
        &self.reads[span.start as usize..span.end as usize]
    }

    fn define(&mut self, definition: Definition) -> Value {
        self.definitions.push(definition);
        Value(self.len() as u32 - 1)
    }

    fn rename(&mut self, function: &Function<'_>, graph: &Graph, phi_registers: &[Vec<Reg>]) {
        let mut current = vec![Value::UNDEFINED; function.register_count() as usize];
        for parameter in &function.parameters {
            if let Parameter::Reg(reg) = *parameter {
                current[reg.0 as usize] = self.define(Definition::Parameter(reg));
            }
        }
        let (mut undo, mut marks) = (Vec::<(Reg, Value)>::new(), Vec::new());
        let (mut first_phi, mut arrivals) = (vec![0; graph.len()], Vec::new());
        graph.dominators.walk(|block, entering| {
            if !entering {
                let mark = marks.pop().unwrap_or(0);
                undo.drain(mark..).rev().for_each(|(reg, value)| current[reg.0 as usize] = value);
                return;
            }
            marks.push(undo.len());
            first_phi[block.index()] = self.len();
            for &reg in &phi_registers[block.index()] {
                let phi = self.define(Definition::Phi { block, reg, inputs: Vec::new() });
                undo.push((reg, std::mem::replace(&mut current[reg.0 as usize], phi)));
            }
            for at in graph.statements(block) {
                let Some(instruction) = instruction(function, at) else { continue };
                let (first_read, first_write) = (self.reads.len() as u32, self.len() as u32);
                instruction.reads(|reg| self.reads.push((reg, current[reg.0 as usize])));
                if instruction.opcode == "ret" {
                    let results = function.results.iter().filter_map(|result| match *result {
                        Parameter::Reg(reg) => Some((reg, current[reg.0 as usize])),
                        Parameter::Var(_) => None,
                    });
                    self.reads.extend(results);
                }
                instruction.writes(|reg| {
                    let before = current[reg.0 as usize];
                    let kept = instruction.guard.map(|_| before);
                    current[reg.0 as usize] = self.define(Definition::Instruction { at, reg, kept });
                    undo.push((reg, before));
                });
                self.read_spans[at] = first_read..self.reads.len() as u32;
                self.write_spans[at] = first_write..self.len() as u32;
            }
            for &next in &graph.successors[block.index()] {
                let registers = phi_registers[next.index()].iter().enumerate();
                arrivals.extend(registers.map(|(nth, reg)| (next, nth, block, current[reg.0 as usize])));
            }
        });
        for (join, nth, from, value) in arrivals {
            if let Definition::Phi { inputs, .. } = &mut self.definitions[first_phi[join.index()] + nth] {
                inputs.push((from, value));
            }
        }
    }

    fn mark_used(&mut self, function: &Function<'_>) {
        self.used = vec![false; self.len()];
        let is_move = |at: At| instruction(function, at).is_some_and(|instruction| instruction.opcode == "mov");
        let users = (0..self.read_spans.len()).filter(|&at| !is_move(at));
        let mut pending: Vec<Value> = users.flat_map(|at| self.reads(at)).collect();
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut self.used[value.index()], true) {
                pending.extend(self.inputs(value));
            }
        }
    }
}

/// The registers that need a phi at each block. Most are written once, above all their reads, and need none.
fn place_phis(function: &Function<'_>, graph: &Graph) -> Vec<Vec<Reg>> {
    let count = function.register_count() as usize;
    let mut homes: Vec<smallvec::SmallVec<[Block; 2]>> = vec![Default::default(); count];
    let (mut escapes, mut undominated) = (vec![false; count], vec![false; count]);
    for parameter in function.parameters.iter().chain(&function.results) {
        if let Parameter::Reg(reg) = *parameter {
            homes[reg.0 as usize].push(Block::ENTRY);
            escapes[reg.0 as usize] = true;
        }
    }
    for &block in &graph.order {
        for instruction in graph.statements(block).filter_map(|at| instruction(function, at)) {
            let mut read = |reg: Reg| {
                let (index, last) = (reg.0 as usize, homes[reg.0 as usize].last().copied());
                escapes[index] |= last != Some(block);
                undominated[index] |= last.is_none_or(|home| !graph.dominators.dominates(home, block));
            };
            instruction.reads(&mut read);
            if instruction.guard.is_some() {
                instruction.writes(&mut read);
            }
            instruction.writes(|reg| {
                let homes = &mut homes[reg.0 as usize];
                homes.extend((homes.last() != Some(&block)).then_some(block));
            });
        }
    }

    let frontiers = graph.dominators.frontiers(&graph.predecessors);
    let mut phis: Vec<Vec<Reg>> = vec![Vec::new(); graph.len()];
    for (index, homes) in homes.iter().enumerate() {
        if !escapes[index] || (homes.len() == 1 && !undominated[index]) {
            continue;
        }
        let (reg, mut pending) = (Reg(index as u32), homes.to_vec());
        while let Some(block) = pending.pop() {
            for &join in &frontiers[block.index()] {
                if join != graph.exit() && phis[join.index()].last() != Some(&reg) {
                    phis[join.index()].push(reg);
                    pending.push(join);
                }
            }
        }
    }
    phis
}
