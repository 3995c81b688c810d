//! A function with its constant arguments settled, and what it needs before it runs.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;

use super::fitted::FittedState;
use super::loadable::Loadable;
use crate::batch::UnseenIds;
use crate::error::Result;

/// A function with its constant arguments settled. It sees only plain types.
pub(super) trait Kernel: Send + Sync {
    /// Also refuses arguments of the wrong type.
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType>;

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef>;

    fn need(&self) -> Option<Need> {
        None
    }

    /// Whether it takes a last, hidden argument: a random draw for each row.
    fn draws(&self) -> bool {
        false
    }

    /// For `target_encode`: how many folds its draw chooses among.
    fn folds(&self) -> Option<u64> {
        None
    }

    fn unseen_ids(&self) -> Option<UnseenIds> {
        None
    }

    /// Whether its lists start with a tokenizer's special token, and whether they end with one.
    fn special_ends(&self) -> Result<[bool; 2]> {
        Ok([false; 2])
    }
}

/// What must be ready before a kernel runs.
#[derive(Clone)]
pub(crate) enum Need {
    Fitted(Arc<FittedState>),
    Loaded(Arc<dyn Loadable>),
}

impl PartialEq for Need {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Fitted(ours), Self::Fitted(theirs)) => Arc::ptr_eq(ours, theirs),
            (Self::Loaded(ours), Self::Loaded(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }
}
