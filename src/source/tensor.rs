//! Arrow's fixed-shape tensors, which are stored flat, as nested lists in their own shape.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, FixedSizeListArray, RecordBatch, UInt64Array, make_array};
use arrow::buffer::NullBuffer;
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use serde::Deserialize;

use super::chunk::with_rows;
use super::schema::{MAX_DEPTH, item};
use crate::error::{Error, Result};

pub(super) fn is_tensor(field: &Field) -> bool {
    field.extension_type_name() == Some("arrow.fixed_shape_tensor")
}

fn children(field: &Field) -> &[FieldRef] {
    match field.data_type() {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            std::slice::from_ref(item)
        }
        DataType::Struct(fields) => fields,
        _ => &[],
    }
}

fn holds_tensor(field: &FieldRef) -> bool {
    is_tensor(field) || children(field).iter().any(holds_tensor)
}

pub(super) fn shaped_schema(schema: &Schema) -> Result<Schema> {
    let field = |field: &FieldRef| match holds_tensor(field) {
        true => Ok(shaped(field, &arrow::array::new_empty_array(field.data_type()))?.0),
        false => Ok(Arc::clone(field)),
    };
    Ok(Schema::new(schema.fields().iter().map(field).collect::<Result<Vec<_>>>()?))
}

pub(super) fn shaped_batch(batch: RecordBatch) -> Result<RecordBatch> {
    let fields = batch.schema_ref().fields();
    if !fields.iter().any(holds_tensor) {
        return Ok(batch);
    }
    let columns = fields.iter().zip(batch.columns()).map(|(field, array)| shaped(field, array));
    let (fields, columns): (Vec<_>, _) = columns.collect::<Result<_>>()?;
    Ok(with_rows(Arc::new(Schema::new(fields)), columns, batch.num_rows())?)
}

fn shaped(field: &FieldRef, array: &ArrayRef) -> Result<(FieldRef, ArrayRef)> {
    let array = if let Some(flat) = array.as_fixed_size_list_opt().filter(|_| is_tensor(field)) {
        unflatten(field, flat)?
    } else if children(field).iter().any(holds_tensor) {
        let data = array.to_data();
        let inner = children(field).iter().zip(data.child_data());
        let inner = inner.map(|(field, child)| shaped(field, &make_array(child.clone())));
        let (mut fields, arrays): (Vec<_>, Vec<_>) = inner.collect::<Result<_>>()?;
        let data_type = match field.data_type() {
            DataType::List(_) => DataType::List(fields.remove(0)),
            DataType::LargeList(_) => DataType::LargeList(fields.remove(0)),
            DataType::FixedSizeList(_, size) => DataType::FixedSizeList(fields.remove(0), *size),
            _ => DataType::Struct(fields.into()),
        };
        let arrays = arrays.iter().map(|array| array.to_data()).collect();
        make_array(data.into_builder().data_type(data_type).child_data(arrays).build()?)
    } else {
        Arc::clone(array)
    };
    Ok((Arc::new(Field::new(field.name(), array.data_type().clone(), true)), array))
}

/// The length and the stride of each axis. Axis `i` is axis `permutation[i]` of the stored shape.
fn axes(field: &Field, size: usize) -> Option<Vec<(usize, usize)>> {
    #[derive(Deserialize)]
    struct Metadata {
        shape: Vec<usize>,
        // arrow-rs writes the plural.
        #[serde(alias = "permutations")]
        permutation: Option<Vec<usize>>,
    }
    let Metadata { shape, permutation } =
        serde_json::from_str(field.extension_type_metadata()?).ok()?;
    let order = permutation.unwrap_or_else(|| (0..shape.len()).collect());
    let is_sound = shape.len() <= MAX_DEPTH
        && shape.iter().try_fold(1usize, |all, len| all.checked_mul(*len)) == Some(size)
        && (shape.len() == order.len() && (0..shape.len()).all(|axis| order.contains(&axis)))
        && size > 0;
    let axis = |&axis: &usize| (shape[axis], shape[axis + 1..].iter().product());
    is_sound.then(|| order.iter().map(axis).collect())
}

fn unflatten(field: &Field, flat: &FixedSizeListArray) -> Result<ArrayRef> {
    let (_, size, mut values, nulls) = flat.clone().into_parts();
    let axes = axes(field, size as usize).ok_or_else(|| {
        Error::data(format!("the tensor \"{}\" has a shape that does not fit it", field.name()))
    })?;
    if !axes.is_sorted_by(|outer, inner| outer.1 >= inner.1) {
        let places = (0..values.len()).map(|mut rest| {
            let mut place = rest - rest % size as usize;
            for (len, stride) in axes.iter().rev() {
                (place, rest) = (place + rest % len * stride, rest / len);
            }
            place as u64
        });
        values = take(&values, &UInt64Array::from_iter_values(places), None)?;
    }
    nest(values, &Vec::from_iter(axes.iter().map(|(len, _)| *len)), nulls)
}

/// Rows of this `shape`, from their elements in order.
pub(super) fn nest(
    mut values: ArrayRef,
    shape: &[usize],
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    for (axis, &len) in shape.iter().enumerate().rev() {
        let (item, nulls) = (item(values.data_type().clone()), nulls.clone().filter(|_| axis == 0));
        values = Arc::new(FixedSizeListArray::try_new(item, len as i32, values, nulls)?);
    }
    Ok(values)
}
