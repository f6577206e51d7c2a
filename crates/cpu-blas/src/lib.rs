//! Computes what `routines` describes, for the CPU device.
//!
//! Products of matrices are summed in their own precision, and at least in `f32`. All else is computed in `f64`.
//!
//! Invariant: this crate knows nothing of checks or of the driver, and touches exactly the elements that are described.

mod float8;
mod level_1;
mod level_2;
mod product;
mod view;

use capsan_routines::{Operand, Operation, Work, epilogue};

pub use self::view::{Fault, Memory, Piece};
use self::view::{Operands, is_supported};

/// What a work needs that is lacking here.
pub fn lacks(work: &Work) -> Option<&'static str> {
    // cuBLAS documents no scaling for a gradient's auxiliary matrix.
    let may_be_narrow =
        |name| work.operation == Operation::Matmul && (name != "aux" || work.epilogue & epilogue::GELU_GRADIENT == 0);
    let is_known = |it: &&Operand| is_supported(it.element) || it.element.is_float8() && may_be_narrow(it.name);
    work.operands.iter().find(|it| !is_known(it)).map(|it| it.element.name())
}

/// Computes a work that lacks nothing.
///
/// # Safety
/// Its operands on the host are valid.
pub unsafe fn run(work: &Work, memory: &dyn Memory) -> Result<(), Fault> {
    let count = work.operands.iter().map(|operand| operand.batch.count).max().unwrap_or(0);
    (0..count).try_for_each(|item| {
        let operands = Operands { work, memory, item };
        match work.operation {
            Operation::Gemv | Operation::Trmv | Operation::Trsv | Operation::Ger => level_2::run(&operands),
            Operation::Gemm | Operation::Matmul | Operation::Geam | Operation::Dgmm => product::run(&operands),
            _ => level_1::run(&operands),
        }
    })
}
