//! Turns the runtime's events, with raw addresses and mangled names, into the report's terms.

use std::path::Path;

use capsan_events::{self as events, Accesses, Mode, Permissions, TableReason};
use capsan_report::{
    Access, Address, Bounds, Builder, Caveat, CaveatKind, Check, Checker, Finding, Frame, Gap, GapKind, Hazard,
    HeapCost, KernelCoverage, Kind, Launch, Moment, Object, Operation, Other, Refusal, Storage, Thread, Warning,
    WarningKind, names, wording,
};

use super::trouble;
use crate::sources::Sources;
use crate::symbols::{Stack, Symbolizer};

/// Maps each variant of one of the events' enums to its namesake in the report. The two are separate types because
/// the report's are a stored format, and the events' may change with any build.
macro_rules! namesake {
    ($value:expr, $name:ident: $($variant:ident)|+) => {
        match $value { $(events::$name::$variant { .. } => $name::$variant),+ }
    };
}

const OPERATIONS: [(Permissions, Operation); 3] = [
    (Permissions::READ, Operation::Read),
    (Permissions::WRITE, Operation::Write),
    (Permissions::ATOMIC, Operation::Atomic),
];

#[derive(Default)]
pub struct Translator {
    symbols: Symbolizer,
    sources: Sources,
}

/// What one of the runtime's warnings amounts to.
pub enum Doubt {
    Warning(Box<Warning>),
    Caveat(Caveat),
}

impl Translator {
    pub fn finding(&mut self, event: &events::Finding) -> Finding {
        let kind = namesake!(event.kind, Kind: OutOfBounds | UseAfterFree | UseAfterScope | DoubleFree | InvalidFree
            | Permission | Misaligned | WildPointer | Leak | HardwareFault | Uninitialised | Race | Barrier);
        let own = events::Other {
            access: event.access,
            device_frames: event.device_frames.clone(),
            thread: event.thread,
            launch: event.launch.clone(),
            call: event.call.clone(),
        };
        let Other { frames, access, thread, launch, call } = self.place(&own, kind);
        let (mask, absent_lanes) = match event.hazard {
            Some(events::Hazard::NotInMask(mask)) => (Some(mask), None),
            Some(events::Hazard::NeverArrives { mask, absent }) => (Some(mask), Some(absent)),
            _ => (None, None),
        };
        let mut finding = Finding {
            count: event.leaked.map_or(1, |(objects, _)| objects),
            threads: event.threads,
            leaked_bytes: event.leaked.map(|(_, bytes)| bytes),
            failed: event.failed.map(|check| {
                namesake!(check, Check: Bounds | Tag | ExactBound | Permission | Lifetime | StreamOrder | Alignment
                    | AllocationOrder | Provenance | Canary | Header | Derivation | Allocator)
            }),
            hazard: event.hazard.map(|hazard| {
                namesake!(hazard, Hazard: Branch | Address | Stored | InWarp | InBlock | InCluster | InGrid
                    | NarrowScope | CopyInFlight | BulkInFlight | SignalInFlight | ProductInFlight | BetweenStreams
                    | BetweenNodes | DifferentBarriers | Deadlock | NotInMask | NeverArrives)
            }),
            other: event.other.as_ref().map(|other| self.place(other, kind)),
            mask,
            absent_lanes,
            access,
            pointer: event.pointer.map(Address),
            call,
            launch,
            thread,
            object: event.object.as_ref().map(|object| self.object(object)),
            argument: super::argument::of(event),
            neighbours: event.neighbours.iter().map(|object| self.object(object)).collect(),
            detail: event.detail.clone(),
            other_suspects: Some(event.other_suspects).filter(|launches| *launches > 0),
            ..Finding::new(kind, frames)
        };
        if event.is_relative {
            finding.forget_addresses();
        }
        finding
    }

    /// Adds source text. It is a step of its own, since repeats and suppressed findings need none.
    pub fn quote(&mut self, finding: &mut Finding) {
        finding.stacks_mut().for_each(|stack| self.sources.quote(stack));
    }

