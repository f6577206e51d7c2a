//! Integer instructions against the ISA's definitions, written in 128-bit arithmetic.

use crate::support::{check, check_partly};

/// Each integer type's name, register prefix, width and signedness.
const TYPES: [(&str, &str, u32, bool); 6] = [
    ("u16", "%h", 16, false),
    ("s16", "%h", 16, true),
    ("u32", "%r", 32, false),
    ("s32", "%r", 32, true),
    ("u64", "%d", 64, false),
    ("s64", "%d", 64, true),
];

fn number(value: u64, bits: u32, signed: bool) -> i128 {
    let at_top = i128::from(value) << (128 - bits);
    if signed { at_top >> (128 - bits) } else { (at_top as u128 >> (128 - bits)) as i128 }
}

#[test]
fn arithmetic() {
    for (ty, r, bits, signed) in TYPES {
        let n = move |value| number(value, bits, signed);
        let binary = |name: &str, expected: &dyn Fn(i128, i128) -> i128| {
            check(&format!("{name}.{ty} {r}0, {r}1, {r}2"), |a, b, _| expected(n(a), n(b)) as u64);
        };
        binary("add", &|a, b| a + b);
        binary("sub", &|a, b| a - b);
        binary("mul.lo", &|a, b| a.wrapping_mul(b));
        binary("mul.hi", &|a, b| a.wrapping_mul(b) >> bits);
        binary("min", &Ord::min);
        binary("max", &Ord::max);
        binary("div", &|a, b| a.checked_div(b).unwrap_or(-1));
        binary("rem", &|a, b| a.checked_rem(b).unwrap_or(-1));
        check(&format!("mad.lo.{ty} {r}0, {r}1, {r}2, {r}3"), |a, b, c| a.wrapping_mul(b).wrapping_add(c));
        check(&format!("mad.hi.{ty} {r}0, {r}1, {r}2, {r}3"), |a, b, c| {
            ((n(a).wrapping_mul(n(b)) >> bits) + n(c)) as u64
        });
        check(&format!("sad.{ty} {r}0, {r}1, {r}2, {r}3"), |a, b, c| ((n(a) - n(b)).abs() + n(c)) as u64);
        check(&format!("shr.{ty} {r}0, {r}1, %r2"), |a, b, _| (n(a) >> (b as u32).min(64)) as u64);
        if signed {
            check(&format!("abs.{ty} {r}0, {r}1"), |a, _, _| n(a).unsigned_abs() as u64);
            check(&format!("neg.{ty} {r}0, {r}1"), |a, _, _| a.wrapping_neg());
            check(&format!("shl.b{bits} {r}0, {r}1, %r2"), |a, b, _| a.unbounded_shl(b as u32));
        }
        if bits < 64 {
            let w = if bits == 16 { "%r" } else { "%d" };
            check(&format!("mad.wide.{ty} {w}0, {r}1, {r}2, {w}3"), |a, b, c| ((n(a) * n(b)) as u64).wrapping_add(c));
            for factor in [1, 8, 12, 0x4000] {
                check(&format!("mul.wide.{ty} {w}0, {r}1, {factor}"), |a, _, _| (n(a) * factor) as u64);
            }
        }
    }
    let s32 = |value: u64| value as i32;
    check("add.sat.s32 %r0, %r1, %r2", |a, b, _| s32(a).saturating_add(s32(b)) as u64);
    check("sub.sat.s32 %r0, %r1, %r2", |a, b, _| s32(a).saturating_sub(s32(b)) as u64);
    check("mul24.hi.s32 %r0, %r1, %r2", |a, b, _| ((number(a, 24, true) * number(b, 24, true)) >> 16) as u64);
    check("mad24.lo.u32 %r0, %r1, %r2, %r3", |a, b, c| ((a & 0xff_ffff) * (b & 0xff_ffff)).wrapping_add(c));
    let half = |value: u64, index: u32| (value >> (16 * index)) as i16;
    check("max.relu.s16x2 %r0, %r1, %r2", |a, b, _| {
        (0..2).map(|i| (half(a, i).max(half(b, i)).max(0) as u64) << (16 * i)).sum()
    });
    let byte = |value: u64, index: u32, signed| number(value >> (8 * index), 8, signed);
    check("dp4a.s32.u32 %r0, %r1, %r2, %r3", |a, b, c| {
        (0..4).fold(i128::from(c), |sum, i| sum + byte(a, i, true) * byte(b, i, false)) as u64
    });
    check("dp2a.hi.s32.s32 %r0, %r1, %r2, %r3", |a, b, c| {
        (0..2).fold(i128::from(c), |sum, i| sum + i128::from(half(a, i)) * byte(b, i + 2, true)) as u64
    });
}

