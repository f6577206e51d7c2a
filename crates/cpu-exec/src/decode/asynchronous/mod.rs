//! Hopper's asynchronous operations, and the barriers in shared memory that track them.
//!
//! Each takes effect as it is issued, which is one of the orders that a GPU allows.

mod bulk;
mod mbarrier;
mod tensor;
