//! The handlers of common operations, in SIMD. Each is compiled for the baseline and, on x86-64, for AVX2.
//!
//! Most are *lane-wise*: written as a function of eight lanes, which `lanewise!` applies to a warp under its mask.

#[macro_use]
mod vector;

pub mod control;
pub mod float;
pub mod integer;
pub mod memory;
pub mod warp;

use crate::code::{Class, Handler};

/// The instructions that handlers may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// What every processor of the architecture has.
    Baseline,
    /// x86-64-v3. Only [`Level::best`] makes it.
    #[cfg(target_arch = "x86_64")]
    Avx2,
}

impl Level {
    /// The best that this processor has.
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if fearless_simd::Level::new().as_avx2().is_some() {
            return Self::Avx2;
        }
        Self::Baseline
    }

    /// The level of a handler that is running.
    #[inline(always)]
    fn of<S: fearless_simd::Simd>(simd: S) -> Self {
        match simd.level() {
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx2(_) => Self::Avx2,
            _ => Self::Baseline,
        }
    }
}

/// One operation, compiled for each [`Level`].
#[derive(Clone, Copy)]
pub struct Handlers {
    baseline: Handler,
    #[cfg(target_arch = "x86_64")]
    avx2: Handler,
}

impl Handlers {
    /// An operation with nothing to gain from SIMD.
    const fn scalar(handler: Handler) -> Self {
        Self {
            baseline: handler,
            #[cfg(target_arch = "x86_64")]
            avx2: handler,
        }
    }

    /// The handler for a level.
    #[inline(always)]
    pub fn at(&self, level: Level) -> Handler {
        match level {
            Level::Baseline => self.baseline,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => self.avx2,
        }
    }
}

/// An operation that reads its sources and then writes one result. The decoder checks operands against its classes.
pub struct Routine {
    /// The code.
    pub handlers: Handlers,
    /// The class of slot 0. A flag result is inverted if the immediate is -1.
    pub result: Class,
    /// The classes of the following slots.
    pub sources: &'static [Class],
    /// What else there is to know before moving or dropping it.
    pub effect: Effect,
}

/// What a [`Routine`] depends on and does, besides its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// Nothing that differs within a launch.
    None,
    /// It reads something that differs between threads.
    Varies,
    /// It waits for other lanes.
    Waits,
}

/// The form of a comparison whose result is joined by `and` with the flag in slot 3.
pub const WITH_AND: u16 = 1;

/// The form of a comparison whose result is joined by `or` with the flag in slot 3.
pub const WITH_OR: u16 = 2;
