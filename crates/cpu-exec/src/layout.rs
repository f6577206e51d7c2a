//! Where each state space lies, with the numbers that an H100 shows.

use std::ops::Range;

/// The generic addresses that name shared, local and parameter memory. A device must map nothing here.
pub const GENERIC_WINDOWS: Range<u64> = 0x7e80_0000_0000..0x7e81_0000_0000;

/// The generic address of shared address 0.
pub const SHARED_WINDOW: u64 = GENERIC_WINDOWS.start;

/// A shared address holds its block's rank in the cluster above this many bits of offset.
pub const RANK_SHIFT: u32 = 24;

/// The size of the window on a whole cluster's shared memory.
pub const SHARED_WINDOW_BYTES: u64 = 32 << RANK_SHIFT;

/// The offset of a block's first shared variable. The bytes below it belong to the system.
pub const SHARED_START: u32 = 0x400;

/// Shared memory is handed to blocks in multiples of this.
pub const SHARED_GRANULE: u32 = 128;

/// The generic address of local address 0, the same for every thread.
///
/// Kernel parameters take the lowest addresses of this window, so a `.param` address in a register says by its value
/// whether it names a kernel's parameter or a device function's, which lies on the stack.
pub const LOCAL_WINDOW: u64 = GENERIC_WINDOWS.start + 0x8000_0000;

/// The address of a kernel's first parameter, unless that needs more alignment.
pub const PARAMETERS_START: u32 = 0x210;

/// The lowest address that the stack may reach.
pub const LOCAL_START: u32 = 0x1_0000;

/// The end of local memory.
pub const LOCAL_END: u32 = 0x100_0000;

/// The stack grows down from here.
pub const STACK_TOP: u32 = 0xff_fdc0;

/// The pointer to a function of a module.
pub fn function_address(index: u32) -> u64 {
    (u64::from(index) + 1) * 8
}

/// The function that a pointer would name, if the module has that many.
pub fn function_index(address: u64) -> Option<usize> {
    usize::try_from(address / 8).ok().filter(|_| address.is_multiple_of(8))?.checked_sub(1)
}

/// Where a 16-byte chunk of shared memory goes under a swizzle of `bits` bits: 1, 2 or 3 for 32, 64 or 128 bytes.
///
/// `first_row` is the 128-byte row, modulo 8, at which the pattern starts.
pub fn swizzle(address: u32, bits: u32, first_row: u32) -> u32 {
    address ^ ((address >> 7).wrapping_sub(first_row) & ((1 << bits) - 1)) << 4
}
