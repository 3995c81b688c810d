//! What a loader works out once, for all its epochs.

use std::sync::Arc;

use super::skip_rows::SkipPlaces;
use crate::snapshot::{SkippedRows, ViewPasses};

/// The key of a plan, and the lanes.
type ViewsKey = (u128, u64);

/// The last two are each under the key of their plan, and the views also under their lanes.
#[derive(Default)]
pub(super) struct KeptOrders {
    pub places: Option<Arc<SkipPlaces>>,
    pub skipped: Option<(u128, Vec<Arc<SkippedRows>>)>,
    pub views: Option<(ViewsKey, Arc<[ViewPasses]>)>,
}

impl KeptOrders {
    pub fn found<K: PartialEq, T: Clone>(kept: &Option<(K, T)>, key: K) -> Option<T> {
        kept.as_ref().filter(|it| it.0 == key).map(|it| it.1.clone())
    }
}
