//! The routines of matrices, with cuBLASLt's epilogues.

use capsan_routines::{Element, Operation, epilogue};
use matrixmultiply::CGemmOption::Standard;

use crate::view::{Fault, Number, Operands, View, times};

/// The elements of `A B`, by columns.
enum Product {
    Unused,
    Single(Vec<f32>),
    Double(Vec<f64>),
    Complex(Vec<[f64; 2]>),
}

pub fn run(operands: &Operands) -> Result<(), Fault> {
    let a = operands.get("A")?;
    match operands.work.operation {
        Operation::Geam => {
            let (alpha, beta, b) = (operands.scalar("alpha")?, operands.scalar("beta")?, operands.get("B")?);
            fill(&operands.get("C")?, |row, column| Ok(a.scaled(alpha, row, column)? + b.scaled(beta, row, column)?))
        }
        Operation::Dgmm => {
            let x = operands.get("x")?;
            let factor = |row, column| if x.operand.is_transposed { x.get(0, column) } else { x.get(row, 0) };
            fill(&operands.get("C")?, |row, column| Ok(times(a.get(row, column)?, factor(row, column)?)))
        }
        _ => matmul(operands, &a, &operands.get("B")?),
    }
}

fn fill(target: &View, mut value: impl FnMut(u64, u64) -> Result<Number, Fault>) -> Result<(), Fault> {
    let [rows, columns] = target.operand.shape;
    (0..columns).try_for_each(|column| (0..rows).try_for_each(|row| target.set(row, column, value(row, column)?)))
}

fn matmul(operands: &Operands, a: &View, b: &View) -> Result<(), Fault> {
    let has = |bits: u32| operands.work.epilogue & bits != 0;
    let (c, bias, aux) = (operands.find("C")?, operands.find("bias")?, operands.find("aux")?);
    let (d, [rows, depth]) = (operands.find("D")?.map_or_else(|| operands.get("C"), Ok)?, a.operand.used_shape());
    // Each has one value, or one for each row.
    let alphas = operands.get("alpha")?.all()?;
    let betas = operands.find("beta")?.map_or(Ok(vec![Number::ZERO]), |beta| beta.all())?;
    let of_row = |values: &[Number], row: u64| values[(row as usize).min(values.len() - 1)];
    let product = if alphas == [Number::ZERO] { Product::Unused } else { Product::of(a, b)? };
    let added = bias.as_ref().filter(|_| has(epilogue::BIAS)).map(View::all).transpose()?;
    let scale =
        |name, is_used: bool| operands.find(name)?.filter(|_| is_used).map_or(Ok(vec![Number::ONE]), |it| it.all());
    let is_narrow = |view: &View| view.operand.element.is_float8();
    let (a_scales, b_scales, c_scale) = (scale("A_scale", true)?, scale("B_scale", true)?, scale("C_scale", true)?[0]);
    let (d_scale, aux_scale) =
        (scale("D_scale", is_narrow(&d))?[0], scale("aux_scale", aux.as_ref().is_some_and(is_narrow))?[0]);
    // The largest sizes are those before the scales of the results.
    let (mut sums, mut amax, mut aux_amax) = (vec![Number::ZERO; rows as usize], 0_f64, 0_f64);
    fill(&d, |row, column| {
        let alpha = of_row(&alphas, row).scale(of_row(&a_scales, row).re * of_row(&b_scales, column).re);
        let mut value = times(alpha, product.at((column * rows + row) as usize));
        value +=
            c.as_ref().map_or(Ok(Number::ZERO), |c| c.scaled(of_row(&betas, row).scale(c_scale.re), row, column))?;
        value += added.as_ref().map_or(Number::ZERO, |bias| bias[row as usize]);
        let x = value.re;
        match &aux {
            Some(aux) if has(epilogue::RELU) => aux.set(row, column, f64::from(x > 0.0).into())?,
            Some(aux) if has(epilogue::GELU) => aux.set(row, column, value.scale(aux_scale.re))?,
            Some(aux) if has(epilogue::RELU_GRADIENT) && aux.get(row, column)?.re == 0.0 => value.re = 0.0,
            Some(aux) if has(epilogue::GELU_GRADIENT) => value.re *= gelu(aux.get(row, column)?.re).1,
            _ => {}
        }
        if has(epilogue::RELU | epilogue::GELU) {
            value.re = if has(epilogue::RELU) { x.max(0.0) } else { gelu(x).0 };
        }
        sums[row as usize] += value;
        (amax, aux_amax) = (amax.max(value.re.abs()), aux_amax.max(x.abs()));
        Ok(value.scale(d_scale.re))
    })?;
    for (name, largest) in [("amax", amax), ("aux_amax", aux_amax)] {
        let Some(result) = operands.find(name)? else { continue };
        // It is one number for the whole batch.
        result.set(0, 0, if operands.item == 0 { largest } else { largest.max(result.get(0, 0)?.re) }.into())?;
    }
    match &bias {
        Some(bias) if has(epilogue::BIAS_GRADIENT) => fill(bias, |row, _| Ok(sums[row as usize])),
        Some(bias) if has(epilogue::SUM_OF_A) => fill(bias, |row, _| (0..depth).map(|step| a.get(row, step)).sum()),
        Some(bias) if has(epilogue::SUM_OF_B) => {
            fill(bias, |column, _| (0..depth).map(|step| b.get(step, column)).sum())
        }
        _ => Ok(()),
    }
}

