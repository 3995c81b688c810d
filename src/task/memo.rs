//! What the tasks of one process work out once, and then share.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::Result;

/// It must follow from the other fields of its stage or operator, and is not sent with them.
pub(crate) struct Memo<T>(Mutex<Option<Arc<T>>>);

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Memo<T> {
    /// A failure is not kept, so a task that ran out of memory can try again.
    pub fn get_or_make(&self, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        match &mut *self.0.lock() {
            Some(made) => Ok(Arc::clone(made)),
            empty => Ok(Arc::clone(empty.insert(Arc::new(make()?)))),
        }
    }
}
