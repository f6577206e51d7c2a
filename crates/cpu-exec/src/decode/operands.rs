//! Reading and writing PTX operands.

use capsan_ptx::{Function, Operand, Parameter, Reg, Statement, Type};

use super::builder::Builder;
use super::place::{Home, Place, wide, word};
use crate::code::Class;
use crate::routines::{Routine, integer};

/// What each PTX register has become.
pub struct Names {
    /// The place of the register, or of the first element of a vector register, whose others follow it.
    places: Vec<Option<Place>>,
    /// How many instructions write it, up to 2.
    writers: Vec<u8>,
    /// The carry flag, as 0 or 1.
    pub carry: Option<Place>,
    /// The stack pointer, in a function that moves it.
    pub stack_pointer: Option<Place>,
    /// The module-wide number of the function's first variable, should any be shared.
    pub first_shared_id: Option<u32>,
}

impl Names {
    pub fn of(function: &Function) -> Self {
        let mut writers = vec![0_u8; function.register_count() as usize];
        for statement in function.statements() {
            if let Statement::Instruction(instruction) = statement {
                instruction.writes(|reg| writers[reg.0 as usize] = 2.min(writers[reg.0 as usize] + 1));
            }
        }
        for parameter in function.parameters.iter().chain(&function.results) {
            if let Parameter::Reg(reg) = parameter {
                writers[reg.0 as usize] = 2;
            }
        }
        Self { places: vec![None; writers.len()], writers, carry: None, stack_pointer: None, first_shared_id: None }
    }
}

fn element_index(selector: &str) -> Option<u32> {
    ["x", "y", "z", "w", "r", "g", "b", "a"].iter().position(|name| *name == selector).map(|index| index as u32 % 4)
}

fn mover(class: Class) -> Option<&'static Routine> {
    match class {
        Class::Flag => Some(&integer::MOVE_FLAG),
        Class::Word => Some(&integer::MOVE),
        Class::Wide => Some(&integer::MOVE_WIDE),
        Class::Quad => None,
    }
}

impl<'a> Builder<'a> {
    /// An operand of the current instruction.
    pub fn operand(&self, index: usize) -> Option<&'a Operand<'a>> {
        self.instruction.operands.get(index)
    }

    /// The place of a register, or of one element of a vector register.
    pub fn register(&mut self, reg: Reg, element: u32) -> Option<Place> {
        let group = self.function.group(reg);
        let first = self.names.places[reg.0 as usize].unwrap_or_else(|| {
            let class = Class::of_bits(group.ty.bits());
            let first = self.variable(class);
            (1..group.vector_len).for_each(|_| _ = self.variable(class));
            *self.names.places[reg.0 as usize].insert(first)
        });
        match first.home {
            _ if element == 0 => Some(first),
            Home::Register { id, plane } if element < group.vector_len => {
                Some(Place { home: Home::Register { id: id + element, plane }, ..first })
            }
            _ => None,
        }
    }

