//! The least memory with which ranges prove a launch, for the ways in which tiled kernels compute their addresses.

use capsan_capability::{Capability, Permissions};
use capsan_instrument::{LaunchInputs, Options, Proved, Resolved, Source};

const MOST_BYTES: u32 = 1 << 18;

/// One launch of a kernel that has `%data`, `%n`, `%t` and `%b`: its arguments, thread and block.
struct Launch {
    body: &'static str,
    blocks: u32,
    threads: [u32; 2],
    n: u32,
}

impl Launch {
    /// The size that `data` and dynamic shared memory must both have.
    fn least_bytes(&self) -> Option<u32> {
        let text = format!(
            ".version 8.0\n.target sm_90a\n.address_size 64\n.extern .shared .align 1024 .b8 tile[];
            .entry kernel(.param .u64 data, .param .u32 n) {{
                .reg .pred %p, %q; .reg .b32 %n, %t, %b, %r<8>; .reg .b64 %data, %a, %d;
                ld.param.u64 %data, [data]; ld.param.u32 %n, [n]; mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x;
                {}
                ret;
            }}",
            self.body
        );
        let kernel = Source::new(vec![text]).unwrap().twin("kernel", &Options::default()).unwrap().kernels.remove(0);
        let pointer: u64 = 1 << 41;
        let arguments = [&pointer.to_le_bytes()[..], &self.n.to_le_bytes()].concat();
        let is_proved = |&bytes: &u32| {
            let capability = Capability::new(pointer, bytes.into(), Permissions::ALL);
            let launch = LaunchInputs {
                grid: [self.blocks, 1, 1],
                block: [self.threads[0], self.threads[1], 1],
                dynamic_shared: bytes,
                arguments: &arguments,
                roots: &[Resolved { capability, pointer, ..Resolved::default() }],
            };
            kernel.is_covered && kernel.evaluate(&launch, &mut Vec::new()).proved() == Proved::Grid
        };
        let least = Vec::from_iter(1..MOST_BYTES).partition_point(|bytes| !is_proved(bytes)) as u32 + 1;
        (least < MOST_BYTES).then_some(least)
    }
}

const USUAL: Launch = Launch { body: "", blocks: 1, threads: [64, 1], n: 0 };

#[test]
fn a_vector_at_a_remainder_needs_a_divisor_that_keeps_it_aligned() {
    let body = "shl.b32 %r0, %t, 2; rem.s32 %r0, %r0, %n; mad.wide.s32 %a, %r0, 4, %data;
        st.global.v4.u32 [%a], {0, 0, 0, 0};";
    assert_eq!(Launch { body, n: 100, ..USUAL }.least_bytes(), Some(400));
    assert_eq!(Launch { body, n: 102, ..USUAL }.least_bytes(), None);
}

#[test]
fn a_remainder_is_a_multiple_of_what_its_operands_share() {
    let body = "shl.b32 %r0, %t, 2; rem.s32 %r0, %r0, %n; mad.wide.s32 %a, %r0, 1, %data; st.global.u8 [%a], 0;";
    assert_eq!([12, 10, 9].map(|n| Launch { body, n, ..USUAL }.least_bytes()), [9, 9, 9].map(Some));
}

#[test]
fn a_field_of_the_block_index_wraps() {
    let body = "bfe.u32 %r0, %b, 2, 2; mad.wide.u32 %a, %r0, 4, %data; st.global.u32 [%a], 0;";
    assert_eq!(Launch { body, blocks: 100, ..USUAL }.least_bytes(), Some(16));
}

#[test]
fn a_last_group_of_tiles_may_be_short() {
    let body = "shr.u32 %r0, %b, 4; shl.b32 %r0, %r0, 2; sub.s32 %r1, %n, %r0; min.s32 %r1, %r1, 4;
        and.b32 %r2, %b, 15; div.s32 %r3, %r2, %r1; mul.lo.s32 %r3, %r3, %r1; sub.s32 %r2, %r2, %r3;
        add.s32 %r0, %r0, %r2; mad.wide.s32 %a, %r0, 4, %data; st.global.u32 [%a], 0;";
    assert_eq!(Launch { body, blocks: 24, n: 6, ..USUAL }.least_bytes(), Some(24));
    assert_eq!(Launch { body, blocks: 33, n: 6, ..USUAL }.least_bytes(), None);
}

#[test]
fn a_swizzle_sets_only_the_bits_of_its_parts() {
    let body = "and.b32 %r0, %t, 16; setp.eq.u32 %p, %r0, 0; selp.b32 %r0, 0, 1056, %p;
        shl.b32 %r1, %t, 4; and.b32 %r1, %r1, 112; xor.b32 %r0, %r0, %r1;
        and.b32 %r2, %t, 8; shl.b32 %r2, %r2, 6; or.b32 %r0, %r0, %r2;
        mov.u32 %r3, tile; add.s32 %r3, %r3, %r0; st.shared.u8 [%r3], 0;";
    assert_eq!(Launch { body, ..USUAL }.least_bytes(), Some(1024 + 512 + 112 + 1));
}

