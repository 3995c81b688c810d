//! What a trainer or a binding does with the library, beyond iterating.

use sql_loader::{
    Axis, Batch, Builder, DType, ErrorKind, Last, Loader, Nulls, Result, Shuffle, Warning,
};

use crate::support::{Scratch, id_table};

fn spec(sql: &str) -> Builder {
    Loader::builder().spec(sql).batch(7).threads(3)
}

fn ids(batch: Result<Batch>) -> Vec<i64> {
    batch.unwrap().tensor("id").unwrap().as_slice().unwrap().to_vec()
}

#[test]
fn a_pause_at_any_step_changes_no_batch() {
    let rows = "SELECT value AS id FROM range(100)";
    let shuffled = format!("{rows} ORDER BY random()");
    let builders = [
        spec(rows),
        spec(&shuffled),
        spec(&shuffled).shuffle("streaming"),
        spec(&shuffled).rank(1).world(3).last("drop"),
    ];
    for builder in builders {
        let (plain, paused) = (builder.clone().build().unwrap(), builder.build().unwrap());
        let expected: Vec<_> = plain.epoch(2).unwrap().map(ids).collect();
        let mut epoch = paused.epoch(2).unwrap();
        let batches = std::iter::from_fn(|| {
            paused.pause();
            epoch.next()
        });
        assert_eq!(batches.map(ids).collect::<Vec<_>>(), expected);
        assert_eq!(paused.state(), plain.state());
        assert_eq!(paused.stats().dropped_rows, plain.stats().dropped_rows);
    }
}

#[test]
fn the_spec_and_the_caller_win_over_a_default() {
    let rows = |set: &str, batch: Option<usize>| {
        let builder = Loader::builder().spec(format!("{set} SELECT * FROM range(9)"));
        let builder = batch.into_iter().fold(builder, Builder::batch).set_default("batch", 2);
        builder.build().unwrap().epoch(0).unwrap().next().unwrap().unwrap().rows()
    };
    let set = "SET loader.batch = 3;";
    assert_eq!([rows("", None), rows(set, None), rows("", Some(4))], [2, 3, 4]);
}

#[test]
fn a_tensor_is_written_in_place() {
    let loader = spec("SELECT 1 AS other, value AS id FROM range(2)").build().unwrap();
    let mut batch = loader.epoch(0).unwrap().next().unwrap().unwrap();
    let offset = batch.tensor("id").unwrap().offset();
    batch.as_bytes_mut()[offset] = 9;
    assert_eq!(ids(Ok(batch)), [9, 1]);
}

#[cfg(feature = "candle")]
#[test]
fn candle_gets_every_value_or_an_error() {
    use sql_loader::candle_core::{DType, Device};

    let convert = |value: &str, kind: &str, float: &str| {
        let sql = format!("SELECT [arrow_cast({value}, '{kind}')] AS x FROM range(2)");
        let loader = spec(&format!("{float} {sql}")).build().unwrap();
        loader.epoch(0).unwrap().next().unwrap().unwrap().to_candle(&Device::Cpu)
    };
    let cases = [
        (1.0, "Boolean", "", DType::U8),
        (255.0, "UInt8", "", DType::U8),
        (65535.0, "UInt16", "", DType::U32),
        (4294967295.0, "UInt32", "", DType::U32),
        (4294967296.0, "UInt64", "", DType::I64),
        (-128.0, "Int8", "", DType::I16),
        (-32768.0, "Int16", "", DType::I16),
        (-2147483648.0, "Int32", "", DType::I32),
        (-4294967296.0, "Int64", "", DType::I64),
        (0.1, "Float64", "", DType::F64),
        (0.5, "Float32", "", DType::F32),
        (1.5, "Float32", "SET loader.float = 'f16';", DType::F16),
        (2.5, "Float32", "SET loader.float = 'bf16';", DType::BF16),
    ];
    for (value, kind, float, dtype) in cases {
        let x = &convert(&value.to_string(), kind, float).unwrap()["x"];
        assert_eq!(x.dtype(), dtype);
        assert_eq!(x.to_dtype(DType::F64).unwrap().to_vec2::<f64>().unwrap(), [[value]; 2]);
    }
    let error = convert("9223372036854775808", "UInt64", "").unwrap_err();
    assert!(error.message().contains("holds 9223372036854775808"), "{error}");
}

