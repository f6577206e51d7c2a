//! Loads, stores and atomics in every space and pattern of addresses.

use capsan_cpu_exec::Program;

use crate::support::{Machine, Random, check_block, results, text, words_of};

/// Each form's modifiers, registers and size.
const FORMS: [(&str, &str, usize); 8] = [
    ("u8", "%h1", 1),
    ("s16", "%r2", 2),
    ("v2.u8", "{%h1, %h2}", 2),
    ("b32", "%r2", 4),
    ("v4.b16", "{%h1, %h2, %h3, %h4}", 8),
    ("u64", "%d2", 8),
    ("v4.b32", "{%r2, %r3, %r4, %r5}", 16),
    ("b128", "%q0", 16),
];

/// Ways to spread 64 threads over 128 elements. All but the last give each its own.
const PATTERNS: [fn(u32) -> u32; 6] =
    [|i| i, |i| 127 - i, |i| i * 2, |i| i / 8 * 16 + i % 8, |i| i * 37 % 128, |i| i / 16];

#[test]
fn every_size_moves_through_every_space_in_every_pattern() {
    let mut random = Random(1);
    let data: Vec<u8> = (0..128 * 16).map(|_| random.next() as u8).collect();
    for (form, registers, size) in FORMS {
        for (space, address) in [
            (".shared", "mov.u64 %d5, s"),
            (".local", "mov.u64 %d5, l"),
            ("", "cvta.local.u64 %d5, l"),
            ("", "cvta.shared.u64 %d5, s"),
        ] {
            // Threads whose index is 128 or more sit out. The rest copy an element through the space.
            let body = format!(
                ".shared .align 16 .b8 s[2048]; .local .align 16 .b8 l[2048]; mad.wide.u32 %d1, %i, 4, %b;
                    ld.u32 %r1, [%d1+2048];
                 setp.lt.u32 %p0, %r1, 128; mul.wide.u32 %d1, %r1, {size}; {address}; add.u64 %d5, %d5, %d1;
                 add.u64 %d3, %b, %d1; @%p0 ld.global.{form} {registers}, [%d3];
                 @%p0 st{space}.{form} [%d5], {registers};
                 @%p0 ld.global.{form} {registers}, [%b]; @%p0 ld{space}.{form} {registers}, [%d5];
                 add.u64 %d3, %a, %d1; @%p0 st.{form} [%d3], {registers};"
            );
            let machine = Machine::default();
            let parse = || Program::parse(vec![text("", &body)]).unwrap();
            for module in [machine.place(parse()), machine.place(parse().without_extensions())] {
                for (pattern, idle) in PATTERNS
                    .into_iter()
                    .chain([(|_| 3) as fn(u32) -> u32])
                    .flat_map(|pattern| [(pattern, 64), (pattern, 5)])
                {
                    let indices: Vec<u32> =
                        (0..64).map(|i| if i % idle == idle - 1 { 999 } else { pattern(i) }).collect();
                    let arguments = [machine.zeros(512), machine.upload(&[words_of(&data), indices.clone()].concat())];
                    machine.run(&module, 1, 64, arguments).unwrap();
                    let copied = |(offset, &byte): (usize, &u8)| {
                        if indices.contains(&((offset / size) as u32)) && offset / size < 128 { byte } else { 0 }
                    };
                    let expected: Vec<u8> = data.iter().enumerate().map(copied).collect();
                    assert!(machine.read(arguments[0]) == words_of(&expected), "{form} {address} {indices:?}");
                }
            }
        }
    }
}

#[test]
fn short_loads_extend_to_their_register() {
    let setup = "st.u32 [%b], 0x80ff7f81;";
    check_block("", &format!("{setup} ld.s8 %d1, [%b]; mov.b64 {{_, %r0}}, %d1;"), 1, |_| u32::MAX);
    check_block("", &format!("{setup} ld.v4.s8 {{%r1, %r2, %r3, %r4}}, [%b]; add.u32 %r0, %r2, %r4;"), 1, |_| u32::MAX);
    check_block("", &format!("{setup} ld.u16 %r0, [%b+2];"), 1, |_| 0x80ff);
    check_block("", "ld.param.u8 %r0, [b+3];", 1, |_| 0x40);
}

#[test]
fn lanes_may_each_use_another_space_or_buffer() {
    let body = ".shared .b64 s[32]; .local .b64 l; cvta.shared.u64 %d1, s; mad.wide.u32 %d1, %i, 8, %d1;
        cvta.local.u64 %d2, l;
        mad.wide.u32 %d3, %i, 8, %b; rem.u32 %r1, %i, 3; setp.eq.u32 %p0, %r1, 0; setp.eq.u32 %p1, %r1, 1;
        selp.b64 %d1, %d1, %d2, %p0; selp.b64 %d1, %d3, %d1, %p1; mov.b64 %d2, {%r1, %i}; st.u64 [%d1], %d2;
        ld.v2.u32 {%r2, %r0}, [%d1];
        isspacep.shared %p2, %d1; @%p2 add.u32 %r0, %r0, 100; isspacep.global %p2, %d1; @%p2 add.u32 %r0, %r0, 200;
        isspacep.local %p2, %d1; @%p2 add.u32 %r0, %r0, 300;";
    check_block("", body, 32, |i| i + 100 * (1 + i % 3));
}