#[test]
fn fused_pairs() {
    for (ty, signed) in [("s32", true), ("u32", false)] {
        let scaled = move |a: u64, count: u32| (number(a, 32, signed) << count) as u64;
        check(&format!("mul.wide.{ty} %d5, %r1, 16; add.s64 %d0, %d5, %d2"), |a, b, _| b.wrapping_add(scaled(a, 4)));
        check(&format!("cvt.s64.{ty} %d5, %r1; add.s64 %d0, %d2, %d5"), |a, b, _| b.wrapping_add(scaled(a, 0)));
        check(&format!("cvt.s64.{ty} %d5, %r1; shl.b64 %d6, %d5, 31; add.s64 %d0, %d2, %d6"), |a, b, _| {
            b.wrapping_add(scaled(a, 31))
        });
        // The first half's source changes in between.
        check(&format!("mul.wide.{ty} %d5, %r1, 4; mov.b32 %r1, 0; add.s64 %d0, %d2, %d5"), |a, b, _| {
            b.wrapping_add(scaled(a, 2))
        });
        check(&format!("cvt.s64.{ty} %d5, %r1; setp.eq.u64 %p0, %d5, 0xffffffff"), |a, _, _| {
            (scaled(a, 0) == 0xffff_ffff).into()
        });
    }
    check("shl.b64 %d5, %d1, 32; shr.s64 %d0, %d5, 32", |a, _, _| a as i32 as u64);
    check("shr.u64 %d0, %d1, 32", |a, _, _| a >> 32);
    check("shl.b64 %d0, %d1, 7", |a, _, _| a << 7);
    check("and.b64 %d5, %d1, 3; setp.ne.u64 %p0, %d5, 0", |a, _, _| (a & 3 != 0).into());
    check("and.b32 %r1, %r1, %r2; setp.eq.u32 %p0, %r1, 0", |a, b, _| ((a & b) as u32 == 0).into());
}

#[test]
fn carry_chains() {
    check("sub.cc.u32 %r5, %r1, %r2; addc.u32 %r0, 0, 0", |a, b, _| (a as u32 >= b as u32).into());
    let halves = "{ .reg .b32 x, y, z, w; mov.b64 {x, y}, %d1; mov.b64 {z, w}, %d2;";
    check(
        &format!(
            "mov.b64 %d0, 0; {halves} add.cc.u32 x, x, z; addc.u32 y, y, w; mov.b64 %d0, {{x, y}};
                }} and.b64 %d0, %d0, -1"
        ),
        |a, b, _| a.wrapping_add(b),
    );
    check(
        &format!(
            "mov.b64 %d0, 0; {halves} sub.cc.u32 x, x, z; subc.u32 y, y, w; mov.b64 %d0, {{x, y}};
                }} and.b64 %d0, %d0, -1"
        ),
        |a, b, _| a.wrapping_sub(b),
    );
    check("add.cc.u64 %d5, %d1, %d2; addc.cc.u64 %d5, %d3, -1; addc.u64 %d0, 0, 0", |a, b, c| {
        ((u128::from(c) + u128::from(u64::MAX) + u128::from(a.checked_add(b).is_none())) >> 64) as u64
    });
    check("mad.lo.cc.u64 %d5, %d1, %d2, %d3; madc.hi.u64 %d0, %d1, %d2, 0", |a, b, c| {
        ((u128::from(a) * u128::from(b) + u128::from(c)) >> 64) as u64
    });
}

