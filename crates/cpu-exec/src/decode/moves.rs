//! `mov`, the addresses of variables, and conversions between state spaces.

use capsan_ptx::{Operand, Space, Symbol, Type};

use super::builder::Builder;
use super::frame::Storage;
use super::place::{Place, wide, word};
use crate::FaultKind;
use crate::code::{Class, SharedVariable};
use crate::layout::{
    LOCAL_END, LOCAL_START, LOCAL_WINDOW, RANK_SHIFT, SHARED_WINDOW, SHARED_WINDOW_BYTES, function_address,
};
use crate::module::Definition;
use crate::routines::{integer, warp};
use crate::run::Scalar;

/// The generic address of a space's address 0.
fn window_start(space: Space) -> Option<u64> {
    match space {
        Space::Generic => None,
        Space::Global | Space::Const => Some(0),
        Space::Shared | Space::SharedCluster => Some(SHARED_WINDOW),
        Space::Local | Space::Param => Some(LOCAL_WINDOW),
    }
}

impl<'a> Builder<'a> {
    /// The address of a variable or function in its own space, plus an offset, and that space.
    pub fn symbol(&mut self, symbol: Symbol, offset: i64) -> Option<(Place, Space)> {
        let shared = match symbol {
            Symbol::Var(var) => {
                let variable = self.function.variable(var);
                match self.frame.variables[var.0 as usize] {
                    Storage::Stack(range) => {
                        let offset = (range.offset as i32).wrapping_add(offset as i32);
                        return Some((self.op_with(&warp::FRAME_ADDRESS, &[], offset)?, Space::Local));
                    }
                    Storage::Kernel(range) => {
                        return Some((word(range.offset.wrapping_add(offset as u32)), Space::Param));
                    }
                    Storage::Elsewhere if variable.space == Space::Shared => {
                        let (scope, count) = (self.scope, self.function.variables.len() as u32);
                        let first = *self.names.first_shared_id.get_or_insert_with(|| scope.reserve_shared_ids(count));
                        SharedVariable::new(first + var.0, variable)
                    }
                    Storage::Elsewhere => return None,
                }
            }
            Symbol::Module(name) => match self.scope.resolve(name) {
                Some(Definition::Function(index)) => return Some((wide(function_address(index)), Space::Generic)),
                Some(Definition::Variable(index)) => {
                    let (address, space) = self.scope.variable(index);
                    return Some((wide(address.wrapping_add_signed(offset)), space));
                }
                Some(Definition::Shared(variable)) => variable,
                None => {
                    self.failure = Some(FaultKind::Unsupported(name.into()));
                    return None;
                }
            },
        };
        if !self.needs.shared.contains(&shared) {
            self.needs.shared.push(shared);
        }
        let address = self.op_with(&warp::SHARED_ADDRESS, &[], shared.id as i32)?;
        Some((self.add(address, word(offset as u32))?, Space::Shared))
    }

    /// `mov`.
    pub fn move_value(&mut self) -> Option<()> {
        let (len, ty) = (self.modifiers.vector_len(), self.modifiers.ty()?);
        let (destination, source) = (self.operand(0)?, self.operand(1)?);
        let parts = |operand: &Operand<'a>| [2, 4].into_iter().find_map(|count| self.elements(operand, count));
        match (parts(destination), parts(source)) {
            (Some(destinations), Some(sources)) => {
                let values: Vec<_> = sources.iter().map(|source| self.source(source, ty)).collect::<Option<_>>()?;
                self.assign_all(&destinations, &values)
            }
            _ if len > 1 => None,
            (Some(destinations), None) => {
                let whole = self.source(source, ty)?;
                let values = self.split(whole, ty.bits() / destinations.len() as u32, destinations.len() as u32)?;
                self.assign_all(&destinations, &values)
            }
            (None, Some(sources)) => {
                let part = bit_type(ty.bits() / sources.len() as u32)?;
                let values: Vec<_> = sources.iter().map(|source| self.source(source, part)).collect::<Option<_>>()?;
                let words = self.join(&values, part.bits())?;
                let whole = self.gather(&words)?;
                self.finish(whole)
            }
            (None, None) => {
                let value = self.source(source, ty)?;
                self.finish(value)
            }
        }
    }

    /// The first `count` parts of a value, each `bits` wide. What lies above a short part is unspecified.
    pub fn split(&mut self, whole: Place, bits: u32, count: u32) -> Option<Vec<Place>> {
        let part = |index: u32| {
            let (plane, shift) = (index * bits / 32, index * bits % 32);
            let part = whole.part(plane, Class::of_bits(bits))?;
            if shift == 0 { Some(part) } else { self.op(&integer::SHR, &[part, word(shift)]) }
        };
        (0..count).map(part).collect()
    }

