//! The launches that load pointers and that the host has not waited for. A free could overtake any of them.
//!
//! They are not known to use any object. Each leaves a *touch* on the device for the objects that it reaches, under its
//! lane, and that is read if a free does overtake it.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use capsan_capability::device::Touch;
use capsan_events::Token;
use capsan_order::{Clock, Point};
use parking_lot::Mutex;

use super::uses::Verdict;
use crate::code::Identity;
use crate::context::Context;
use crate::launch::{self, Launch};
use crate::stream::Stream;

/// How many such launches a stream remembers in one lane.
const MOST_LAUNCHES: usize = 1 << 16;

/// Those of one stream, by lane. The lane is `None` for launches that leave no touch that could be placed.
#[derive(Default)]
pub struct Loaders(Mutex<Vec<(Option<u32>, Launches)>>);

/// The operation and number of each, oldest first.
type Launches = VecDeque<(Point, u64)>;

/// The launches of one lane that a free has overtaken.
pub struct Overtaken {
    lane: Option<u32>,
    numbers: RangeInclusive<u64>,
    /// Whether it may have overtaken earlier ones too, which are no longer remembered.
    is_partial: bool,
}

/// The streams that have any. One may have been destroyed since.
static STREAMS: Mutex<Vec<Arc<Stream>>> = Mutex::new(Vec::new());
static ANY: AtomicBool = AtomicBool::new(false);

/// Notes a launch or replay.
pub fn note_loader(stream: &Arc<Stream>, lane: Option<u32>, point: &Point, number: u64) {
    let mut lanes = stream.loaders.0.lock();
    let is_listed = !lanes.is_empty();
    match lanes.iter_mut().find(|(other, _)| *other == lane) {
        Some((_, launches)) => {
            while launches.pop_front_if(|(earlier, _)| earlier.is_complete()).is_some() {}
            launches.drain(..launches.len() / MOST_LAUNCHES);
            launches.push_back((point.clone(), number));
        }
        None => lanes.push((lane, VecDeque::from([(point.clone(), number)]))),
    }
    drop(lanes);
    if !is_listed {
        let mut streams = STREAMS.lock();
        if streams.len() == streams.capacity() {
            streams.retain(|other| other.loaders.prune());
        }
        streams.push(Arc::clone(stream));
        ANY.store(true, Ordering::SeqCst);
    }
}

/// Notes that the launches so far have kept no record even of their arguments, since the program had one stream.
pub fn note_unrecorded() {
    if let Some(last) = launch::entry(launch::count()).filter(|last| !last.fence.point.is_complete()) {
        note_loader(&last.stream, None, &last.fence.point, last.launch.number);
    }
}

/// Each stream with launches that do not come before `clock`, and those launches.
pub fn loaders_after(clock: &Clock) -> Vec<(Arc<Stream>, Vec<Overtaken>)> {
    if !ANY.load(Ordering::SeqCst) {
        return Vec::new();
    }
    let after = |(lane, launches): &(Option<u32>, Launches)| {
        let covered = launches.partition_point(|(point, _)| clock.covers(point));
        let numbers = launches.get(covered)?.1..=launches.back()?.1;
        Some(Overtaken { lane: *lane, numbers, is_partial: covered == 0 && launches.len() == MOST_LAUNCHES })
    };
    let mut streams = STREAMS.lock();
    streams.retain(|stream| stream.loaders.prune());
    let of_stream = |stream: &Arc<Stream>| {
        let overtaken: Vec<_> = stream.loaders.0.lock().iter().filter_map(after).collect();
        (!overtaken.is_empty()).then(|| (Arc::clone(stream), overtaken))
    };
    streams.iter().filter_map(of_stream).collect()
}

/// Forgets the launches of a context that is gone.
pub fn context_ended(context: &Context) {
    STREAMS.lock().retain(|stream| stream.context.handle != context.handle);
}

impl Loaders {
    /// Forgets the lanes whose launches have all been waited for, and returns whether any is left.
    fn prune(&self) -> bool {
        let mut lanes = self.0.lock();
        lanes.retain(|(_, launches)| launches.back().is_some_and(|(last, _)| !last.is_complete()));
        !lanes.is_empty()
    }
}

impl Overtaken {
    /// Whether one of the launches, which have ended, reached the object at `base`.
    pub fn judge(&self, context: &Context, base: u64) -> Verdict {
        let read = |lane| Some((lane, context.fetch::<Touch>(context.block + Touch::offset_of(base, lane)).ok()?));
        let Some((lane, touch)) = self.lane.and_then(read) else { return Verdict::Unknown };
        let (token, latest) = (Token(touch.token), launch::count());
        let replay = touch.replay_for(base, lane);
        let is_own = token.lane() == lane && replay <= if token.in_graph() { latest } else { 0 };
        let number = match token.in_graph() {
            true if is_own => replay,
            true => latest,
            false => token.launch(latest),
        };
        match Identity::numbered(token.kernel()) {
            _ if number < *self.numbers.start() && !self.is_partial => Verdict::Unused,
            Some(kernel) if is_own && self.numbers.contains(&number) => {
                let launch = launch::of_token(token).unwrap_or_else(|| Launch::forgotten(kernel, token.in_graph()));
                Verdict::Used(Launch { kernel, number, ..launch }, touch.site())
            }
            // A later use, or one of another object, has taken the entry.
            _ => Verdict::Unknown,
        }
    }
}
