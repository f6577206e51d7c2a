//! What was checked, how finely, and what was not.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Launch;

/// How much of a run was checked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// What every run looked for in the launches that it checked.
    #[serde(default = "only_memory", skip_serializing_if = "BTreeSet::is_empty")]
    pub checks: BTreeSet<Checker>,
    /// All kernel launches.
    pub launches: u64,
    /// Launches that ran with no checks.
    pub unchecked_launches: u64,
    /// Checked launches that ran their original code, because ranges or an identical clean launch proved them.
    #[serde(default)]
    pub proved_launches: u64,
    /// Launches that CUDA refused, and that so never ran.
    #[serde(default)]
    pub refused_launches: u64,
    /// Those by kernel, place and error.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refusals: Vec<Refusal>,
    /// The calls of each operator of a framework's that ran on the host. They are not launches.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub host_operators: BTreeMap<String, u64>,
    /// The calls of each library routine whose operands were checked.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub library_calls: BTreeMap<String, u64>,
    /// Launches inside those that had no checks of their own. They are not among `launches`.
    #[serde(default)]
    pub launches_checked_by_call: u64,
    /// The launches by kernel, in order of first launch.
    #[serde(default)]
    pub kernels: Vec<KernelCoverage>,
    /// Ways in which the guarantees were weaker than usual.
    #[serde(default)]
    pub caveats: Vec<Caveat>,
}

/// What a run can look for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Checker {
    /// Bad accesses and frees.
    Memory,
    /// Uses of values that nothing wrote.
    Uninitialised,
    /// Accesses that nothing orders.
    Race,
    /// Misused barriers and masks.
    Barrier,
}

/// The launches from one place that CUDA refused with one error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    /// The first of them.
    pub launch: Launch,
    /// The driver's error.
    pub error: String,
    /// How many there were.
    pub count: u64,
}

/// How much of one kernel was checked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KernelCoverage {
    /// Its short name.
    pub kernel: String,
    /// Its mangled name.
    pub symbol: String,
    /// The executable or library that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// All of its launches.
    pub launches: u64,
    /// Those that ran with no checks.
    pub unchecked_launches: u64,
    /// Those that ranges or an earlier launch proved.
    pub proved_launches: u64,
    /// Why launches went unchecked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gap: Option<Gap>,
    /// Its access instructions, by what bounds them.
    pub bounds: Bounds,
    /// Instructions that touch memory with no check, and how many there are of each.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unchecked_instructions: BTreeMap<String, u64>,
    /// Functions that it calls whose code capsan cannot see.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unchecked_calls: Vec<String>,
}

/// Access instructions, counted by the granularity of their capability.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bounds {
    /// Bounded by a range that the program narrowed from an object.
    pub sub_object: u64,
    /// Bounded by the object that the pointer came from.
    pub object: u64,
    /// Bounded by a whole pool, whose blocks capsan could not see.
    pub pool: u64,
    /// Bounded by whichever object holds the address, since the pointer's origin is unknown.
    pub address: u64,
}

/// Why a kernel ran unchecked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    /// The reason.
    pub kind: GapKind,
    /// Particulars, such as a parser's message.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
}

/// The reasons for which a kernel runs unchecked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GapKind {
    /// Its module holds only machine code.
    NoPtx,
    /// Its module holds PTX, but not that from which the running machine code was compiled.
    OtherPtx,
    /// Its module has no code for the device.
    OtherDevice,
    /// The user's filter left it out.
    Filtered,
    /// Its module or PTX is damaged.
    Malformed,
    /// capsan could not rewrite it, or the driver refused the result.
    NotRewritten,
    /// Its module calls through pointers, and is too large to rewrite whole.
    TooLarge,
    /// Anything else.
    #[serde(other)]
    Other,
}

/// A way in which a run's guarantees were weaker than usual.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caveat {
    /// Which way.
    pub kind: CaveatKind,
    /// How often it applied.
    #[serde(default)]
    pub count: u64,
    /// Particulars, such as the name of a pool.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
}

