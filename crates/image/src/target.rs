//! Architectures, and which devices can run code built for them.

use std::fmt;

/// A compute capability, as ten times its major number plus its minor one: 90 for 9.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Arch(pub u32);

/// The suffix of a target. A later variant is preferred to an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Variant {
    /// None.
    Portable,
    /// `f`: features of one family.
    Family,
    /// `a`: features of one architecture.
    Specific,
}

/// What a piece of code was built for. It displays as nvcc names it: `sm_90a`, `compute_80`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Target {
    /// The architecture.
    pub arch: Arch,
    /// Its suffix.
    pub variant: Variant,
    /// PTX rather than machine code.
    pub is_ptx: bool,
}

impl Target {
    /// Whether the driver accepts code for this target on `device`.
    pub fn runs_on(self, device: Arch) -> bool {
        match self.variant {
            Variant::Specific => self.arch == device,
            Variant::Portable if self.is_ptx => self.arch <= device,
            _ => self.arch <= device && self.arch.0 / 10 == device.0 / 10,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.variant {
            Variant::Portable => "",
            Variant::Family => "f",
            Variant::Specific => "a",
        };
        write!(f, "{}_{}{suffix}", if self.is_ptx { "compute" } else { "sm" }, self.arch.0)
    }
}
