//! The twins of one kernel in one context.
//!
//! The general twin suits any launch whose arguments resolve. Better ones assume a block size or a proof. They are
//! compiled in the background once the kernel has done enough work to pay for that, and loaded only when the device
//! is idle, since loading waits for every running kernel.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock, mpsc};

use capsan_cuda_abi::*;
use capsan_events::{Gap, Mode};
use capsan_instrument::{Kernel, ObjectKind, Options, Twin};
use parking_lot::Mutex;

use super::compile;
use super::function::{CACHE_CONFIG, Function, Unchecked};
use super::module::Module;
use super::program::{self, Built, Identity, Program};
use crate::context::Context;
use crate::launch::{Proofs, Removal, removal};
use crate::{hook, limits, memory, process, report};

/// The checks that a kernel must have run, counting each once for each thread, before a better twin is compiled.
const WORK_THAT_PAYS: u64 = 1 << 24;
/// The same for a first launch that uses shared memory, whose checks cost the most.
const FIRST_WORK_THAT_PAYS: u64 = 1 << 20;
/// How many better twins are tried for one kernel.
const MOST_BETTER: usize = 8;
/// The attributes that a program can set.
const SETTABLE: [u32; 7] = [
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
    CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
    CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
];

/// The twins of one kernel in one context.
pub struct Twins {
    /// The kernel.
    pub function: Arc<Function>,
    /// The context.
    pub context: Arc<Context>,
    /// The twin that was loaded with the kernel.
    pub general: Loaded,
    /// What clean launches have proved.
    pub proofs: Proofs,
    /// Whether the kernel has been launched.
    pub has_run: AtomicBool,
    module: Arc<Module>,
    program: Arc<Program>,
    original: CUfunction,
    /// Those of the general twin.
    options: Options,
    /// A twin with no more registers than the original, for a kernel whose blocks must all be resident.
    tight: OnceLock<Option<Loaded>>,
    /// Whether the program has asked how many blocks can be.
    minds_occupancy: AtomicBool,
    /// Twins that look up some of their roots.
    open: Mutex<Vec<(Vec<u32>, Loaded)>>,
    better: Mutex<Vec<(Wanted, Slot)>>,
    is_retired: AtomicBool,
    proved_counter: OnceLock<&'static AtomicU64>,
}

/// A twin that can be launched.
#[derive(Clone, Copy)]
pub struct Loaded {
    /// Its handle.
    pub function: CUfunction,
    /// Its name and number.
    pub identity: &'static Identity,
    /// Its sites.
    pub twin: &'static Twin,
    /// How to launch it.
    pub kernel: &'static Kernel,
    state: &'static LoadedState,
}

#[derive(Default)]
struct LoadedState {
    attributes_version: AtomicU64,
    /// The counters of its launches, without and with a pool's bounds.
    counters: [OnceLock<&'static AtomicU64>; 2],
}

/// What a better twin may assume.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Wanted {
    /// The block size.
    pub block: [u32; 3],
    /// That an earlier launch has proved its repeatable accesses.
    pub repeat: bool,
}

enum Slot {
    /// The work that it would have saved so far.
    Counting(u64),
    Compiling,
    Loaded(Loaded),
    /// It removes nothing, or cannot be loaded.
    Useless,
}

/// A better twin that waits for the device to be idle.
struct Compiled {
    twins: Arc<Twins>,
    wanted: Wanted,
    built: Built,
    image: Option<Vec<u8>>,
}

static COMPILED: Mutex<Vec<Compiled>> = Mutex::new(Vec::new());
static ANY_COMPILED: AtomicBool = AtomicBool::new(false);
static LOADED: AtomicU64 = AtomicU64::new(0);

static BACKGROUND: LazyLock<mpsc::Sender<(Arc<Twins>, Wanted)>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::channel::<(Arc<Twins>, Wanted)>();
    process::spawn("capsan-compile", move || {
        for (twins, wanted) in jobs {
            let _ = hook::barrier(|| {
                twins.compile_in_background(wanted);
                Ok(())
            });
        }
    });
    sender
});

/// The options that every twin has.
pub fn base_options() -> Options {
    Options { every_check: removal() == Removal::None, ..Options::default() }
}

/// Rises whenever a better twin becomes available.
pub fn twins_loaded() -> u64 {
    LOADED.load(Ordering::Acquire)
}

