//! The heap, over a simulated driver.

mod costs;
mod fake;
mod lifetimes;
mod model;
mod ordered;
