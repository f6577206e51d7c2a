//! Why a launch ended early.

use std::fmt;

/// The first thing that went wrong in a launch. It ends every thread, as on a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// What happened.
    pub kind: FaultKind,
    /// The mangled name of the function that was running.
    pub function: String,
    /// The line of the PTX text, from 1, or 0 when no instruction is to blame.
    pub line: u32,
    /// `blockIdx`.
    pub block: [u32; 3],
    /// `threadIdx`.
    pub thread: [u32; 3],
}

/// The kinds of [`Fault`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// An access to unmapped memory, a store to read-only memory, or an access outside a shared or local window.
    IllegalAddress(u64),
    /// An access that is not aligned to its size.
    Misaligned(u64),
    /// `trap` or `brkpt`.
    Trap,
    /// A failed `assert`, with the lines that a GPU writes to standard error.
    Assert(String),
    /// An instruction or external function that the engine lacks, by name.
    Unsupported(String),
    /// A function body that is not valid PTX, with the reason.
    InvalidPtx(String),
    /// Calls or `alloca` went past the stack limit.
    StackOverflow,
    /// An indirect call or branch to something that is not a target.
    InvalidPc,
    /// An instruction whose operands the hardware refuses, with the reason.
    IllegalInstruction(&'static str),
    /// Every remaining thread of a block waits at a barrier that cannot complete. A GPU would hang.
    Deadlock,
    /// [`Device::cancelled`](crate::Device::cancelled) said so.
    Cancelled,
    /// A bug in the engine, with its message.
    Internal(String),
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::IllegalAddress(address) => write!(f, "illegal address {address:#x}"),
            Self::Misaligned(address) => write!(f, "misaligned address {address:#x}"),
            Self::Trap => f.write_str("trap"),
            Self::Assert(_) => f.write_str("failed assertion"),
            Self::Unsupported(name) => write!(f, "the CPU device does not support `{name}`"),
            Self::InvalidPtx(reason) => write!(f, "invalid PTX: {reason}"),
            Self::StackOverflow => f.write_str("stack overflow"),
            Self::InvalidPc => f.write_str("indirect call or branch to an invalid target"),
            Self::IllegalInstruction(reason) => write!(f, "illegal instruction: {reason}"),
            Self::Deadlock => f.write_str("deadlock: threads wait at a barrier that cannot complete"),
            Self::Cancelled => f.write_str("the launch was cancelled"),
            Self::Internal(message) => write!(f, "internal error in the CPU device: {message}"),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.kind, self.function)?;
        if self.line != 0 {
            let ([tx, ty, tz], [bx, by, bz]) = (self.thread, self.block);
            write!(f, " at PTX line {}, thread ({tx},{ty},{tz}) of block ({bx},{by},{bz})", self.line)?;
        }
        Ok(())
    }
}

impl std::error::Error for Fault {}

impl Fault {
    /// A fault that no one instruction caused.
    pub(crate) fn of_launch(kind: FaultKind, kernel: &str) -> Self {
        Self { kind, function: kernel.into(), line: 0, block: [0; 3], thread: [0; 3] }
    }
}