/// Loads the better twins that are ready, if nothing is running in their context.
pub fn load_compiled(context: &Context) {
    if !ANY_COMPILED.load(Ordering::Acquire) || !context.is_idle() {
        return;
    }
    let ready: Vec<_> = {
        let mut compiled = COMPILED.lock();
        compiled.retain(|it| !it.twins.is_retired.load(Ordering::Acquire));
        let ready = compiled.extract_if(.., |it| it.twins.context.handle == context.handle).collect();
        ANY_COMPILED.store(!compiled.is_empty(), Ordering::Release);
        ready
    };
    for Compiled { twins, wanted, built, image } in ready {
        twins.settle(wanted, twins.load_built(&built, image.as_deref()).ok());
    }
}

impl Twins {
    /// Loads the general twin of a kernel. Its context is current.
    pub fn load(
        function: &Arc<Function>,
        module: &Arc<Module>,
        program: Arc<Program>,
        original: CUfunction,
        context: &Arc<Context>,
    ) -> Result<Arc<Self>, Gap> {
        let name = function.name.to_string_lossy();
        // Saying which roots were used costs time, and matters only where a free can overtake a launch.
        let has_usage = module.whole.is_some() || memory::may_overtake();
        let max_threads = attribute(original, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK).map(i32::cast_unsigned);
        let options = Options { max_threads, without_usage: !has_usage, ..base_options() };
        let general = match &module.whole {
            Some((kernels, _)) => Loaded::new(original, kernels.iter().find(|kernel| kernel.name == name), context)?,
            None => program::announced(&name, || {
                let built = program.build(Some(&name), &options)?;
                load_built(&built, None, function, module, context)
            })?,
        };
        Ok(Arc::new(Self {
            function: Arc::clone(function),
            context: Arc::clone(context),
            general,
            proofs: Proofs::default(),
            has_run: false.into(),
            module: Arc::clone(module),
            program,
            original,
            options,
            tight: OnceLock::new(),
            minds_occupancy: false.into(),
            open: Mutex::default(),
            better: Mutex::default(),
            is_retired: false.into(),
            proved_counter: OnceLock::new(),
        }))
    }

    /// Whether the general twin has taken the original's place, and is all there is.
    pub fn is_whole(&self) -> bool {
        self.module.whole.is_some()
    }

    /// Whether the twins can say which roots they used.
    pub fn has_usage(&self) -> bool {
        !self.options.without_usage
    }

    /// The twin for a launch about which nothing more is known.
    pub fn plain(&self) -> Loaded {
        self.tight.get().copied().flatten().unwrap_or(self.general)
    }

    /// A twin that looks up at least these roots by itself.
    pub fn open<I: Iterator<Item = u32>>(&self, roots: impl Fn() -> I) -> Result<Loaded, Gap> {
        let mut open = self.open.lock();
        if let Some((_, loaded)) = open.iter().find(|(looked_up, _)| roots().all(|root| looked_up.contains(&root))) {
            return Ok(*loaded);
        }
        // Each covers those before it, so there are no more of them than roots.
        let mut unresolved: Vec<u32> =
            roots().chain(open.last().into_iter().flat_map(|(roots, _)| roots.clone())).collect();
        unresolved.sort_unstable();
        unresolved.dedup();
        let loaded = self
            .load_now(Options { unresolved: unresolved.clone(), ..self.options.clone() }, self.tight.get().is_some())?;
        open.push((unresolved, loaded));
        Ok(loaded)
    }

    /// The better twin, if it is there. If it is not, `threads` count towards making it.
    pub fn better(self: &Arc<Self>, wanted: Wanted, threads: u64) -> Option<Loaded> {
        let work = threads.saturating_mul(self.general.checks());
        let mut better = self.better.lock();
        let index = match better.iter().position(|(other, _)| *other == wanted) {
            Some(index) => index,
            None if better.len() < MOST_BETTER && work > 0 && self.tight.get().is_none() => {
                better.push((wanted, Slot::Counting(0)));
                better.len() - 1
            }
            None => return None,
        };
        let so_far = match &mut better[index].1 {
            Slot::Loaded(loaded) => return Some(*loaded),
            Slot::Compiling | Slot::Useless => return None,
            Slot::Counting(so_far) => std::mem::replace(so_far, so_far.saturating_add(work)),
        };
        let is_shared = |kind| matches!(kind, ObjectKind::Shared | ObjectKind::DynamicShared | ObjectKind::AllShared);
        let pays_at_once = || {
            !self.has_run.load(Ordering::Relaxed)
                && work >= FIRST_WORK_THAT_PAYS
                && self.general.twin.objects.iter().any(|object| is_shared(object.kind))
                && self.context.is_idle()
        };
        let is_urgent = removal() == Removal::Eager || pays_at_once();
        if !is_urgent && so_far < WORK_THAT_PAYS {
            return None;
        }
        better[index].1 = Slot::Compiling;
        drop(better);
        if !is_urgent {
            let _ = BACKGROUND.send((Arc::clone(self), wanted));
            return None;
        }
        let load = || self.load_built(&self.build_better(wanted)?, None).ok();
        self.settle(wanted, program::announced(&self.general.identity.name, load))
    }

