//! The Rust API.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::TryStreamExt;
use sql_loader::arrow::array::RecordBatchIterator;
use sql_loader::arrow::datatypes::DataType;
use sql_loader::datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};
use sql_loader::{Batch, DType, ErrorKind, Loader};

use crate::support::{TINY, id_table, wait_until};

const SHUFFLED: &str = "SELECT value AS id FROM range(3000) ORDER BY random()";

fn ids(batch: &Batch) -> Vec<i64> {
    batch.tensor("id").unwrap().as_slice::<i64>().unwrap().to_vec()
}

/// `seen(x)` is `x`, after showing it to `watch`.
fn watcher(watch: impl Fn(usize) + Send + Sync + 'static) -> ScalarUDF {
    let call = move |arguments: &[ColumnarValue]| {
        watch(arguments[0].to_array(1)?.len());
        Ok(arguments[0].clone())
    };
    create_udf(
        "seen",
        vec![DataType::Int64],
        DataType::Int64,
        Volatility::Immutable,
        Arc::new(call),
    )
}

#[test]
fn the_iterator_and_the_stream_agree_inside_and_outside_a_runtime() {
    let loader = Loader::builder().spec(SHUFFLED).batch(100).build().unwrap();
    let blocking =
        || loader.epoch(3).unwrap().map(|batch| ids(&batch.unwrap())).collect::<Vec<_>>();
    let stream = || {
        loader.epoch(3).unwrap().into_stream().map_ok(|batch| ids(&batch)).try_collect::<Vec<_>>()
    };
    let expected = blocking();
    assert_eq!(expected.len(), 30);
    assert_eq!(futures::executor::block_on(stream()).unwrap(), expected);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        assert_eq!(tokio::spawn(stream()).await.unwrap().unwrap(), expected);
        assert_eq!(blocking(), expected);
        assert_eq!(Loader::builder().spec(SHUFFLED).build().unwrap().prepare().unwrap(), 3000);
    });
}

#[test]
fn tensors_are_typed_and_aligned_and_errors_have_kinds() {
    let loader = Loader::builder()
        .spec("SELECT true AS flag, value AS id, 'é' AS s FROM range(3)")
        .build()
        .unwrap();
    let batch = loader.epoch(0).unwrap().next().unwrap().unwrap();
    let id = batch.tensor("id").unwrap();
    assert_eq!(
        (id.dtype(), id.shape(), id.as_bytes().as_ptr() as usize % 64),
        (DType::I64, &[3][..], 0)
    );
    assert_eq!(batch.text("s").unwrap().strings().unwrap(), ["é"; 3]);
    assert!(id.as_slice::<i32>().unwrap_err().to_string().contains("is int64, not int32"));
    assert_eq!(batch.tensor("flags").unwrap_err().help(), Some("did you mean \"flag\"?"));

    let error = Loader::builder().spec("SELECT\n  nothing").build().unwrap_err();
    assert_eq!((error.kind(), error.position()), (ErrorKind::Spec, Some((2, 3))));
    assert_eq!(
        Loader::builder().spec(SHUFFLED).batch(0).build().unwrap_err().kind(),
        ErrorKind::Setting
    );
}

#[test]
fn a_callers_table_and_function_are_computed_once_for_all_epochs() {
    let rows = Arc::new(AtomicUsize::new(0));
    let (counter, table) = (Arc::clone(&rows), id_table(0..500));
    let builder = Loader::builder()
        .spec("SELECT seen(id) FROM Mine WHERE id < $n ORDER BY random()")
        .param("n", 300);
    let builder =
        builder.table("mine", RecordBatchIterator::new([Ok(table.clone())], table.schema()));
    let loader = builder
        .function(watcher(move |count| _ = counter.fetch_add(count, Ordering::Relaxed)))
        .build()
        .unwrap();
    (0..3).for_each(|epoch| {
        assert_eq!(
            loader.epoch(epoch).unwrap().map(|batch| batch.unwrap().rows()).sum::<usize>(),
            300
        )
    });
    assert_eq!(rows.load(Ordering::Relaxed), 300);
}

#[test]
fn a_panic_in_a_function_is_an_error_not_a_hang() {
    for ending in ["", "ORDER BY random()"] {
        let builder = Loader::builder().spec(format!("SELECT seen(value) FROM range(9) {ending}"));
        let mut epoch =
            builder.function(watcher(|_| panic!("on purpose"))).build().unwrap().epoch(0).unwrap();
        assert!(
            epoch.next().unwrap().unwrap_err().message().contains("on purpose")
                && epoch.next().is_none()
        );
    }
}