/// The value and the slope of the approximation with `tanh`, which is the one that cuBLAS documents.
fn gelu(x: f64) -> (f64, f64) {
    const CUBIC: f64 = 0.044715;
    let scale = std::f64::consts::FRAC_2_PI.sqrt();
    let tanh = (scale * (x + CUBIC * x * x * x)).tanh();
    (0.5 * x * (1.0 + tanh), 0.5 * (1.0 + tanh) + 0.5 * x * (1.0 - tanh * tanh) * scale * (1.0 + 3.0 * CUBIC * x * x))
}

/// Calls one of `matrixmultiply`'s functions on dense copies.
macro_rules! multiply {
    ($function:ident($($option:expr),*), $a:expr, $b:expr, $convert:expr) => {{
        let ([rows, depth], columns) = ($a.operand.used_shape().map(|it| it as usize), $b.operand.used_shape()[1] as usize);
        let ((a, [a_down, a_across]), (b, [b_down, b_across])) = (dense($a, $convert)?, dense($b, $convert)?);
        let (one, zero) = ($convert(Number::ONE), $convert(Number::ZERO));
        let mut product = vec![zero; rows * columns];
        // SAFETY: each matrix has that shape and those steps.
        unsafe {
            matrixmultiply::$function(
                $($option,)* rows, depth, columns, one, a.as_ptr(), a_down, a_across, b.as_ptr(), b_down, b_across, zero,
                product.as_mut_ptr(), 1, rows as isize,
            );
        }
        product
    }};
}

impl Product {
    fn of(a: &View, b: &View) -> Result<Self, Fault> {
        Ok(match a.operand.element {
            Element::C32 | Element::C64 => {
                Self::Complex(multiply!(zgemm(Standard, Standard), a, b, |it: Number| [it.re, it.im]))
            }
            Element::E4M3 | Element::E5M2 | Element::F16 | Element::BF16 | Element::F32 => {
                Self::Single(multiply!(sgemm(), a, b, |it: Number| it.re as f32))
            }
            _ => Self::Double(multiply!(dgemm(), a, b, |it: Number| it.re)),
        })
    }

    #[inline]
    fn at(&self, index: usize) -> Number {
        match self {
            Self::Unused => Number::ZERO,
            Self::Single(values) => f64::from(values[index]).into(),
            Self::Double(values) => values[index].into(),
            Self::Complex(values) => Number::new(values[index][0], values[index][1]),
        }
    }
}

/// A copy in the order in which the matrix is stored, and its steps as the routine uses it.
fn dense<T>(view: &View, convert: impl Fn(Number) -> T) -> Result<(Vec<T>, [isize; 2]), Fault> {
    let ([rows, columns], is_transposed) = (view.operand.shape, view.operand.is_transposed);
    let mut values = Vec::new();
    // A matrix that could not be held is not all in memory either.
    values.try_reserve_exact(rows.saturating_mul(columns) as usize).or(Err(Fault))?;
    for column in 0..columns {
        for row in 0..rows {
            values.push(convert(if is_transposed { view.get(column, row) } else { view.get(row, column) }?));
        }
    }
    Ok((values, if is_transposed { [rows as isize, 1] } else { [1, rows as isize] }))
}
