//! State spaces and fundamental types (ISA chapter 5).

/// Where a variable lives, or which window an address refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Space {
    /// No space is named: the address itself selects the window.
    Generic,
    /// `.global`.
    Global,
    /// `.shared` and `.shared::cta`.
    Shared,
    /// `.shared::cluster`.
    SharedCluster,
    /// `.local`.
    Local,
    /// `.const`.
    Const,
    /// `.param`, `.param::entry` and `.param::func`.
    Param,
}

impl Space {
    /// The space that a modifier, given without its dot, names.
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "shared::cluster" => Self::SharedCluster,
            "local" => Self::Local,
            "const" => Self::Const,
            "param" | "param::entry" | "param::func" => Self::Param,
            _ => return None,
        })
    }

    /// The modifier that names this space, with its dot. It is empty for [`Space::Generic`].
    pub fn modifier(self) -> &'static str {
        match self {
            Self::Generic => "",
            Self::Global => ".global",
            Self::Shared => ".shared",
            Self::SharedCluster => ".shared::cluster",
            Self::Local => ".local",
            Self::Const => ".const",
            Self::Param => ".param",
        }
    }
}

macro_rules! types {
    ($($variant:ident $name:literal $bits:literal,)*) => {
        /// A fundamental type, or an opaque handle type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Type {
            $(#[doc = concat!("`.", $name, "`.")] $variant,)*
        }

        impl Type {
            /// The type that a modifier, given without its dot, names.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The type's name without its dot.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The width of one value.
            pub fn bits(self) -> u32 {
                match self {
                    $(Self::$variant => $bits,)*
                }
            }
        }
    };
}

types! {
    Pred "pred" 1,
    B8 "b8" 8, B16 "b16" 16, B32 "b32" 32, B64 "b64" 64, B128 "b128" 128,
    U8 "u8" 8, U16 "u16" 16, U32 "u32" 32, U64 "u64" 64, U16x2 "u16x2" 32,
    S8 "s8" 8, S16 "s16" 16, S32 "s32" 32, S64 "s64" 64, S16x2 "s16x2" 32,
    F16 "f16" 16, F16x2 "f16x2" 32, Bf16 "bf16" 16, Bf16x2 "bf16x2" 32, Tf32 "tf32" 32,
    F32 "f32" 32, F32x2 "f32x2" 64, F64 "f64" 64,
    E4m3 "e4m3" 8, E5m2 "e5m2" 8, E4m3x2 "e4m3x2" 16, E5m2x2 "e5m2x2" 16,
    TexRef "texref" 64, SamplerRef "samplerref" 64, SurfRef "surfref" 64,
}

impl Type {
    /// The bytes that one value takes in memory.
    pub fn bytes(self) -> u32 {
        self.bits().div_ceil(8)
    }

    /// Whether this is a scalar `.s` type.
    pub fn is_signed(self) -> bool {
        matches!(self, Self::S8 | Self::S16 | Self::S32 | Self::S64)
    }

    /// Whether this is a scalar `.b`, `.u` or `.s` type.
    pub fn is_integer(self) -> bool {
        use Type::*;
        self.is_signed() || matches!(self, B8 | B16 | B32 | B64 | B128 | U8 | U16 | U32 | U64)
    }
}