#[test]
fn comparisons_and_conversions() {
    for (ty, r, bits, signed) in TYPES {
        let n = move |value| number(value, bits, signed);
        for (name, holds) in [
            ("eq", [0, 1, 0]),
            ("ne", [1, 0, 1]),
            ("lt", [1, 0, 0]),
            ("le", [1, 1, 0]),
            ("gt", [0, 0, 1]),
            ("ge", [0, 1, 1]),
        ] {
            check(&format!("setp.{name}.{ty} %p0, {r}1, {r}2"), |a, b, _| holds[(n(a).cmp(&n(b)) as i32 + 1) as usize]);
        }
        for (to, w, to_bits, to_signed) in
            TYPES.into_iter().chain([("s8", "%r", 8, true), ("u8", "%d", 8, false), ("s32", "%d", 32, true)])
        {
            check(&format!("cvt.{to}.{ty} {w}0, {r}1"), |a, _, _| number(n(a) as u64, to_bits, to_signed) as u64);
            let (low, high) =
                if to_signed { (-(1 << (to_bits - 1)), (1 << (to_bits - 1)) - 1) } else { (0, (1 << to_bits) - 1) };
            check(&format!("cvt.sat.{to}.{ty} {w}0, {r}1"), |a, _, _| n(a).clamp(low, high) as u64);
        }
    }
    check("cvt.s32.s8 %r0, %r1", |a, _, _| a as i8 as u64);
    for (name, combine) in
        [("and", (|a, b| a & b) as fn(bool, bool) -> bool), ("or", |a, b| a | b), ("xor", |a, b| a ^ b)]
    {
        let setup = "setp.lt.s64 %p1, %d3, 0;";
        check(&format!("{setup} setp.le.{name}.u64 %p0|%p1, %d1, %d2, %p1"), |a, b, c| {
            combine(a <= b, (c as i64) < 0).into()
        });
        check(&format!("{setup} setp.le.{name}.u64 %p1|%p0, %d1, %d2, !%p1"), |a, b, c| {
            combine(a > b, (c as i64) >= 0).into()
        });
        check(&format!("{setup} setp.lt.{name}.u32 %p0, %r1, %r2, %p1"), |a, b, c| {
            combine((a as u32) < b as u32, (c as i64) < 0).into()
        });
    }
    check("setp.lt.s64 %p0, %d3, 0; @%p0 setp.gt.u64 %p0|%p1, %d1, %d2", |a, b, c| ((c as i64) < 0 && a > b).into());
    check("set.hi.f32.u32 %r0, %r1, %r2", |a, b, _| if a as u32 > b as u32 { 1_f32.to_bits().into() } else { 0 });
    check("slct.u64.s32 %d0, %d1, %d2, %r3", |a, b, c| if c as i32 >= 0 { a } else { b });
    check("cvt.pack.sat.u8.s32.b32 %r0, %r1, %r2, %r3", |a, b, c| {
        c << 16 | ((a as i32).clamp(0, 255) as u64) << 8 | (b as i32).clamp(0, 255) as u64
    });
}

