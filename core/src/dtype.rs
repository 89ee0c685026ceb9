//! The types of a tensor's elements, and single numbers of those types.

use std::fmt;

use bytemuck::{NoUninit, Pod};
use gradlo_pjrt::ElementType;
use half::{bf16, f16};

/// A Rust type that a tensor can hold.
pub trait Element: Sealed + Copy + fmt::Debug + fmt::Display + Send + Sync + 'static {
    /// Its name at run time.
    const DTYPE: DType;
}

pub trait Sealed: NoUninit {
    /// A type of the same size for which any bytes are valid.
    type Bits: Pod;
    fn from_bits(bits: Self::Bits) -> Self;
    fn to_number(self) -> Number;
    /// The nearest value, unless the number is of another kind or an integer out of range.
    fn from_number(number: Number) -> Option<Self>;
}

/// A Rust number that has not been given a dtype yet.
#[derive(Clone, Copy, Debug)]
pub enum Number {
    Bool(bool),
    Int(i128),
    Float(f64),
}

macro_rules! dtypes {
    ($($variant:ident: $type:ident, $kind:ident, $mlir:literal, $pjrt:ident;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant,)*
        }

        impl DType {
            /// Its names in Rust, in MLIR and in PJRT.
            const fn names(self) -> (&'static str, &'static str, ElementType) {
                match self { $(Self::$variant => (stringify!($type), $mlir, ElementType::$pjrt),)* }
            }
        }

        $(
            impl Element for $type { const DTYPE: DType = DType::$variant; }
            impl Sealed for $type { conversions!($kind, $type); }
        )*
    };
}

macro_rules! conversions {
    (Bool, $type:ty) => {
        conversions!(Bool, u8, bits => bits != 0, Number::Bool(value) => Some(value));
    };
    (Int, $type:ty) => {
        conversions!(Int, $type, bits => bits, Number::Int(value) => value.try_into().ok());
    };
    (Float, $type:ty) => {
        conversions!(Float, $type, bits => bits,
            Number::Float(value) => Some(value as $type),
            Number::Int(value) => Some(value as $type));
    };
    (Half, $type:ty) => {
        conversions!(Float, $type, bits => bits,
            Number::Float(value) => Some(<$type>::from_f64(value)),
            Number::Int(value) => Some(<$type>::from_f64(value as f64)));
    };
    ($kind:ident, $bits_type:ty, $bits:ident => $value:expr, $($number:pat => $from:expr),+) => {
        type Bits = $bits_type;
        fn from_bits($bits: $bits_type) -> Self { $value }
        fn to_number(self) -> Number { Number::$kind(self.into()) }
        fn from_number(number: Number) -> Option<Self> {
            match number { $($number => $from,)+ _ => None }
        }
    };
}

dtypes! {
    Bool: bool, Bool, "i1", Pred;
    I8: i8, Int, "i8", S8;
    I16: i16, Int, "i16", S16;
    I32: i32, Int, "i32", S32;
    I64: i64, Int, "i64", S64;
    U8: u8, Int, "ui8", U8;
    U16: u16, Int, "ui16", U16;
    U32: u32, Int, "ui32", U32;
    U64: u64, Int, "ui64", U64;
    F16: f16, Half, "f16", F16;
    Bf16: bf16, Half, "bf16", Bf16;
    F32: f32, Float, "f32", F32;
    F64: f64, Float, "f64", F64;
}

/// Evaluates `$body` with `$T` standing for the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_element!($dtype, $T => $body; Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8,
            U16 u16, U32 u32, U64 u64, F16 half::f16, Bf16 half::bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident $type:ty),*) => {
        match $dtype { $($crate::DType::$variant => { type $T = $type; $body })* }
    };
}
pub(crate) use with_element;

impl DType {
    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        self.pjrt().size()
    }

    /// Whether this is a floating-point type, and so has derivatives.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// Whether this is a signed or unsigned integer type.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool)
    }

    pub(crate) const fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// A float dtype as it is, and any other as f32.
    pub(crate) const fn as_float(self) -> Self {
        if self.is_float() { self } else { Self::F32 }
    }

    /// The dtype that long sums and products of this one are kept in.
    pub(crate) const fn accumulator(self) -> Self {
        if matches!(self, Self::F16 | Self::Bf16) { Self::F32 } else { self }
    }

    pub(crate) const fn mlir(self) -> &'static str {
        self.names().1
    }

    pub(crate) const fn pjrt(self) -> ElementType {
        self.names().2
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.names().0)
    }
}

/// One element of a known dtype.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Scalar {
    pub dtype: DType,
    bytes: [u8; 8],
}

impl Scalar {
    pub fn from_bytes(dtype: DType, value: &[u8]) -> Self {
        let mut bytes = [0; 8];
        bytes[..dtype.size()].copy_from_slice(value);
        Self { dtype, bytes }
    }

    pub fn of<T: Element>(value: T) -> Self {
        Self::from_bytes(T::DTYPE, bytemuck::bytes_of(&value))
    }

    pub fn zero(dtype: DType) -> Self {
        Self { dtype, bytes: [0; 8] }
    }

    /// The value that no other is below.
    pub fn lowest(dtype: DType) -> Self {
        let most_negative = Number::Int(-1 << (8 * dtype.size() - 1));
        let lowest =
            if dtype.is_float() { Number::Float(f64::NEG_INFINITY) } else { most_negative };
        Self::new(lowest, dtype).unwrap_or(Self::zero(dtype))
    }

    /// The value that no other is above.
    pub fn highest(dtype: DType) -> Self {
        let bits = 8 * dtype.size() - usize::from(!dtype.is_unsigned());
        let highest = match dtype {
            DType::Bool => Number::Bool(true),
            _ if dtype.is_float() => Number::Float(f64::INFINITY),
            _ => Number::Int((1 << bits) - 1),
        };
        Self::new(highest, dtype).expect("it is in range")
    }

    /// 1, or `true`.
    pub fn one(dtype: DType) -> Self {
        Self::new(Number::Int(1), dtype).unwrap_or(Self::of(true))
    }

    /// Gives a number a dtype. Only an integer may change its kind, and only to a float.
    pub fn new(number: Number, dtype: DType) -> Result<Self, String> {
        let scalar = with_element!(dtype, T => T::from_number(number).map(Self::of));
        scalar.ok_or_else(|| format!("{number} is not a value of {dtype}: cast the tensor first"))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.dtype.size()]
    }

    pub fn number(&self) -> Number {
        with_element!(self.dtype, T => {
            <T as Sealed>::from_bits(bytemuck::pod_read_unaligned(self.bytes())).to_number()
        })
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

/// Writes the value as an MLIR literal that reads back exactly.
impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.number() {
            Number::Float(value) if !value.is_finite() => {
                write!(f, "{:#X}", u64::from_le_bytes(self.bytes))
            }
            Number::Float(value) if self.dtype == DType::F64 => write!(f, "{value:.16e}"),
            Number::Float(value) => write!(f, "{value:.8e}"),
            exact => write!(f, "{exact}"),
        }
    }
}
