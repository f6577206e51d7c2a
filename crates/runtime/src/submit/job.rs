//! The one path by which a launch, a replay or a copy enters its stream.

use std::sync::atomic::{AtomicU64, Ordering};

use capsan_cuda_abi::*;
use capsan_events::observation::{self, Notice};
use capsan_events::{Loss, Token};
use capsan_host::switches::{Removal, removal};
use capsan_instrument::{Appended, RootUse};
use capsan_ledger::{Access, Lookups, Origin, Work};
use capsan_order::Point;

use super::Runtime;
use crate::code::{Arguments, Choice, Loaded, Twins, Unchecked, Usage};
use crate::context::{Channel, LaunchRecord, Object, Queue, Submission, Use};
use crate::driver::{Status, checker, fallback};

/// Every so many launches get a mark, so that a long queue can be told from a stalled one.
const MARK_INTERVAL: u64 = 64;
/// How many unchecked launches are followed by a mark, which tells exactly which one a hardware fault is in.
const MARKED_LAUNCHES: u64 = 1024;
/// Larger managed memory is taken for data, and not for flags, if a kernel only makes plain stores to it.
const LARGEST_MANAGED_FLAG: u64 = 256;

/// How one kernel is to run, whether it is launched or is a node of a graph.
#[derive(Clone)]
pub struct Run {
    /// How reports describe it.
    pub launch: LaunchRecord,
    /// What runs.
    pub choice: Choice,
    /// Counts its launches.
    pub counter: &'static AtomicU64,
}

/// One operation of a stream: any number of kernels and copies.
#[derive(Clone, Copy, Default)]
pub struct Job {
    /// The launch that stands for it, which is an unchecked one if there is any.
    pub launch: Option<LaunchRecord>,
    /// Whether a twin in it reads the tables and the heap's headers.
    pub looks_up: bool,
    /// Whether one does so at least for a bad access.
    searches: bool,
    /// Whether one looks a root up, which leaves no touch.
    has_unresolved: bool,
    /// Whether it could wait for the host or another stream.
    pub may_wait: bool,
    /// Whether it could tell them how far it has got.
    pub may_signal: bool,
    /// Whether it would prove a kernel safe if it ended with no fault.
    pub would_prove: bool,
    allocates: bool,
    recurses: bool,
}

impl Run {
    /// A kernel that has twins.
    #[inline]
    pub fn checked(twins: &Twins, choice: Choice, arguments: &Arguments, launch: LaunchRecord) -> Self {
        let (kernel, counter) = match &choice.twin {
            Some(twin) => (twin.identity, twins.counter(twin, arguments.has_pool_bounds())),
            None => (twins.general.identity, twins.proved_counter()),
        };
        twins.has_run.store(true, Ordering::Relaxed);
        Self { launch: LaunchRecord { kernel, ..launch }, choice, counter }
    }

    /// Writes the appended parameter of its twin, if it runs one, and gives that twin and its `kernelParams`.
    #[inline]
    pub fn complete_arguments(
        &self,
        twins: &Twins,
        arguments: &mut Arguments,
        token: impl FnOnce(u32) -> Token,
        usage: u64,
    ) -> Status<Option<(CUfunction, *mut *mut c_void)>> {
        let Some(twin) = &self.choice.twin else { return Ok(None) };
        let token = token(twin.identity.number);
        if removal() == Removal::Audit {
            let mut audited = twins.context.all.launches.audited.lock();
            _ = if self.choice.is_audited { audited.insert(token.0) } else { audited.remove(&token.0) };
        }
        twins.copy_attributes(twin)?;
        let Choice { proved, searchable, .. } = self.choice;
        arguments.append(twin.kernel, Appended { token: token.0, usage, proved, searchable });
        let writable = || twin.kernel.writable(&arguments.roots, searchable);
        let repeats_stores = twin.kernel.repeats_stores;
        checker::tell(|| {
            Notice::Kernel(Some(observation::Twin { token: token.0, writable: writable(), repeats_stores }))
        });
        Ok(Some((twin.function, arguments.pointers(twin.kernel, true))))
    }

    /// Whether its twin can say which roots it used.
    pub fn can_say(&self) -> bool {
        self.choice.twin.is_some_and(|twin| twin.kernel.appended_at.is_some())
    }

    /// What is known of its use of each object that it may use. Its words start at `words`, if it has any.
    #[inline]
    pub fn uses<'a>(&'a self, arguments: &'a Arguments, words: Option<u64>) -> impl Iterator<Item = (&'a Object, Use)> {
        arguments.live_objects().filter_map(move |(root, object)| {
            let is_map = self.launch.kernel.tables.is_none_or(|(_, kernel)| kernel.roots[root].is_map());
            let Choice { twin, proved, proved_by, is_audited, .. } = self.choice;
            let used = match proved_by.map(|kernel| (kernel, arguments.uses[root])) {
                _ if is_map => Use::Silent,
                // Sites are numbered within one twin, so the use comes with the twin that proved it.
                Some((kernel, RootUse::Used(site))) => {
                    Use::Certain(Access::Kernel(LaunchRecord { kernel, ..self.launch }, site))
                }
                Some((_, RootUse::Unused)) if twin.is_none() || is_audited => return None,
                // Proved blocks say nothing of the accesses that they leave unchecked.
                Some((_, RootUse::Unknown)) if proved.has_blocks() => Use::Silent,
                _ => words.map_or(Use::Silent, |start| Use::Word(self.launch, start + root as u64)),
            };
            Some((object, used))
        })
    }
}

impl Job {
    /// Work that is no kernel.
    pub fn signalling(may_signal: bool) -> Self {
        Self { may_signal, ..Self::default() }
    }

