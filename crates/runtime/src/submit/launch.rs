//! Launches. In the steady state this path allocates nothing, takes no lock that other streams share, and never waits.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use capsan_cuda_abi::*;
use capsan_events::{Event, Gap, Mode, Token};
use capsan_host::report;
use capsan_host::stack::StackId;
use capsan_host::threads::with_local;
use rustc_hash::FxHashMap;

use super::Runtime;
use super::job::{Job, Run};
use super::library::is_in_call;
use crate::code::{Arguments, Given, Instance, Loaded, Plan, Shape, Twins, Unchecked};
use crate::context::{Contexts, Fence, Identity, LaunchRecord, Queue, Submission};
use crate::driver::{self, Forward, Status, injection, real};
use crate::faults::records;

/// A kernel's name, the place that launched it, and the error.
pub type Site = (Option<String>, StackId, u32);

/// One launch, as the program asked for it.
pub struct Request {
    /// The original.
    pub function: CUfunction,
    /// Its sizes, stream and attributes. The stream is not null.
    pub config: CUlaunchConfig,
    /// Its arguments.
    pub given: Given,
    /// Whether it came through `cuLaunchCooperativeKernel`.
    pub is_cooperative: bool,
}

/// What a thread keeps between launches.
#[derive(Default)]
struct Local {
    epoch: u64,
    instances: FxHashMap<(CUfunction, CUcontext), Arc<Instance>>,
    arguments: Arguments,
}

/// A launch on its way.
struct Attempt<'a> {
    runtime: &'static Runtime,
    request: &'a Request,
    queue: &'a Queue,
    arguments: &'a mut Arguments,
    forward: &'a dyn Fn() -> Status,
    stack: StackId,
}

thread_local! {
    static LOCAL: RefCell<Local> = RefCell::default();
}

impl Runtime {
    /// Launches a kernel, or gives it to a capture.
    pub fn launch(&'static self, request: &Request, forward: impl Forward) -> Status {
        let Request { function, ref config, .. } = *request;
        let refused = |&error: &CUresult| self.count_refused(Some((function, config)), error);
        let (Ok(queue), false) = (self.stream(config.hStream), function.is_null()) else {
            let launched = self.launch_as_given(function, forward).inspect_err(refused);
            return launched
                .map(|()| self.count_unseen(function, config.hStream, "capsan could not set up its context"));
        };
        // A storm of faulting launches would otherwise fill the ring.
        records::drain(self, &queue.context);
        if request.may_overlap() {
            queue.overlaps_kernels.store(true, Ordering::Relaxed);
        }
        let stack = StackId::capture();
        let launched = with_local(&LOCAL, |Local { epoch, instances, arguments }| {
            if std::mem::replace(epoch, self.epoch()) != *epoch {
                instances.clear();
            }
            let find = || self.instance(function.0, &queue.context);
            let renew = |known: &mut Arc<Instance>| _ = known.is_provisional.then(|| *known = find());
            let instance = instances.entry((function, queue.context.handle)).and_modify(renew).or_insert_with(find);
            let mut attempt = Attempt { runtime: self, request, queue: &queue, arguments, forward: &forward, stack };
            let status = match &instance.plan {
                _ if queue.is_capturing() => return attempt.capture(instance),
                Plan::Checked(twins) => attempt.checked(twins),
                Plan::Unchecked(kernel) if kernel.is_replaced => self.launch_as_given(function, &forward),
                Plan::Unchecked(kernel) => attempt.unchecked(kernel),
            };
            arguments.objects.clear();
            status?;
            request.forget_events(self);
            self.block_if_asked(&queue);
            Ok(())
        });
        launched.inspect_err(refused)
    }

    /// Counts a launch that the driver has taken and that capsan could not prepare.
    #[cold]
    pub fn count_unseen(&'static self, function: CUfunction, stream: CUstream, why: &str) {
        self.unchecked_kernel(function.0, Gap::NotLoaded(why.to_owned())).counter.fetch_add(1, Ordering::Relaxed);
        self.number_launches(1);
        self.stream(stream).iter().for_each(|queue| self.record_blocker(queue));
    }