#[test]
fn a_warp_may_straddle_four_gibibytes() {
    let machine = Machine::default();
    let buffer = machine.map((5 << 32) - 64, 128);
    machine
        .run(&machine.load(&text("", "mad.wide.u32 %d0, %i, 4, %a; st.u32 [%d0], %i;")), 1, 32, [buffer, 0])
        .unwrap();
    assert_eq!(machine.read(buffer), (0..32).collect::<Vec<_>>());
}

#[test]
fn spaces_are_laid_out_as_on_a_gpu() {
    let declarations =
        ".extern .shared .align 8 .b8 dynamic[]; .shared .b8 first[3]; .shared .b32 unused; .shared .b32 second;
        .func (.reg .b32 address) callee() { .local .b32 l; mov.u32 address, l; ret; }";
    let named = "mov.u32 %r1, first; mov.u32 %r2, second; mov.u32 %r3, dynamic;";
    for (register, offset) in [("%r1", 0x400), ("%r2", 0x404), ("%r3", 0x410)] {
        check_block(declarations, &format!("{named} mov.u32 %r0, {register};"), 1, |_| offset);
    }
    let body = ".local .b32 l; mov.u32 %r1, l; call (%r2), callee; set.lt.u32.u32 %r0, %r2, %r1;";
    check_block(declarations, body, 33, |_| u32::MAX);
    check_block(
        "",
        "mov.u64 %d1, b; ld.param.u32 %r1, [%d1+4]; cvta.param.u64 %d2, %d1; ld.global.u32 %r2, [%d2+4];
            add.u32 %r0, %r1, %r2;",
        2,
        |_| 0x400,
    );
}

#[test]
fn atomics_are_atomic_across_blocks() {
    let machine = Machine::default();
    let body = "red.global.add.u32 [%a], 1; atom.add.f32 %r0, [%a+4], 1.0; red.add.u64 [%a+8], 0x100000001;
        red.max.s32 [%a+16], %i;
        atom.inc.u32 _, [%a+20], 999; and.b32 %r1, %i, 1; mad.wide.u32 %d1, %r1, 4, %a; atom.add.u32 %r0, [%d1+24], 2;
        red.global.add.v2.f32 [%a+32], {0f3f800000, 0f40000000};
        RETRY: ld.relaxed.gpu.b128 %q0, [%a+48]; mov.b128 {%d1, %d2}, %q0; add.u64 %d3, %d1, 1; sub.u64 %d4, %d2, 1;
        mov.b128 %q1, {%d3, %d4};
        atom.cas.b128 %q2, [%a+48], %q0, %q1; mov.b128 {%d3, %d4}, %q2; setp.ne.u64 %p0, %d3, %d1; @%p0 bra RETRY;
        setp.lt.u32 %p0, %i, 100; mov.b32 %r1, 0x40003c00; @%p0 red.add.noftz.f16x2 [%a+40], %r1;";
    let buffer = machine.zeros(16);
    machine.run(&machine.load(&text("", body)), 50, 100, [buffer, 0]).unwrap();
    let float = f32::to_bits;
    let expected =
        [5000, float(5e3), 5000, 5000, 4999, 0, 5000, 5000, float(5e3), float(1e4), 0x5a40_5640, 0, 5000, 0, !4999, !0];
    assert_eq!(machine.read(buffer), expected);
    let mut tickets =
        results("", ".shared .b32 n; st.shared.u32 [n], 0; bar.sync 0; atom.shared.add.u32 %r0, [n], 1;", 1, 70)
            .unwrap();
    tickets.sort_unstable();
    assert_eq!(tickets, (0..70).collect::<Vec<_>>());
}

#[test]
fn an_async_copy_reads_only_its_source_size() {
    let copy = |limit: &str| {
        format!(
            ".shared .align 16 .b8 s[128]; st.v2.u32 [%b+4088], {{-1, -1}}; mov.u32 %r1, s; mad.lo.u32 %r1, %i, 8, %r1;
                st.shared.u64 [%r1], 7;
             setp.ne.u32 %p0, %i, 0; selp.b64 %d1, 0, %b, %p0; {limit}; cp.async.wait_all; ld.shared.u32 %r0, [%r1];"
        )
    };
    check_block("", &copy("cp.async.ca.shared.global [%r1], [%b+4088], 8, %i"), 4, |i| (1 << (8 * i)) - 1);
    check_block(
        "",
        &copy("cp.async.ca.shared.global [%r1], [%d1+4088], 8, %p0"),
        4,
        |i| if i == 0 { u32::MAX } else { 0 },
    );
}