#[test]
fn dropping_an_epoch_stops_its_work() {
    let builder = Loader::builder()
        .spec("SELECT value FROM range(1000000000000) ORDER BY random()")
        .set("tuning", TINY);
    let loader = builder.build().unwrap();
    let epoch = loader.epoch(0).unwrap();
    wait_until(|| loader.memory().spill.current_bytes > 0);
    drop(epoch);
    wait_until(|| {
        loader.memory().spill.current_bytes == 0 && loader.monitor().progress().stage.is_empty()
    });
}

#[test]
fn close_releases_all_but_the_batches_that_are_held_which_stay_valid() {
    let loader = Loader::builder().spec(SHUFFLED).batch(64).set("tuning", TINY).build().unwrap();
    let mut epoch = loader.epoch(0).unwrap();
    let held: Vec<_> = epoch.by_ref().take(3).map(Result::unwrap).collect();
    let before: Vec<_> = held.iter().map(ids).collect();
    assert!(loader.memory().spill.current_bytes > 0);

    let report = loader.close();
    assert_eq!((report.held_batches, report.held_bytes, report.other_bytes), (3, 3 * 64 * 8, 0));
    assert!(report.to_string().contains("3 batches") && loader.close() == report);
    assert_eq!(epoch.next().unwrap().unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(loader.epoch(1).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(
        std::thread::spawn(move || held.iter().map(ids).collect::<Vec<_>>()).join().unwrap(),
        before
    );
    assert_eq!(loader.close().to_string(), "everything was released");
}

#[test]
fn buffers_are_reused_prefetch_is_bounded_and_hoarding_warns_once() {
    let builder = Loader::builder().spec("SELECT pad([value], 100000) AS xs FROM range(200)");
    let loader = builder.batch(1).memory("128MiB").threads(2).build().unwrap();
    let address = |batch: sql_loader::Result<Batch>| {
        batch.unwrap().tensor("xs").unwrap().as_bytes().as_ptr() as usize
    };
    assert!(
        loader.epoch(0).unwrap().map(address).collect::<std::collections::BTreeSet<_>>().len() < 20
    );
    assert!(loader.monitor().take_warnings().is_empty());

    let hoard: Vec<_> = loader.epoch(1).unwrap().map(Result::unwrap).collect();
    let (memory, warnings) = (loader.memory(), loader.monitor().take_warnings());
    assert!(
        hoard.len() == 200
            && memory.held.current_bytes > 128 << 20
            && memory.prefetch.peak_bytes < 16 << 20
    );
    assert!(matches!(&warnings[..], [only] if only.contains("the caller holds")), "{warnings:?}");
}

#[test]
fn vocabulary_sizes_come_before_any_batch_from_one_pass() {
    let rows_read = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&rows_read);
    let loader = Loader::builder()
        .spec("SELECT categorify(value % 7) AS a, label_encode(value % 5) AS b, quantile_bucket(value, 4) AS c,
                      standardize(value) AS d FROM range(100) WHERE seen(value) >= 0")
        .function(watcher(move |rows| _ = counter.fetch_add(rows, Ordering::Relaxed)))
        .build()
        .unwrap();
    let sizes = loader.vocabulary_sizes().unwrap();
    assert_eq!(sizes, [("a".into(), 10), ("b".into(), 5), ("c".into(), 4)].into());
    assert_eq!((rows_read.load(Ordering::Relaxed), loader.stats().batches), (100, 0));
}

#[test]
fn a_callers_function_does_not_get_the_behaviour_of_its_name() {
    use sql_loader::datafusion::functions_aggregate::min_max::max_udaf;
    use sql_loader::datafusion::logical_expr::function::AccumulatorArgs;
    use sql_loader::datafusion::logical_expr::{Volatility, create_udaf};

    let own = |name| {
        let (int, largest) = (DataType::Int64, max_udaf());
        let accumulator =
            Arc::new(move |arguments: AccumulatorArgs| largest.accumulator(arguments));
        create_udaf(
            name,
            vec![int.clone()],
            int.clone().into(),
            Volatility::Immutable,
            accumulator,
            vec![int].into(),
        )
    };
    for name in ["median", "sum", "array_agg", "min"] {
        for call in [
            "(value) AS x FROM range(9)",
            "(value) OVER () AS x FROM range(9)",
            "(value) AS x FROM range(9) GROUP BY value < 99",
        ] {
            let loader = Loader::builder()
                .spec(format!("SELECT {name}{call}"))
                .aggregate_function(own(name));
            let batch = loader.build().unwrap().epoch(0).unwrap().next().unwrap().unwrap();
            assert_eq!(batch.tensor("x").unwrap().as_slice::<i64>().unwrap()[0], 8, "{name}{call}");
        }
    }
}
