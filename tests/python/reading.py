"""Runs the program and turns its tensors back into Python values, to compare with pyarrow's."""

import json
import os
import struct
import subprocess
from itertools import count, pairwise, takewhile

import numpy as np
import pyarrow as pa
import safetensors.numpy


class Reader:
    """The program, in a folder of its own."""

    def __init__(self, program, folder, env=None):
        self.program, self.folder, self.env = program, folder, env
        self.messages = ""

    def write(self, name, contents):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    def start(self, *args):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [os.path.abspath(self.program), *map(str, args)]
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **pipes)

    def finish(self, child):
        output, messages = child.communicate(timeout=200)
        self.messages = messages.decode()
        return output

    def run(self, *args):
        child = self.start(*args)
        output = self.finish(child)
        assert child.returncode == 0, self.messages
        return output

    def output(self, sql, *flags):
        sql = sql if sql.startswith("SELECT") else f"SELECT * FROM {sql}"
        return self.run("-c", sql, "--nulls", "mask", "--out", "-", *flags)

    def columns(self, sql, *flags):
        """The leaf columns of a query, or of a table."""
        found = {}
        for batch in batches_in(self.output(sql, *flags)):
            for name in [
                name.removesuffix("__valid") for name in batch if name.endswith("__valid")
            ]:
                found.setdefault(name, []).extend(values(batch, name))
        return found

    def table(self, sql, *flags):
        """Many times quicker than `columns`, for a query of plain numbers and texts."""
        batches = batches_in(self.output(sql, *flags))
        return pa.Table.from_batches(map(record_batch, batches))

    def error(self, sql, *flags):
        sql = sql if sql.startswith("SELECT") else f"SELECT * FROM {sql}"
        child = self.start("-c", sql, "--nulls", "mask", *flags)
        self.finish(child)
        assert child.returncode in (1, 2) and "internal" not in self.messages, self.messages
        return self.messages

    def describe(self, table):
        return self.run("describe", "-c", f"SELECT * FROM {table}").decode()


def batches_in(stream):
    start = 0
    while start < len(stream):
        body = start + 8 + struct.unpack_from("<Q", stream, start)[0]
        header = json.loads(stream[start + 8 : body])
        end = body + max(entry["data_offsets"][1] for entry in header.values())
        yield safetensors.numpy.load(stream[start:end])
        start = end


def record_batch(batch):
    def column(name):
        is_valid = batch[f"{name}__valid"]
        if name in batch:
            return pa.array(batch[name], mask=~is_valid)
        parts = [batch[f"{name}__offsets"], batch[f"{name}__values"]]
        parts.append(np.packbits(is_valid, bitorder="little"))
        texts = pa.LargeStringArray.from_buffers(len(is_valid), *map(pa.py_buffer, parts))
        return texts.cast("string")

    names = sorted(name.removesuffix("__valid") for name in batch if name.endswith("__valid"))
    return pa.record_batch({name: column(name) for name in names})


def values(batch, name):
    def levels(suffix):
        names = (f"{name}__{suffix}{level if level > 1 else ''}" for level in count(1))
        return [batch[name].tolist() for name in takewhile(batch.__contains__, names)]

    def split(items, offsets):
        return [items[start:end] for start, end in pairwise(offsets)]

    def unpad(rows, lengths):
        if not lengths:
            return rows
        return [
            unpad(row[:length], [inner[at] for inner in lengths[1:]])
            for at, (row, length) in enumerate(zip(rows, lengths[0], strict=False))
        ]

    valid = batch[f"{name}__valid"]
    if name in batch:
        return unpad(np.where(valid, batch[name].astype(object), None).tolist(), levels("lengths"))
    *outer, innermost = levels("offsets")
    texts = split(batch[f"{name}__values"].tobytes(), innermost)
    rows = [
        text_of(text) if is_valid else None for text, is_valid in zip(texts, valid, strict=True)
    ]
    for offsets in reversed(outer):
        rows = split(rows, offsets)
    return rows


def text_of(value):
    return value.decode(errors="surrogateescape")


def leaves(table):
    """What `Reader.columns` should give for a pyarrow table."""

    def getters(name, kind):
        if pa.types.is_dictionary(kind):
            yield from getters(name, kind.value_type)
        elif pa.types.is_map(kind):
            yield from getters(
                name, pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type}))
            )
        elif pa.types.is_struct(kind):
            for at, field in enumerate(kind):
                for leaf, get in getters(f"{name}__{field.name}", field.type):
                    yield leaf, lambda it, get=get, at=at: get(it[at] if valid(it) else None)
        elif pa.types.is_nested(kind):
            for leaf, get in getters(name, kind.value_type):
                yield leaf, lambda it, get=get: [get(x) for x in it.values] if valid(it) else []
        else:
            yield name, plain

    def valid(scalar):
        return scalar is not None and scalar.is_valid

    def plain(scalar):
        if not valid(scalar):
            return None
        if pa.types.is_temporal(scalar.type):
            return scalar.value
        value = scalar.as_py()
        if pa.types.is_decimal(scalar.type):
            return float(value)
        return text_of(value) if isinstance(value, bytes) else value

    return {
        leaf: [get(scalar) for scalar in column]
        for name, column in zip(table.column_names, table.columns, strict=True)
        for leaf, get in getters(name, column.type)
    }


def assert_same(found, expected):
    """Compares spellings, so that NaN equals NaN, and 1 differs from 1.0 and from True."""
    assert sorted(found) == sorted(expected)
    for name in expected:
        assert len(found[name]) == len(expected[name]), name
        for row, pair in enumerate(zip(found[name], expected[name], strict=True)):
            assert repr(pair[0]) == repr(pair[1]), (name, row)