    /// Whether a better twin has been tried, and was no better.
    pub fn is_useless(&self, wanted: Wanted) -> bool {
        self.better.lock().iter().any(|(other, slot)| *other == wanted && matches!(slot, Slot::Useless))
    }

    /// Switches to twins with no more registers than the original. Returns whether that is a change.
    pub fn tighten(&self) -> bool {
        let mut is_new = false;
        let tight = self.tight.get_or_init(|| {
            is_new = true;
            self.load_now(self.options.clone(), true).ok()
        });
        if is_new {
            self.open.lock().clear();
            self.better.lock().clear();
        }
        is_new && tight.is_some()
    }

    /// Sees to it that as many blocks of the twin are resident as of the original.
    pub fn keep_occupancy(&self, threads: i32, shared: usize) {
        if self.is_whole() || self.tight.get().is_some() {
            return;
        }
        if !self.minds_occupancy.swap(true, Ordering::Relaxed) {
            self.better.lock().retain(|(_, slot)| !matches!(slot, Slot::Loaded(loaded) if self.is_hungrier(loaded)));
        }
        self.copy_attributes(&self.general);
        let blocks =
            |function| query!(cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared)).unwrap_or(0);
        if blocks(self.general.function) < blocks(self.original) {
            self.tighten();
        }
    }

    /// Gives a twin the attributes that the program has given the original.
    #[inline]
    pub fn copy_attributes(&self, loaded: &Loaded) {
        let version = self.function.attributes_version.load(Ordering::Acquire);
        if loaded.state.attributes_version.load(Ordering::Acquire) == version || self.is_whole() {
            return;
        }
        let _entered = self.context.enter();
        for name in SETTABLE {
            if let Ok(value) = query!(cuFuncGetAttribute(name, self.original))
                && attribute(loaded.function, name) != Some(value)
            {
                let _ = cuda!(cuFuncSetAttribute(loaded.function, name, value));
            }
        }
        for (_, &config) in self.function.attributes.lock().iter().filter(|((.., name), _)| *name == CACHE_CONFIG) {
            let _ = cuda!(cuFuncSetCacheConfig(loaded.function, config.cast_unsigned()));
        }
        loaded.state.attributes_version.store(version, Ordering::Release);
    }

    /// The counter of a twin's launches.
    #[inline]
    pub fn counter(&self, loaded: &Loaded, pool_bounds: bool) -> &'static AtomicU64 {
        loaded.state.counters[usize::from(pool_bounds)].get_or_init(|| {
            let (accesses, unchecked) = (loaded.kernel.accesses, loaded.kernel.unchecked.clone());
            self.count_as(Mode::Checked { accesses, unchecked, pool_bounds })
        })
    }

    /// The counter of launches that run the original with a proof.
    #[inline]
    pub fn proved_counter(&self) -> &'static AtomicU64 {
        self.proved_counter.get_or_init(|| self.count_as(Mode::Proved))
    }

    /// The kernel as it runs when no twin will.
    pub fn unchecked(&self, gap: Gap) -> Unchecked {
        Unchecked::new(&self.function, Some(self.original), gap)
    }

    /// Stops work on a kernel whose module or context is gone.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Release);
    }

    fn count_as(&self, mode: Mode) -> &'static AtomicU64 {
        report::counter(&self.general.identity.name, self.module.origin.as_deref(), mode)
    }

    fn load_now(&self, mut options: Options, is_tight: bool) -> Result<Loaded, Gap> {
        if is_tight {
            options.max_registers = attribute(self.original, CU_FUNC_ATTRIBUTE_NUM_REGS).map(i32::cast_unsigned);
        }
        let name = &self.general.identity.name;
        program::announced(name, || self.load_built(&self.program.build(Some(name), &options)?, None))
    }

    fn load_built(&self, built: &Built, image: Option<&[u8]>) -> Result<Loaded, Gap> {
        let _entered = self.context.enter();
        load_built(built, image, &self.function, &self.module, &self.context)
    }

    /// The twin for `wanted`, if it has fewer checks than those that would run without it.
    fn build_better(&self, wanted: Wanted) -> Option<Built> {
        let name = &self.general.identity.name;
        let max_threads = Some(wanted.block.iter().product());
        let options = Options { max_threads, block: Some(wanted.block), repeat: wanted.repeat, ..self.options.clone() };
        let built = self.program.build(Some(name), &options).ok()?;
        let (_, kernel) = built.kernels.first()?.tables?;
        (checks(kernel) < self.general.checks()).then_some(built)
    }

    fn compile_in_background(self: &Arc<Self>, wanted: Wanted) {
        let Some(built) = self.build_better(wanted) else {
            self.settle(wanted, None);
            return;
        };
        let image = process::while_driver_is_up(|| {
            let _entered = (!self.is_retired.load(Ordering::Acquire)).then(|| self.context.enter())?;
            compile::without_loading(&built.ptx, self.context.arch)
        });
        let mut compiled = COMPILED.lock();
        compiled.push(Compiled { twins: Arc::clone(self), wanted, built, image: image.flatten() });
        ANY_COMPILED.store(true, Ordering::Release);
    }

    fn settle(&self, wanted: Wanted, loaded: Option<Loaded>) -> Option<Loaded> {
        let loaded =
            loaded.filter(|loaded| !(self.minds_occupancy.load(Ordering::Relaxed) && self.is_hungrier(loaded)));
        let mut better = self.better.lock();
        let (_, slot) = better.iter_mut().find(|(other, _)| *other == wanted)?;
        *slot = loaded.map_or(Slot::Useless, Slot::Loaded);
        LOADED.fetch_add(1, Ordering::AcqRel);
        loaded
    }

    fn is_hungrier(&self, loaded: &Loaded) -> bool {
        let registers = |function| attribute(function, CU_FUNC_ATTRIBUTE_NUM_REGS);
        registers(loaded.function) > registers(self.general.function).max(registers(self.original))
    }
}

