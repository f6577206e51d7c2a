//! Frees that overtake queued work. They are judged by the order of streams and events, never by timing.
//!
//! A launch that is merely given a pointer has not used it. So a twin says which roots it used, in words that are read
//! only if a free overtakes it, and only once it has ended. For the pointers that it loads, it leaves a *touch* under
//! each object's address.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use capsan_capability::Permissions;
use capsan_capability::device::Touch;
use capsan_events::{Access, Check, Finding, Kind, Token};
use capsan_order::{Clock, Point, Span};
use parking_lot::Mutex;

use super::object::{Moment, Object};
use super::publish::lookers_after;
use crate::context::Context;
use crate::fence::Fence;
use crate::launch::{self, Launch};
use crate::stream::{self, Stream};
use crate::{faults, report};

/// The words of one context. Each half is cleared when the other is full.
const WORDS: u64 = 1 << 18;
const HALF: u64 = WORDS / 2;

/// An operation that was given an object.
pub enum Use {
    /// A kernel.
    Launch {
        /// The launch.
        launch: Launch,
        /// Its stream.
        stream: Arc<Stream>,
        /// Whether it uses the object, and where.
        evidence: Evidence,
    },
    /// A copy or a fill.
    Copy {
        /// The call.
        moment: Moment,
        /// Its stream.
        stream: Arc<Stream>,
        /// The bytes that it touches, from the object's base.
        bytes: std::ops::Range<u64>,
        /// What it does to them.
        needs: Permissions,
    },
}

/// How to tell where a launch uses a root.
#[derive(Clone, Copy)]
pub enum Evidence {
    /// The launch will say so in the word at this position.
    Word(u64),
    /// It uses the root at this site.
    Site(u32),
}

/// The usage words of one context, and the launches whose words are wanted.
#[derive(Default)]
pub struct UsageWords {
    address: OnceLock<Option<u64>>,
    /// Positions count up for ever, and wrap only as addresses.
    next: AtomicU64,
    /// The position up to which words have been cleared.
    cleared: AtomicU64,
    clearing: Mutex<()>,
    overtaken: Mutex<Vec<(Fence, Suspect, Object)>>,
}

/// Work that a free has overtaken, and that will say whether it used the object.
enum Suspect {
    /// A launch, in the usage word at this position.
    Argument(Launch, u64),
    /// The kernels among these operations that load pointers, in the object's touch.
    Loaded(Span),
}

/// Whether the program frees in stream order what it did not allocate so.
static FREES_ANYTHING_IN_ORDER: AtomicBool = AtomicBool::new(false);

impl Object {
    /// Whether a launch should say if it uses this object.
    #[inline]
    pub fn wants_evidence(&self) -> bool {
        self.history().origin.is_ordered() || FREES_ANYTHING_IN_ORDER.load(Ordering::Relaxed)
    }

    /// Notes an operation that a free could overtake.
    #[inline]
    pub fn note_use(&self, point: &Point, describe: impl FnOnce() -> Use) {
        let history = self.history();
        if history.origin.is_ordered() || stream::are_several() && history.origin.is_allocation() {
            history.uses.note(point, describe());
        }
    }
}

impl UsageWords {
    /// The position and address of `count` cleared words.
    pub fn take(&self, context: &Context, count: usize) -> Option<(u64, u64)> {
        let address = (*self.address.get_or_init(|| context.allocate(WORDS as usize * size_of::<u32>()).ok()))?;
        let count = count as u64;
        let position = std::iter::repeat_with(|| self.next.fetch_add(count, Ordering::Relaxed))
            .take(2)
            .find(|position| position % HALF + count <= HALF)?;
        if position >= self.cleared.load(Ordering::Acquire) {
            let _only_one = self.clearing.lock();
            while let cleared = self.cleared.load(Ordering::Acquire)
                && position >= cleared
            {
                let zeros = vec![0; HALF as usize * size_of::<u32>()];
                context.write(address + cleared % WORDS * size_of::<u32>() as u64, &zeros).ok()?;
                self.cleared.store(cleared + HALF, Ordering::Release);
            }
        }
        Some((position, address + position % WORDS * size_of::<u32>() as u64))
    }

