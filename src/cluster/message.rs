//! Stages and the outputs of tasks as bytes. Their runs are only named.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use serde::Serialize;

use super::steps::NumberedPlan;
use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::query::{PLAN_STEPS, PlanSteps};
use crate::rows::sent::{RUN_LOCATOR, RunLocator};
use crate::rows::{PartId, RemotePart, Run};
use crate::snapshot::CacheFiles;
use crate::wire::{SHARED_VALUES, SharedValues};

/// Writes and reads the messages of one build.
#[derive(Clone)]
pub(super) struct MessageCodec {
    pub plan: Arc<NumberedPlan>,
    pub cache: CacheFiles,
    pub pool: Arc<Pool>,
    /// For the parts that are not in the cache.
    pub open_shuffled: Arc<dyn Fn(PartId) -> Arc<dyn RemotePart> + Send + Sync>,
}

pub(super) struct EncodedMessage {
    pub bytes: Vec<u8>,
    /// The runs that only this process has. It must store them end to end, as the part that it
    /// named, before the message is read.
    pub own_runs: Vec<Arc<Run>>,
    /// The parts that have the others.
    pub parts: HashMap<PartId, Arc<dyn RemotePart>>,
}

impl MessageCodec {
    pub fn encode(
        &self,
        value: &(impl Serialize + ?Sized),
        own_part: PartId,
    ) -> Result<EncodedMessage> {
        let runs = self.runs(own_part);
        let bytes = self.within(&runs, || postcard::to_stdvec(value))?;
        Ok(EncodedMessage { bytes, own_runs: runs.own.take(), parts: runs.parts.take() })
    }

    pub fn decode<T>(
        &self,
        bytes: &[u8],
        read: impl FnOnce(&mut dyn erased_serde::Deserializer) -> erased_serde::Result<T>,
    ) -> Result<T> {
        let mut from = postcard::Deserializer::from_bytes(bytes);
        self.within(&self.runs(PartId::Uploaded(0)), || {
            read(&mut <dyn erased_serde::Deserializer>::erase(&mut from))
        })
    }

    fn runs(&self, own_part: PartId) -> Rc<MessageRuns> {
        let (own, end, parts) = Default::default();
        Rc::new(MessageRuns { codec: self.clone(), own_part, own, end, parts })
    }

    /// Runs serde with what the adapters of shared values, runs and compiled steps look for.
    fn within<T, E: Display>(
        &self,
        runs: &Rc<MessageRuns>,
        serde: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        let (values, runs) = (SharedValues::default(), Rc::clone(runs) as Rc<dyn RunLocator>);
        let steps: Rc<dyn PlanSteps> = Rc::new(Arc::clone(&self.plan));
        let outcome =
            SHARED_VALUES.set(&values, || RUN_LOCATOR.set(&runs, || PLAN_STEPS.set(&steps, serde)));
        outcome.map_err(|cause| {
            values.failure.take().unwrap_or_else(|| {
                Error::internal(format!("a message of the cluster is wrong: {cause}"))
            })
        })
    }
}

struct MessageRuns {
    codec: MessageCodec,
    own_part: PartId,
    own: RefCell<Vec<Arc<Run>>>,
    end: Cell<u64>,
    parts: RefCell<HashMap<PartId, Arc<dyn RemotePart>>>,
}

impl RunLocator for MessageRuns {
    fn locate(&self, run: &Arc<Run>) -> (PartId, u64) {
        if let Some((part, range)) = run.remote_range(run.all()) {
            let id = part.id();
            self.parts.borrow_mut().insert(id, part);
            return (id, range.start);
        }
        self.own.borrow_mut().push(Arc::clone(run));
        (self.own_part, self.end.replace(self.end.get() + run.bytes() as u64))
    }

    fn open(&self, id: PartId) -> Arc<dyn RemotePart> {
        let MessageCodec { cache, open_shuffled, .. } = &self.codec;
        let open = || cache.open_part(id).unwrap_or_else(|| open_shuffled(id));
        Arc::clone(self.parts.borrow_mut().entry(id).or_insert_with(open))
    }

    fn pool(&self) -> &Arc<Pool> {
        &self.codec.pool
    }
}