    /// The words that hold values, each `bits` wide, laid end to end.
    pub fn join(&mut self, values: &[Place], bits: u32) -> Option<Vec<Place>> {
        if bits >= 32 {
            return values
                .iter()
                .flat_map(|value| (0..bits / 32).map(|plane| value.part(plane, Class::Word)))
                .collect();
        }
        let pack = |values: &[Place]| match *values {
            [low, high] if bits == 16 => self.op(&integer::PACK_HALVES, &[low, high]),
            _ => (1..values.len()).try_fold(values[0], |packed, index| {
                self.op(&integer::INSERT, &[values[index], packed, word(index as u32 * bits), word(bits)])
            }),
        };
        values.chunks((32 / bits) as usize).map(pack).collect()
    }

    /// One, two or four words as one value.
    pub fn gather(&mut self, words: &[Place]) -> Option<Place> {
        match *words {
            [only] => Some(only),
            [_, _] => self.op(&integer::PACK, words),
            [_, _, _, _] => {
                let whole = self.temporary(Class::Quad);
                (0..4).try_for_each(|plane| self.move_to(whole.part(plane, Class::Word)?, words[plane as usize]))?;
                Some(whole)
            }
            _ => None,
        }
    }

    /// `cvta`.
    pub fn convert_address(&mut self) -> Option<()> {
        let (is_to_space, start) = (self.modifiers.take("to"), window_start(self.modifiers.space())?);
        let ty = self.modifiers.integer_type()?;
        let [address] = self.inputs([ty])?;
        let result = self.add(address, wide(if is_to_space { start.wrapping_neg() } else { start }))?;
        self.finish(result)
    }

    /// `isspacep`. As on a GPU, the window of kernel parameters lies inside the global one.
    pub fn test_space(&mut self) -> Option<()> {
        let (space, [address]) = (self.modifiers.space(), self.inputs([Type::U64])?);
        let result = self.is_in_space(address, space)?;
        self.finish(result)
    }

    fn is_in_space(&mut self, address: Place, space: Space) -> Option<Place> {
        let (start, len) = match space {
            Space::Generic => return None,
            Space::Global => {
                let (shared, local) =
                    (self.is_in_space(address, Space::SharedCluster)?, self.is_in_space(address, Space::Local)?);
                let (windowed, constant) =
                    (self.bitwise("or", shared, local)?, self.is_in_space(address, Space::Const)?);
                return self.test(&integer::OR_FLAGS, &[windowed, constant], true);
            }
            Space::Const => {
                let ranges = self.scope.constant_ranges();
                if ranges.is_empty() {
                    return self.op(&integer::FALSE, &[]);
                }
                let is_constant = move |[address]: [u64; 1]| ranges.iter().any(|range| range.contains(&address)).into();
                return self.scalar(Class::Flag, [address], is_constant);
            }
            Space::Shared => {
                let base = self.op_with(&warp::BLOCK_SCALAR, &[], Scalar::SharedBase as i32)?;
                (self.op(&integer::PACK, &[base, wide(SHARED_WINDOW).high()?])?, 1 << RANK_SHIFT)
            }
            Space::SharedCluster => (wide(SHARED_WINDOW), SHARED_WINDOW_BYTES),
            Space::Local => (wide(LOCAL_WINDOW + u64::from(LOCAL_START)), u64::from(LOCAL_END - LOCAL_START)),
            Space::Param => (wide(LOCAL_WINDOW), LOCAL_START.into()),
        };
        let offset = self.subtract(address, start)?;
        self.op(&integer::LESS_WIDE_UNSIGNED, &[offset, wide(len)])
    }

    /// `mapa` and `getctarank`. The low word of a generic shared address is the shared address.
    pub fn cluster_address(&mut self) -> Option<()> {
        let (_, ty) = (self.modifiers.space(), self.modifiers.integer_type()?);
        let address = self.input(1, ty)?;
        if self.instruction.opcode == "getctarank" {
            let rank = self.op(&integer::SHR, &[address, word(RANK_SHIFT)])?;
            return self.finish(rank);
        }
        let rank = self.input(2, Type::U32)?;
        let low = self.op(&integer::INSERT, &[rank, address, word(RANK_SHIFT), word(32 - RANK_SHIFT)])?;
        let result = address.high().map_or(Some(low), |high| self.op(&integer::PACK, &[low, high]))?;
        self.finish(result)
    }

    /// `createpolicy`. There are no caches to steer.
    pub fn cache_policy(&mut self) -> Option<()> {
        self.modifiers.ignore_all();
        self.finish(wide(0))
    }
}

/// The untyped type of a width.
pub fn bit_type(bits: u32) -> Option<Type> {
    [Type::B8, Type::B16, Type::B32, Type::B64, Type::B128].into_iter().find(|ty| ty.bits() == bits)
}
