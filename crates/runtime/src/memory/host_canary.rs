//! The padding after managed and pinned memory, which shows whether the host has written past its end.

use std::ops::Range;

use capsan_cuda_abi::CUcontext;
use capsan_ledger::Origin;

use super::Memory;
use crate::context::Object;

/// What each stretch of a canary holds. Every bit is set in some bytes of a word and clear in others, so that `|=` and
/// `&=` show too.
const PATTERN: &[u8] = [[0x5a, 0xa5, 0xc3, 0x3c]; 256].as_flattened();

impl Memory {
    /// Fills the canary of a new allocation, if it has one.
    pub(super) fn set_canary(&self, object: &Object) {
        for (start, pattern) in stretches(self.canary_of(object)) {
            // SAFETY: the bytes are the allocation's padding, which the host may touch.
            unsafe { (start as *mut u8).copy_from_nonoverlapping(pattern.as_ptr(), pattern.len()) };
        }
    }

    /// The bytes from the first of its canary that has changed to the last. It has not been given back to the driver.
    pub fn damaged_canary(&self, object: &Object) -> Option<Range<u64>> {
        let damage = |(start, pattern): (u64, &[u8])| {
            // SAFETY: as above.
            let bytes = Some(unsafe { std::slice::from_raw_parts(start as *const u8, pattern.len()) });
            let mut pairs = bytes.filter(|&bytes| bytes != pattern)?.iter().zip(pattern);
            let last = pairs.clone().rposition(|(byte, expected)| byte != expected)?;
            Some(start + pairs.position(|(byte, expected)| byte != expected)? as u64..start + last as u64 + 1)
        };
        stretches(self.canary_of(object)).filter_map(damage).reduce(|first, last| first.start..last.end)
    }

    fn canary_of(&self, object: &Object) -> Range<u64> {
        let is_shared = |context| self.known(CUcontext(context)).is_some_and(|context| context.shares_managed_memory);
        match object {
            Object::Range(range)
                if object.origin() == Origin::Pinned
                    || object.origin() == Origin::Managed && is_shared(range.history.context) =>
            {
                range.end()..range.end() + range.padding
            }
            _ => 0..0,
        }
    }
}

/// Where each stretch of a canary starts, and what it should hold.
fn stretches(canary: Range<u64>) -> impl Iterator<Item = (u64, &'static [u8])> {
    let end = canary.end;
    canary.step_by(PATTERN.len()).map(move |start| (start, &PATTERN[..PATTERN.len().min((end - start) as usize)]))
}