    pub fn warning(&mut self, event: &events::Warning) -> Doubt {
        let caveat = |kind, detail| Doubt::Caveat(Caveat { kind, count: 1, detail });
        let (kind, launch, object, detail) = match event {
            events::Warning::FreedArgument { launch, pointer, object } => (
                WarningKind::FreedArgument,
                Some(launch),
                Some(object),
                format!("the argument is {}", Address(*pointer)),
            ),
            events::Warning::Stalled { launch, seconds } => {
                (WarningKind::Stalled, Some(launch), None, format!("it was given {seconds} s"))
            }
            events::Warning::FaultsDropped => (WarningKind::FaultsDropped, None, None, String::new()),
            events::Warning::SharedAllocation { launch, .. } => {
                return caveat(CaveatKind::SharedAllocation, format!("`{}`", names::short(&launch.kernel)));
            }
            events::Warning::WholePoolCopy => return caveat(CaveatKind::WholePoolCopy, String::new()),
            events::Warning::DoubtfulAccess(kernel) => {
                return caveat(CaveatKind::DoubtfulAccess, format!("`{}`", names::short(kernel)));
            }
            events::Warning::InnerScopes => return caveat(CaveatKind::InnerScopes, String::new()),
            events::Warning::UnjudgedStreams => return caveat(CaveatKind::UnjudgedStreams, String::new()),
            events::Warning::Unjudged(omission) => {
                return caveat(CaveatKind::UnjudgedHazards, trouble::omitted(*omission).to_owned());
            }
            events::Warning::SharedMemoryWritten => return caveat(CaveatKind::SharedWithProcess, String::new()),
            events::Warning::TestSwitch(name) => return caveat(CaveatKind::TestSwitch, name.clone()),
            events::Warning::RaggedTensor => return caveat(CaveatKind::RaggedTensor, String::new()),
            events::Warning::UnknownMap => return caveat(CaveatKind::UnknownMap, String::new()),
            events::Warning::OtherAllocator => return caveat(CaveatKind::OtherAllocator, String::new()),
            events::Warning::ReusedHostBlock => return caveat(CaveatKind::ReusedHostBlock, String::new()),
            events::Warning::LoadedPointer(kernel) => {
                return caveat(CaveatKind::LoadedPointer, format!("`{}`", names::short(kernel)));
            }
            events::Warning::PolicyMargin => return caveat(CaveatKind::PolicyMargin, String::new()),
            events::Warning::UnjudgedHostFree => return caveat(CaveatKind::UnjudgedFree, String::new()),
            events::Warning::StaticRuntime => return caveat(CaveatKind::StaticRuntime, String::new()),
            events::Warning::StaticLibrary(which) => return caveat(CaveatKind::StaticLibrary, which.clone()),
            events::Warning::UncheckedCall(call) => return caveat(CaveatKind::UncheckedCall, call.clone()),
            events::Warning::ModuleRefused(error) => return caveat(CaveatKind::RefusedModule, error.clone()),
            events::Warning::Lost { loss, cause } => return caveat(CaveatKind::Fallback, trouble::lost(*loss, cause)),
            events::Warning::PoolNotHooked { framework, reason } => {
                return caveat(CaveatKind::PoolBounds, format!("{framework}: {reason}"));
            }
        };
        let (kernel, mut frames) = launch.map(|launch| self.launch(launch)).map(|it| (it.kernel, it.frames)).unzip();
        let mut object = object.map(|object| self.object(object));
        let life = object.iter_mut().flat_map(|object| object.allocated.iter_mut().chain(&mut object.freed));
        frames.iter_mut().chain(life.map(|moment| &mut moment.frames)).for_each(|stack| self.sources.quote(stack));
        let frames = frames.unwrap_or_default();
        Doubt::Warning(Box::new(Warning { kind, message: String::new(), count: 1, kernel, detail, frames, object }))
    }

    pub fn launch(&mut self, launch: &events::LaunchInfo) -> Launch {
        let kernel = names::short(&launch.kernel);
        let mut frames = self.stack(&launch.stack).frames;
        // nvcc gives each kernel a host function of the same name, which only forwards the launch.
        let is_namesake = |name: &String| names::unqualified(name) == names::unqualified(&kernel);
        if frames
            .first()
            .is_some_and(|frame| frame.module.is_some() && frame.function.as_ref().is_some_and(is_namesake))
        {
            frames.remove(0);
        }
        let (grid, block) = launch.shape.unzip();
        let (symbol, number, in_graph) = (launch.kernel.clone(), launch.number, launch.in_graph);
        Launch { kernel, symbol, number, grid, block, in_graph, frames }
    }

    pub fn object(&mut self, object: &events::Object) -> Object {
        let freed = object.freed.as_ref().map(|call| self.moment(call));
        Object {
            storage: namesake!(object.storage, Storage: Device | Managed | Pinned | Host | Mapped | Pool | SubObject
                | DeviceHeap | Global | Constant | Shared | DynamicShared | Stack | Parameter | Other),
            name: object.name.as_deref().map(names::variable),
            base: Address(object.base),
            size: object.size,
            permissions: (object.permissions != Permissions::ALL).then(|| operations(object.permissions)),
            generation: object.generation,
            allocated: object.allocated.as_ref().map(|call| self.moment(call)),
            freed: freed.or_else(|| (!object.live).then(Moment::default)),
        }
    }

