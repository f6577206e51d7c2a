//! With `CAPSAN_CPU_PRICES=1`, a call takes at least as long as NVIDIA's driver did on an H100, with driver 580.
//!
//! The heap's cost is mostly the calls that it makes, so this lets a benchmark with no GPU weigh them.

use crate::hardware::SETTINGS;
use std::time::{Duration, Instant};

/// The driver packs allocations up to this size into pages that it keeps.
const PACKED: u64 = 1 << 20;

/// Spins when it is dropped, until its time has passed.
pub struct Price(Instant);

impl Price {
    pub fn of_call(name: &str) -> Option<Self> {
        Self::of(|| match name.trim_end_matches("_ptsz") {
            "cuMemAllocAsync" | "cuMemAllocFromPoolAsync" | "cuMemFreeAsync" => 300,
            "cuStreamWriteValue64_v2" => 800,
            "cuMemAlloc_v2" => 1_100,
            "cuMemFree_v2" => 1_200,
            "cuLaunchKernel" | "cuLaunchKernelEx" => 3_100,
            // These were measured together with the wait that follows.
            "cuMemcpyHtoDAsync_v2" | "cuMemcpyDtoHAsync_v2" => 5_700,
            "cuMemCreate" => 8_000,
            "cuMemRelease" => 24_000,
            "cuMemUnmap" => 25_000,
            // This was measured together with `cuMemMap`.
            "cuMemSetAccess" => 39_000,
            _ => 0,
        })
    }

    /// The least that a large allocation and its free cost together, but for the price of a small free.
    pub fn of_large(bytes: u64) -> Option<Self> {
        Self::of(|| if bytes > PACKED { 61_800 } else { 0 })
    }

    fn of(nanoseconds: impl FnOnce() -> u64) -> Option<Self> {
        let nanoseconds = SETTINGS.prices.then(nanoseconds).filter(|&price| price > 0)?;
        Some(Self(Instant::now() + Duration::from_nanos(nanoseconds)))
    }
}

impl Drop for Price {
    fn drop(&mut self) {
        while Instant::now() < self.0 {}
    }
}