    /// The elements of a vector operand of a given length, or for a length of 1 the operand itself.
    pub fn elements(&self, operand: &Operand<'a>, len: u32) -> Option<Vec<Operand<'a>>> {
        let elements = match *operand {
            Operand::Vector(ref elements) => elements.clone(),
            Operand::Reg(reg) if self.function.group(reg).vector_len > 1 => {
                let names = ["x", "y", "z", "w"].into_iter().take(self.function.group(reg).vector_len as usize);
                names.map(|name| Operand::Part(reg, name)).collect()
            }
            _ => vec![operand.clone()],
        };
        (elements.len() == len as usize).then_some(elements)
    }

    /// The value of an operand, in the class of `ty`.
    pub fn source(&mut self, operand: &Operand, ty: Type) -> Option<Place> {
        let class = Class::of_bits(ty.bits());
        let place = match *operand {
            Operand::Reg(reg) => self.register(reg, 0)?,
            Operand::Part(reg, selector) => self.register(reg, element_index(selector)?)?,
            Operand::Not(reg) => {
                let flag = self.register(reg, 0)?;
                self.test(&integer::MOVE_FLAG, &[flag], true)?
            }
            Operand::Vector(ref only) if only.len() == 1 => self.source(&only[0], ty)?,
            Operand::Displaced(reg, offset) => {
                let base = self.register(reg, 0)?;
                self.add(base.part(0, class)?, wide(offset as u64))?
            }
            Operand::Int(value) if class == Class::Flag => self.test(&integer::FALSE, &[], value != 0)?,
            Operand::Int(value) if ty == Type::F32 => word((value as f32).to_bits()),
            Operand::Int(value) if ty == Type::F64 => wide((value as f64).to_bits()),
            Operand::Int(value) => Place { home: Home::Constant(value as u64), class },
            Operand::F32(bits) if ty == Type::F64 => wide(f64::from(f32::from_bits(bits)).to_bits()),
            Operand::F32(bits) => word(bits),
            Operand::F64(bits) if class == Class::Word => word((f64::from_bits(bits) as f32).to_bits()),
            Operand::F64(bits) => wide(bits),
            Operand::Special(name) => {
                let value = self.special(name)?;
                self.zero_extend(value, class)?
            }
            Operand::Symbol(symbol, offset) => {
                let address = self.symbol(symbol, offset)?.0;
                self.zero_extend(address, class)?
            }
            _ => return None,
        };
        place.part(0, class)
    }

    /// The value of an operand of the current instruction.
    pub fn input(&mut self, index: usize, ty: Type) -> Option<Place> {
        self.source(self.operand(index)?, ty)
    }

    /// The values of all the operands after the destination, which have these types.
    pub fn inputs<const N: usize>(&mut self, types: [Type; N]) -> Option<[Place; N]> {
        let mut places = [word(0); N];
        for (index, ty) in types.into_iter().enumerate() {
            places[index] = self.input(index + 1, ty)?;
        }
        (self.instruction.operands.len() == N + 1).then_some(places)
    }

    /// The same, with short integers extended to 32 bits.
    pub fn extended_inputs<const N: usize>(&mut self, types: [Type; N]) -> Option<[Place; N]> {
        let mut places = self.inputs(types)?;
        for (place, ty) in places.iter_mut().zip(types) {
            *place = self.extend(*place, ty)?;
        }
        Some(places)
    }

    /// Gives the bits above an 8-bit or 16-bit value their proper contents.
    pub fn extend(&mut self, value: Place, ty: Type) -> Option<Place> {
        let Some(spare) = 32_u32.checked_sub(ty.bits()).filter(|spare| (1..31).contains(spare)) else {
            return Some(value);
        };
        match (value.constant().map(|constant| (constant as u32) << spare), ty.is_signed()) {
            (Some(shifted), true) => Some(word((shifted as i32 >> spare) as u32)),
            (Some(shifted), false) => Some(word(shifted >> spare)),
            (None, true) => self.op(&integer::EXTEND, &[value, word(spare)]),
            (None, false) => self.op(&integer::AND, &[value, word(u32::MAX >> spare)]),
        }
    }

    /// Makes a word 64 bits wide.
    pub fn widen(&mut self, value: Place, signed: bool) -> Option<Place> {
        match (value.low()?.constant(), signed) {
            (Some(constant), true) => Some(wide(constant as i32 as u64)),
            (Some(constant), false) => Some(wide(constant)),
            (None, true) => self.op(&integer::WIDEN_SIGNED, &[value]),
            (None, false) => self.op(&integer::PACK, &[value, word(0)]),
        }
    }

    fn zero_extend(&mut self, value: Place, class: Class) -> Option<Place> {
        if (value.class, class) == (Class::Word, Class::Wide) { self.widen(value, false) } else { Some(value) }
    }

    /// A copy in a new register.
    pub fn copy(&mut self, value: Place) -> Option<Place> {
        let copy = self.temporary(value.class);
        self.move_to(copy, value).map(|()| copy)
    }

    /// Emits a copy to a register.
    pub fn move_to(&mut self, target: Place, value: Place) -> Option<()> {
        let Some(routine) = mover(target.class) else {
            self.move_to(target.part(0, Class::Wide)?, value.part(0, Class::Wide)?)?;
            return self.move_to(target.part(2, Class::Wide)?, value.part(2, Class::Wide)?);
        };
        self.op_into(target, routine, &[value], 0)
    }

    /// Makes a value the instruction's result.
    pub fn finish(&mut self, value: Place) -> Option<()> {
        self.assign(self.operand(0)?, value)
    }

    /// Makes values the instruction's results: one, or with a destination `d|p` two.
    pub fn finish_pair(&mut self, first: Place, second: impl FnOnce(&mut Self) -> Option<Place>) -> Option<()> {
        let Operand::Pair(pair) = self.operand(0)? else { return self.finish(first) };
        let second = second(self)?;
        self.assign_all(&pair[..], &[first, second])
    }

    /// The class of a destination, or `None` for a sink.
    pub fn class_of(&self, operand: &Operand) -> Option<Class> {
        match operand {
            Operand::Reg(reg) | Operand::Part(reg, _) => Some(Class::of_bits(self.function.group(*reg).ty.bits())),
            Operand::Vector(only) if only.len() == 1 => self.class_of(&only[0]),
            _ => None,
        }
    }

    /// Extends a value of type `ty`, already right in 32 bits, to the width of a destination, as `ld` and `cvt` do.
    pub fn fit(&mut self, destination: &Operand, value: Place, ty: Type) -> Option<Place> {
        let is_wider = (value.class, self.class_of(destination)) == (Class::Word, Some(Class::Wide));
        if is_wider { self.widen(value, ty.is_signed()) } else { Some(value) }
    }

    /// Assigns several values as if at once.
    pub fn assign_all(&mut self, destinations: &[Operand], values: &[Place]) -> Option<()> {
        let mut values = values.to_vec();
        for value in values.iter_mut().skip(1) {
            if value.register().is_some_and(|id| self.registers[id].settled_in.is_none()) {
                *value = self.copy(*value)?;
            }
        }
        (destinations.len() == values.len()).then_some(())?;
        destinations.iter().zip(values).try_for_each(|(destination, value)| self.assign(destination, value))
    }

    /// Gives a destination a value, which must not be used afterwards.
    pub fn assign(&mut self, destination: &Operand, value: Place) -> Option<()> {
        let (reg, element) = match *destination {
            Operand::Sink => return Some(()),
            Operand::Reg(reg) => (reg, 0),
            Operand::Part(reg, selector) => (reg, element_index(selector)?),
            Operand::Vector(ref only) if only.len() == 1 => return self.assign(&only[0], value),
            _ => return None,
        };
        let (group, index) = (self.function.group(reg), reg.0 as usize);
        let value = value.part(0, Class::of_bits(group.ty.bits()))?;
        let is_sole_writer = self.names.writers[index] == 1 && self.guard.is_none() && group.vector_len == 1;
        if is_sole_writer && self.names.places[index].is_none() {
            self.names.places[index] = Some(if self.is_stable(value) { value } else { self.copy(value)? });
            return Some(());
        }
        let target = self.register(reg, element)?;
        self.assign_place(target, value)
    }

    /// Gives a register a value, which must not be used afterwards.
    pub fn assign_place(&mut self, target: Place, value: Place) -> Option<()> {
        if target == value || self.redirect(value, target).is_some() { Some(()) } else { self.move_to(target, value) }
    }

    /// Whether a value cannot change unless this block runs again, so that a copy made here can be the value itself.
    fn is_stable(&self, value: Place) -> bool {
        let settled_in = value.register().map(|id| self.registers[id].settled_in);
        settled_in.is_none_or(|site| site.is_some_and(|site| site == self.site || !site.in_loop))
    }

    /// Makes the operation that computed `value` for this instruction write `target` instead.
    fn redirect(&mut self, value: Place, target: Place) -> Option<()> {
        let (from, to) = (value.register().filter(|&id| id >= self.fresh.1)?, target.register()?);
        if !self.registers[from].is_temporary
            || self.registers[from].class != target.class
            || value.class != target.class
        {
            return None;
        }
        let drafts = &mut self.drafts[self.fresh.0..];
        let first = drafts.iter().position(|draft| draft.operands.iter().any(|x| x.place.register() == Some(from)))?;
        let is_in_the_way = drafts[first..].iter().enumerate().any(|(later, draft)| {
            let clashes = |x: &super::builder::Mention| x.place.register() == Some(to) && (later > 0 || x.writes);
            draft.operands.iter().any(clashes) || draft.guard.is_some_and(|guard| guard.0 == value)
        });
        if is_in_the_way {
            return None;
        }
        for mention in drafts[first..].iter_mut().flat_map(|draft| &mut draft.operands) {
            if let Home::Register { id, .. } = &mut mention.place.home
                && *id as usize == from
            {
                *id = to as u32;
            }
        }
        Some(())
    }
}
