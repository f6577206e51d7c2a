//! Gives the array members of structs their own bounds, in a `-G` build.
//!
//! There each member's offset is added on its own, before any index. Following the types from variables and parameters
//! shows which additions index a member, and the pointer that each starts from is marked as `capsan::narrow` would.
//!
//! A constant index looks like the offset of a member. It is known for an index only if it follows the addition that
//! chose the array, and an array that starts its record needs no such addition.

use capsan_ptx::{
    Address, Base, DebugType, DebugTypes, EntryKind, Function, Instruction, Item, MAX_NESTING, Operand, Outline,
    Parameter, Reg, Statement, Symbol,
};
use rustc_hash::FxHashMap;

use crate::Error;

/// The name of the register that marks such a pointer starts so, and goes on with `$record$member`.
pub(crate) const MEMBER_MARK: &str = "__capsan_member";

/// What a register holds.
#[derive(Clone, Copy)]
enum Held<'a> {
    /// An address so many bytes into an object of a type.
    Inside(usize, i64),
    /// The address of a stack frame.
    Frame(&'a str),
    /// An index times this.
    Scaled(u64),
}

/// An array that is being indexed.
struct Indexed<'t> {
    element: usize,
    /// What it is, if it is a member but not the last.
    member: Option<Member<'t>>,
}

/// The record's name, the member's own, and its bytes.
type Member<'t> = (&'t str, &'t str, u64);

/// An address that constants have led to from the start of an array member.
#[derive(Clone, Copy)]
struct Chosen<'t> {
    member: Member<'t>,
    /// The line that added the member's offset.
    line: u32,
    /// From the member's start.
    offset: i64,
}

/// One pointer that is to be narrowed.
struct Mark {
    name: String,
    bytes: u64,
    /// Whether it is its line's sum, and not the base of that.
    is_sum: bool,
}

struct Tracker<'a> {
    types: &'a DebugTypes,
    function: &'a Function<'a>,
    held: FxHashMap<Reg, Held<'a>>,
    chosen: FxHashMap<Reg, Chosen<'a>>,
}

/// The same PTX with the marks. Every instruction stays on its line.
pub fn narrow_members(text: String) -> Result<String, Error> {
    let outline = Outline::new(&text)?;
    let section = |wanted: &str| {
        let mut sections = outline.entries.iter().filter(|entry| entry.kind == EntryKind::Section);
        sections.find_map(|entry| match entry.parse(&text) {
            Ok(Item::Section { name, body }) if name == wanted => Some(body),
            _ => None,
        })
    };
    let Some((abbreviations, info)) = section(".debug_abbrev").zip(section(".debug_info")) else { return Ok(text) };
    let (types, mut marks) = (DebugTypes::new(abbreviations, info), FxHashMap::default());
    for entry in outline.entries.iter().filter(|entry| matches!(entry.kind, EntryKind::Kernel | EntryKind::Function)) {
        if let Item::Function(function) = entry.parse(&text)? {
            let (held, chosen) = Default::default();
            marks.extend(Tracker { types: &types, function: &function, held, chosen }.marks());
        }
    }
    let lines = (1..).zip(text.split_inclusive('\n'));
    Ok(lines
        .map(|(number, line)| marks.get(&number).and_then(|mark| marked(line, mark)).unwrap_or_else(|| line.to_owned()))
        .collect())
}

/// `add.s64 sum, base, index;` with its base or its sum narrowed.
fn marked(line: &str, Mark { name, bytes, is_sum }: &Mark) -> Option<String> {
    let [start, base, index] = line.split(',').collect::<Vec<_>>().try_into().ok()?;
    let (sum, (index, end)) = (start.trim_start().strip_prefix("add.s64")?, index.split_once(';')?);
    let mark = format!("mov.b64 {name}, {bytes}; mov.b64");
    let body = if *is_sum {
        format!("add.s64 __capsan_base, {base}, {index}; {mark} {sum}, __capsan_base;")
    } else {
        format!("{mark} __capsan_base, {base}; add.s64 {sum}, __capsan_base, {index};")
    };
    Some(format!("{{ .reg .b64 {name}, __capsan_base; {body} }}{end}"))
}