    /// Either place of a finding.
    fn place(&mut self, event: &events::Other, kind: Kind) -> Other {
        let launch = event.launch.as_ref().map(|launch| self.launch(launch));
        let call = event.call.as_ref().map(|call| self.moment(call));
        let frames = match (&call, &launch) {
            _ if !event.device_frames.is_empty() => self.source_frames(&event.device_frames),
            (Some(call), _) => call.frames.clone(),
            (None, Some(launch)) => launch.frames.clone(),
            (None, None) => Vec::new(),
        };
        let access = event.access.map(|access| Access {
            operation: match operations(access.needs)[..] {
                [Operation::Read, Operation::Write] if kind.checker() != Checker::Memory && call.is_none() => {
                    Operation::Atomic
                }
                [.., last] => last,
                [] => Operation::Read,
            },
            size: access.size,
            address: access.address.map(Address),
            alignment: (kind == Kind::Misaligned).then_some(access.align),
        });
        let thread = event.thread.map(|(block, thread)| Thread { block, thread });
        Other { frames, access, thread, launch, call: call.and_then(|call| call.call) }
    }

    fn moment(&mut self, call: &events::Call) -> Moment {
        let (name, frames) = match self.stack(&call.stack) {
            host if call.device_frames.is_empty() => (host.call.filter(|_| call.name.starts_with("cu")), host.frames),
            _ => (None, self.source_frames(&call.device_frames)),
        };
        let name = name.or_else(|| Some(call.name.clone()).filter(|name| !name.is_empty()));
        Moment { call: name, after_launches: Some(call.after_launches), frames }
    }

    /// Machine frames, and then Python's. Beside those, the interpreter's and frameworks' own frames are noise.
    fn stack(&mut self, stack: &events::Stack) -> Stack {
        let mut host = self.symbols.stack(stack.native.iter().map(|frame| (Path::new(&frame.module), frame.offset)));
        self.sources.classify(&mut host.frames);
        if !stack.python.is_empty() {
            let in_interpreter = |frame: &Frame| frame.module.as_deref().is_some_and(is_interpreter);
            host.frames.truncate(host.frames.iter().position(in_interpreter).unwrap_or(usize::MAX));
            // Some wheels keep the debug information of the machine that built them.
            host.frames.retain(|frame| frame.file.as_ref().is_some_and(|file| Path::new(file).exists()));
            host.frames.extend(self.source_frames(&stack.python));
        }
        host
    }

    pub fn source_frames(&mut self, frames: &[events::SourceFrame]) -> Vec<Frame> {
        let known = |number: u32| (number > 0).then_some(number);
        let frames = frames.iter().map(|frame| Frame {
            function: Some(names::short(&frame.function)).filter(|name| !name.is_empty()),
            file: frame.file.clone(),
            line: known(frame.line),
            column: known(frame.column),
            ptx_line: known(frame.ptx_line),
            ..Frame::default()
        });
        let mut frames: Vec<_> = frames.collect();
        self.sources.classify(&mut frames);
        frames
    }
}

