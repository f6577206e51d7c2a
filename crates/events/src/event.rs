//! The events of one process, in the order in which they happen.

use serde::{Deserialize, Serialize};

use crate::{Coverage, Crash, Finding, LaunchInfo, Object, SourceFrame};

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
    /// The process waits to be told which of a twin's sites are suppressed in a launch: a byte for each.
    Sites(Box<LaunchInfo>, Vec<Vec<SourceFrame>>),
    /// The process waits to be told which permissions to an object the policy denies a kernel or call: one byte.
    Denied(String, Box<crate::Object>),
    /// The program adds the entries of this text to the policy.
    Policy(String),
    /// The program no longer waits for that kernel.
    Rewritten,
    /// The CPU device has been running a launch for long.
    Running {
        /// The kernel's mangled name.
        kernel: String,
        /// The blocks that have started, and all of them.
        blocks: (u64, u64),
        /// How long it has taken so far.
        seconds: u64,
    },
    /// What the driver was found to do, on one device.
    Tried(Vec<(Trial, Result<(), Cause>)>),
    /// The program needed this, and the CPU device lacks it.
    Lacking(String),
    /// capsan itself failed, so the run proves nothing.
    InternalError(String),
    /// A signal ended the process while capsan's own code ran.
    Crashed(Crash),
    /// The process is gone. This is its last event.
    Ended(Box<Coverage>),
}

/// Something that is not a finding, but that the user should know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Warning {
    /// An argument of an unchecked kernel holds the address of a freed object. It may be an integer.
    FreedArgument {
        /// The launch.
        launch: LaunchInfo,
        /// The argument's value.
        pointer: u64,
        /// The freed object.
        object: Object,
    },
    /// A launch did not end after a fault, so the runtime ended the process.
    Stalled {
        /// The launch.
        launch: LaunchInfo,
        /// How long it was given.
        seconds: u64,
    },
    /// Faults came faster than they could be read, and some were dropped.
    FaultsDropped,
    /// Distinct arguments lie in one allocation, which is probably a pool that capsan cannot see into.
    SharedAllocation {
        /// The launch.
        launch: LaunchInfo,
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
    /// The program made this call, which reaches memory in a way that is not checked.
    UncheckedCall(String),
    /// The driver refused to load one of the program's modules, with this error.
    ModuleRefused(String),
    /// A copy or fill covered all of a pool whose one block had been freed.
    WholePoolCopy,
    /// A tensor map ends after its buffer does, but inside the same aligned 16 bytes.
    RaggedTensor,
    /// A kernel had a tensor map whose box is not known.
    UnknownMap,
    /// A copy reached pageable memory, and `malloc` is not one whose blocks capsan knows.
    OtherAllocator,
    /// A graph's copy went ahead although its block of the host's heap had been freed, since other memory was there.
    ReusedHostBlock,
    /// There is a policy, and this kernel finds some capabilities by itself in a launch where the policy cannot narrow them.
    LoadedPointer(String),
    /// A policy narrowed what a kernel finds for its loaded pointers, which leaves out those beside an object.
    PolicyMargin,
    /// A block of the host's heap was freed during a replay that may have ordered the free itself.
    UnjudgedHostFree,
    /// The program asked for a variable, and has no shared CUDA runtime whose copies could be seen.
    StaticRuntime,
    /// This library, in this file, is linked statically, so its calls are not seen.
    StaticLibrary(String),
    /// A pointer in this kernel lay beside one object and reached into another, from which it may have come.
    DoubtfulAccess(String),
    /// A checked kernel has stack variables, whose scopes PTX does not show.
    InnerScopes,
    /// Work in different streams was not judged for races, since it may have been ordered by a flag or a host function.
    UnjudgedStreams,
    /// The program has something that the checks of values and races leave out.
    Unjudged(crate::observation::Omission),
    /// Some memory was shared with another process, so all of it counts as written.
    SharedMemoryWritten,
    /// This variable, which weakens a check for the sake of capsan's own tests, is set.
    TestSwitch(String),
    /// Something is given up from now on.
    Lost {
        /// What.
        loss: Loss,
        /// Why.
        cause: Cause,
    },
}

/// What capsan does without, rather than fail the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Loss {
    /// Some calls passed with no check.
    Calls,
    /// A loaded pointer that names no known object goes ahead.
    WildPointers,
    /// Frees are not judged by the order of streams.
    StreamOrder,
    /// Some allocations came from the driver rather than the tagged heap.
    TaggedHeap,
    /// PyTorch's allocator uses a freed block again at once.
    Delay,
    /// Streams cannot show how far they have got.
    Progress,
    /// The command cannot read the fault records of a process that has been killed.
    LastRecords,
    /// Stray writes of unchecked kernels are not looked for.
    Canaries,
    /// Some of a graph's nodes could not be read.
    GraphNodes,
    /// A graph's twins cannot be changed once it has been instantiated.
    GraphChanges,
    /// A device cannot reach the heap's memory on another, or can although the program has not said so.
    PeerAccess,
    /// Memory of a tagged heap could not be shared with another process.
    Imports,
    /// Twins that recurse have less stack than they may need.
    Stack,
    /// Managed memory stands in for some device memory.
    DeviceMemory,
    /// The host can still touch some freed managed or pinned memory.
    FreedPages,
    /// The driver would not take something back.
    Memory,
}

/// Why something was given up.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cause {
    /// The driver refused a call that capsan made for itself.
    Refused {
        /// The call.
        call: String,
        /// The driver's error.
        error: String,
    },
    /// The driver failed a trial.
    Failed(Trial),
    /// The program has memory that capsan did not see being allocated.
    UnseenMemory,
    /// The driver reserved no more of the heap's addresses.
    NoAddresses,
    /// The program needed the memory.
    MemoryRanOut,
    /// Gaps between small allocations had taken too much memory.
    Crowded,
    /// Pages that others share, or too many, would have had to be protected.
    Unprotected,
    /// The program's copy between devices needed it.
    PeerCopy,
}

/// Something that capsan needs of a driver and that CUDA does not promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Trial {
    /// Pages can be mapped at several addresses, copied across, and exported.
    AliasedMappings,
    /// Kernels can write to host memory that the command shares.
    FaultRing,
    /// Streams can write to the fault ring.
    StreamWrites,
    /// A node of an executable graph takes another kernel, with one more parameter.
    TwinInGraph,
}

impl Trial {
    /// What is given up on a device that fails it.
    pub fn loss(self) -> Loss {
        match self {
            Self::AliasedMappings => Loss::TaggedHeap,
            Self::FaultRing => Loss::LastRecords,
            Self::StreamWrites => Loss::Progress,
            Self::TwinInGraph => Loss::GraphChanges,
        }
    }
}
