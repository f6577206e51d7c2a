//! One zone of a device's, and how far its units have been issued.

use capsan_capability::tag::ZONE_SHIFT;

use crate::geometry::Class;

pub(crate) struct OwnedZone {
    pub number: u32,
    pub class: Class,
    pub turns: u64,
    /// Turns taken, over all laps.
    pub cursor: u64,
    /// How many groups have their headers mapped. They are the lowest.
    pub groups: usize,
    /// How many units are retired and unmapped.
    pub retired: u64,
    /// For each unit, whether it is retired and still mapped.
    pub parked: Vec<bool>,
    /// A whole lap found no unit.
    pub exhausted: bool,
    /// How many retired units may be issued with no sweep.
    pub forced_credit: u64,
    /// A sweep has given units back.
    pub swept: bool,
}

impl OwnedZone {
    pub fn new(number: u32, class: Class, turns: u64) -> Self {
        Self {
            number,
            class,
            turns,
            cursor: 0,
            groups: 0,
            retired: 0,
            parked: vec![false; class.units() as usize],
            exhausted: false,
            forced_credit: 0,
            swept: false,
        }
    }

    pub fn anchor(&self, group: usize) -> u64 {
        (u64::from(self.number) << ZONE_SHIFT) + ((group as u64) << self.class.anchor_shift())
    }
}
