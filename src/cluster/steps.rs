//! Numbers for the steps of a plan, which are the same in every process that has planned the spec.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use xxhash_rust::xxh3::Xxh3;

use crate::error::{Error, Result};
use crate::plan::{Plan, plan_key};
use crate::query::{Input, PlanSteps, StepBinding, StepValue};

pub(super) struct NumberedPlan {
    pub plan: Arc<Plan>,
    /// By the address of each step.
    numbers: HashMap<usize, usize>,
    /// Equal for two processes only if they have the same steps, files and functions.
    pub digest: u128,
}

impl NumberedPlan {
    pub fn new(plan: &Arc<Plan>) -> Result<Arc<Self>> {
        let (mut numbers, mut hash) = (HashMap::new(), Xxh3::new());
        hash.update(format!("{:?}", plan.function_files).as_bytes());
        for query in plan.queries() {
            hash.update(&plan_key(query, "")?.to_le_bytes());
        }
        each_step(plan, &mut |number, step| {
            numbers.insert(std::ptr::from_ref(step).addr(), number);
            hash.update(step.display().to_string().as_bytes());
        })?;
        Ok(Arc::new(Self { plan: Arc::clone(plan), numbers, digest: hash.digest128() }))
    }
}

fn each_step(plan: &Plan, visit: &mut dyn FnMut(usize, &LogicalPlan)) -> Result<()> {
    fn walk(
        query: &LogicalPlan,
        tables: &mut Vec<*const Input>,
        visit: &mut dyn FnMut(&LogicalPlan),
    ) -> Result<()> {
        query.apply_with_subqueries(|step| {
            visit(step);
            if let LogicalPlan::TableScan(scan) = step
                && let Some(input) = Input::of(&scan.source)
                && let Some(query) =
                    input.plan_to_run().filter(|_| !tables.contains(&std::ptr::from_ref(input)))
            {
                tables.push(input);
                walk(query, tables, visit)?;
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(())
    }
    let (mut count, mut tables) = (0, Vec::new());
    plan.queries().try_for_each(|query| {
        walk(query, &mut tables, &mut |step| {
            visit(count, step);
            count += 1;
        })
    })
}

impl PlanSteps for Arc<NumberedPlan> {
    fn number_of(&self, address: usize) -> Option<usize> {
        self.numbers.get(&address).copied()
    }

    fn compile(&self, binding: StepBinding) -> Result<(Arc<StepBinding>, Vec<StepValue>)> {
        let (wanted, mut binding, mut found) = (binding.step, Some(binding), None);
        each_step(&self.plan, &mut |number, step| {
            if let Some(binding) = binding.take_if(|_| number == wanted) {
                let binding =
                    Arc::new(StepBinding { step: std::ptr::from_ref(step).addr(), ..binding });
                found = Some(
                    self.plan.compiler.values_of(step, &binding).map(|values| (binding, values)),
                );
            }
        })?;
        found.unwrap_or_else(|| Err(Error::internal("a step is not in the plan")))
    }
}
