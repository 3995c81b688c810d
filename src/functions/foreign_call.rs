//! A call of a function in another language.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::call::{Call, FOREIGN};
use super::definition::Definition;
use super::foreign::{ForeignFailure, ForeignFunction};
use super::kernel::Kernel;
use super::signature::Timing;
use super::site::CallEnvironment;
use crate::error::{Error, Result, Span};
use crate::rows::plain_type;
use crate::source::Places;
use crate::task::CancelToken;

const fn definition(timing: Timing) -> Definition {
    Definition {
        name: FOREIGN,
        timing,
        parameters: &[],
        about: "",
        example: "",
        build: |_| Err(Error::internal("a caller's function has no constants")),
    }
}

const DEFINITIONS: [Definition; 2] = [definition(Timing::Once), definition(Timing::Late)];

impl CallEnvironment {
    /// A call of the caller's function `name` with `count` arguments.
    pub fn foreign_call(&mut self, name: &str, count: usize, span: Option<Span>) -> Result<Call> {
        let function = Arc::clone(&self.foreign[name]);
        if count == 0 {
            return Err(Error::spec(format!(
                "{name} needs an argument, from which it knows the rows"
            )));
        }
        self.calls_foreign = true;
        let label = format!("{name}[version {:?}]", function.version().unwrap_or(""));
        let definition = &DEFINITIONS[usize::from(function.is_late())];
        let (places, cancel) = (Arc::clone(&self.places), self.threads.cancel.clone());
        let kernel = Foreign { function, count, types: Mutex::default(), places, cancel };
        Ok(Call::new(definition, label, Arc::new(kernel), span))
    }
}

/// After the spec's `count` arguments may come the draws, and then the rows' places.
struct Foreign {
    function: Arc<dyn ForeignFunction>,
    count: usize,
    /// The result's, for each of the arguments' that it has been asked about.
    types: Mutex<Vec<(Vec<DataType>, DataType)>>,
    places: Arc<Places>,
    cancel: CancelToken,
}

impl Foreign {
    fn call(&self, arguments: &[ArrayRef], rows: Range<usize>) -> Result<ArrayRef> {
        self.cancel.check()?;
        let own: Vec<_> =
            arguments[..self.count].iter().map(|it| it.slice(rows.start, rows.len())).collect();
        let returns =
            self.return_type(&Vec::from_iter(own.iter().map(|it| it.data_type().clone())))?;
        if rows.is_empty() {
            return Ok(arrow::array::new_empty_array(&returns));
        }
        let draws =
            self.draws().then(|| arguments[self.count].as_primitive::<Float64Type>().values());
        let seed = draws.map(|draws| xxh3_64(bytemuck::cast_slice(&draws[rows.clone()])));
        let result = self.function.call(&own, &returns, seed)?;
        if result.len() != rows.len() {
            return Err(Error::spec(format!(
                "it was given {} rows, and gave {} values",
                rows.len(),
                result.len()
            ))
            .with_help("give one value for each row; a list and unnest make more or fewer"));
        } else if plain_type(result.data_type())? != returns {
            return Err(Error::spec(format!(
                "it gave {}, and its type is {returns}",
                result.data_type()
            ))
            .with_help(
                "always give one type, and state it with sql_loader.function(…, returns=)",
            ));
        }
        Ok(cast(&result, &returns)?)
    }

    /// Names the first row that fails by itself, by calling the function on halves.
    fn with_row(&self, mut error: Error, arguments: &[ArrayRef]) -> Error {
        let Some(places) = arguments.get(self.count + usize::from(self.draws())) else {
            return error;
        };
        let mut rows = 0..places.len();
        while rows.len() > 1 {
            let middle = rows.start.midpoint(rows.end);
            let failing = |half: Range<usize>| {
                Some((
                    self.call(arguments, half.clone()).err().filter(ForeignFailure::is_behind)?,
                    half,
                ))
            };
            match [rows.start..middle, middle..rows.end].into_iter().find_map(failing) {
                Some(found) => (error, rows) = found,
                None => return error,
            }
        }
        self.places.name(places, rows.start, &self.cancel).into_iter().fold(error, Error::within)
    }
}

impl Kernel for Foreign {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let arguments = &arguments[..self.count];
        // No lock is held while the other language runs, which may wait for its own.
        let known = self.types.lock().iter().find(|it| it.0 == arguments).map(|it| it.1.clone());
        known.map(Ok).unwrap_or_else(|| {
            let returns = self.function.return_type(arguments)?;
            let returns = plain_type(&returns)?;
            self.types.lock().push((arguments.to_vec(), returns.clone()));
            Ok(returns)
        })
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        self.call(arguments, 0..arguments[0].len()).map_err(
            |error| match ForeignFailure::is_behind(&error) {
                true => self.with_row(error, arguments),
                false => error,
            },
        )
    }

    fn draws(&self) -> bool {
        self.function.draws()
    }
}