#[test]
fn bits() {
    for (r, bits) in [("%r", 32), ("%d", 64)] {
        let low = move |value: u64| value & u64::MAX >> (64 - bits);
        let result = |ptx: &str| format!("mov.b32 %r0, 0; {ptx} %r0, {r}1");
        check(&result(&format!("popc.b{bits}")), |a, _, _| low(a).count_ones().into());
        check(&result(&format!("clz.b{bits}")), |a, _, _| (low(a).leading_zeros() + bits - 64).into());
        check(&result(&format!("bfind.u{bits}")), |a, _, _| low(a).checked_ilog2().map_or(u64::MAX, u64::from));
        check(&result(&format!("bfind.shiftamt.s{bits}")), |a, _, _| {
            low(if number(a, bits, true) < 0 { !a } else { a })
                .checked_ilog2()
                .map_or(u64::MAX, |top| (bits - 1 - top).into())
        });
        check(&format!("brev.b{bits} {r}0, {r}1"), |a, _, _| a.reverse_bits() >> (64 - bits));
        check(&format!("cnot.b{bits} {r}0, {r}1"), |a, _, _| (low(a) == 0).into());
        check(&format!("not.b{bits} {r}0, {r}1"), |a, _, _| !a);
        let extract = move |a: u64, start: u64, len: u64, signed: bool| {
            let sign = if signed && len != 0 { a >> (start + len - 1).min(u64::from(bits) - 1) & 1 } else { 0 };
            (0..u64::from(bits))
                .map(|i| if i < len && start + i < bits.into() { a >> (start + i) & 1 } else { sign } << i)
                .sum::<u64>()
        };
        check(&format!("bfe.u{bits} {r}0, {r}1, %r2, %r3"), |a, b, c| extract(a, b & 0xff, c & 0xff, false));
        check(&format!("bfe.s{bits} {r}0, {r}1, %r2, %r3"), |a, b, c| extract(a, b & 0xff, c & 0xff, true));
        check(&format!("bfe.s{bits} {r}0, {r}1, 5, 9"), |a, _, _| extract(a, 5, 9, true));
        check(&format!("bfi.b{bits} {r}0, {r}1, {r}2, %r3, 11"), |a, b, c| {
            (0..11)
                .filter(|i| (c & 0xff) + i < 64)
                .fold(b, |into, i| (into & !(1 << ((c & 0xff) + i))) | (a >> i & 1) << ((c & 0xff) + i))
        });
    }
    let joined = |a: u64, b: u64| b << 32 | (a & 0xffff_ffff);
    check("shf.l.wrap.b32 %r0, %r1, %r2, %r3", |a, b, c| joined(a, b) << (c % 32) >> 32);
    check("shf.l.clamp.b32 %r0, %r1, %r2, %r3", |a, b, c| joined(a, b) << (c as u32).min(32) >> 32);
    check("shf.r.clamp.b32 %r0, %r1, %r2, %r3", |a, b, c| joined(a, b) >> (c as u32).min(32));
    check("prmt.b32 %r0, %r1, %r2, %r3", |a, b, c| {
        let byte = |selector: u64| (joined(a, b) >> (selector % 8 * 8)) as u8;
        let pick = |selector: u64| if selector & 8 == 0 { byte(selector) } else { (byte(selector) as i8 >> 7) as u8 };
        (0..4).map(|i| u64::from(pick(c >> (4 * i))) << (8 * i)).sum()
    });
    check("prmt.b32.f4e %r0, %r1, %r2, %r3", |a, b, c| joined(a, b) >> (c % 4 * 8));
    for table in [0x00, 0x1a, 0x80, 0x96, 0xca, 0xe8, 0xf0, 0xff] {
        check(&format!("lop3.b32 %r0, %r1, %r2, %r3, {table}"), |a, b, c| {
            (0..32).map(|i| (table >> ((a >> i & 1) * 4 + (b >> i & 1) * 2 + (c >> i & 1)) & 1) << i).sum()
        });
    }
    check("bmsk.clamp.b32 %r0, %r1, %r2", |a, b, _| ((1 << (b as u32).min(32)) - 1) << (a as u32).min(32));
    check(
        "szext.wrap.s32 %r0, %r1, %r2",
        |a, b, _| if b % 32 == 0 { 0 } else { number(a, b as u32 % 32, true) as u64 },
    );
    check("fns.b32 %r0, %r1, 3, 2", |a, _, _| (3..32).filter(|i| a >> i & 1 == 1).nth(1).unwrap_or(u64::MAX));
    check("mov.b64 %d0, 0; mov.b64 {%h4, %h5, %h6, %h7}, %d1; mov.b64 %d0, {%h7, %h4, %h5, %h6}", |a, _, _| {
        a.rotate_left(16)
    });
    check("mov.b128 %q0, {%d1, %d2}; mov.b128 %q1, %q0; mov.b128 {%d5, %d0}, %q1", |_, b, _| b);
}

#[test]
fn video() {
    check("vshr.u32.u32.u32.clamp.add %r0, %r1, %r2, %r3", |a, b, c| {
        ((a & 0xffff_ffff) >> (b as u32).min(32)).wrapping_add(c)
    });
    check("vadd.s32.u32.s32.sat %r0.h1, %r1.b2, %r2, %r3", |a, b, c| {
        (c & 0xffff) | ((number(a >> 16, 8, false) + number(b, 32, true)).clamp(-0x8000, 0x7fff) as u64) << 16
    });
    let byte = |value: u64, index: u32| (value >> (8 * index)) as u8;
    check("vabsdiff4.u32.u32.u32.add %r0, %r1, %r2, %r3", |a, b, c| {
        (0..4).fold(c, |sum, i| sum.wrapping_add(byte(a, i).abs_diff(byte(b, i)).into()))
    });
    check_partly("vsub4.u32.u32.u32.sat %r0, %r1, %r2, %r3", |a, b, _| {
        Some((0..4).map(|i| u64::from(byte(a, i).saturating_sub(byte(b, i))) << (8 * i)).sum())
    });
    check("vset2.u32.u32.lt %r0, %r1, %r2, %r3", |a, b, _| {
        u64::from((a as u16) < b as u16) | u64::from(((a >> 16) as u16) < (b >> 16) as u16) << 16
    });
}
