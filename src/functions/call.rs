//! One call of one of our functions, as DataFusion sees it.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};

use super::fitted::State;
use super::{Definition, Room, Timing};
use crate::error::{Error, Result, Span};
use crate::query::{RANDOM, Relation};
use crate::rows::plain_type;
use crate::work::Work;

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

    /// Whether its lists start with a tokenizer's special token, and whether they end with one.
    fn special_ends(&self) -> Result<[bool; 2]> {
        Ok([false; 2])
    }
}

/// What must be ready before a kernel runs.
#[derive(Clone)]
pub(crate) enum Need {
    Fitted(Arc<State>),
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

pub(crate) trait Loadable: Send + Sync {
    /// What `describe` calls it.
    fn label(&self) -> String;

    /// The query whose rows `load` takes.
    fn view(&self) -> Option<&LogicalPlan> {
        None
    }

    fn load(&self, rows: Option<Relation>, room: &Room, work: &Work) -> Result<()>;
}

/// What a kernel says when the planner tries it on constants. The planner then leaves the call be.
pub(super) fn not_ready() -> Error {
    Error::internal("a function ran before what it needs was loaded")
}

pub(crate) struct Call {
    pub definition: &'static Definition,
    pub span: Option<Span>,
    /// The name, the constants and a hash of each file that they name. Plans, and so cache keys,
    /// know the call by this.
    label: String,
    kernel: Arc<dyn Kernel>,
    signature: Signature,
}

impl Call {
    pub(super) fn new(
        definition: &'static Definition,
        label: String,
        kernel: Arc<dyn Kernel>,
        span: Option<Span>,
    ) -> Self {
        let signature = Signature::variadic_any(Volatility::Immutable);
        Self { definition, span, label, kernel, signature }
    }

    /// The call that `expr` is, and its arguments.
    pub fn of(expr: &Expr) -> Option<(&Self, &[Expr])> {
        let Expr::ScalarFunction(call) = expr else { return None };
        let function: &dyn std::any::Any = call.func.inner().as_ref();
        Some((function.downcast_ref()?, &call.args))
    }

    pub fn need(&self) -> Option<Need> {
        self.kernel.need()
    }

    pub fn draws(&self) -> bool {
        self.kernel.draws()
    }

    pub fn special_ends(&self) -> Result<[bool; 2]> {
        self.kernel.special_ends().map_err(|error| self.placed(error))
    }

    fn placed(&self, error: Error) -> Error {
        error.within(self.definition.name.trim_start_matches('_')).at(self.span)
    }

    fn run(&self, call: ScalarFunctionArgs) -> Result<ArrayRef> {
        let plain = |value: ColumnarValue| {
            let array = value.into_array(call.number_rows)?;
            Ok(cast(&array, &plain_type(array.data_type())?)?)
        };
        self.kernel.invoke(&call.args.into_iter().map(plain).collect::<Result<Vec<_>>>()?)
    }
}

/// Whether, in the final select list, `expr` is a call that runs on each batch rather than once.
pub(crate) fn is_late(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.name() == RANDOM)
        || Call::of(expr).is_some_and(|(call, _)| call.definition.timing == Timing::Late)
}

impl ScalarUDFImpl for Call {
    fn name(&self) -> &str {
        &self.label
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> datafusion::error::Result<DataType> {
        let plain = arguments.iter().map(plain_type).collect::<Result<Vec<_>>>();
        let found = plain.and_then(|plain| self.kernel.return_type(&plain));
        Ok(found.map_err(|error| self.placed(error))?)
    }

    fn invoke_with_args(
        &self,
        call: ScalarFunctionArgs,
    ) -> datafusion::error::Result<ColumnarValue> {
        Ok(ColumnarValue::Array(self.run(call).map_err(|error| self.placed(error))?))
    }
}

impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        self.label == other.label && self.need() == other.need()
    }
}

impl Eq for Call {}

impl Hash for Call {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.label.hash(state);
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.label)
    }
}