    /// Counts a refused launch of a kernel with its configuration, or else of a graph. A program that never asks for the
    /// error would otherwise seem to have been checked.
    #[cold]
    pub fn count_refused(&'static self, kernel: Option<(CUfunction, &CUlaunchConfig)>, error: CUresult) {
        let name = kernel.map(|(function, _)| self.name_of(function.0).unwrap_or_else(|| "(unknown)".to_owned()));
        let mut counters = self.refused.lock();
        let counter = counters.entry((name, StackId::capture(), error.0)).or_insert_with_key(|(name, stack, _)| {
            let shape = kernel.map(|(_, config)| Shape::of(config)).map(|shape| (shape.grid, shape.block));
            let kernel = name.clone().unwrap_or_default();
            let launch = capsan_events::LaunchInfo {
                kernel,
                number: None,
                shape,
                in_graph: name.is_none(),
                stack: stack.describe(),
            };
            report::counter("", None, Mode::Refused { launch, error: error.to_string() })
        });
        counter.fetch_add(1, Ordering::Relaxed);
    }

    /// Makes the program's launch as it was, unless the kernel has been replaced by a twin that needs one more argument.
    fn launch_as_given(&'static self, function: CUfunction, forward: impl Forward) -> Status {
        if function.is_null() || self.is_replaced(function.0).is_none() {
            return forward();
        }
        if let Some(error) =
            self.current().and_then(|context| context.usable()).err().filter(|&it| driver::is_final(it))
        {
            return Err(error);
        }
        report::send(Event::InternalError("a kernel that calls through pointers could not be launched".to_owned()));
        Err(CUresult::NOT_SUPPORTED)
    }
}

