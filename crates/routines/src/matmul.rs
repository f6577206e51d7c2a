//! The operands of `cublasLtMatmul`, which are in its descriptors.

use self::attribute::*;
use crate::When::{Alpha, Always, Beta, Never, Perhaps};
use crate::call::{Given, valid};
use crate::{Batch, Element, Getter, Operand, Parameter as P, Refusal, Work};

/// The number and the bytes of each attribute that says what is touched.
#[allow(missing_docs)]
pub mod attribute {
    pub type Attribute = (u32, usize);

    macro_rules! attributes {
        ($all:ident: $($name:ident $number:literal $bytes:literal),*) => {
            $(pub const $name: Attribute = ($number, $bytes);)*
            pub const $all: &[(&str, Attribute)] = &[$((stringify!($name), $name)),*];
        };
    }

    attributes!(OF_LAYOUT: TYPE 0 4, ORDER 1 4, ROWS 2 8, COLS 3 8, LD 4 8, BATCH_COUNT 5 4, STRIDED_BATCH_OFFSET 6 8,
        PLANE_OFFSET 7 8, BATCH_MODE 8 4);
    attributes!(OF_MATMUL: COMPUTE_TYPE 0 4, SCALE_TYPE 1 4, POINTER_MODE 2 4, TRANSA 3 4, TRANSB 4 4, TRANSC 5 4,
        FILL_MODE 6 4, EPILOGUE 7 4, BIAS_POINTER 8 8, BIAS_BATCH_STRIDE 10 8, EPILOGUE_AUX_POINTER 11 8,
        EPILOGUE_AUX_LD 12 8, EPILOGUE_AUX_BATCH_STRIDE 13 8, ALPHA_VECTOR_BATCH_STRIDE 14 8, SM_COUNT_TARGET 15 4,
        A_SCALE_POINTER 17 8, B_SCALE_POINTER 18 8, C_SCALE_POINTER 19 8, D_SCALE_POINTER 20 8, AMAX_D_POINTER 21 8,
        EPILOGUE_AUX_DATA_TYPE 22 4, EPILOGUE_AUX_SCALE_POINTER 23 8, EPILOGUE_AUX_AMAX_POINTER 24 8, FAST_ACCUM 25 1,
        BIAS_DATA_TYPE 26 4, A_SCALE_MODE 31 4, B_SCALE_MODE 32 4, C_SCALE_MODE 33 4, D_SCALE_MODE 34 4);
}

/// The bits of a `cublasLtEpilogue_t`.
#[allow(missing_docs)]
pub mod epilogue {
    pub const RELU: u32 = 2;
    pub const BIAS: u32 = 4;
    pub const RELU_GRADIENT: u32 = 8;
    pub const BIAS_GRADIENT: u32 = 16;
    pub const GELU: u32 = 32;
    pub const GELU_GRADIENT: u32 = 64;
    pub const AUXILIARY: u32 = 128;
    pub const SUM_OF_A: u32 = 256;
    pub const SUM_OF_B: u32 = 512;
}

const FILL_MODE_FULL: i64 = 2;
const SCALE_OUTER_VEC: i64 = 3;

struct Descriptor<'a>(&'a Given<'a>, Getter, u64);

impl Descriptor<'_> {
    /// An attribute, or 0 if this release does not have it.
    #[inline(always)]
    fn get(&self, (number, bytes): Attribute) -> i64 {
        let (mut value, mut written) = (0_i64, 0_usize);
        let arguments = [self.2, number.into(), &raw mut value as u64, bytes as u64, &raw mut written as u64];
        // SAFETY: the descriptor is the program's, and the value has room.
        unsafe { self.0.library.ask(self.1, arguments) };
        if bytes == 4 { (value as i32).into() } else { value }
    }

    #[inline(always)]
    fn type_or(&self, attribute: Attribute, otherwise: Element) -> Element {
        u32::try_from(self.get(attribute)).map_or(otherwise, Element)
    }
}

