//! What is compiled from a step of the logical plan, such as expressions and scans.
//!
//! Those cannot be serialized. A message names the step, and whoever reads it compiles the same
//! step of their own copy of the plan.

use std::any::Any;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::error::Result;
use crate::source::Partitioning;
use crate::wire::{self, InlineValue, read_once};

/// A value that was compiled for a step, in the order of their making.
pub(crate) type StepValue = Arc<dyn Any + Send + Sync>;

/// All that compiling a step takes, besides the plan.
#[derive(Deserialize, Serialize)]
pub(crate) struct StepBinding {
    /// Here, the step's address in the plan. In a message, its number.
    #[serde(serialize_with = "write_step")]
    pub step: usize,
    /// The values of its scalar subqueries.
    pub subqueries: Vec<InlineValue>,
    pub partitioning: Partitioning,
}

/// A process's copy of the plan.
pub(crate) trait PlanSteps {
    fn number_of(&self, address: usize) -> Option<usize>;

    /// `binding` is from a message.
    fn compile(&self, binding: StepBinding) -> Result<(Arc<StepBinding>, Vec<StepValue>)>;
}

scoped_tls::scoped_thread_local!(pub(crate) static PLAN_STEPS: Rc<dyn PlanSteps>);

fn write_step<S: Serializer>(address: &usize, to: S) -> Result<S::Ok, S::Error> {
    let number = PLAN_STEPS.with(|steps| steps.number_of(*address));
    number.ok_or_else(|| ser::Error::custom("a step is not in the plan"))?.serialize(to)
}

pub(crate) struct Compiled<T> {
    value: Arc<T>,
    binding: Arc<StepBinding>,
    /// Its place among the step's values.
    index: usize,
}

impl<T: Send + Sync + 'static> Compiled<T> {
    /// Adds `value` to `values`, which are those of the step so far.
    pub(super) fn new(value: T, binding: &Arc<StepBinding>, values: &mut Vec<StepValue>) -> Self {
        let value = Arc::new(value);
        values.push(Arc::clone(&value) as _);
        Self { value, binding: Arc::clone(binding), index: values.len() - 1 }
    }
}

impl<T> Clone for Compiled<T> {
    fn clone(&self) -> Self {
        Self { value: Arc::clone(&self.value), binding: Arc::clone(&self.binding), ..*self }
    }
}

impl<T> Deref for Compiled<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// So that a step is compiled once for each message.
struct WrittenStep<'a>(&'a Arc<StepBinding>);
struct ReadStep(Arc<(Arc<StepBinding>, Vec<StepValue>)>);

impl Serialize for WrittenStep<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        wire::shared::serialize(self.0, to)
    }
}

impl<'de> Deserialize<'de> for ReadStep {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        read_once(from, |binding| PLAN_STEPS.with(|steps| steps.compile(binding).map(Arc::new)))
            .map(Self)
    }
}

impl<T> Serialize for Compiled<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        (WrittenStep(&self.binding), self.index).serialize(to)
    }
}

impl<'de, T: Send + Sync + 'static> Deserialize<'de> for Compiled<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (ReadStep(step), index): (_, usize) = Deserialize::deserialize(from)?;
        let value = step.1.get(index).and_then(|value| Arc::clone(value).downcast().ok());
        let value =
            value.ok_or_else(|| de::Error::custom("a step compiles to something else here"))?;
        Ok(Self { value, binding: Arc::clone(&step.0), index })
    }
}
