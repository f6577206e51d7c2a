//! Float instructions against `rustc_apfloat` and the host.

use rustc_apfloat::ieee::{BFloat, Double, Half, Single};
use rustc_apfloat::{Float, FloatConvert, Round};

use crate::support::{check, check_partly, results};

const MODES: [(&str, Round); 4] = [
    ("rn", Round::NearestTiesToEven),
    ("rz", Round::TowardZero),
    ("rm", Round::TowardNegative),
    ("rp", Round::TowardPositive),
];

fn soft<T: Float>(bits: u64) -> T {
    T::from_bits(u128::from(bits) & (u128::MAX >> (128 - T::BITS)))
}

/// The bits that a GPU gives. It keeps the payload of an `f64` NaN, which is not tested.
fn bits<T: Float>(value: T) -> Option<u64> {
    match value.is_nan() {
        true => (T::BITS < 64).then_some(u64::MAX >> (65 - T::BITS)),
        false => Some(value.to_bits() as u64),
    }
}

fn single(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

fn of_single(value: f32) -> u64 {
    if value.is_nan() { 0x7fff_ffff } else { value.to_bits().into() }
}

fn arithmetic<T: Float>(ty: &str, r: &str, modes: &[(&str, Round)]) {
    for &(name, mode) in modes {
        let binary = |opcode: &str| format!("{opcode}.{name}.{ty} {r}0, {r}1, {r}2");
        check_partly(&binary("add"), |a, b, _| bits(soft::<T>(a).add_r(soft(b), mode).value));
        check_partly(&binary("sub"), |a, b, _| bits(soft::<T>(a).sub_r(soft(b), mode).value));
        check_partly(&binary("mul"), |a, b, _| bits(soft::<T>(a).mul_r(soft(b), mode).value));
        check_partly(&format!("{}, {r}3", binary("fma")), |a, b, c| {
            bits(soft::<T>(a).mul_add_r(soft(b), soft(c), mode).value)
        });
        if T::BITS >= 32 {
            check_partly(&binary("div"), |a, b, _| bits(soft::<T>(a).div_r(soft(b), mode).value));
        }
    }
    let order = |a: u64, b: u64| soft::<T>(a).partial_cmp(&soft(b));
    for (name, holds) in [
        ("eq", [0, 1, 0]),
        ("ne", [1, 0, 1]),
        ("lt", [1, 0, 0]),
        ("le", [1, 1, 0]),
        ("gt", [0, 0, 1]),
        ("ge", [0, 1, 1]),
    ] {
        for (suffix, unordered) in [("", 0), ("u", 1)] {
            let expected = |a, b, _| order(a, b).map_or(unordered, |order| holds[(order as i32 + 1) as usize]);
            check(&format!("setp.{name}{suffix}.{ty} %p0, {r}1, {r}2"), expected);
        }
    }
    check(&format!("setp.nan.{ty} %p0, {r}1, {r}2"), |a, b, _| order(a, b).is_none().into());
    let pick = |a: T, b: T, both: fn(T, T) -> T| {
        bits(if a.is_nan() {
            b
        } else if b.is_nan() {
            a
        } else {
            both(a, b)
        })
    };
    check_partly(&format!("min.{ty} {r}0, {r}1, {r}2"), |a, b, _| pick(soft(a), soft(b), T::minimum));
    check_partly(&format!("max.{ty} {r}0, {r}1, {r}2"), |a, b, _| pick(soft(a), soft(b), T::maximum));
    check(&format!("neg.{ty} {r}0, {r}1"), |a, _, _| a ^ 1 << (T::BITS - 1));
}

#[test]
fn arithmetic_in_every_format_and_mode() {
    arithmetic::<Single>("f32", "%r", &MODES);
    arithmetic::<Double>("f64", "%d", &MODES);
    arithmetic::<Half>("f16", "%h", &MODES[..1]);
    arithmetic::<BFloat>("bf16", "%h", &MODES[..1]);
    check_partly("fma.rn.relu.f16x2 %r0, %r1, %r2, %r3", |a, b, c| {
        let half = |shift: u32| soft::<Half>(a >> shift).mul_add(soft(b >> shift), soft(c >> shift)).value;
        let relu = |value: Half| bits(if value.is_negative() && !value.is_nan() { Half::ZERO } else { value });
        Some(relu(half(0))? | relu(half(16))? << 16)
    });
}

#[test]
fn square_roots_enclose_the_exact_one() {
    check("sqrt.rn.f32 %r0, %r1", |a, _, _| of_single(single(a).sqrt()));
    check_partly("sqrt.rz.f32 %r0, %r1", |a, _, _| {
        let root = single(a).sqrt();
        Some(of_single(if f64::from(root).powi(2) > single(a).into() { root.next_down() } else { root }))
    });
    check_partly("sqrt.rp.f64 %d0, %d1", |a, _, _| {
        let root = f64::from_bits(a).sqrt();
        let is_short = soft::<Double>(root.to_bits()).mul_r(soft(root.to_bits()), Round::TowardZero).value < soft(a);
        (!root.is_nan()).then(|| if is_short { root.next_up() } else { root }.to_bits())
    });
}

#[test]
fn modifiers() {
    let flush = |value: f32| if value.is_subnormal() { 0_f32.copysign(value) } else { value };
    let f = |bits| flush(single(bits));
    check("add.ftz.f32 %r0, %r1, %r2", |a, b, _| of_single(flush(f(a) + f(b))));
    check("sub.ftz.f32 %r0, %r1, %r2", |a, b, _| of_single(flush(f(a) - f(b))));
    check("mul.ftz.f32 %r0, %r1, %r2", |a, b, _| of_single(flush(f(a) * f(b))));
    check("fma.rn.ftz.f32 %r0, %r1, %r2, %r3", |a, b, c| of_single(flush(f(a).mul_add(f(b), f(c)))));
    check("add.sat.f32 %r0, %r1, %r2", |a, b, _| {
        Some(single(a) + single(b)).filter(|&sum| sum > 0.0).map_or(0, |sum| of_single(sum.min(1.0)))
    });
    check("max.NaN.f32 %r0, %r1, %r2", |a, b, _| bits(soft::<Single>(a).maximum(soft(b))).unwrap());
    check("copysign.f64 %d0, %d1, %d2", |a, b, _| f64::from_bits(b).copysign(f64::from_bits(a)).to_bits());
    check("testp.subnormal.f32 %p0, %r1", |a, _, _| single(a).is_subnormal().into());
    check("rcp.rn.f32 %r0, %r1", |a, _, _| of_single(1.0 / single(a)));
}

#[test]
fn approximations_are_within_two_ulps() {
    for (opcode, exact) in
        [("ex2", f64::exp2 as fn(f64) -> f64), ("rsqrt", |x| x.sqrt().recip()), ("tanh", f64::tanh), ("lg2", f64::log2)]
    {
        let body =
            format!("cvt.rn.f32.u32 %r1, %i; fma.rn.f32 %r1, %r1, 0.15625, -160.0; {opcode}.approx.f32 %r0, %r1;");
        for (index, result) in results("", &body, 2, 1024).unwrap().into_iter().enumerate() {
            let expected = of_single(exact(index as f64 * 0.15625 - 160.0) as f32);
            assert!(expected.abs_diff(result.into()) <= 2, "{opcode} {index}: {result:#x}, not {expected:#x}");
        }
    }
}

fn conversions<T: Float + FloatConvert<Double>>(ty: &str, r: &str)
where
    Double: FloatConvert<T>,
    Single: FloatConvert<T>,
{
    for (name, mode) in MODES {
        if T::BITS < 64 {
            check_partly(&format!("cvt.{name}.{ty}.f64 {r}0, %d1"), |a, _, _| {
                bits::<T>(soft::<Double>(a).convert_r(mode, &mut false).value)
            });
        }
        if T::BITS < 32 {
            check_partly(&format!("cvt.{name}.{ty}.f32 {r}0, %r1"), |a, _, _| {
                bits::<T>(soft::<Single>(a).convert_r(mode, &mut false).value)
            });
        }
        check_partly(&format!("cvt.{name}.{ty}.s32 {r}0, %r1"), |a, _, _| {
            bits(T::from_i128_r((a as i32).into(), mode).value)
        });
        check_partly(&format!("cvt.{name}.{ty}.u32 {r}0, %r1"), |a, _, _| {
            bits(T::from_i128_r((a as u32).into(), mode).value)
        });
        check_partly(&format!("cvt.{name}.{ty}.s64 {r}0, %d1"), |a, _, _| {
            bits(T::from_i128_r((a as i64).into(), mode).value)
        });
        check_partly(&format!("cvt.{name}.{ty}.u64 {r}0, %d1"), |a, _, _| bits(T::from_i128_r(a.into(), mode).value));
        check_partly(&format!("cvt.{name}i.{ty}.{ty} {r}0, {r}1"), |a, _, _| {
            bits(soft::<T>(a).round_to_integral(mode).value)
        });
        let whole = |a: u64| {
            Some(soft::<T>(a)).filter(|value| !value.is_nan()).map(|value| value.to_i128_r(100, mode, &mut false).value)
        };
        for (to, w, low, high) in [
            ("s32", "%r", i32::MIN.into(), i32::MAX.into()),
            ("u32", "%r", 0, u32::MAX.into()),
            ("s64", "%d", i64::MIN.into(), i64::MAX.into()),
            ("u16", "%h", 0, 0xffff),
        ] {
            check_partly(&format!("cvt.{name}i.{to}.{ty} {w}0, {r}1"), |a, _, _| {
                Some(whole(a)?.clamp(low, high) as u64)
            });
        }
    }
    if T::BITS < 64 {
        check_partly(&format!("cvt.f64.{ty} %d0, {r}1"), |a, _, _| {
            bits::<Double>(soft::<T>(a).convert(&mut false).value)
        });
    }
}

#[test]
fn conversions_in_every_format_and_mode() {
    conversions::<Single>("f32", "%r");
    conversions::<Double>("f64", "%d");
    conversions::<Half>("f16", "%h");
    conversions::<BFloat>("bf16", "%h");
    let half = |a: u64| bits::<Half>(soft::<Single>(a).convert(&mut false).value);
    check_partly("cvt.rn.f16x2.f32 %r0, %r1, %r2", |a, b, _| Some(half(a)? << 16 | half(b)?));
    check_partly("cvt.rna.tf32.f32 %r0, %r1", |a, _, _| single(a).is_finite().then_some((a + 0x1000) & !0x1fff));
    check_partly("cvt.rn.f16x2.e5m2x2 %r0, %h1", |a, _, _| {
        Some(bits(soft::<Half>(a << 8))? | bits(soft::<Half>(a & 0xff00))? << 16)
    });
    let body = "cvt.rn.satfinite.e4m3x2.f32 %h0, 1000.0, -0.3; cvt.u32.u16 %r0, %h0;";
    assert_eq!(results("", body, 1, 1).unwrap(), [0x7eaa]);
}
