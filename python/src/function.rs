//! A function of the caller's, through its `Function` of `_functions.py`.

use pyo3::prelude::*;
use sql_loader::arrow::array::{ArrayData, ArrayRef, MutableArrayData, make_array};
use sql_loader::arrow::datatypes::DataType;
use sql_loader::{ForeignFailure, ForeignFunction};

use crate::callback::{self, export_array, export_type, import_array, import_schema, unreadable};

#[derive(Debug)]
pub struct Function {
    object: Py<PyAny>,
    is_late: bool,
    draws: bool,
    version: Option<String>,
}

impl Function {
    pub fn new(object: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self {
            is_late: object.getattr("late")?.extract()?,
            draws: object.getattr("_draws")?.extract()?,
            version: object.getattr("version")?.extract()?,
            object: object.clone().unbind(),
        })
    }
}

impl ForeignFunction for Function {
    fn is_late(&self) -> bool {
        self.is_late
    }

    fn draws(&self) -> bool {
        self.draws
    }

    fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType, ForeignFailure> {
        callback::call(|py| {
            let empty = arguments.iter().map(|it| export_array(py, &ArrayData::new_empty(it)));
            let found = self
                .object
                .bind(py)
                .call_method1("_type", (empty.collect::<PyResult<Vec<_>>>()?,))?;
            DataType::try_from(import_schema(found.cast()?)?).map_err(unreadable)
        })
    }

    fn call(
        &self,
        arguments: &[ArrayRef],
        returns: &DataType,
        seed: Option<u64>,
    ) -> Result<ArrayRef, ForeignFailure> {
        let arguments: Vec<_> = arguments.iter().map(|array| array.to_data()).collect();
        callback::call(|py| {
            let arguments =
                arguments.iter().map(|it| export_array(py, it)).collect::<PyResult<Vec<_>>>()?;
            let given = (arguments, export_type(py, returns)?, seed);
            let result =
                import_array(&self.object.bind(py).call_method1("_run", given)?.extract()?)?;
            // A copy, since the function may write to its array again, and freeing that takes the
            // GIL.
            let mut copy = MutableArrayData::new(vec![&result], false, result.len());
            copy.try_extend(0, 0, result.len()).map_err(unreadable)?;
            Ok(make_array(copy.freeze()))
        })
    }
}
