//! The types of elements.

/// A `cudaDataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element(pub u32);

macro_rules! elements {
    ($($name:ident $number:literal $bits:literal $text:literal,)*) => {
        impl Element {
            $(#[doc = $text] pub const $name: Self = Self($number);)*

            /// Its size, if it is known.
            pub fn bits(self) -> Option<u64> {
                match self.0 { $($number => Some($bits),)* _ => None }
            }

            /// What NumPy would call it.
            pub fn name(self) -> &'static str {
                match self.0 { $($number => $text,)* _ => "unknown" }
            }
        }
    };
}

elements! {
    F32 0 32 "float32", F64 1 64 "float64", F16 2 16 "float16", BF16 14 16 "bfloat16",
    C32 4 64 "complex64", C64 5 128 "complex128", C16 6 32 "complex32", CBF16 15 32 "complex_bfloat16",
    I8 3 8 "int8", U8 8 8 "uint8", CI8 7 16 "complex_int8",
    I32 10 32 "int32", U32 12 32 "uint32", I64 24 64 "int64", U64 26 64 "uint64",
    E4M3 28 8 "float8_e4m3", E5M2 29 8 "float8_e5m2", E2M1 33 4 "float4_e2m1",
    BIT 1000 1 "bit",
}

impl Element {
    /// Its size, rounded up.
    pub fn bytes(self) -> u64 {
        self.bits().unwrap_or(0).div_ceil(8)
    }

    /// Whether it is a float of eight bits.
    pub fn is_float8(self) -> bool {
        matches!(self, Self::E4M3 | Self::E5M2)
    }

    /// The type of its real part.
    pub fn real(self) -> Self {
        match self {
            Self::C32 => Self::F32,
            Self::C64 => Self::F64,
            Self::C16 => Self::F16,
            Self::CBF16 => Self::BF16,
            Self::CI8 => Self::I8,
            _ => self,
        }
    }

    /// Whether these bytes of one are 0 or -0.
    pub fn is_zero(self, bytes: &[u8]) -> bool {
        let sign = if self == Self::I32 { 0 } else { 0x80 };
        let is_zero = |part: &[u8]| {
            part.split_last().is_none_or(|(top, rest)| top & !sign == 0 && rest.iter().all(|&it| it == 0))
        };
        bytes.chunks(self.real().bytes().max(1) as usize).all(is_zero)
    }

    /// The type of `alpha` and `beta` for a `cublasComputeType_t`, or for the data type that older callers give instead.
    pub(crate) fn of_scalars(compute: u32, output: Self) -> Self {
        match (compute, output != output.real()) {
            (64 | 65, _) => Self::F16,
            (72 | 73, _) => Self::I32,
            (70 | 71 | 79, false) => Self::F64,
            (70 | 71 | 79, true) => Self::C64,
            (68.., false) => Self::F32,
            (68.., true) => Self::C32,
            _ => Self(compute),
        }
    }

    /// The element of an `ncclDataType_t`.
    pub fn of_nccl(number: usize) -> Option<Self> {
        let (integers, floats) = (
            [Self::I8, Self::U8, Self::I32, Self::U32, Self::I64, Self::U64],
            [Self::F16, Self::F32, Self::F64, Self::BF16, Self::E4M3, Self::E5M2],
        );
        integers.into_iter().chain(floats).nth(number)
    }
}