pub(crate) fn describe(given: &Given) -> Result<Option<Work>, Refusal> {
    valid(given.get(P::Descriptor) != 0)?;
    let matmul = Descriptor(given, Getter::Matmul, given.pointer(P::Descriptor));
    let a = matrix(given, "A", P::A, P::LayoutA)?.under(matmul.get(TRANSA));
    let b = matrix(given, "B", P::B, P::LayoutB)?.under(matmul.get(TRANSB));
    let d = matrix(given, "D", P::D, P::LayoutD)?.used(Never, Always);
    let has_own_layout = ![0, given.get(P::LayoutD)].contains(&given.get(P::LayoutC));
    let c = if has_own_layout {
        matrix(given, "C", P::C, P::LayoutC)?
    } else {
        Operand { name: "C", pointer: given.pointer(P::C), ..d }
    };
    let ([m, k], [depth, n], count) = (a.used_shape(), b.used_shape(), d.batch.count);
    valid(k == depth && d.shape == [m, n] && c.shape == d.shape && [a, b, c].iter().all(|it| it.batch.count == count))?;
    if matmul.get(FILL_MODE) != FILL_MODE_FULL || matmul.get(TRANSC) != 0 {
        return Err(Refusal::Unknown);
    }

    let (mode, scalar) = (matmul.get(POINTER_MODE), matmul.type_or(SCALE_TYPE, Element::F32));
    let factor = |name, part, is_vector, on_host| Operand {
        on_host,
        ..Operand::vector(name, given.pointer(part), scalar, if is_vector { m } else { 1 }, 1)
    };
    let (mut alpha, beta) =
        (factor("alpha", P::Alpha, mode >= 2, mode == 0), factor("beta", P::Beta, mode == 2, mode % 4 == 0));
    if mode == 4 {
        alpha.batch = Batch { count, stride: Some(matmul.get(ALPHA_VECTOR_BATCH_STRIDE)) };
    }
    let kind = matmul.get(EPILOGUE) as u32;
    let product = if mode >= 2 { Always } else { Alpha };
    let summed = |bit| if kind & bit != 0 { Always } else { product };
    let mut operands = Vec::with_capacity(9);
    operands.extend([alpha, a.used(summed(epilogue::SUM_OF_A), Never), b.used(summed(epilogue::SUM_OF_B), Never), d]);
    operands.push(given.workspace());
    if mode != 3 {
        operands.extend([beta, c.used(if mode == 2 { Always } else { Beta }, Never)]);
    }
    add_epilogue(&matmul, kind, [&a, &d], scalar, &mut operands);
    if a.element.bits() <= Some(8) && a.element != Element::I8 {
        add_scales(&matmul, kind, [m, n], &mut operands)?;
    }
    Ok((m != 0 && n != 0 && count != 0).then(|| Work { epilogue: kind, ..given.work(operands) }))
}

fn matrix(given: &Given, name: &'static str, pointer: P, layout: P) -> Result<Operand, Refusal> {
    valid(given.get(layout) != 0)?;
    let layout = Descriptor(given, Getter::Layout, given.pointer(layout));
    let (rows, columns, leading) = (layout.get(ROWS), layout.get(COLS), layout.get(LD));
    let (count, element) = (layout.get(BATCH_COUNT), layout.type_or(TYPE, Element::F32));
    let (steps, least) = match layout.get(ORDER) {
        _ if element != element.real() && layout.get(PLANE_OFFSET) != 0 => return Err(Refusal::Unknown),
        0 => ([1, leading], rows),
        1 => ([leading, 1], columns),
        _ => return Err(Refusal::Unknown),
    };
    valid(rows >= 0 && columns >= 0 && leading >= least && count >= 0)?;
    let stride = (layout.get(BATCH_MODE) == 0).then(|| if count > 1 { layout.get(STRIDED_BATCH_OFFSET) } else { 0 });
    let plain = Operand::matrix(name, given.pointer(pointer), element, [rows as u64, columns as u64], steps);
    Ok(Operand { batch: Batch { count: count as u64, stride }, ..plain })
}

