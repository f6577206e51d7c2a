//! Loads and stores one lane at a time.

use super::host::{read_lane, write_lane};
use super::{data_slot, short_mask};
use crate::code::{Ip, LANES, Plane, lanes};
use crate::run::{Access, Context, Reach, Stop, Warp, Window};

/// Loads or stores at a different place on each lane's stack.
#[inline(never)]
pub fn each_lane_on_stack(
    cx: &mut Context,
    ip: Ip,
    mask: u32,
    size: usize,
    writes: bool,
    first: u32,
    offsets: &Plane,
) -> Ip {
    let kept = short_mask(size);
    for word in 0..size.div_ceil(4) {
        let slot = data_slot(cx.op(ip), word, size);
        let mut values = *cx.words(slot);
        for lane in lanes(mask).map(|lane| lane % LANES) {
            let address = first.wrapping_add(offsets.0[lane]);
            let (cell, shift) = (&mut cx.warp.stack[Warp::stack_row(address) - word].0[lane], address % 4 * 8);
            if writes {
                *cell = (*cell & !(kept << shift)) | (values[lane] & kept) << shift;
            } else {
                values[lane] = (*cell >> shift) & kept;
            }
        }
        if !writes {
            *cx.words_mut(slot) = values;
        }
    }
    ip.wrapping_add(1)
}

/// Checks one lane's access.
pub fn locate_lane(cx: &mut Context, ip: Ip, lane: usize, size: usize, writes: bool) -> Result<Reach, Stop> {
    let op = cx.op(ip);
    let window = Window::from_form(op.form);
    let low = cx.words(op.slots[1])[lane];
    let address = if window.is_wide() {
        (u64::from(cx.words(op.slots[1].plane(1))[lane]) << 32 | u64::from(low))
            .wrapping_add_signed(op.immediate.into())
    } else {
        low.wrapping_add_signed(op.immediate).into()
    };
    let access = Access { writes, ..Access::read(window, size as u32) };
    cx.locate(ip, access, address, lane).map_err(|kind| Stop::new(lane, kind))
}

/// Loads or stores with no assumption, and finds the lane to blame for a fault.
#[inline(never)]
pub fn each_lane(cx: &mut Context, ip: Ip, mask: u32, size: usize, writes: bool) -> Ip {
    let slots = [0, 1, 2, 3].map(|word| data_slot(cx.op(ip), word, size));
    for lane in lanes(mask) {
        let reach = match locate_lane(cx, ip, lane, size, writes) {
            Ok(reach) => reach,
            Err(stop) => return cx.fail(ip, stop),
        };
        let piece = if reach.window == Window::Local { size.min(4) } else { size };
        for first in (0..size.div_ceil(4)).step_by(piece.div_ceil(4)) {
            let host = reach.host.wrapping_offset(reach.word_step() * first as isize);
            if writes {
                // SAFETY: `locate_lane` has checked the access, of which this is a contiguous part.
                unsafe { write_lane(host, piece, [0, 1, 2, 3].map(|word| cx.words(slots[(first + word) % 4])[lane])) };
            } else {
                // SAFETY: as above.
                let values = unsafe { read_lane(host, piece) };
                (0..piece.div_ceil(4)).for_each(|word| cx.words_mut(slots[first + word])[lane] = values[word]);
            }
        }
    }
    ip.wrapping_add(1)
}