#[test]
fn a_pipeline_masks_each_access_an_iteration_early() {
    let body = "mov.u32 %r0, 0; mov.u32 %r1, %t; setp.lt.s32 %p, %t, %n;
        top: mad.wide.s32 %a, %r1, 4, %data; @%p st.global.u32 [%a], 0;
        add.s32 %r0, %r0, 64; add.s32 %r1, %r0, %t; setp.lt.s32 %p, %r1, %n;
        setp.lt.s32 %q, %r0, %n; @%q bra top;";
    assert_eq!([10, 100].map(|n| Launch { body, n, ..USUAL }.least_bytes()), [40, 400].map(Some));
    let body = body.replace("setp.lt.s32 %p, %t, %n", "mov.pred %p, 1").leak();
    assert_eq!(Launch { body, n: 10, ..USUAL }.least_bytes(), Some(256));
}

#[test]
fn a_shuffle_of_the_warp_index_changes_nothing_if_the_whole_warp_makes_it() {
    let body = "shr.u32 %r0, %t, 5; shfl.sync.idx.b32 %r1|%q, %r0, 0, 31, -1;
        mad.wide.u32 %a, %r1, 4, %data; st.global.u32 [%a], 0;";
    assert_eq!(Launch { body, ..USUAL }.least_bytes(), Some(8));
    assert_eq!(Launch { body, threads: [48, 2], ..USUAL }.least_bytes(), None);
    let of_lanes = body.replace("%t, 5", "%t, 4");
    let without_lane_0 = format!("setp.eq.u32 %p, %t, 32; @%p ret; {body}");
    for body in [of_lanes, without_lane_0] {
        assert_eq!(Launch { body: body.leak(), ..USUAL }.least_bytes(), None);
    }
}

#[test]
fn a_descriptor_reaches_anywhere_in_dynamic_shared_memory() {
    let body = "mov.u32 %r0, tile; add.s32 %r0, %r0, 65536; bfe.u32 %r0, %r0, 4, 14; cvt.u64.u32 %d, %r0;
        or.b64 %d, %d, 0x4000004000010000;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r1, %r2, %r3, %r4}, %d, %d, 0, 1, 1, 0, 0;";
    // Eight groups of eight rows of 128 bytes, of which the last row has 32.
    assert_eq!(Launch { body, threads: [128, 1], ..USUAL }.least_bytes(), Some(65536 + 8192 - 96));
}

#[test]
fn a_copy_of_no_bytes_reads_nothing() {
    let body = "mov.u32 %r0, tile; mov.u32 %r1, 0; cp.async.cg.shared.global [%r0], [%data+4096], 16, %r1;";
    assert_eq!(Launch { body, ..USUAL }.least_bytes(), Some(16));
}

#[test]
fn a_stride_that_halves_stays_below_where_it_started() {
    let body = "setp.lt.s32 %p, %n, 2; @%p ret; mov.u32 %r0, %n;
        again: shr.u32 %r1, %r0, 31; add.s32 %r1, %r0, %r1; shr.s32 %r1, %r1, 1;
        setp.ge.s32 %p, %t, %r1; @%p bra next;
        add.s32 %r2, %t, %r1; shl.b32 %r2, %r2, 2; mov.u32 %r3, tile; add.s32 %r2, %r2, %r3; st.shared.u32 [%r2], 0;
        next: setp.gt.s32 %p, %r0, 3; mov.u32 %r0, %r1; @%p bra again;";
    assert_eq!([64, 100].map(|n| Launch { body, n, ..USUAL }.least_bytes()), [256, 400].map(Some));
}

#[test]
fn a_stride_that_starts_negative_is_not_taken_for_a_small_one() {
    let body = "mov.u32 %r0, %n; mov.u32 %r2, 0;
        again: shr.s32 %r0, %r0, 1; mad.wide.s32 %a, %r0, 4, %data; st.global.u32 [%a], 0;
        add.s32 %r2, %r2, 1; setp.lt.s32 %p, %r2, 4; @%p bra again;";
    assert_eq!([64, -64_i32 as u32].map(|n| Launch { body, n, ..USUAL }.least_bytes()), [Some(132), None]);
}

#[test]
fn a_loop_over_a_blocks_warps_is_unrolled() {
    let body = "mov.u32 %r0, %ntid.x; setp.lt.u32 %p, %r0, 64; @%p ret;
        shr.u32 %r0, %r0, 5; max.u32 %r0, %r0, 2; add.s32 %r1, %r0, -1; add.s32 %r2, %r0, -2; and.b32 %r1, %r1, 3;
        setp.lt.u32 %p, %r2, 3; @%p ret; sub.s32 %r1, %r0, %r1; mov.u32 %r3, tile;
        again: st.shared.u32 [%r3+16], 0; add.s32 %r3, %r3, 16; add.s32 %r1, %r1, -4;
        setp.ne.s32 %p, %r1, 1; @%p bra again;";
    assert_eq!(Launch { body, threads: [320, 1], ..USUAL }.least_bytes(), Some(36));
}