/// Adds one process's totals to the report.
pub fn coverage(translator: &mut Translator, coverage: &events::Coverage, builder: &mut Builder) {
    for runs in &coverage.kernels {
        let launches = runs.launches;
        let row = match &runs.mode {
            Mode::Checked { accesses, unchecked, pool_bounds } => {
                checked(&runs.kernel, accesses, unchecked, *pool_bounds)
            }
            Mode::Proved { unchecked } => KernelCoverage {
                proved_launches: launches,
                ..checked(&runs.kernel, &Accesses::default(), unchecked, false)
            },
            Mode::Refused { launch, error } => {
                builder.refusal(Refusal { launch: translator.launch(launch), error: error.clone(), count: launches });
                continue;
            }
            Mode::OnHost => {
                builder.host_operator(runs.kernel.clone(), launches);
                continue;
            }
            Mode::Call => {
                builder.library_call(runs.kernel.clone(), launches);
                continue;
            }
            Mode::InCall => {
                builder.launches_in_calls(launches);
                continue;
            }
            Mode::Unchecked(why) => {
                KernelCoverage { unchecked_launches: launches, gap: Some(gap(why)), ..row(&runs.kernel) }
            }
        };
        builder.kernel(KernelCoverage { launches, origin: runs.origin.clone(), ..row });
    }

    let heap = &coverage.heap;
    if let Some(reason) = heap.table {
        let detail = match reason {
            TableReason::Requested => "--heap table",
            TableReason::Wsl => "WSL2 cannot reserve the tagged zones",
            TableReason::NoZones => "the driver did not reserve the tagged zones",
            TableReason::NoAliases => "the driver's mappings failed their trial",
        };
        builder.caveat(Caveat { kind: CaveatKind::TableHeap, count: 1, detail: detail.to_owned() });
    }
    let counts = [
        (CaveatKind::SweptReuse, heap.swept_reuse),
        (CaveatKind::ForcedReuse, heap.forced_reuse),
        (CaveatKind::UnjudgedFree, heap.unjudged_frees),
        (CaveatKind::ReusedBlock, heap.reused_blocks),
        (CaveatKind::LateRevocation, heap.lenient_launches),
    ];
    for (kind, count) in counts {
        if count > 0 {
            builder.caveat(Caveat { kind, count, detail: String::new() });
        }
    }
    if heap.allocations > 0 {
        let seconds = |nanoseconds: u64| nanoseconds as f64 / 1e9;
        let latency = heap.allocation_latency;
        builder.heap(HeapCost {
            seconds: heap.seconds,
            allocations: heap.allocations,
            peak_live_bytes: heap.peak_live_bytes,
            metadata_bytes: heap.metadata_bytes,
            padding_bytes: heap.padding_bytes,
            freed_bytes: heap.freed_bytes,
            peak_quarantine_bytes: heap.peak_quarantine_bytes,
            mean_quarantine_bytes: heap.mean_quarantine_bytes,
            sweeps: heap.sweeps.count,
            sweep_seconds: seconds(heap.sweeps.total_nanoseconds),
            longest_sweep_seconds: seconds(heap.sweeps.max_nanoseconds),
            mean_allocation_seconds: seconds(latency.total_nanoseconds) / latency.count.max(1) as f64,
            longest_allocation_seconds: seconds(latency.max_nanoseconds),
        });
    }
}

/// A kernel's row, with nothing counted yet.
pub fn row(symbol: &str) -> KernelCoverage {
    KernelCoverage { kernel: names::short(symbol), symbol: symbol.to_owned(), ..KernelCoverage::default() }
}

/// The row of a kernel that has a twin. With `in_pool`, its objects may be whole pools.
pub fn checked(symbol: &str, accesses: &Accesses, unchecked: &[(String, u32)], in_pool: bool) -> KernelCoverage {
    // An access is proved against its own object, so it is as tightly bounded as a checked one.
    let (object, pool) = if in_pool { (0, accesses.object) } else { (accesses.object, 0) };
    let bounds = Bounds {
        sub_object: accesses.sub_object.into(),
        object: u64::from(object) + u64::from(accesses.proved),
        pool: pool.into(),
        address: accesses.address.into(),
    };
    let mut kernel = KernelCoverage { bounds, ..row(symbol) };
    for (name, count) in unchecked {
        match name.strip_prefix("call ") {
            Some(function) => kernel.unchecked_calls.push(names::short(function)),
            None => *kernel.unchecked_instructions.entry(name.clone()).or_default() += u64::from(*count),
        }
    }
    kernel
}

pub fn gap(gap: &events::Gap) -> Gap {
    let (kind, detail) = match gap {
        events::Gap::NoPtx => (GapKind::NoPtx, ""),
        events::Gap::OtherPtx(detail) => (GapKind::OtherPtx, detail.as_str()),
        events::Gap::OtherDevice(detail) => (GapKind::OtherDevice, detail.as_str()),
        events::Gap::BadImage(detail) => (GapKind::Malformed, detail.as_str()),
        events::Gap::NotRewritten(detail) | events::Gap::NotLoaded(detail) => (GapKind::NotRewritten, detail.as_str()),
        events::Gap::TooLarge(bytes) => {
            return Gap { kind: GapKind::TooLarge, detail: format!("{} of PTX", wording::size(*bytes)) };
        }
        events::Gap::Filtered => (GapKind::Filtered, ""),
        events::Gap::UnknownModule => (GapKind::Other, "loaded by a call that capsan does not see"),
    };
    Gap { kind, detail: detail.to_owned() }
}

fn operations(permissions: Permissions) -> Vec<Operation> {
    OPERATIONS.iter().filter(|(needed, _)| permissions.contains(*needed)).map(|(_, operation)| *operation).collect()
}

fn is_interpreter(module: &str) -> bool {
    let name = module.rsplit('/').next().unwrap_or(module);
    ["python", "libpython", "_ctypes", "libffi"].iter().any(|prefix| name.starts_with(prefix))
}
