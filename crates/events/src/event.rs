//! The events of one process, in the order in which they happen.

use serde::{Deserialize, Serialize};

use crate::{Coverage, Finding, Launch, Object};

/// Something that happened in a checked process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The process started CUDA. This is its first event.
    Started {
        /// Its `argv[0]`.
        program: String,
        /// Its rank, if a launcher gave it one.
        rank: Option<u32>,
    },
    /// A memory bug.
    Finding(Box<Finding>),
    /// More of an earlier finding.
    Repeat {
        /// Its [`Finding::id`].
        finding: u64,
        /// Further launches or calls in which it happened.
        times: u64,
        /// Further faulting threads.
        threads: u64,
    },
    /// Something doubtful, or a limit on what was checked. Each is sent once.
    Warning(Box<Warning>),
    /// A kernel is being rewritten and compiled while the program waits.
    Rewriting {
        /// Its mangled name.
        kernel: String,
    },
    /// The program no longer waits for that kernel.
    Rewritten,
    /// capsan itself failed, so the run proves nothing.
    InternalError(String),
    /// The process is gone. This is its last event.
    Ended(Box<Coverage>),
}

/// Something that is not a finding, but that the user should know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Warning {
    /// An argument of an unchecked kernel holds the address of a freed object. It may be an integer.
    FreedArgument {
        /// The launch.
        launch: Launch,
        /// The argument's value.
        pointer: u64,
        /// The freed object.
        object: Object,
    },
    /// A launch did not end after a fault, so the runtime ended the process.
    Stalled {
        /// The launch.
        launch: Launch,
        /// How long it was given.
        seconds: u64,
    },
    /// Faults came faster than they could be read, and some were dropped.
    FaultsDropped,
    /// Distinct arguments lie in one allocation, which is probably a pool that capsan cannot see into.
    SharedAllocation {
        /// The launch.
        launch: Launch,
        /// The allocation.
        object: Object,
    },
    /// A framework's allocator could not be hooked, so its bounds are per pool.
    PoolNotHooked {
        /// The framework.
        framework: String,
        /// Why.
        reason: String,
    },
}
