//! The types of tensors' elements.

use std::fmt;

/// A Rust type that a tensor can be read as. See [`Tensor::as_slice`](crate::Tensor::as_slice).
pub trait Element: sealed::Sealed {
    /// The dtype whose elements these are.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: bytemuck::CheckedBitPattern {}
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $type:ty),*) => {
        /// The type of a tensor's elements. It follows from the SQL type, never from the values.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`.")] #[serde(rename = $name)] $variant,)*
        }

        impl DType {
            /// The name that NumPy and PyTorch use, such as `int64`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The bytes of one element.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

dtypes!(
    Bool "bool" bool, U8 "uint8" u8, U16 "uint16" u16, U32 "uint32" u32, U64 "uint64" u64,
    I8 "int8" i8, I16 "int16" i16, I32 "int32" i32, I64 "int64" i64,
    F16 "float16" half::f16, BF16 "bfloat16" half::bf16, F32 "float32" f32, F64 "float64" f64
);

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
