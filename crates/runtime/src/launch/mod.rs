//! Launches. In the steady state this path allocates nothing, takes no lock that other kernels share, and never waits.

mod arguments;
mod choice;
mod log;
mod proof;
mod racing;
mod scan;
mod tensor_map;

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use capsan_cuda_abi::*;
use capsan_events::{Gap, Token};
use capsan_order::Point;
use rustc_hash::FxHashMap;

pub use self::arguments::{Arguments, Given, resolve};
pub use self::choice::{Choice, Removal, Run, Shape, audit, choose, is_audited, removal};
pub use self::log::{Entry, Launch, count, entries, entry, last_unchecked, record, take_numbers};
pub use self::proof::Proofs;
pub use self::racing::{Launcher, await_launchers};
pub use self::scan::{before_unchecked, warn_of_freed};
pub use self::tensor_map::{report_freed_tensor, tensors_in};
use crate::code::{self, Instance, Loaded, Plan, Twins, Unchecked};
use crate::driver::{Status, real};
use crate::fence::Fence;
use crate::hook::{Call, Forward, Hook, with_local};
use crate::memory::{self, Evidence, Use};
use crate::stack::StackId;
use crate::stream::{self, Stream};
use crate::{context, faults, graph, limits, report, wait};

/// This module's entry points.
pub const ALL_HOOKS: &[&[Hook]] = &[HOOKS, tensor_map::HOOKS];

/// One launch, as the program asked for it.
struct Request {
    function: CUfunction,
    config: CUlaunchConfig,
    given: Given,
    is_cooperative: bool,
    stack: StackId,
}

/// What a thread keeps between launches.
#[derive(Default)]
struct Local {
    epoch: u64,
    instances: FxHashMap<(CUfunction, CUcontext), Arc<Instance>>,
    arguments: Arguments,
    launcher: Launcher,
}

thread_local! {
    static LOCAL: RefCell<Local> = RefCell::default();
}

hooks! { call, forward;
    cuLaunchKernel | cuLaunchKernel_ptsz(
        function: CUfunction, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32, shared: u32,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    ) => {
        let config = config([x, y, z], [width, height, depth], shared, stream);
        launch(call, function, config, Given::new(parameters, extra), false, forward)
    };
    cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: CUfunction, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32, shared: u32,
        stream: CUstream, parameters: *mut *mut c_void,
    ) => {
        let config = config([x, y, z], [width, height, depth], shared, stream);
        launch(call, function, config, Given::new(parameters, std::ptr::null_mut()), true, forward)
    };
    cuLaunchKernelEx | cuLaunchKernelEx_ptsz(
        config: *const CUlaunchConfig, function: CUfunction, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    ) => match config.as_ref() {
        Some(config) => launch(call, function, *config, Given::new(parameters, extra), false, forward),
        None => forward(),
    };
    cuLaunchCooperativeKernelMultiDevice(launches: *mut CUDA_LAUNCH_PARAMS, count: u32, flags: u32)
        => forward().map(|()| std::slice::from_raw_parts(launches, count as usize).iter().for_each(|launch| {
            count_unseen(launch.function, call.stream(launch.hStream), "it spans several devices");
        }));
}

/// Does what must come before a twin runs in `stream`. If it looks pointers up, its launch must then be noted.
#[inline]
pub fn before_twin(stream: &Arc<Stream>, allocates: bool, looks_up: bool) -> Status {
    if allocates {
        limits::prepare_malloc(&stream.context)?;
    }
    if looks_up { memory::publish(stream) } else { Ok(()) }
}

/// Waits for a launch, if the user asked for that. The program finds an error when it next waits itself.
#[inline]
pub fn block_if_asked(stream: &Stream) {
    if report::settings().blocking_launches
        && wait::for_stream(stream).inspect_err(|&error| faults::notice(error)).is_ok()
    {
        memory::check_canaries(crate::heap::Canaries::All);
    }
}

/// # Safety
/// The attributes in `config` are as the driver would take them.
unsafe fn launch(
    call: Call,
    function: CUfunction,
    mut config: CUlaunchConfig,
    given: Given,
    is_cooperative: bool,
    forward: impl Forward,
) -> Status {
    config.hStream = call.stream(config.hStream);
    if config.attrs.is_null() {
        config.numAttrs = 0;
    }
    let (Ok(stream), false) = (stream::get(config.hStream), function.is_null()) else {
        return forward().inspect(|()| count_unseen(function, config.hStream, "capsan could not set up its context"));
    };
    // A storm of faulting launches would otherwise fill the ring.
    faults::drain(&stream.context);
    let request = Request { function, config, given, is_cooperative, stack: StackId::capture() };
    with_local(&LOCAL, |Local { epoch, instances, arguments, launcher }| {
        if std::mem::replace(epoch, context::epoch()) != *epoch {
            instances.clear();
        }
        let key = (function, stream.context.handle);
        let instance = instances
            .entry(key)
            .and_modify(|known| {
                if known.is_provisional {
                    *known = code::instance(function.0, &stream.context);
                }
            })
            .or_insert_with(|| code::instance(function.0, &stream.context));
        if stream.is_capturing() {
            return capture(&request, instance, &stream, arguments, forward);
        }
        let status = match &instance.plan {
            Plan::Checked(twins) => launcher.while_launching(|| checked(&request, twins, &stream, arguments, &forward)),
            Plan::Unchecked(kernel) => unchecked(&request, kernel, &stream, arguments, &forward),
        };
        arguments.objects.clear();
        status?;
        request.forget_events();
        block_if_asked(&stream);
        Ok(())
    })
}

