//! What listing and inspecting the files has found, so that a cluster's executors need do neither.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::Xxh3;

use crate::wire::{SHARED_VALUES, SharedValues};

type ByKey = BTreeMap<u128, Vec<u8>>;

/// By default it keeps nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Inspections(Option<Arc<Mutex<ByKey>>>);

impl Inspections {
    pub fn keeping(known: ByKey) -> Self {
        Self(Some(Arc::new(Mutex::new(known))))
    }

    #[cfg(feature = "cluster")]
    pub fn take(&self) -> ByKey {
        self.0.as_ref().map(|all| std::mem::take(&mut *all.lock())).unwrap_or_default()
    }

    /// `question` must hold all that its answer depends on.
    pub(super) fn about(&self, question: impl IntoIterator<Item: Debug>) -> Inspection {
        let keyed = |all: &Arc<Mutex<ByKey>>| {
            let mut hash = Xxh3::new();
            question.into_iter().for_each(|part| hash.update(format!("{part:?}").as_bytes()));
            (Arc::clone(all), hash.digest128())
        };
        Inspection(self.0.as_ref().map(keyed))
    }
}

pub(super) struct Inspection(Option<(Arc<Mutex<ByKey>>, u128)>);

impl Inspection {
    pub fn known<T: DeserializeOwned>(&self) -> Option<T> {
        let (all, key) = self.0.as_ref()?;
        SHARED_VALUES
            .set(&SharedValues::default(), || postcard::from_bytes(all.lock().get(key)?).ok())
    }

    pub fn keep<T: Serialize>(&self, answer: impl FnOnce() -> T) {
        let Some((all, key)) = &self.0 else { return };
        let bytes = SHARED_VALUES.set(&SharedValues::default(), || postcard::to_stdvec(&answer()));
        all.lock().extend(bytes.map(|bytes| (*key, bytes)));
    }
}