    /// The site at which a launch that has ended used each of its roots, unless the words have been given to another.
    pub fn read(&self, context: &Context, position: u64, count: usize) -> Option<Vec<Option<u32>>> {
        let mut words = vec![0_u32; count];
        let address = (*self.address.get()?)? + position % WORDS * size_of::<u32>() as u64;
        context.read(address, bytemuck::cast_slice_mut(&mut words)).ok()?;
        let is_intact = self.cleared.load(Ordering::Acquire) <= position + WORDS - position % HALF;
        is_intact.then(|| words.into_iter().map(|word| word.checked_sub(1)).collect())
    }
}

/// Whether the program has so far done what a free needs to overtake a launch.
#[inline]
pub fn may_overtake() -> bool {
    stream::are_several() && (super::object::any_ordered() || FREES_ANYTHING_IN_ORDER.load(Ordering::Relaxed))
}

/// Notes a free in stream order.
pub fn note_ordered_free(object: &Object) {
    if !object.history().origin.is_ordered() {
        FREES_ANYTHING_IN_ORDER.store(true, Ordering::Relaxed);
    }
}

/// Reports the uses of a freed object that are not before `clock`, now or when they have run. Returns their fences.
pub fn overtake(object: &Object, clock: &Clock) -> Vec<Fence> {
    let overtaken = object.history().uses.unordered(clock);
    let is_given = |stream: &Arc<Stream>| {
        overtaken.iter().any(|used| matches!(used, Use::Launch { stream: own, .. } if Arc::ptr_eq(own, stream)))
    };
    for (stream, span) in lookers_after(clock).into_iter().filter(|(stream, _)| !is_given(stream)) {
        stream.context.usage.overtaken.lock().push((stream.fence(), Suspect::Loaded(span), object.clone()));
    }
    let fences = overtaken.into_iter().map(|used| match used {
        Use::Launch { launch, stream, evidence } => {
            let fence = stream.fence();
            match evidence {
                Evidence::Site(site) => report_launch(object, &launch, site),
                Evidence::Word(position) => {
                    let suspect = Suspect::Argument(launch, position);
                    stream.context.usage.overtaken.lock().push((fence.clone(), suspect, object.clone()));
                }
            }
            fence
        }
        Use::Copy { moment, stream, bytes, needs } => {
            faults::drain_all();
            report::folded((Check::StreamOrder, moment.stack), 0, || Finding {
                access: Some(Access {
                    needs,
                    size: bytes.end - bytes.start,
                    address: Some(object.base() + bytes.start),
                    align: 1,
                }),
                call: Some(moment.describe()),
                ..finding(object)
            });
            stream.fence()
        }
    });
    fences.collect()
}

/// Reports those overtaken launches that have ended and did use the object.
pub fn judge_overtaken(context: &Context) {
    let ended: Vec<_> = context.usage.overtaken.lock().extract_if(.., |(fence, ..)| fence.has_passed()).collect();
    for (_, suspect, object) in ended {
        let used = match suspect {
            Suspect::Argument(launch, position) => {
                context.usage.read(context, position, 1).and_then(|sites| Some((launch, sites[0]?)))
            }
            Suspect::Loaded(span) => last_touch(context, &object, &span),
        };
        if let Some((launch, site)) = used {
            report_launch(&object, &launch, site);
        }
    }
}

/// The launch and site that last reached an object through a loaded pointer, if that launch is in `span`.
fn last_touch(context: &Context, object: &Object, span: &Span) -> Option<(Launch, u32)> {
    let touch: Touch = context.fetch(context.block + Touch::offset_of(object.base())).ok()?;
    let (site, token) = (touch.site_for(object.base())?, Token(touch.token));
    let entry = launch::entry(token.number()).filter(|entry| !token.in_graph() && span.contains(&entry.fence.point))?;
    Some((entry.launch, site))
}

fn report_launch(object: &Object, launch: &Launch, site: u32) {
    report::folded((Check::StreamOrder, launch.kernel.number, site, launch.stack), 0, || {
        launch.at_site(site, finding(object))
    });
}

fn finding(object: &Object) -> Finding {
    Finding { object: Some(object.describe()), ..Finding::new(Kind::UseAfterFree, Some(Check::StreamOrder)) }
}