fn checked(
    request: &Request,
    twins: &Arc<Twins>,
    stream: &Arc<Stream>,
    arguments: &mut Arguments,
    forward: &impl Forward,
) -> Status {
    let (context, general) = (&stream.context, &twins.general);
    if !arguments.read(&general.kernel.parameters, request.given) {
        return forward();
    }
    arguments.resolve(general.kernel, context);
    let shape = request.shape();
    let mut launch = Launch {
        kernel: general.identity,
        number: 0,
        in_graph: false,
        stack: request.stack,
        grid: shape.grid,
        block: shape.block,
    };
    if !twins.has_run.load(Ordering::Relaxed) {
        scan::warn_of_arena(&launch, arguments);
    }
    if let Some(freed) = tensors_in(general, arguments).find(|object| !object.is_live()) {
        report_freed_tensor(&Launch { number: count() + 1, ..launch }, &freed);
        twins.counter(general, false).fetch_add(1, Ordering::Relaxed);
        take_numbers(1);
        return Ok(());
    }

    let wants_evidence = twins.has_usage() && arguments.objects.iter().flatten().any(memory::Object::wants_evidence);
    let Choice { run, proved_uses, would_prove } = choose(twins, &shape, arguments, wants_evidence, 1);
    launch.number = take_numbers(1);
    let mut usage = None;
    let (point, counter) = match run {
        Run::Original => {
            forward()?;
            (stream.order.enqueue(), twins.proved_counter())
        }
        Run::Twin(loaded) | Run::Audited(loaded) => {
            audit(Token::of_launch(loaded.identity.number, launch.number), matches!(run, Run::Audited(_)));
            launch.kernel = loaded.identity;
            usage = wants_evidence.then(|| context.usage.take(context, arguments.roots.len())).flatten();
            match submit(
                request,
                twins,
                &loaded,
                stream,
                arguments,
                launch.number,
                usage.map_or(0, |(_, address)| address),
            ) {
                Ok(point) => (point, twins.counter(&loaded, arguments.has_pool_bounds())),
                Err(error) if twins.is_whole() => return Err(error),
                Err(CUresult::LAUNCH_OUT_OF_RESOURCES | CUresult::COOPERATIVE_LAUNCH_TOO_LARGE) if twins.tighten() => {
                    return checked(request, twins, stream, arguments, forward);
                }
                // If the original is refused too, the program gets that error and nothing is counted.
                Err(error) => {
                    return unchecked(
                        request,
                        &twins.unchecked(Gap::NotLoaded(error.to_string())),
                        stream,
                        arguments,
                        forward,
                    );
                }
            }
        }
        Run::Unchecked(gap) => return unchecked(request, &twins.unchecked(gap), stream, arguments, forward),
    };
    counter.fetch_add(1, Ordering::Relaxed);
    twins.has_run.store(true, Ordering::Relaxed);

    for (index, object) in arguments.objects.iter().enumerate() {
        // Sites are numbered within one twin, so each kind of evidence comes with the twin that it speaks of.
        let (kernel, evidence) = match (proved_uses.as_ref().and_then(|uses| uses.site(index)), usage) {
            (Some((kernel, site)), _) => (kernel, Evidence::Site(site)),
            (None, Some((position, _))) => (launch.kernel, Evidence::Word(position + index as u64)),
            (None, None) if wants_evidence => continue,
            (None, None) => (general.identity, Evidence::Site(general.kernel.roots[index].first_site)),
        };
        let launch = Launch { kernel, ..launch };
        if let Some(object) = object {
            object.note_use(&point, || Use::Launch { launch, stream: Arc::clone(stream), evidence });
        }
    }
    let mark = (would_prove || context.faults.have_happened()).then(|| stream.mark()).flatten();
    if let (true, Some(mark)) = (would_prove, &mark) {
        twins.proofs.propose(&arguments.key, &launch, mark, usage.map(|(position, _)| position));
    }
    record(Entry { launch, stream: Arc::clone(stream), fence: Fence { point, mark } });
    Ok(())
}

fn submit(
    request: &Request,
    twins: &Twins,
    loaded: &Loaded,
    stream: &Arc<Stream>,
    arguments: &mut Arguments,
    number: u64,
    usage: u64,
) -> Status<Point> {
    let kernel = loaded.kernel;
    twins.copy_attributes(loaded);
    arguments.append(kernel, Token::of_launch(loaded.identity.number, number), usage);
    before_twin(stream, kernel.allocates, kernel.looks_up)?;
    let status = request.submit(loaded.function, arguments.pointers(kernel, true));
    let point = stream.order.enqueue();
    if kernel.looks_up {
        stream.lookers.launched(&point);
    }
    status.map(|()| point)
}