impl Mark {
    fn new((record, member, bytes): Member, is_sum: bool) -> Self {
        let record = record.split('<').next().unwrap_or_default();
        let name = format!("{MEMBER_MARK}${record}${member}");
        Self { name: name.replace(|it: char| !it.is_ascii_alphanumeric() && it != '$', "_"), bytes, is_sum }
    }
}

impl<'a> Tracker<'a> {
    /// The mark of each line that indexes a member, or that chooses one which a constant then leaves.
    fn marks(mut self) -> Vec<(u32, Mark)> {
        let statements = self.function.statements().iter();
        let instructions =
            statements.filter_map(|it| if let Statement::Instruction(one) = it { Some(one) } else { None });
        let (mut writes, mut marks) = (FxHashMap::<Reg, u32>::default(), Vec::new());
        instructions.clone().for_each(|one| one.writes(|reg| *writes.entry(reg).or_default() += 1));
        for one in instructions {
            let chosen = self.chosen(one);
            let accessed = one.operands.iter().filter_map(|operand| match *operand {
                Operand::Address(Address { base: Base::Reg(reg), offset }) => self.further(reg, offset),
                _ => None,
            });
            let outside = accessed.chain(chosen).filter(|it| it.offset.cast_unsigned() >= it.member.2);
            marks.extend(outside.map(|it| (it.line, Mark::new(it.member, true))));

            let Some(&Operand::Reg(result)) = one.operands.first().filter(|_| one.has_destination()) else { continue };
            let indexed = self.indexed(one);
            marks.extend(indexed.as_ref().and_then(|it| it.member).map(|it| (one.line, Mark::new(it, false))));
            let held = indexed.map(|indexed| Held::Inside(indexed.element, 0)).or_else(|| self.result(one));
            if writes.get(&result) == Some(&1) {
                self.held.extend(held.map(|held| (result, held)));
                self.chosen.extend(chosen.map(|chosen| (result, chosen)));
            }
        }
        marks
    }

    /// The array member that an addition of a constant chooses, or moves in.
    fn chosen(&self, one: &Instruction<'a>) -> Option<Chosen<'a>> {
        let ("add", &[_, Operand::Reg(base), Operand::Int(bytes)]) = (one.opcode, &one.operands[..]) else {
            return None;
        };
        let new = || {
            let &Held::Inside(ty, offset) = self.held.get(&base).filter(|_| bytes > 0)? else { return None };
            // Whatever else starts there is inside the outermost, and takes no addition to choose.
            let (array, names) = self.starting_at(ty, offset.checked_add(bytes)?).next()?;
            let ((record, member), size) = names.zip(self.types.size(array).filter(|&size| size > 0))?;
            let chosen = Chosen { member: (record, member, size), line: one.line, offset: 0 };
            matches!(self.types.get(array)?, DebugType::Array(..)).then_some(chosen)
        };
        // Past the end of one member, the types would say that this is the next.
        let old = self.further(base, bytes);
        old.filter(|it| it.offset.cast_unsigned() >= it.member.2).or_else(new).or(old)
    }

    fn further(&self, reg: Reg, bytes: i64) -> Option<Chosen<'a>> {
        let chosen = *self.chosen.get(&reg)?;
        Some(Chosen { offset: chosen.offset.checked_add(bytes)?, ..chosen })
    }