impl Attempt<'_> {
    fn checked(&mut self, twins: &Arc<Twins>) -> Status {
        let (runtime, kernel) = (self.runtime, twins.general.kernel);
        if !self.arguments.read(&kernel.parameters, self.request.given) {
            return (self.forward)();
        }
        let submission = runtime.ledger.submit(self.queue);
        self.arguments.resolve(kernel, runtime, &self.queue.context);
        let (launch, usage) = (self.number(twins.general.identity), runtime.usage(self.arguments));
        if !twins.has_run.load(Ordering::Relaxed) {
            runtime.warn_of_arena(&launch, self.arguments);
        }
        let (mut submission, shape) = (Some(submission), self.request.shape());
        let gap = match twins.choose(&shape, self.arguments, usage, self.stack) {
            Ok(choice) => {
                match self.submit(&mut submission, Run::checked(twins, choice, self.arguments, launch), Some(twins)) {
                    Err(error) if choice.twin.is_some() && !twins.is_whole() => Gap::NotLoaded(error.to_string()),
                    status => return status,
                }
            }
            Err(gap) => gap,
        };
        // If the original is refused too, the program gets that error and nothing is counted.
        self.submit(
            &mut submission,
            runtime.run_unchecked(&twins.unchecked(gap), self.arguments, launch, is_in_call()),
            None,
        )
    }

    fn unchecked(&mut self, kernel: &Unchecked) -> Status {
        self.arguments.read(&kernel.parameters, self.request.given);
        let run = self.runtime.run_unchecked(kernel, self.arguments, self.number(kernel.identity), is_in_call());
        let status = self.submit(&mut Some(self.runtime.ledger.submit(self.queue)), run, None);
        // A device that takes only PTX refuses such a kernel. That run must not look as if it had nothing to check.
        kernel.counter.fetch_add((status == Err(CUresult::NO_BINARY_FOR_GPU)).into(), Ordering::Relaxed);
        status
    }

    /// Gives a capture the original. Its twin takes its place when the graph is instantiated.
    fn capture(&mut self, instance: &Arc<Instance>) -> Status {
        let Request { function, given, .. } = *self.request;
        match &instance.plan {
            Plan::Checked(twins) if twins.is_whole() && self.arguments.read(instance.parameters(), given) => {
                self.arguments.append_nothing(twins.general.kernel);
                self.request.submit(self.runtime, function, self.arguments.pointers(twins.general.kernel, true))?;
            }
            _ => (self.forward)()?,
        }
        if let Some((_, Some(node))) = self.queue.capture() {
            self.runtime.bind_kernel(node, instance, given, self.stack);
        }
        Ok(())
    }

    fn number(&self, kernel: &'static Identity) -> LaunchRecord {
        let (Shape { grid, block, .. }, number) = (Shape::of(&self.request.config), self.runtime.number_launches(1));
        LaunchRecord { kernel, number, in_graph: false, stack: self.stack, grid, block, words: None, passed: None }
    }

    /// Gives the driver the launch, and takes the submission if the driver takes that.
    fn submit(&mut self, submission: &mut Option<Submission>, mut run: Run, twins: Option<&Arc<Twins>>) -> Status {
        let (runtime, context, mut job) = (self.runtime, &self.queue.context, Job::default());
        let wants_words = run.choice.wants_words;
        let words = wants_words.then(|| context.usage.take(context, self.arguments.roots.len())).flatten();
        run.launch.words = words.map(|(position, _)| position);
        let passed = |twin: Loaded| runtime.launches.passed.keep(self.arguments.passed(twin.kernel));
        run.launch.passed = run.choice.twin.map(passed);
        job.add(&run, self.arguments);
        // A kernel with no room for the appended parameter has one token for all its launches.
        let channel = (job.looks_up && run.can_say()).then(|| self.queue.channel()).flatten();
        if job.looks_up && (channel.is_none() || job.may_wait) {
            runtime.warn_of_loaded_pointers(&run.launch.kernel.name);
        }
        let is_corrected =
            submission.as_mut().map_or(Ok(false), |submission| runtime.prepare(submission, &job, channel))?;
        let channel = channel.filter(|_| is_corrected || runtime.ledger.expects_ordered_frees()).map(|it| it.index);

        let token = |kernel| Token::of_launch(kernel, run.launch.number).in_channel(channel.unwrap_or(0));
        let complete = |twins: &Arc<Twins>| {
            if let Some(twin) = run.choice.twin.filter(|_| !twins.is_whole()) {
                injection::at("launch")?;
                twin.copy_constants(self.queue)?;
            }
            run.complete_arguments(twins, self.arguments, token, words.map_or(0, |(_, address)| address))
        };
        let twin = twins.map_or(Ok(None), complete)?;
        let call = || runtime.moment("cuLaunchKernel", self.stack);
        runtime.in_turn(
            self.queue,
            || self.queue.order.tick() + 1,
            call,
            || match twin {
                Some((twin, parameters)) => self.request.submit(runtime, twin, parameters),
                None => (self.forward)(),
            },
        )?;
        run.counter.fetch_add(1, Ordering::Relaxed);
        let position = run.launch.words;
        let point = submission.take().map(|it| runtime.record(it, &job, channel, run.uses(self.arguments, position)));
        // A twin that got no words says nothing, which must not pass for having used nothing.
        if let (Some(twins), Some(point), true) = (twins, point, job.would_prove && wants_words == words.is_some()) {
            twins.proofs.propose(
                &self.arguments.key,
                &run.launch,
                &Fence { queue: Arc::clone(self.queue), point },
                position,
            );
        }
        Ok(())
    }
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
        let mut shape = Shape::of(&self.config);
        self.attributes().iter().for_each(|attribute| shape.apply(attribute.id, &attribute.value));
        shape
    }

    /// Whether it may start before the last kernel of its stream has ended.
    fn may_overlap(&self) -> bool {
        // SAFETY: the attribute is one integer.
        let is_set = |attribute: &CUlaunchAttribute| unsafe { attribute.value.cooperative } != 0;
        self.attributes().iter().any(|it| it.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION && is_set(it))
    }

    /// These events fire while the kernel runs, so they no longer stand for what they did.
    fn forget_events(&self, runtime: &'static Runtime) {
        for attribute in self.attributes() {
            if matches!(
                attribute.id,
                CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT | CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT
            ) {
                // SAFETY: both attributes start with their event.
                runtime.forget_event(unsafe { attribute.value.programmaticEvent });
            }
        }
    }

    /// Makes the launch with another function and its parameters.
    fn submit(&self, all: &Contexts, function: CUfunction, parameters: *mut *mut c_void) -> Status {
        let CUlaunchConfig { gridDimX: x, gridDimY: y, gridDimZ: z, sharedMemBytes: shared, hStream: stream, .. } =
            self.config;
        let CUlaunchConfig { blockDimX: width, blockDimY: height, blockDimZ: depth, .. } = self.config;
        let (driver, no_extra) = (real(), std::ptr::null_mut());
        // SAFETY: the configuration is the program's, and there is a pointer for each parameter of the function.
        all.with_room(|| unsafe {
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
