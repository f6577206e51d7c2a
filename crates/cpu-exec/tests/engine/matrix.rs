//! The layouts that `wgmma` reads from shared memory, and the forms of `mma` that C++ has no interface for.

use crate::support::{Machine, Random, check_block, text};

/// Where an element of a matrix of 16-bit values lies: by row (or column of B), `k`, swizzle width and order.
///
/// The matrix is tiled with atoms of 8 lines of `width` bytes, first along the contiguous dimension.
fn offset(row: usize, k: usize, rows: usize, width: usize, is_transposed: bool) -> usize {
    let (line, byte, line_bytes) = if is_transposed { (k, 2 * row, 2 * rows) } else { (row, 2 * k, 32) };
    let plain = (line / 8 * line_bytes.div_ceil(width) + byte / width) * 8 * width + line % 8 * width + byte % width;
    plain ^ (plain / 128 % (width / 16) * 16)
}

#[test]
fn a_warpgroup_multiplies_in_every_swizzle_and_order() {
    const N: usize = 128;
    let mut random = Random(3);
    let mut matrix = |rows: usize| (0..rows * 16).map(|_| (random.next() % 9) as f32 - 4.0).collect::<Vec<_>>();
    let (a, b) = (matrix(64), matrix(N));
    for (mode, width) in [(0_u64, 16_usize), (3, 32), (2, 64), (1, 128)] {
        for is_transposed in [false, true] {
            let mut shared = vec![0_u32; 8192];
            let mut lay_out = |values: &[f32], start: usize| {
                let rows = values.len() / 16;
                for (index, value) in values.iter().enumerate() {
                    let at = start + offset(index / 16, index % 16, rows, width, is_transposed);
                    shared[at / 4] |= value.to_bits() >> 16 << (at % 4 * 8);
                }
                // Bytes from one atom to the next, along the contiguous dimension and across it.
                let (along, across) = (8 * width, 8 * if is_transposed { 2 * rows } else { width.max(32) });
                let (leading, stride) = if is_transposed && mode == 0 { (across, along) } else { (along, across) };
                mode << 62 | (stride as u64 >> 4) << 32 | (leading as u64 >> 4) << 16 | (0x400 + start as u64) >> 4
            };
            let (a_descriptor, b_descriptor, flag) = (lay_out(&a, 0), lay_out(&b, 16384), u8::from(is_transposed));
            let sums: Vec<_> = (10..10 + N / 2).map(|index| format!("%r{index}")).collect();
            let stores: String =
                sums.iter().enumerate().map(|(index, sum)| format!("st.b32 [%d1+{}], {sum};", 4 * index)).collect();
            let body = format!(
                "mul.lo.u32 %r1, %i, 4; COPY: cvt.u64.u32 %d1, %r1; add.u64 %d1, %d1, %b; ld.b32 %r2, [%d1];
                    mov.u32 %r3, s; add.u32 %r3, %r3, %r1;
                 st.shared.b32 [%r3], %r2; add.u32 %r1, %r1, 512; setp.lt.u32 %p0, %r1, 32768; @%p0 bra COPY;
                 bar.sync 0;
                 wgmma.mma_async.sync.aligned.m64n{N}k16.f32.bf16.bf16 {{{}}}, {a_descriptor:#x}, {b_descriptor:#x}, 0, 1, -1, {flag}, {flag};
                 mad.wide.u32 %d1, %i, {}, %a; {stores}",
                sums.join(", "),
                2 * N
            );
            let machine = Machine::default();
            let arguments = [machine.zeros(64 * N), machine.upload(&shared)];
            machine.run(&machine.load(&text(".shared .align 1024 .b8 s[32768];", &body)), 1, 128, arguments).unwrap();
            for (index, bits) in machine.read(arguments[0]).into_iter().enumerate() {
                let (thread, element) = (index / (N / 2), index % (N / 2));
                let (row, column) = (
                    thread / 32 * 16 + thread % 32 / 4 + element / 2 % 2 * 8,
                    element / 4 * 8 + thread % 4 * 2 + element % 2,
                );
                let product: f32 = (0..16).map(|k| a[row * 16 + k] * b[column * 16 + k]).sum();
                assert_eq!(
                    f32::from_bits(bits),
                    -product,
                    "width {width}, transposed {is_transposed}, at {row}, {column}"
                );
            }
        }
    }
}

#[test]
fn bits_and_nibbles_multiply() {
    // Each lane holds a quarter of a row of A and of a column of B, and gets the sum at its row and twice its place.
    let (a, b) = (|lane: u32| lane.wrapping_mul(0x9e37_79b9), |lane: u32| lane.wrapping_mul(0x85eb_ca6b));
    let check = |form: &str, term: &dyn Fn(u32, u32) -> u32| {
        let body = format!(
            "mul.lo.u32 %r1, %i, 0x9e3779b9; mul.lo.u32 %r2, %i, 0x85ebca6b;
                mma.sync.aligned.{form} {{%r0, %r3}}, {{%r1}}, {{%r2}}, {{5, 5}};"
        );
        check_block("", &body, 32, |i| {
            (0..4).fold(5, |sum: u32, part| sum.wrapping_add(term(a(i / 4 * 4 + part), b(i % 4 * 8 + part))))
        });
    };
    check("m8n8k128.row.col.s32.b1.b1.s32.xor.popc", &|x, y| (x ^ y).count_ones());
    check("m8n8k128.row.col.s32.b1.b1.s32.and.popc", &|x, y| (x & y).count_ones());
    check("m8n8k32.row.col.s32.s4.u4.s32", &|x, y| {
        (0..8).map(|i| ((x << (4 * i)) as i32 >> 28) * (y << (4 * i) >> 28) as i32).sum::<i32>() as u32
    });
}
