"""Arrow's tensor columns keep their shape and permutation, by every way in."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import sql_loader

STORED = np.arange(5 * 24).reshape(5, 2, 3, 4)


def tensors(permutation=None, mask=None):
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=permutation)
    flat = pa.FixedSizeListArray.from_arrays(pa.array(STORED.ravel()), 24, mask=mask)
    return pa.ExtensionArray.from_storage(kind, flat)


def first_batch(sql, table, way, folder, **settings):
    if way == "memory":
        return next(iter(sql_loader.Loader(sql.format("t"), tables={"t": table}, **settings)))
    path = folder / f"t.{way}"
    (pq.write_table if way == "parquet" else pyarrow.feather.write_feather)(table, path)
    return next(iter(sql_loader.Loader(sql.format(f"'{path}'"), **settings)))


@pytest.mark.parametrize("way", ["parquet", "arrow", "memory"])
@pytest.mark.parametrize("permutation", [None, *itertools.permutations(range(3))])
def test_axis_i_is_the_stored_axis_that_the_permutation_names(way, permutation, tmp_path):
    table = pa.table({"id": range(5), "x": tensors(permutation)}).slice(1)
    batch = first_batch("SELECT x FROM {}", table, way, tmp_path)
    axes = [0, *(axis + 1 for axis in permutation or range(3))]
    assert batch["x"].tolist() == STORED[1:].transpose(axes).tolist()


@pytest.mark.parametrize("way", ["parquet", "arrow", "memory"])
def test_tensors_inside_structs_and_lists(way, tmp_path):
    inner = tensors([1, 0, 2])
    lists = pa.ListArray.from_arrays(pa.array(range(6), pa.int32()), inner)
    table = pa.table({"s": pa.StructArray.from_arrays([inner], ["x"]), "l": lists}).slice(2)
    batch = first_batch("SELECT s.x AS x, l[1] AS y FROM {}", table, way, tmp_path)
    assert batch["x"].tolist() == batch["y"].tolist() == STORED[2:].transpose(0, 2, 1, 3).tolist()


def test_a_null_tensor_stays_null(tmp_path):
    table = pa.table({"x": tensors([2, 1, 0], pa.array([False, True, False, False, True]))})
    batch = first_batch("SELECT x FROM {} WHERE x IS NOT NULL", table, "arrow", tmp_path)
    assert batch["x"].tolist() == STORED[[0, 2, 3]].transpose(0, 3, 2, 1).tolist()


def test_a_shape_that_does_not_fit_is_refused(tmp_path):
    metadata = {
        "ARROW:extension:name": "arrow.fixed_shape_tensor",
        "ARROW:extension:metadata": '{"shape":[2,2]}',
    }
    schema = pa.schema([pa.field("x", pa.list_(pa.int64(), 3), metadata=metadata)])
    with pytest.raises(sql_loader.Error, match='t.arrow: the tensor "x" has a shape'):
        first_batch("SELECT x FROM {}", pa.table({"x": [[1, 2, 3]]}, schema), "arrow", tmp_path)