#[test]
fn a_pause_does_not_run_a_one_pass_query_again() {
    let scratch = Scratch::new();
    let path = scratch.write_parquet("ids.parquet", &id_table(0..100), 10);
    let sql = format!("SELECT id FROM '{}' ORDER BY id DESC", path.display());
    let loader = spec(&sql).build().unwrap();
    let mut epoch = loader.epoch(0).unwrap();
    let mut seen = ids(epoch.next().unwrap());
    std::fs::remove_file(path).unwrap();
    loader.pause();
    seen.extend(ids(epoch.next().unwrap()));
    assert_eq!(seen, (86..100).rev().collect::<Vec<_>>());
    assert_eq!(loader.stats().snapshot_bytes, 0);
    loader.pause();
    assert_eq!(loader.close().other_bytes, 0);
}

#[test]
fn a_state_describes_the_pass_that_goes_on() {
    let loader = spec("SELECT value AS id FROM range(100) ORDER BY random()").build().unwrap();
    let mut outer = loader.epoch(0).unwrap();
    assert_eq!(outer.by_ref().take(3).count(), 3);
    loader.epoch(4).unwrap().next();
    assert_eq!((loader.state().epoch(), loader.state().step()), (0, 3));

    // A whole pass in between does no harm while nobody takes its state.
    assert_eq!(loader.epoch(0).unwrap().count(), 15);
    ids(outer.next().unwrap());
    assert_eq!((loader.state().epoch(), loader.state().step()), (0, 4));

    let mut inner = loader.epoch(0).unwrap();
    ids(inner.next().unwrap());
    assert_eq!(loader.state().step(), 1);
    assert_eq!(outer.next().unwrap().unwrap_err().kind(), ErrorKind::State);
    assert_eq!(inner.map(ids).count(), 14);
}

#[test]
fn a_typed_setter_is_the_setting_by_another_name() {
    let sql = "SELECT nullif(value, 3) / 2.0 AS x FROM range(10) ORDER BY random()";
    let typed = (spec(sql).memory_bytes(200 << 20).max_spill_bytes(1 << 30).last_mode(Last::Pad))
        .nulls_mode(Nulls::Mask)
        .float_dtype(DType::BF16)
        .shuffle_mode(Shuffle::Streaming)
        .allow_warnings([Warning::Xor]);
    let by_text = (spec(sql).memory("200MiB").max_spill("1GiB").last("pad"))
        .nulls("mask")
        .float("bf16")
        .shuffle("streaming")
        .allow("xor");
    let [typed, by_text] = [typed, by_text].map(|builder| builder.build().unwrap());
    assert_eq!(typed.tensors(), by_text.tensors());
    assert_eq!(typed.describe().unwrap().to_string(), by_text.describe().unwrap().to_string());
    assert_eq!(spec(sql).float_dtype(DType::I64).build().unwrap_err().kind(), ErrorKind::Setting);
    let xor = || spec("SELECT value ^ 2 AS x FROM range(3)").strict(true);
    assert!(xor().build().is_err() && xor().allow_warnings([Warning::Xor]).build().is_ok());
}

#[test]
fn axes_are_typed() {
    let loader = spec("SELECT pad([[1]], [2, NULL]) AS p, ragged([1]) AS r").build().unwrap();
    let axes =
        |name: &str| loader.tensors().iter().find(|it| it.name == name).unwrap().typed_axes();
    assert_eq!(axes("p"), [Axis::Rows, Axis::Fixed(2), Axis::Padded { depth: 1 }]);
    assert_eq!(axes("r__values"), [Axis::Items { depth: 0 }]);
    assert_eq!(axes("r__offsets"), [Axis::Offsets(vec![Axis::Rows])]);
}

#[test]
fn an_error_has_its_source() {
    fn stays_unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe + Send + Sync>(
        _: &T,
    ) {
    }
    let scratch = Scratch::new();
    let file = scratch.write("file", "");
    let error =
        spec("SELECT 1 AS x").cache(file.join("cache")).build().unwrap().prepare().unwrap_err();
    let source = std::error::Error::source(&error).unwrap().downcast_ref::<std::io::Error>();
    assert_eq!(source.unwrap().kind(), std::io::ErrorKind::NotADirectory);
    stays_unwind_safe(&error);
}
