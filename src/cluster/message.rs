//! Stages and the outputs of tasks as bytes. Their runs go through the exchange.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use serde::Serialize;

use super::exchange::Exchange;
use super::steps::NumberedPlan;
use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::query::{PLAN_STEPS, PlanSteps};
use crate::rows::sent::{RUN_LOCATOR, RunLocator};
use crate::rows::{PartId, RemotePart, Run};
use crate::task::TaskContext;
use crate::wire::{SHARED_VALUES, SharedValues};

/// Writes and reads the messages of one build.
pub(super) struct MessageCodec {
    pub plan: Arc<NumberedPlan>,
    pub exchange: Arc<dyn Exchange>,
}

impl MessageCodec {
    /// Also gives the bytes of the runs that it stored.
    pub fn encode(
        &self,
        value: &(impl Serialize + ?Sized),
        context: &TaskContext,
    ) -> Result<(Vec<u8>, u64)> {
        let runs = self.runs(context);
        let message = self.within(&runs, || postcard::to_stdvec(value))?;
        if let local @ [_, ..] = &runs.local.borrow()[..] {
            self.exchange.write(runs.part, local, context)?;
        }
        Ok((message, runs.end.get()))
    }

    pub fn decode<T>(
        &self,
        bytes: &[u8],
        context: &TaskContext,
        read: impl FnOnce(&mut dyn erased_serde::Deserializer) -> erased_serde::Result<T>,
    ) -> Result<T> {
        let mut from = postcard::Deserializer::from_bytes(bytes);
        self.within(&self.runs(context), || {
            read(&mut <dyn erased_serde::Deserializer>::erase(&mut from))
        })
    }

    fn runs(&self, context: &TaskContext) -> Rc<MessageRuns> {
        Rc::new(MessageRuns {
            exchange: Arc::clone(&self.exchange),
            pool: Arc::clone(&context.pool),
            part: self.exchange.new_part(),
            local: RefCell::default(),
            end: Cell::new(0),
        })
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
    exchange: Arc<dyn Exchange>,
    pool: Arc<Pool>,
    /// For the runs that only this process has, which it writes once the message is made.
    part: PartId,
    local: RefCell<Vec<Arc<Run>>>,
    end: Cell<u64>,
}

impl RunLocator for MessageRuns {
    fn locate(&self, run: &Arc<Run>) -> (PartId, u64) {
        if let Some((part, range)) = run.remote_range(run.all()) {
            return (part.id(), range.start);
        }
        self.local.borrow_mut().push(Arc::clone(run));
        (self.part, self.end.replace(self.end.get() + run.bytes() as u64))
    }

    fn open(&self, part: PartId) -> Arc<dyn RemotePart> {
        self.exchange.open(part)
    }

    fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }
}