    /// Adds a kernel.
    #[inline]
    pub fn add(&mut self, run: &Run, arguments: &Arguments) {
        let identity = run.launch.kernel;
        if let Some(Loaded { kernel, .. }) = run.choice.twin {
            self.looks_up |= kernel.looks_up || run.choice.has_unresolved;
            self.searches |= run.choice.searchable != 0;
            self.has_unresolved |= run.choice.has_unresolved;
            self.allocates |= kernel.allocates;
            self.recurses |= kernel.dynamic_stack;
        }
        let is_written = |root: usize| identity.tables.is_none_or(|(_, kernel)| kernel.roots[root].is_written());
        let is_data = |object: &Object| object.origin() == Origin::Managed && object.size() > LARGEST_MANAGED_FLAG;
        let may_be_flag = |(root, object): (usize, &Object)| {
            object.origin().is_host_visible() && !is_data(object) && is_written(root)
        };
        self.may_signal |= identity.may_signal || arguments.live_objects().any(may_be_flag);
        self.may_wait |= identity.may_wait;
        self.would_prove |= run.choice.would_prove;
        if !self.is_unchecked() {
            self.launch = Some(run.launch);
        }
    }

    fn is_unchecked(&self) -> bool {
        self.launch.is_some_and(|launch| launch.kernel.tables.is_none())
    }
}

impl Runtime {
    /// A kernel that runs as it is, perhaps inside a checked call of a library.
    pub(super) fn run_unchecked(
        &self,
        kernel: &Unchecked,
        arguments: &Arguments,
        launch: LaunchRecord,
        is_in_call: bool,
    ) -> Run {
        let launch = LaunchRecord { kernel: kernel.identity, ..launch };
        self.warn_of_freed(&launch, kernel, arguments.bytes());
        Run {
            launch,
            choice: Choice::ORIGINAL,
            counter: if is_in_call { kernel.counter_in_calls() } else { kernel.counter },
        }
    }

    /// Whether a kernel with these arguments is to say which it used.
    #[inline]
    pub(super) fn usage(&self, arguments: &Arguments) -> Usage {
        let objects = || arguments.objects.iter().flatten();
        match objects().any(|object| self.ledger.can_be_overtaken(object)) {
            true if objects().any(|object| self.ledger.expects_ordered_free(object)) => Usage::Wanted,
            true => Usage::IfChecked,
            false => Usage::Unwanted,
        }
    }

    /// Does what must come before a job runs. Returns whether its kernels need `channel` for corrections to the tables.
    ///
    /// One that may wait can be handed a block that was dead at its launch, so it must go by the newest table alone.
    #[inline]
    pub(super) fn prepare(
        &'static self,
        submission: &mut Submission,
        job: &Job,
        channel: Option<&Channel>,
    ) -> Status<bool> {
        let (queue, context) = (submission.queue, &submission.queue.context);
        if job.is_unchecked() {
            self.arm_canaries();
        }
        if job.recurses {
            context.prepare_stack();
        }
        if job.allocates {
            // What the original then allocates is in no map.
            context.prepare_malloc().inspect_err(|&error| fallback::refused(Loss::WildPointers, error))?;
        }
        if !job.looks_up {
            if job.searches {
                submission.will_look_up();
                self.publish(context)?;
            }
            return Ok(false);
        }
        let can_be_corrected = channel.is_some() && !job.may_wait;
        context.finish_revoking(queue, can_be_corrected);
        submission.will_look_up();
        let user = job.launch.filter(|_| can_be_corrected && self.has_policy());
        let restricted = user.map(|launch| self.restricted(&launch.kernel.name)).unwrap_or_default();
        let corrections = self.publish(context)?;
        if corrections != 0 && !can_be_corrected {
            self.lenient_launches.fetch_add(1, Ordering::Relaxed);
        }
        let corrections = match &restricted[..] {
            _ if !can_be_corrected => 0,
            [] => corrections,
            restricted => context.corrections_with(restricted).unwrap_or_else(|| {
                job.launch.iter().for_each(|launch| self.warn_of_loaded_pointers(&launch.kernel.name));
                corrections
            }),
        };
        channel.map_or(Ok(()), |channel| channel.set_ranges(queue, corrections)).map(|()| corrections != 0)
    }

    /// Records a job that its stream has taken. `channel` is where its kernels note the objects that they look up.
    #[inline]
    pub(super) fn record<'a>(
        &self,
        submission: Submission,
        job: &Job,
        channel: Option<u32>,
        uses: impl Iterator<Item = (&'a Object, Use)>,
    ) -> Point {
        let (queue, Job { launch, may_wait, may_signal, .. }) = (submission.queue, *job);
        let is_due = job.is_unchecked() && self.unchecked_launches.fetch_add(1, Ordering::Relaxed) < MARKED_LAUNCHES
            || launch.is_some_and(|launch| launch.number.is_multiple_of(MARK_INTERVAL));
        let wants_mark = job.would_prove
            || launch.is_some() && queue.context.faults.have_happened.load(Ordering::Relaxed)
            || is_due && !queue.overlaps_kernels.load(Ordering::Relaxed);
        let channel = channel.filter(|_| !job.has_unresolved);
        let lookups = if job.looks_up { channel.map_or(Lookups::Unrecorded, Lookups::Recorded) } else { Lookups::None };
        let work = Work { launch: launch.map(|launch| (launch, launch.number)), lookups, may_wait, may_signal };
        submission.finish(work, uses, wants_mark)
    }

    /// Records work of which nothing is known but that it may wait for anything.
    pub(super) fn record_blocker(&self, queue: &Queue) {
        self.record(self.ledger.submit(queue), &Job { may_wait: true, ..Job::default() }, None, std::iter::empty());
    }
}
