//! A caller's `TableProvider` as a table.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use sql_loader::arrow::array::{
    ArrayRef, FixedSizeListArray, Float32Array, Int64Array, RecordBatch,
};
use sql_loader::arrow::datatypes::{DataType, Field, SchemaRef};
use sql_loader::datafusion::catalog::TableProvider;
use sql_loader::datafusion::catalog::streaming::StreamingTable;
use sql_loader::datafusion::error::{DataFusionError, Result as Outcome};
use sql_loader::datafusion::execution::{SendableRecordBatchStream, TaskContext};
use sql_loader::datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use sql_loader::datafusion::physical_plan::streaming::PartitionStream;
use sql_loader::datafusion::prelude::SessionContext;
use sql_loader::{Builder, ErrorKind, Loader, Result};

use crate::support::{Scratch, TINY};

type Chunks = futures::stream::BoxStream<'static, Outcome<RecordBatch>>;

struct Partition(SchemaRef, Box<dyn Fn() -> Chunks + Send + Sync>);

impl std::fmt::Debug for Partition {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Partition")
    }
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), self.1()))
    }
}

/// Each row has an embedding of `width` numbers, the first of which is its id.
fn rows(ids: std::ops::Range<i64>, width: usize) -> RecordBatch {
    let mut numbers = vec![0.0; ids.clone().count() * width];
    ids.clone().zip(numbers.chunks_mut(width)).for_each(|(id, row)| row[0] = id as f32);
    let item = Arc::new(Field::new_list_field(DataType::Float32, true));
    let x =
        FixedSizeListArray::new(item, width as i32, Arc::new(Float32Array::from(numbers)), None);
    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(ids));
    RecordBatch::try_from_iter([("id", ids), ("x", Arc::new(x))]).unwrap()
}

fn provider(
    partitions: i64,
    width: usize,
    chunks: impl Fn(i64) -> Chunks + Clone + Send + Sync + 'static,
) -> Arc<dyn TableProvider> {
    let schema = rows(0..0, width).schema();
    let partitions = (0..partitions).map(|partition| {
        let chunks = chunks.clone();
        Arc::new(Partition(Arc::clone(&schema), Box::new(move || chunks(partition)))) as _
    });
    Arc::new(StreamingTable::try_new(Arc::clone(&schema), partitions.collect()).unwrap())
}

/// The ids from 0, in 4 partitions of `chunks` chunks of 256 rows.
fn counting(chunks: i64, width: usize) -> Arc<dyn TableProvider> {
    provider(4, width, move |partition| {
        let firsts = (partition * chunks..(partition + 1) * chunks).map(|chunk| chunk * 256);
        futures::stream::iter(firsts.map(move |first| Ok(rows(first..first + 256, width)))).boxed()
    })
}

fn spec(sql: &str, table: Arc<dyn TableProvider>) -> Builder {
    Loader::builder().spec(sql).table_provider("t", table, "v1")
}

fn ids(builder: Builder) -> Result<Vec<i64>> {
    let mut ids = Vec::new();
    for batch in builder.build()?.epoch(0)? {
        ids.extend(batch?.tensor("id")?.as_slice::<i64>()?);
    }
    Ok(ids)
}

#[test]
#[cfg(target_os = "linux")]
fn two_gigabytes_are_shuffled_under_256_mib() {
    const IS_CHILD: &str = "SQL_LOADER_TEST_CHILD";
    if std::env::var_os(IS_CHILD).is_none() {
        let own_name = "provider::two_gigabytes_are_shuffled_under_256_mib";
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output =
            child.args(["--exact", own_name, "--nocapture"]).env(IS_CHILD, "1").output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{said}{}", String::from_utf8_lossy(&output.stderr));
        let peak = said.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
        println!("the peak was {peak} KiB");
        return assert!(peak.parse::<u64>().unwrap() <= 256 << 10, "{peak} KiB");
    }
    let builder = spec("SELECT * FROM t ORDER BY random()", counting(512, 1024));
    let loader = builder.memory("256MiB").limit_whole_process(|_| {}).threads(8).build().unwrap();
    let mut times_seen = vec![0u8; 1 << 19];
    for batch in loader.epoch(0).unwrap() {
        let batch = batch.unwrap();
        let (ids, x) = (batch.tensor("id").unwrap(), batch.tensor("x").unwrap());
        let (ids, x) = (ids.as_slice::<i64>().unwrap(), x.as_slice::<f32>().unwrap());
        assert!(ids.iter().zip(x.chunks(1024)).all(|(&id, x)| x[0] == id as f32));
        assert!(ids.iter().max().unwrap() - ids.iter().min().unwrap() > 400_000);
        ids.iter().for_each(|&id| times_seen[id as usize] += 1);
    }
    assert!(loader.stats().snapshot_bytes > 2 << 30);
    assert!(times_seen.iter().all(|&times| times == 1));
    println!("{}", std::fs::read_to_string("/proc/self/status").unwrap());
}

