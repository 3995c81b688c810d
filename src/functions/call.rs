//! One call of one of our functions, as DataFusion sees it.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};
use xxhash_rust::xxh3::xxh3_64;

use super::definition::Definition;
use super::kernel::{Kernel, Need};
use super::signature::{Takes, Timing};
use super::site::CallSite;
use crate::batch::UnseenIds;
use crate::error::{Error, Result, Span};
use crate::query::RANDOM;
use crate::rows::plain_type;

/// The name of the definition of every [`ForeignFunction`](super::ForeignFunction).
pub(super) const FOREIGN: &str = "__foreign";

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

    /// Whether it takes far longer than reading its rows does.
    pub fn is_costly(&self) -> bool {
        let name = self.definition.name.trim_start_matches('_');
        name.starts_with("tokenize") || name.ends_with("_info") || self.foreign_name().is_some()
    }

    /// If it calls a function of the caller's in another language.
    pub fn foreign_name(&self) -> Option<&str> {
        self.label.split('[').next().filter(|_| self.definition.name == FOREIGN)
    }

    pub fn draws(&self) -> bool {
        self.kernel.draws()
    }

    pub fn folds(&self) -> Option<u64> {
        self.kernel.folds()
    }

    pub fn unseen_ids(&self) -> Option<UnseenIds> {
        self.kernel.unseen_ids()
    }

    pub fn special_ends(&self) -> Result<[bool; 2]> {
        self.kernel.special_ends().map_err(|error| self.placed(error))
    }

    fn placed(&self, error: Error) -> Error {
        let name = self.foreign_name().unwrap_or(self.definition.name.trim_start_matches('_'));
        error.within(name).at(self.span)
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

impl CallSite<'_> {
    pub fn build(mut self, definition: &'static Definition, span: Option<Span>) -> Result<Call> {
        let name = definition.name;
        let kernel = (definition.build)(&mut self)
            .map_err(|error| error.within(name.trim_start_matches('_')).at(span))?;
        let constants = definition.parameters.iter().filter_map(|parameter| {
            let value = self.constants.get(parameter.name)?;
            // A URL can hold a secret.
            let shown = match value.as_text().filter(|text| text.contains("://")) {
                Some(url) => format!("#{:016x}", xxh3_64(url.as_bytes())),
                None => value.to_string(),
            };
            (Some(value) != parameter.takes.default_value().as_ref())
                .then(|| format!("{} => {shown}", parameter.name))
        });
        let digests = self.digests.iter().map(|digest| format!("#{digest}"));
        // Where several expressions are optional, the arguments alone do not say which is which.
        let optional = definition.parameters.iter().filter(|it| it.takes == Takes::MaybeExpression);
        let named =
            optional.clone().filter(|it| optional.clone().count() > 1 && self.is_given(it.name));
        let named = named.map(|parameter| parameter.name.to_owned());
        let label = match constants.chain(named).chain(digests).collect::<Vec<_>>().join(", ") {
            details if details.is_empty() => name.into(),
            details => format!("{name}[{details}]"),
        };
        Ok(Call::new(definition, label, kernel, span))
    }
}
