//! The operations that used one object and that may not have finished.

use parking_lot::Mutex;

use crate::{Clock, Point};

/// The last use on each stream, with a `T` that describes it.
#[derive(Debug)]
pub struct Uses<T> {
    last: Mutex<Vec<(Point, T)>>,
}

impl<T> Uses<T> {
    /// Records a use. It stands for the stream's earlier ones, which are ordered whenever it is.
    pub fn note(&self, point: &Point, what: T) {
        let mut last = self.last.lock();
        match last.iter_mut().find(|(earlier, _)| earlier.stream() == point.stream()) {
            Some((earlier, _)) if earlier.tick > point.tick => {}
            Some((earlier, described)) => (earlier.tick, *described) = (point.tick, what),
            None => {
                last.retain(|(earlier, _)| !earlier.is_complete());
                last.reserve_exact(1);
                last.push((point.clone(), what));
            }
        }
    }

    /// Forgets every use, and returns those that a free at `clock` would overtake.
    pub fn unordered(&self, clock: &Clock) -> Vec<T> {
        let last = std::mem::take(&mut *self.last.lock());
        last.into_iter().filter(|(point, _)| !clock.covers(point)).map(|(_, what)| what).collect()
    }
}

impl<T> Default for Uses<T> {
    fn default() -> Self {
        Self { last: Mutex::default() }
    }
}
