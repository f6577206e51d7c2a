//! Which stream operations happen before which.
//!
//! Each stream counts its operations. A [`Point`] is one of them, and a [`Clock`] is everything that comes before some
//! moment: the last such operation of each stream. Order comes from the stream itself, from events, from the legacy
//! stream's implicit waits, and from the host having waited for a clock.
//!
//! What one host thread has waited for counts as finished for all of them. That can hide a race between threads, but
//! never invents one. Finished operations drop out of clocks, so memory is bounded by the streams with work in flight.
//!
//! Invariant: this crate knows nothing of memory, and never looks at the time.

#![forbid(unsafe_code)]

mod clock;
mod stream;
mod uses;

pub use clock::{Clock, Point};
pub use stream::{Stream, Timeline};
pub use uses::{MOST_IN_DOUBT, Uses};