impl Loaded {
    fn new(function: CUfunction, identity: Option<&'static Identity>, context: &Context) -> Result<Self, Gap> {
        let (identity, (twin, kernel)) = identity.and_then(|it| Some((it, it.tables?))).ok_or(Gap::NoPtx)?;
        if kernel.dynamic_stack {
            limits::raise(context, CU_LIMIT_STACK_SIZE);
        }
        if kernel.allocates {
            limits::raise(context, CU_LIMIT_MALLOC_HEAP_SIZE);
        }
        Ok(Self { function, identity, twin, kernel, state: Box::leak(Box::default()) })
    }

    fn checks(&self) -> u64 {
        checks(self.kernel)
    }
}

fn load_built(
    built: &Built,
    image: Option<&[u8]>,
    function: &Function,
    module: &Module,
    context: &Context,
) -> Result<Loaded, Gap> {
    let refused = |error: CUresult| Gap::NotLoaded(error.to_string());
    // The limits are raised first: the driver may fix the heap's size when it loads a module that uses it.
    let loaded = Loaded::new(CUfunction::NULL, built.kernels.first(), context)?;
    let compiled = image.and_then(|image| query!(cuModuleLoadData(image.as_ptr().cast())).ok());
    let twin = compiled.map_or_else(|| compile::load_module(&built.ptx, context.arch), Ok)?;
    module.adopt(twin, loaded.identity, context).map_err(refused)?;
    Ok(Loaded { function: query!(cuModuleGetFunction(twin, function.name.as_ptr())).map_err(refused)?, ..loaded })
}

fn attribute(function: CUfunction, name: u32) -> Option<i32> {
    query!(cuFuncGetAttribute(name, function)).ok()
}

fn checks(kernel: &Kernel) -> u64 {
    let accesses = kernel.accesses;
    u64::from(accesses.sub_object + accesses.object + accesses.address)
}
