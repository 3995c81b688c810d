//! A stage is a plain value that says what to read, what to compute and how to partition the
//! output. Each of its tasks is a pure function of that value, so it can run anywhere, and more
//! than once.

use std::any::Any;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::context::TaskContext;
use crate::error::Result;

pub(crate) trait Stage: AnyStage {
    type Output: Serialize + DeserializeOwned + Send + 'static;

    fn tasks(&self) -> usize;

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output>;

    /// Whether the runs in its output are the snapshot's, and so must outlast the build.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    fn is_final(&self) -> bool {
        false
    }
}

/// A [`Stage`] whose type a runner need not know. [`register_stage!`] implements it.
#[typetag::serde]
pub(crate) trait AnyStage: Send + Sync {
    fn task_count(&self) -> usize;

    fn run_task(&self, task: usize, context: &TaskContext) -> Result<Box<dyn TaskOutput>>;

    #[cfg(feature = "cluster")]
    fn has_final_runs(&self) -> bool;

    #[cfg(feature = "cluster")]
    fn read_output(
        &self,
        from: &mut dyn erased_serde::Deserializer,
    ) -> erased_serde::Result<Box<dyn TaskOutput>>;
}

pub(crate) trait TaskOutput: Any + erased_serde::Serialize + Send {}

impl<T: Any + Serialize + Send> TaskOutput for T {}

erased_serde::serialize_trait_object!(TaskOutput);

macro_rules! register_stage {
    ($stage:ident) => {
        #[typetag::serde]
        impl $crate::task::AnyStage for $stage {
            fn task_count(&self) -> usize {
                self.tasks()
            }

            fn run_task(
                &self,
                task: usize,
                context: &$crate::task::TaskContext,
            ) -> $crate::Result<Box<dyn $crate::task::TaskOutput>> {
                Ok(Box::new(Stage::run(self, task, context)?))
            }

            #[cfg(feature = "cluster")]
            fn has_final_runs(&self) -> bool {
                self.is_final()
            }

            #[cfg(feature = "cluster")]
            fn read_output(
                &self,
                from: &mut dyn erased_serde::Deserializer,
            ) -> erased_serde::Result<Box<dyn $crate::task::TaskOutput>> {
                Ok(Box::new(erased_serde::deserialize::<<Self as Stage>::Output>(from)?))
            }
        }
    };
}
pub(crate) use register_stage;
