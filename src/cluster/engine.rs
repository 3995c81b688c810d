//! What an executor agrees to run, and how a task of it is cancelled.

use std::fmt;
use std::sync::Arc;

use ballista_core::serde::protobuf::ShuffleWritePartition;
use ballista_executor::execution_engine::{
    DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor,
};
use datafusion::error::Result as Outcome;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{ExecutionPlan, replace_children_if_necessary};
use datafusion::prelude::SessionConfig;

use super::job::{StageExec, sealed};
use super::secret::refusal;
use crate::task::CancelToken;

/// Ballista's executor runs any plan of DataFusion's, which can read and write files. This one
/// takes only ours, whose secret the codec has checked.
pub(crate) struct OwnPlansOnly;

impl ExecutionEngine for OwnPlansOnly {
    fn create_query_stage_exec(
        &self,
        job: ballista_core::JobId,
        stage: usize,
        task: usize,
        partitions: Vec<usize>,
        plan: Arc<dyn ExecutionPlan>,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Outcome<Arc<dyn QueryStageExecutor>> {
        let cancel = CancelToken::default();
        let ours = match plan.children()[..] {
            [child] => child.downcast_ref::<StageExec>().map(|it| it.with_cancel(cancel.clone())),
            _ => None,
        };
        let ours = ours.ok_or_else(|| sealed(refusal("an executor")))?;
        let plan = replace_children_if_necessary(plan, vec![Arc::new(ours)])?;
        let inner = DefaultExecutionEngine::new()
            .create_query_stage_exec(job, stage, task, partitions, plan, work_dir, config)?;
        Ok(Arc::new(CancellableTask { inner, cancel }))
    }
}

/// Ballista cancels a task by dropping its future, but its writer has detached the plan's from it.
struct CancellableTask {
    inner: Arc<dyn QueryStageExecutor>,
    cancel: CancelToken,
}

struct CancelOnDrop<'a>(Option<&'a CancelToken>);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.0.inspect(|token| token.cancel());
    }
}

#[async_trait::async_trait]
impl QueryStageExecutor for CancellableTask {
    async fn execute_query_stage(
        &self,
        task: usize,
        context: Arc<TaskContext>,
    ) -> Outcome<Vec<ShuffleWritePartition>> {
        let mut guard = CancelOnDrop(Some(&self.cancel));
        let outcome = self.inner.execute_query_stage(task, context).await;
        // A plan that was made under this token goes on serving other tasks.
        guard.0.take();
        outcome
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        self.inner.collect_plan_metrics()
    }
}

impl fmt::Debug for CancellableTask {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.inner, f)
    }
}

impl fmt::Display for CancellableTask {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
    }
}

#[cfg(test)]
mod tests {
    use ballista_core::execution_plans::ShuffleWriterExec;

    use super::super::job::job_plan;
    use super::super::request::JobRequest;
    use super::super::secret::Secret;
    use super::*;
    use crate::error::Result;

    #[test]
    fn an_executor_runs_no_plan_but_ours() -> Result<()> {
        let request = JobRequest::Store { build: 0, stage: 0 };
        let ours = job_plan(&request, &[(0, &[])], 1, "", &Secret::from_environment())?;
        let runs = |plan| {
            let (job, config) =
                (ballista_core::JobId::from("job".to_owned()), SessionConfig::new());
            let writer = Arc::new(ShuffleWriterExec::try_new(job.clone(), 1, plan, String::new())?);
            OwnPlansOnly.create_query_stage_exec(job, 1, 0, vec![0], writer, "", &config).map(drop)
        };
        assert!(runs(Arc::clone(ours.children()[0])).is_err());
        Ok(runs(ours)?)
    }
}