/// The ways in which guarantees weaken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CaveatKind {
    /// Allocations were tracked in a table, with a plain quarantine.
    TableHeap,
    /// Addresses were reused after a sweep found no pointer to them.
    SweptReuse,
    /// Addresses were reused with no proof that nothing named them.
    ForcedReuse,
    /// Frees or allocations were not ordered with work that may have used the object.
    UnjudgedFree,
    /// Launches could follow a stored pointer to a block that had been freed, because an earlier kernel still might.
    LateRevocation,
    /// Blocks of a pool took the place of freed ones, so a stale pointer names the new block.
    ReusedBlock,
    /// A kernel has stack variables, and the ends of their scopes within a function are not seen.
    InnerScopes,
    /// A pointer lay beside one object and reached only into another, from which it may have come.
    DoubtfulAccess,
    /// A switch for capsan's own tests weakened a check.
    TestSwitch,
    /// A framework's pool could not be hooked, so its blocks share one bound.
    PoolBounds,
    /// Distinct arguments of a kernel lay in one allocation, which suggests a pool that capsan cannot see into.
    SharedAllocation,
    /// A copy or fill covered all of a pool whose one block had been freed, so it may have been the pool's own.
    WholePoolCopy,
    /// A tensor map ends after its buffer does, but inside the same aligned 16 bytes, which a load may read.
    RaggedTensor,
    /// A kernel had a tensor map whose box is not known, so copies through it were not checked in full.
    UnknownMap,
    /// The program's `malloc` is not one whose blocks capsan knows, so the pageable side of its copies was not checked.
    OtherAllocator,
    /// Other memory took the place of a freed block of the host's heap, so a graph's copy of that block went ahead.
    ReusedHostBlock,
    /// A kernel may have followed a pointer that it loaded from memory, which a policy does not restrict.
    LoadedPointer,
    /// A policy restricted a kernel's loaded pointers, but would not have one that lay outside its object.
    PolicyMargin,
    /// Members were to have their own bounds, and PTX does not show every index of one.
    MemberBounds,
    /// The program has variables and no shared CUDA runtime, so a copy that the runtime refuses is not reported.
    StaticRuntime,
    /// A library whose calls would be checked is linked statically, so they are not seen.
    StaticLibrary,
    /// The program made a call that reaches memory in a way that is not checked.
    UncheckedCall,
    /// Work in different streams was not judged for races, since a flag or a host function may have ordered it.
    UnjudgedStreams,
    /// The program has something that the checks of values and races leave out.
    UnjudgedHazards,
    /// Memory was shared with another process, so it counts as written.
    SharedWithProcess,
    /// CUDA refused to load a module of the program's.
    RefusedModule,
    /// capsan gave something up, most often because the driver refused what it needs.
    Fallback,
    /// The program needed something that the CPU device lacks, and the user has allowed that.
    Unsupported,
    /// Anything else.
    #[serde(other)]
    Other,
}

/// What safety cost one process, as its heap measured it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HeapCost {
    /// The time over which it was measured.
    pub seconds: f64,
    /// Allocations made.
    pub allocations: u64,
    /// The most bytes that the program had allocated at once.
    pub peak_live_bytes: u64,
    /// The most bytes held in headers and tables.
    pub metadata_bytes: u64,
    /// The most bytes lost to rounding and spacing.
    pub padding_bytes: u64,
    /// Bytes freed, in all.
    pub freed_bytes: u64,
    /// The most bytes in quarantine.
    pub peak_quarantine_bytes: u64,
    /// Bytes in quarantine, averaged over time.
    pub mean_quarantine_bytes: u64,
    /// Sweeps made.
    pub sweeps: u64,
    /// The time for which they stopped the program, in all.
    pub sweep_seconds: f64,
    /// The longest of them.
    pub longest_sweep_seconds: f64,
    /// The mean time of an allocation.
    pub mean_allocation_seconds: f64,
    /// The longest time of an allocation.
    pub longest_allocation_seconds: f64,
}

impl Checker {
    /// Every one.
    pub const ALL: [Checker; 4] = [Checker::Memory, Checker::Uninitialised, Checker::Race, Checker::Barrier];
}

impl Coverage {
    /// Launches that were checked, directly or by proof.
    pub fn checked_launches(&self) -> u64 {
        self.launches.saturating_sub(self.unchecked_launches)
    }

    /// The access instructions of every kernel that was checked.
    pub fn bounds(&self) -> Bounds {
        self.kernels.iter().fold(Bounds::default(), |sum, kernel| Bounds {
            sub_object: sum.sub_object.saturating_add(kernel.bounds.sub_object),
            object: sum.object.saturating_add(kernel.bounds.object),
            pool: sum.pool.saturating_add(kernel.bounds.pool),
            address: sum.address.saturating_add(kernel.bounds.address),
        })
    }
}

impl KernelCoverage {
    /// Adds launches of the same kernel from another module or process.
    pub(crate) fn absorb(&mut self, other: KernelCoverage) {
        self.launches = self.launches.saturating_add(other.launches);
        self.unchecked_launches = self.unchecked_launches.saturating_add(other.unchecked_launches);
        self.proved_launches = self.proved_launches.saturating_add(other.proved_launches);
        self.gap = self.gap.take().or(other.gap);
        // Both describe the same instructions, so they are not summed. The weaker account is the honest one.
        let weakness = |bounds: Bounds| (bounds.address, bounds.pool, bounds.total());
        if weakness(other.bounds) > weakness(self.bounds) {
            self.bounds = other.bounds;
        }
        self.unchecked_instructions.extend(other.unchecked_instructions);
        if other.unchecked_calls.len() > self.unchecked_calls.len() {
            self.unchecked_calls = other.unchecked_calls;
        }
    }
}

impl Bounds {
    /// Each granularity's name and count, finest first.
    pub fn parts(&self) -> [(&'static str, u64); 4] {
        [("sub-object", self.sub_object), ("object", self.object), ("pool", self.pool), ("address only", self.address)]
    }

    /// All access instructions.
    pub fn total(&self) -> u64 {
        self.parts().iter().fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }
}

/// What a report that names no checks had.
fn only_memory() -> BTreeSet<Checker> {
    [Checker::Memory].into()
}