#[test]
fn the_order_follows_from_the_rows_alone() {
    let run =
        |sql, threads| ids(spec(sql, counting(3, 2)).threads(threads).set("tuning", TINY)).unwrap();
    assert_eq!(run("SELECT id FROM t", 4), Vec::from_iter(0..3072));
    assert_eq!(run("SELECT count(*) AS id FROM t", 4), [3072]);
    let joined = "SELECT a.id FROM t a JOIN t b ON a.id = 2 * b.id ORDER BY random()";
    assert_eq!(run(joined, 1), run(joined, 4));
    assert_eq!(run(joined, 4).len(), 1536);
}

#[test]
fn a_cache_and_a_state_know_it_by_its_version() {
    let scratch = Scratch::new();
    let open = |chunks, version| {
        let builder = Loader::builder().spec("SELECT id FROM t ORDER BY random()").batch(8);
        builder
            .table_provider("t", counting(chunks, 2), version)
            .cache(scratch.path("cache"))
            .build()
            .unwrap()
    };
    assert_eq!(
        [(1, 1), (2, 1), (2, 2)].map(|(chunks, version)| open(chunks, version).prepare().unwrap()),
        [1024, 1024, 2048]
    );
    let first = open(1, 1);
    first.epoch(0).unwrap().next().unwrap().unwrap();
    open(1, 1).resume(&first.state()).unwrap();
    let other = open(2, 2);
    let refusal = other.resume(&first.state()).and_then(|()| other.prepare()).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::State);
}

#[tokio::test]
async fn a_listing_table_of_datafusion_is_filtered_and_read_twice() {
    let scratch = Scratch::new();
    for file in 0..3 {
        scratch.write_parquet(
            &format!("t/{file}.parquet"),
            &rows(file * 999..(file + 1) * 999, 2),
            100,
        );
    }
    let session = SessionContext::new();
    session
        .register_parquet("t", scratch.path("t").to_str().unwrap(), Default::default())
        .await
        .unwrap();
    let table = session.table_provider("t").await.unwrap();
    let run = |sql| ids(spec(sql, Arc::clone(&table)).set("tuning", TINY)).unwrap();
    assert_eq!(run("SELECT id FROM t WHERE id >= 990 AND id % 500 = 0"), [1000, 1500, 2000, 2500]);
    assert_eq!(run("SELECT count(*) AS id FROM t a JOIN t b USING (id)"), [2997]);
}

#[test]
fn a_stream_that_fails_or_runs_only_once_is_an_error() {
    let failing = provider(1, 2, |_| {
        let lost = DataFusionError::IoError(std::io::Error::other("the line went down"));
        futures::stream::iter([Ok(rows(0..9, 2)), Err(lost)]).boxed()
    });
    let error = ids(spec("SELECT id FROM t ORDER BY random()", failing)).unwrap_err();
    assert!(error.message().contains("\"t\"") && error.message().contains("went down"), "{error}");

    let once = || {
        let is_spent = Arc::new(AtomicBool::new(false));
        provider(1, 2, move |_| {
            let all = (!is_spent.swap(true, Ordering::Relaxed)).then(|| Ok(rows(0..5000, 2)));
            futures::stream::iter(all).boxed()
        })
    };
    for sql in [
        "SELECT id FROM t JOIN range(5000) ON id = value",
        "SELECT id FROM t UNION ALL SELECT id FROM t",
    ] {
        let error = ids(spec(sql, once()).set("tuning", TINY).threads(1)).unwrap_err();
        assert!(error.message().contains("fewer rows when it was read again"), "{error}");
    }
}

#[test]
fn a_cluster_and_the_streaming_shuffle_are_refused() {
    let builder = spec("SELECT id FROM t ORDER BY random()", counting(1, 2));
    for builder in
        [builder.clone().cache("unused").cluster("127.0.0.1:1"), builder.shuffle("streaming")]
    {
        assert_eq!(ids(builder).unwrap_err().kind(), ErrorKind::Setting);
    }
}

#[test]
fn a_stream_that_waits_for_ever_does_not_keep_the_loader_open() {
    let waiting = provider(1, 2, |_| {
        futures::stream::once(tokio::time::sleep(Duration::from_secs(3600)))
            .map(|()| Ok(rows(0..1, 2)))
            .boxed()
    });
    let loader = spec("SELECT id FROM t", waiting).build().unwrap();
    assert!(loader.epoch(0).unwrap().next_within(Duration::from_millis(300)).is_pending());
    assert_eq!(loader.close().other_bytes, 0);
}
