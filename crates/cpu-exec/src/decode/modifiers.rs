//! The modifiers of an instruction. Lowering takes each one that it honours, and any left over is an error.

use capsan_ptx::{Instruction, Space, Type};

use crate::numeric::Rounding;

/// The modifiers that have not been taken yet, in order.
#[derive(Default)]
pub struct Modifiers<'a>(Vec<&'a str>);

impl<'a> Modifiers<'a> {
    /// Starts on another instruction.
    pub fn reset(&mut self, instruction: &Instruction<'a>) {
        self.0.clear();
        self.0.extend(instruction.modifiers());
    }

    /// Whether all are taken.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the first that `read` understands.
    pub fn take_with<T>(&mut self, mut read: impl FnMut(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) = self.0.iter().enumerate().find_map(|(index, name)| Some((index, read(name)?)))?;
        self.0.remove(index);
        Some(value)
    }

    /// Takes the first that is one of `names`.
    pub fn choose(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take_with(|name| names.contains(&name).then_some(name))
    }

    /// Takes one by name, and says whether it was there.
    pub fn take(&mut self, name: &str) -> bool {
        self.choose(&[name]).is_some()
    }

    /// Takes all that are among `names`, which make no difference here.
    pub fn ignore(&mut self, names: &[&str]) {
        self.0.retain(|name| !names.contains(name));
    }

    /// Takes everything.
    pub fn ignore_all(&mut self) {
        self.0.clear();
    }

    /// Takes the cache operators and hints.
    pub fn ignore_caching(&mut self) {
        self.ignore(&["ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc"]);
        self.0.retain(|name| !name.starts_with("L1::") && !name.starts_with("L2::"));
    }

    /// Takes the scope of an ordering. The host gives every ordering the widest.
    pub fn ignore_scope(&mut self) {
        self.ignore(&["cta", "cluster", "gpu", "sys"]);
    }

    /// Takes the first type.
    pub fn ty(&mut self) -> Option<Type> {
        self.take_with(Type::from_name)
    }

    /// Takes the first type, which must be a scalar integer of up to 64 bits.
    pub fn integer_type(&mut self) -> Option<Type> {
        self.ty().filter(|ty| ty.is_integer() && ty.bits() <= 64)
    }

    /// Takes the first state space.
    pub fn space(&mut self) -> Space {
        self.take_with(Space::from_name).unwrap_or(Space::Generic)
    }

    /// Takes `.v2`, `.v4` or `.v8`, and gives the element count.
    pub fn vector_len(&mut self) -> u32 {
        self.take_with(|name| name.strip_prefix('v')?.parse().ok().filter(|len| matches!(len, 2 | 4 | 8))).unwrap_or(1)
    }

    /// Takes a rounding mode for floats, such as `.rn`.
    pub fn rounding(&mut self) -> Option<Rounding> {
        self.take_with(rounding)
    }

    /// Takes a mode of rounding to an integer, such as `.rni`.
    pub fn integer_rounding(&mut self) -> Option<Rounding> {
        self.take_with(|name| rounding(name.strip_suffix('i')?))
    }
}

fn rounding(name: &str) -> Option<Rounding> {
    Some(match name {
        "rn" => Rounding::Nearest,
        "rna" => Rounding::Away,
        "rz" => Rounding::Zero,
        "rm" => Rounding::Down,
        "rp" => Rounding::Up,
        _ => return None,
    })
}