fn unchecked(
    request: &Request,
    kernel: &Unchecked,
    stream: &Arc<Stream>,
    arguments: &mut Arguments,
    forward: &impl Forward,
) -> Status {
    let Shape { grid, block, .. } = request.shape();
    let launch =
        Launch { kernel: kernel.identity, number: take_numbers(1), in_graph: false, stack: request.stack, grid, block };
    if arguments.read(&kernel.parameters, request.given) {
        warn_of_freed(&launch, kernel, arguments.bytes());
    }
    let wants_mark = before_unchecked();
    let status = forward();
    // A device that takes only PTX refuses such a kernel. That run must not look as if it had nothing to check.
    if matches!(status, Ok(()) | Err(CUresult::NO_BINARY_FOR_GPU)) {
        kernel.counter.fetch_add(1, Ordering::Relaxed);
    }
    status?;
    let fence = if wants_mark { stream.fence() } else { Fence { point: stream.order.enqueue(), mark: None } };
    record(Entry { launch, stream: Arc::clone(stream), fence });
    Ok(())
}

/// The graph gets the original. Its twin takes its place when the graph is instantiated.
fn capture(
    request: &Request,
    instance: &Arc<Instance>,
    stream: &Stream,
    arguments: &mut Arguments,
    forward: impl Forward,
) -> Status {
    match &instance.plan {
        Plan::Checked(twins) if twins.is_whole() && arguments.read(&twins.general.kernel.parameters, request.given) => {
            arguments.append_nothing(twins.general.kernel);
            request.submit(request.function, arguments.pointers(twins.general.kernel, true))?;
        }
        _ => forward()?,
    }
    if let Some((_, Some(node))) = stream.capture() {
        graph::bind_kernel(node, instance, request.given, request.stack);
    }
    Ok(())
}

/// Counts a launch that the driver has taken and that capsan could not prepare.
#[cold]
pub fn count_unseen(function: CUfunction, stream: CUstream, why: &str) {
    let gap = Gap::NotLoaded(why.to_owned());
    code::unchecked(function.0, gap).counter.fetch_add(1, Ordering::Relaxed);
    take_numbers(1);
    stream::get(stream).into_iter().for_each(|stream| _ = stream.order.enqueue());
}

fn config(grid: [u32; 3], block: [u32; 3], shared: u32, stream: CUstream) -> CUlaunchConfig {
    let mut config = CUlaunchConfig { sharedMemBytes: shared, hStream: stream, ..CUlaunchConfig::default() };
    [config.gridDimX, config.gridDimY, config.gridDimZ] = grid;
    [config.blockDimX, config.blockDimY, config.blockDimZ] = block;
    config
}

impl Request {
    fn attributes(&self) -> &[CUlaunchAttribute] {
        match self.config.numAttrs {
            0 => &[],
            // SAFETY: the program's array lasts for its call.
            count => unsafe { std::slice::from_raw_parts(self.config.attrs, count as usize) },
        }
    }

    fn shape(&self) -> Shape {
        let config = &self.config;
        let mut shape = Shape {
            grid: [config.gridDimX, config.gridDimY, config.gridDimZ],
            block: [config.blockDimX, config.blockDimY, config.blockDimZ],
            shared: config.sharedMemBytes,
            ..Shape::default()
        };
        self.attributes().iter().for_each(|attribute| shape.apply(attribute.id, &attribute.value));
        shape
    }

    /// These events fire while the kernel runs, so they no longer stand for what they did.
    fn forget_events(&self) {
        for attribute in self.attributes() {
            if matches!(
                attribute.id,
                CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT | CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT
            ) {
                // SAFETY: both attributes start with their event.
                wait::forget_event(unsafe { attribute.value.programmaticEvent });
            }
        }
    }

    fn submit(&self, function: CUfunction, parameters: *mut *mut c_void) -> Status {
        let CUlaunchConfig { gridDimX: x, gridDimY: y, gridDimZ: z, sharedMemBytes: shared, hStream: stream, .. } =
            self.config;
        let CUlaunchConfig { blockDimX: width, blockDimY: height, blockDimZ: depth, .. } = self.config;
        let (driver, no_extra) = (real(), std::ptr::null_mut());
        // SAFETY: the configuration is the program's, and there is a pointer for each parameter of the function.
        memory::with_room(|| unsafe {
            if self.is_cooperative {
                driver.cuLaunchCooperativeKernel(function, x, y, z, width, height, depth, shared, stream, parameters)
            } else if self.config.numAttrs > 0 {
                driver.cuLaunchKernelEx(&raw const self.config, function, parameters, no_extra)
            } else {
                driver.cuLaunchKernel(function, x, y, z, width, height, depth, shared, stream, parameters, no_extra)
            }
            .ok()
        })
    }
}
