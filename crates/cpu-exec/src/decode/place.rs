//! Operands before registers are allocated.

use crate::code::Class;

/// A value that an operation reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Where it is.
    pub home: Home,
    /// How much of that it takes.
    pub class: Class,
}

/// Where a [`Place`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Home {
    /// In a virtual register.
    Register {
        /// Its index.
        id: u32,
        /// The first plane of it that is meant.
        plane: u32,
    },
    /// The same number in every lane. Never a flag.
    Constant(u64),
    /// A word that depends only on the lane.
    Pattern(Pattern),
}

/// `%laneid` and the lane masks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pattern {
    /// The lane's number.
    Lane,
    /// Its own bit.
    Equal,
    /// The bits below its own.
    Below,
    /// Those and its own.
    AtMost,
    /// The bits above its own.
    Above,
    /// Those and its own.
    AtLeast,
}

impl Pattern {
    /// The word in one lane.
    pub fn value(self, lane: u32) -> u32 {
        let (own, below) = (1 << lane, (1 << lane) - 1);
        match self {
            Self::Lane => lane,
            Self::Equal => own,
            Self::Below => below,
            Self::AtMost => below | own,
            Self::Above => !(below | own),
            Self::AtLeast => !below,
        }
    }
}

/// A constant of 32 bits.
pub fn word(value: u32) -> Place {
    Place { home: Home::Constant(value.into()), class: Class::Word }
}

/// A constant of 64 bits.
pub fn wide(value: u64) -> Place {
    Place { home: Home::Constant(value), class: Class::Wide }
}

/// An `f32` constant.
pub fn single(value: f32) -> Place {
    word(value.to_bits())
}

/// A word that depends only on the lane.
pub fn pattern(pattern: Pattern) -> Place {
    Place { home: Home::Pattern(pattern), class: Class::Word }
}

impl Place {
    /// Some of its planes, if it has them.
    pub fn part(self, first: u32, class: Class) -> Option<Self> {
        if self.class == Class::Flag || class == Class::Flag {
            return (self.class == class).then_some(self);
        }
        let home = match self.home {
            Home::Register { id, plane } => Home::Register { id, plane: plane + first },
            Home::Constant(value) => {
                let value = value.checked_shr(32 * first).unwrap_or(0);
                Home::Constant(if class == Class::Word { value & 0xffff_ffff } else { value })
            }
            Home::Pattern(_) => self.home,
        };
        (first + class.planes() <= self.class.planes()).then_some(Self { home, class })
    }

    /// Its first word.
    pub fn low(self) -> Option<Self> {
        self.part(0, Class::Word)
    }

    /// Its second word.
    pub fn high(self) -> Option<Self> {
        self.part(1, Class::Word)
    }

    /// Its value, if that is known.
    pub fn constant(self) -> Option<u64> {
        if let Home::Constant(value) = self.home { Some(value) } else { None }
    }

    /// The virtual register that holds it, if one does.
    pub fn register(self) -> Option<usize> {
        if let Home::Register { id, .. } = self.home { Some(id as usize) } else { None }
    }
}
