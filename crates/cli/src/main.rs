//! The `capsan` command.

fn main() {}