    fn of(&self, operand: &Operand<'a>) -> Option<Held<'a>> {
        match *operand {
            Operand::Reg(reg) => self.held.get(&reg).copied(),
            Operand::Address(Address { base: Base::Reg(reg), offset }) => self.plus(*self.held.get(&reg)?, offset),
            Operand::Symbol(symbol, offset) | Operand::Address(Address { base: Base::Symbol(symbol), offset }) => {
                let (name, parameter) = match symbol {
                    Symbol::Var(var) => (
                        self.function.variable(var).name,
                        self.function.parameters.iter().position(|&it| it == Parameter::Var(var)),
                    ),
                    Symbol::Module(name) => (name, None),
                };
                if name.starts_with("__local_depot") {
                    return Some(Held::Frame(name));
                }
                let declared = Some(self.types.parameters(self.function.name))
                    .filter(|it| it.len() == self.function.parameters.len());
                let entry =
                    parameter.and_then(|index| declared?.get(index).copied()).or_else(|| self.types.variable(name, 0));
                Some(Held::Inside(entry?, offset))
            }
            _ => None,
        }
    }

    fn plus(&self, held: Held<'a>, bytes: i64) -> Option<Held<'a>> {
        match held {
            Held::Inside(ty, offset) => Some(Held::Inside(ty, offset.checked_add(bytes)?)),
            Held::Frame(frame) => Some(Held::Inside(self.types.variable(frame, bytes.try_into().ok()?)?, 0)),
            Held::Scaled(_) => None,
        }
    }

    fn result(&self, one: &Instruction<'a>) -> Option<Held<'a>> {
        match (one.opcode, &one.operands[1..]) {
            ("mov" | "cvta", [source]) => self.of(source),
            ("cvt", [source]) => self.of(source).filter(|held| !matches!(held, Held::Scaled(_))),
            ("add", [source, Operand::Int(bytes)]) => self.plus(self.of(source)?, *bytes),
            ("shl", [_, Operand::Int(shift @ 0..32)]) => Some(Held::Scaled(1 << shift)),
            ("mul", [_, Operand::Int(factor @ 1..)]) => Some(Held::Scaled(factor.cast_unsigned())),
            ("ld", [address]) if one.ty()?.bits() == 64 => {
                let Held::Inside(ty, offset) = self.of(address)? else { return None };
                self.starting_at(ty, offset).find_map(|(ty, _)| match self.types.get(ty)? {
                    DebugType::Pointer(pointee) => Some(Held::Inside(*pointee, 0)),
                    _ => None,
                })
            }
            _ => None,
        }
    }

    /// The array that an instruction indexes.
    fn indexed(&self, one: &Instruction<'a>) -> Option<Indexed<'a>> {
        let ("add", [_, base, index @ Operand::Reg(_)]) = (one.opcode, &one.operands[..]) else { return None };
        let Held::Inside(ty, offset) = self.of(base)? else { return None };
        let scale = match self.of(index) {
            Some(Held::Scaled(scale)) => scale,
            Some(_) => return None,
            None => 1,
        };
        if offset == 0 && self.types.size(ty) == Some(scale) {
            return Some(Indexed { element: ty, member: None });
        }
        self.starting_at(ty, offset).find_map(|(array, names)| {
            let DebugType::Array(element, lengths) = self.types.get(array)? else { return None };
            let unit = self.types.size(*element)?;
            let step_of = |axis: usize| lengths[axis + 1..].iter().fold(unit, |step, &it| step.saturating_mul(it));
            (0..lengths.len()).find(|&axis| step_of(axis) == scale)?;
            let member = names.zip(self.types.size(array).filter(|&bytes| bytes > 0));
            Some(Indexed { element: *element, member: member.map(|((record, member), bytes)| (record, member, bytes)) })
        })
    }

    /// The objects that start so many bytes into one, outermost first, each with its names if it is a member but not the last.
    fn starting_at(&self, ty: usize, offset: i64) -> impl Iterator<Item = (usize, Option<(&'a str, &'a str)>)> {
        let types = self.types;
        let inner = move |&(ty, offset, _): &(usize, u64, _)| match types.get(ty)? {
            DebugType::Array(element, _) => Some((*element, offset.checked_rem(types.size(*element)?)?, None)),
            DebugType::Record(record, _, members) => {
                let holds = |member: &&capsan_ptx::Member| {
                    offset.wrapping_sub(member.offset) < types.size(member.ty).unwrap_or(0)
                };
                let member = members.iter().rev().find(holds)?;
                let is_last = members.iter().all(|other| other.offset <= member.offset);
                Some((member.ty, offset - member.offset, (!is_last).then_some((&record[..], &member.name[..]))))
            }
            _ => None,
        };
        let nested = std::iter::successors(u64::try_from(offset).ok().map(|offset| (ty, offset, None)), inner);
        nested.take(MAX_NESTING).filter(|&(_, offset, _)| offset == 0).map(|(ty, _, names)| (ty, names))
    }
}