fn add_epilogue(matmul: &Descriptor, kind: u32, [a, d]: [&Operand; 2], scalar: Element, operands: &mut Vec<Operand>) {
    let has = |bits: u32| kind & bits != 0;
    let batch = |stride| Batch { count: d.batch.count, stride: Some(matmul.get(stride)) };
    let is_sum = has(epilogue::BIAS_GRADIENT | epilogue::SUM_OF_A | epilogue::SUM_OF_B);
    if is_sum || has(epilogue::BIAS) {
        // With inputs of eight bits, a bias of no stated type is as narrow as any of the documented ones.
        let usual = match d.element {
            Element::I8 => scalar,
            _ if a.element.bits() <= Some(8) && a.element != Element::I8 && d.element != Element::F16 => Element::BF16,
            other => other,
        };
        let (element, count) = (matmul.type_or(BIAS_DATA_TYPE, usual), d.shape[usize::from(has(epilogue::SUM_OF_B))]);
        let bias = Operand::vector("bias", matmul.get(BIAS_POINTER) as u64, element, count, 1);
        let bias = Operand { batch: batch(BIAS_BATCH_STRIDE), ..bias };
        operands.extend((bias.pointer != 0).then_some(if is_sum { bias.used(Never, Always) } else { bias }));
    }
    if has(epilogue::AUXILIARY) {
        let is_mask = has(epilogue::RELU | epilogue::RELU_GRADIENT);
        let element = if is_mask { Element::BIT } else { matmul.type_or(EPILOGUE_AUX_DATA_TYPE, d.element) };
        let (pointer, leading) = (matmul.get(EPILOGUE_AUX_POINTER) as u64, matmul.get(EPILOGUE_AUX_LD));
        let aux = Operand {
            batch: batch(EPILOGUE_AUX_BATCH_STRIDE),
            ..Operand::matrix("aux", pointer, element, d.shape, [1, leading])
        };
        operands.push(if has(epilogue::RELU | epilogue::GELU) { aux.used(Never, Always) } else { aux });
    }
}

/// The scales of narrow floats. Those for blocks have tiled layouts, which are not described.
fn add_scales(matmul: &Descriptor, kind: u32, [m, n]: [u64; 2], operands: &mut Vec<Operand>) -> Result<(), Refusal> {
    let scales = [
        ("A_scale", A_SCALE_POINTER, A_SCALE_MODE, Some(m)),
        ("B_scale", B_SCALE_POINTER, B_SCALE_MODE, Some(n)),
        ("C_scale", C_SCALE_POINTER, C_SCALE_MODE, None),
        ("D_scale", D_SCALE_POINTER, D_SCALE_MODE, None),
    ];
    let words = |name, pointer, count| {
        Some(Operand::vector(name, matmul.get(pointer) as u64, Element::F32, count, 1)).filter(|it| it.pointer != 0)
    };
    let is_batched = operands.iter().any(|operand| operand.batch.count > 1);
    for (name, pointer, mode, outer) in scales {
        let count = match (matmul.get(mode), outer) {
            (0, _) => 1,
            (SCALE_OUTER_VEC, Some(count)) if !is_batched => count,
            _ => return Err(Refusal::Unknown),
        };
        operands.extend(words(name, pointer, count).map(|scale| scale.used(Perhaps, Never)));
    }
    operands.extend(words("amax", AMAX_D_POINTER, 1).map(|amax| amax.used(Never, Always)));
    if kind & epilogue::AUXILIARY != 0 && kind & epilogue::GELU != 0 {
        operands.extend(words("aux_scale", EPILOGUE_AUX_SCALE_POINTER, 1).map(|scale| scale.used(Perhaps, Never)));
        operands.extend(words("aux_amax", EPILOGUE_AUX_AMAX_POINTER, 1).map(|amax| amax.used(Never, Always)));
    }
    Ok(())
}
