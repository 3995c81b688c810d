//! Counts the values in a batch that a trainer should hear of: NaN, infinities and unseen ids.

use half::{bf16, f16};

use super::dtype::DType;
use super::tensor::Tensor;

/// The ids that `categorify` gives unseen values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnseenIds {
    /// They start at [`Self::FIRST`].
    pub count: u64,
    /// Not where it has learned every value that it is given.
    pub can_occur: bool,
}

impl UnseenIds {
    pub const FIRST: u64 = 2;
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Census {
    pub nan: u64,
    pub infinite: u64,
    pub unseen: u64,
    /// All ids but that of padding.
    pub ids: u64,
}

impl Census {
    /// Of the first `count` elements.
    pub(super) fn of(tensor: Tensor, count: usize, unseen: Option<UnseenIds>) -> Self {
        let bytes = &tensor.as_bytes()[..count * tensor.dtype().size()];
        macro_rules! floats {
            ($type:ty) => {{
                let values = bytemuck::cast_slice::<u8, $type>(bytes).iter();
                // With no branch, this is one pass of vector instructions.
                if values.clone().fold(true, |all, value| all & value.is_finite()) {
                    return Self::default();
                }
                let count =
                    |test: fn($type) -> bool| values.clone().filter(|it| test(**it)).count() as u64;
                Self {
                    nan: count(<$type>::is_nan),
                    infinite: count(<$type>::is_infinite),
                    ..Self::default()
                }
            }};
        }
        macro_rules! ids {
            ($type:ty, $unseen:expr) => {
                bytemuck::cast_slice::<u8, $type>(bytes).iter().fold(Self::default(), |all, &id| {
                    Self {
                        unseen: all.unseen
                            + u64::from(u64::from(id).wrapping_sub(UnseenIds::FIRST) < $unseen),
                        ids: all.ids + u64::from(id != 0),
                        ..all
                    }
                })
            };
        }
        match (tensor.dtype(), unseen.filter(|it| it.can_occur).map(|it| it.count)) {
            (DType::F16, _) => floats!(f16),
            (DType::BF16, _) => floats!(bf16),
            (DType::F32, _) => floats!(f32),
            (DType::F64, _) => floats!(f64),
            (DType::I64 | DType::U64, Some(unseen)) => ids!(u64, unseen),
            (DType::I32 | DType::U32, Some(unseen)) => ids!(u32, unseen),
            (DType::I16 | DType::U16, Some(unseen)) => ids!(u16, unseen),
            (DType::I8 | DType::U8, Some(unseen)) => ids!(u8, unseen),
            _ => Self::default(),
        }
    }

    pub fn add(&mut self, other: Self) {
        self.nan += other.nan;
        self.infinite += other.infinite;
        self.unseen += other.unseen;
        self.ids += other.ids;
    }
}
