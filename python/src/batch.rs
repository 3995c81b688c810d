//! A batch as a dict of NumPy arrays over its own buffer, and lists of its text.

use std::ptr;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes};
use numpy::{PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};
use sql_loader::{Batch, DType, TensorInfo, Text};

use crate::error::raise;
use crate::owned::Owned;

/// The base of all the arrays of one batch. It refers to no Python object, so it is in no cycle and
/// dies with the last of them.
#[pyclass(frozen, module = "sql_loader._native")]
struct Memory {
    _batch: Owned<Batch>,
}

/// The entries that every batch of a loader has, in the query's order.
pub struct Layout(Vec<(Py<PyString>, Entry)>);

enum Entry {
    Array {
        tensor: usize,
        dtype: Py<PyArrayDescr>,
    },
    /// For each level of offsets, the sizes of the fixed lists between it and the level above.
    Text {
        name: String,
        fixed: Vec<Vec<usize>>,
    },
}

impl Layout {
    pub fn of(py: Python, batch: &Batch, tensors: &[TensorInfo]) -> PyResult<Self> {
        let mut entries = Vec::new();
        for (tensor, info) in tensors.iter().enumerate() {
            let holds = |text: &Text| text.tensors().any(|part| part.name() == info.name);
            let (name, entry) = match batch.texts().find(holds) {
                None => {
                    // NumPy has no bfloat16, so Python views these bits as the framework's own.
                    let dtype = if info.dtype == DType::BF16 { DType::I16 } else { info.dtype };
                    let dtype = PyArrayDescr::new(py, dtype.name())?.unbind();
                    (info.name.as_str(), Entry::Array { tensor, dtype })
                }
                Some(text) if text.tensors().take(1).all(|bytes| bytes.name() == info.name) => {
                    let offsets = (text.tensors().skip(1))
                        .filter_map(|part| tensors.iter().find(|info| info.name == part.name()));
                    let fixed = offsets.map(fixed_sizes).collect();
                    (text.name(), Entry::Text { name: text.name().into(), fixed })
                }
                Some(_) => continue,
            };
            entries.push((PyString::intern(py, name).unbind(), entry));
        }
        Ok(Self(entries))
    }

    pub fn dict<'py>(&self, py: Python<'py>, mut batch: Batch) -> PyResult<Bound<'py, PyDict>> {
        let (mut axes, mut places) = (Vec::new(), Vec::with_capacity(batch.tensors().len()));
        for tensor in batch.tensors() {
            places.push((tensor.offset(), axes.len()..axes.len() + tensor.shape().len()));
            axes.extend(tensor.shape().iter().map(|&axis| axis as npyffi::npy_intp));
        }
        // Text is read first, since nothing may borrow the buffer once Python can write to it.
        let mut texts = Vec::new();
        for (_, entry) in &self.0 {
            if let Entry::Text { name, fixed } = entry {
                texts.push(lists(py, batch.text(name).map_err(raise)?, fixed)?);
            }
        }
        let start = batch.as_bytes_mut().as_mut_ptr();
        let memory = Bound::new(py, Memory { _batch: Owned::new(batch) })?;
        let (dict, mut texts) = (PyDict::new(py), texts.into_iter());
        for (name, entry) in &self.0 {
            match entry {
                Entry::Text { .. } => dict.set_item(name, texts.next())?,
                Entry::Array { tensor, dtype } => {
                    let (offset, shape) = places[*tensor].clone();
                    // SAFETY: the tensor lies at this offset in the buffer, aligned, with this
                    // shape and dtype. `memory` keeps the buffer in place, and Rust never reads it
                    // again.
                    let array = unsafe {
                        view(start.add(offset), &mut axes[shape], dtype.bind(py), &memory)
                    };
                    dict.set_item(name, array?)?;
                }
            }
        }
        Ok(dict)
    }
}

/// The numbers in an axis such as `B × 3 + 1`.
fn fixed_sizes(offsets: &TensorInfo) -> Vec<usize> {
    let factors = offsets.axes.iter().flat_map(|axis| axis.trim_end_matches(" + 1").split(" × "));
    factors.filter_map(|factor| factor.parse().ok()).collect()
}

/// # Safety
///
/// `data` must hold `shape` elements of `dtype`, for Python alone to use while `memory` lives.
unsafe fn view<'py>(
    data: *mut u8,
    shape: &mut [npyffi::npy_intp],
    dtype: &Bound<'py, PyArrayDescr>,
    memory: &Bound<'py, Memory>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = memory.py();
    // SAFETY: the caller vouches for the data. The two calls steal a reference to the dtype and to
    // the base, and each is given one of its own.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.clone().into_dtype_ptr(),
            shape.len() as _,
            shape.as_mut_ptr(),
            ptr::null_mut(),
            data.cast(),
            NPY_ARRAY_WRITEABLE,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(
            py,
            array.as_ptr().cast(),
            memory.clone().into_ptr(),
        ) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// The values as one flat list, which is then grouped from the innermost lists out.
fn lists<'py>(py: Python<'py>, text: Text, fixed: &[Vec<usize>]) -> PyResult<Bound<'py, PyList>> {
    let mut items = match text.is_utf8() {
        true => PyList::new(py, text.strings().map_err(raise)?)?,
        false => PyList::new(py, text.bytes().map(|bytes| PyBytes::new(py, bytes)))?,
    };
    let mut offsets = text.list_offsets();
    for sizes in fixed.iter().rev() {
        for &size in sizes.iter().rev().filter(|&&size| size > 0) {
            let starts = (0..items.len()).step_by(size);
            items = PyList::new(py, starts.map(|start| items.get_slice(start, start + size)))?;
        }
        if let Some(offsets) = offsets.pop() {
            let list = |ends: &[i64]| items.get_slice(ends[0] as usize, ends[1] as usize);
            items = PyList::new(py, offsets.windows(2).map(list))?;
        }
    }
    Ok(items)
}
