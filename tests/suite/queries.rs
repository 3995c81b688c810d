//! Every shape of query, with its state many times what is held at once, against plain DataFusion.

use std::sync::{Arc, LazyLock};

use proptest::prelude::*;
use proptest::sample::select;
use sql_loader::Loader;
use sql_loader::arrow::array::{
    AsArray, Float64Array, Int64Array, RecordBatch, RecordBatchIterator, StringArray,
};
use sql_loader::arrow::compute::cast;
use sql_loader::arrow::datatypes::DataType;
use sql_loader::datafusion::prelude::SessionContext;

use crate::support::{TINY, seeded, sorted};

/// `id` is unique. `k` has nulls and one hot value, `g` few values, and `s` is text with nulls.
fn table(rows: i64, salt: i64) -> RecordBatch {
    let draw = move |id: i64, column: i64| {
        xxhash_rust::xxh3::xxh3_64(format!("{salt} {id} {column}").as_bytes()) as i64 & i64::MAX
    };
    let key = |id| match draw(id, 0) % 10 {
        0 => None,
        1 | 2 => Some(7),
        _ => Some(draw(id, 1) % 300),
    };
    let text =
        |id| (draw(id, 3) % 9 > 0).then(|| format!("a long shared prefix {}", draw(id, 4) % 50));
    RecordBatch::try_from_iter([
        ("id", Arc::new(Int64Array::from_iter_values(0..rows)) as _),
        ("k", Arc::new(Int64Array::from_iter((0..rows).map(key))) as _),
        ("g", Arc::new(Int64Array::from_iter_values((0..rows).map(|id| draw(id, 2) % 3))) as _),
        ("s", Arc::new(StringArray::from_iter((0..rows).map(text))) as _),
        (
            "x",
            Arc::new(Float64Array::from_iter(
                (0..rows).map(|id| (id % 11 > 0).then(|| (draw(id, 5) % 1000) as f64 / 4.0)),
            )) as _,
        ),
    ])
    .unwrap()
}

static TABLES: LazyLock<[(&str, RecordBatch); 3]> =
    LazyLock::new(|| [("a", table(900, 1)), ("b", table(500, 2)), ("small", table(12, 3))]);

/// Wraps `query` so that each row is one text, and gives that with DataFusion's answer to it.
fn reference(query: &str) -> (String, Vec<String>) {
    let context = SessionContext::new();
    TABLES.iter().for_each(|(name, rows)| _ = context.register_batch(*name, rows.clone()).unwrap());
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let schema = context
            .sql(query)
            .await
            .unwrap_or_else(|error| panic!("{query}: {error}"))
            .schema()
            .clone();
        let names: Vec<_> = (0..schema.fields().len()).map(|index| format!("c{index}")).collect();
        let cells = names.iter().zip(schema.fields()).map(|(name, field)| {
            let value = if field.data_type().is_floating() {
                format!("round({name}, 5)")
            } else {
                name.clone()
            };
            format!("coalesce(CAST({value} AS VARCHAR), 'null')")
        });
        let cells: Vec<_> = cells.collect();
        let wrapped = format!(
            "SELECT concat_ws('|', {}) AS line FROM ({query}) t({})",
            cells.join(", "),
            names.join(", ")
        );
        let batches = context
            .sql(&wrapped)
            .await
            .unwrap()
            .collect()
            .await
            .unwrap_or_else(|error| panic!("{query}: {error}"));
        let columns = batches.iter().map(|batch| cast(batch.column(0), &DataType::Utf8).unwrap());
        let lines = columns.flat_map(|lines| {
            lines.as_string::<i32>().iter().flatten().map(String::from).collect::<Vec<_>>()
        });
        (wrapped, lines.collect())
    })
}

fn ours(sql: &str, threads: usize, memory: &str, tuning: Option<&str>) -> Vec<String> {
    let mut builder = Loader::builder().spec(sql).threads(threads).memory(memory);
    builder = tuning.into_iter().fold(builder, |builder, tuning| builder.set("tuning", tuning));
    for (name, rows) in TABLES.iter() {
        // In several chunks, so that there are several partitions.
        let chunks: Vec<_> = (0..rows.num_rows())
            .step_by(130)
            .map(|at| Ok(rows.slice(at, 130.min(rows.num_rows() - at))))
            .collect();
        builder = builder.table(name, RecordBatchIterator::new(chunks, rows.schema()));
    }
    let lines = |batch: sql_loader::Batch| {
        batch
            .text("line")
            .unwrap()
            .strings()
            .unwrap()
            .into_iter()
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let batches =
        builder.build().and_then(|loader| loader.epoch(0)?.collect::<Result<Vec<_>, _>>());
    batches.unwrap_or_else(|error| panic!("{sql}\n{error}")).into_iter().flat_map(lines).collect()
}

fn check(query: &str) {
    let (sql, expected) = reference(query);
    let expected = sorted(expected);
    let same = |found: &[String], wanted: &[String], what: &str| {
        let first = found.iter().zip(wanted).find(|(found, wanted)| found != wanted);
        assert!(
            found == wanted,
            "{what}: {query}\n{} rows for {}, first difference {first:?}",
            found.len(),
            wanted.len()
        );
    };
    let spilled = ours(&sql, 1, "128MiB", Some(TINY));
    same(&sorted(spilled.clone()), &expected, "spilled");
    same(
        &ours(&sql, 4, "4GiB", Some(TINY.trim_end_matches(",resident_bytes=0"))),
        &spilled,
        "order",
    );
    same(&sorted(ours(&sql, 2, "1GiB", None)), &expected, "in memory");
}

#[test]
fn joins() {
    for kind in ["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"] {
        check(&format!("SELECT a.id, b.id, b.s FROM a {kind} b ON a.k = b.k"));
        check(&format!("SELECT a.id, b.id FROM a {kind} b ON a.k = b.k AND a.x < b.x - 200"));
        check(&format!("SELECT a.id, small.id FROM a {kind} small ON a.k = small.k"));
        check(&format!(
            "SELECT small.id, a.id FROM small {kind} a ON a.s = small.s AND a.g = small.g"
        ));
        check(&format!("SELECT a.id, b.id FROM a {kind} b ON a.id + b.id < 20 AND a.x < b.x"));
    }
    check("SELECT a.id, b.id FROM a JOIN b ON (a.k IS NOT DISTINCT FROM b.k) AND a.s = b.s");
    check("SELECT a.id, small.s FROM a, small");
}

#[test]
fn subqueries() {
    [
        "SELECT id FROM a WHERE k IN (SELECT k FROM b)",
        "SELECT id FROM small WHERE k IN (SELECT k FROM b)",
        "SELECT id FROM a WHERE EXISTS (SELECT 1 FROM b WHERE b.k = a.k AND b.x > a.x + 240)",
        "SELECT id FROM a WHERE NOT EXISTS (SELECT 1 FROM b WHERE b.k = a.k)",
        "SELECT id FROM small WHERE NOT EXISTS (SELECT 1 FROM b WHERE b.k = small.k AND b.x < small.x)",
        "SELECT id FROM a WHERE k NOT IN (SELECT k FROM b)",
        "SELECT id FROM a WHERE k NOT IN (SELECT k FROM b WHERE k IS NOT NULL)",
        "SELECT id FROM a WHERE k NOT IN (SELECT k FROM b WHERE id < 0)",
        "SELECT id FROM a WHERE g = 0 OR EXISTS (SELECT 1 FROM b WHERE b.k = a.k)",
        "SELECT id, (SELECT max(x) FROM b WHERE b.k = a.k) FROM a",
        "SELECT id FROM a WHERE x > (SELECT avg(x) FROM b)",
        "SELECT k FROM a UNION SELECT k FROM b",
        "SELECT k, s FROM a UNION ALL SELECT id, s FROM b",
        "SELECT k FROM a INTERSECT SELECT k FROM b",
        "SELECT k, g FROM a EXCEPT SELECT k, g FROM b",
    ]
    .into_iter()
    .for_each(check);
}

#[test]
fn aggregates() {
    let measures = [
        "count(*), sum(x), avg(x), min(s), max(id), stddev(x), count(k) FILTER (WHERE x > 100)",
        "count(DISTINCT s)",
        "count(DISTINCT s), sum(DISTINCT x), count(DISTINCT id % 7) FILTER (WHERE x > 100), max(x)",
        // DataFusion rounds its weights to six places, which these fractions do not need.
        "median(x), median(id), median(DISTINCT x), percentile_cont(0.875) WITHIN GROUP (ORDER BY x), percentile_cont(0.25) WITHIN GROUP (ORDER BY id DESC)",
        "array_agg(x ORDER BY s DESC, id), array_agg(s ORDER BY id) FILTER (WHERE x > 200), array_agg(DISTINCT g ORDER BY g)",
        "first_value(s ORDER BY x, id), last_value(x ORDER BY id), string_agg(s, ',' ORDER BY id), nth_value(id, 2 ORDER BY id DESC), approx_distinct(s)",
    ];
    for measures in measures {
        check(&format!("SELECT k, {measures} FROM a GROUP BY k"));
        check(&format!("SELECT g, {measures} FROM a GROUP BY g"));
        check(&format!("SELECT {measures} FROM a"));
        check(&format!("SELECT {measures} FROM a WHERE id < 0"));
    }
    check("SELECT DISTINCT s, g FROM a");
    check("SELECT DISTINCT ON (k) k, id FROM a ORDER BY k, x DESC, id");
    check("SELECT g, s, grouping(g), count(*), median(x) FROM a GROUP BY CUBE (g, s)");
    check("SELECT g, count(*) FROM a WHERE id < 0 GROUP BY ROLLUP (g)");
    check("SELECT [g, id % 2], count(*) FROM a GROUP BY 1");
}

#[test]
fn windows() {
    let functions = [
        "avg(x) OVER (?), count(*) OVER (?), median(x) OVER (?)",
        "row_number() OVER (? ORDER BY x, id), lag(s, 2) OVER (? ORDER BY x, id), lead(x, 3, 0.5) OVER (? ORDER BY id DESC)",
        "rank() OVER (? ORDER BY x), dense_rank() OVER (? ORDER BY s), sum(x) OVER (? ORDER BY s)",
        "sum(x) OVER (? ORDER BY id ROWS BETWEEN 5 PRECEDING AND 2 FOLLOWING), max(x) OVER (? ORDER BY id RANGE 30 PRECEDING)",
        "ntile(7) OVER (? ORDER BY id), percent_rank() OVER (? ORDER BY x), cume_dist() OVER (? ORDER BY x)",
        "sum(x) OVER (? ORDER BY id ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING), last_value(s) OVER (? ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)",
        "array_agg(k) OVER (? ORDER BY id ROWS 3 PRECEDING), lag(x) IGNORE NULLS OVER (? ORDER BY id)",
    ];
    for functions in functions {
        for partition in ["", "PARTITION BY k", "PARTITION BY g"] {
            check(&format!("SELECT id, {} FROM a", functions.replace('?', partition)));
        }
    }
}

#[test]
fn sorts_limits_and_unnest() {
    for order in ["x DESC, id", "s NULLS FIRST, k DESC, id", "id DESC"] {
        let query = format!("SELECT CAST(id AS VARCHAR) AS line FROM a ORDER BY {order}");
        let (_, ranked) =
            reference(&format!("SELECT row_number() OVER (ORDER BY {order}) + 1000, id FROM a"));
        let expected: Vec<_> = sorted(ranked).iter().map(|line| line[5..].to_owned()).collect();
        assert_eq!(ours(&query, 3, "1GiB", Some(TINY)), expected, "{query}");
        // With room for three blocks, the runs are merged over several levels.
        assert_eq!(
            ours(
                &query,
                3,
                "1GiB",
                Some("run_bytes=2000,block_bytes=300,part_bytes=1000,partition_bytes=999")
            ),
            expected,
            "{query}"
        );
        check(&format!("SELECT id FROM a ORDER BY {order} LIMIT 600 OFFSET 7"));
    }
    check("SELECT id, s, unnest(range(g * 2)) FROM a");
    check("SELECT id, unnest([s, 'z']), unnest(range(g)), unnest({p: id, q: x}) FROM small");
}

#[test]
fn a_running_median_spills() {
    check("SELECT id, median(x) OVER (ORDER BY id) FROM a");
}

/// Each step takes and gives the columns `id` (unique), `k`, `g`, `s` and `x`.
fn random_query() -> impl Strategy<Value = String> {
    let leaf = select(vec!["a", "b", "small"]).prop_map(|name| format!("SELECT * FROM {name}"));
    leaf.prop_recursive(3, 6, 2, |inner| {
        let key = || select(vec!["k", "g", "s", "id % 97"]);
        let filter =
            select(vec!["x > 60", "k IS NOT NULL", "id % 3 = 1", "s LIKE '%1'", "g <> 1 OR k = 7"]);
        let join = select(vec!["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]);
        let test = select(vec!["k IN", "k NOT IN"]);
        let measure = select(vec![
            "sum(x)",
            "median(x)",
            "CAST(count(DISTINCT s) AS DOUBLE)",
            "array_agg(x ORDER BY id)[2]",
        ]);
        let function = select(vec![
            "sum(x)",
            "lag(x)",
            "min(x)",
            "CAST(row_number() OVER w AS DOUBLE) + max(x)",
        ]);
        prop_oneof![
            (inner.clone(), filter)
                .prop_map(|(rows, filter)| format!("SELECT * FROM ({rows}) WHERE {filter}")),
            (inner.clone(), inner.clone(), join).prop_map(|(left, right, join)| format!(
                "SELECT row_number() OVER (ORDER BY l.id, r.id) AS id, r.k, l.g, r.s, l.x FROM ({left}) l {join} ({right}) r ON l.k = r.id % 400"
            )),
            (inner.clone(), inner.clone(), test).prop_map(|(left, right, test)| format!(
                "SELECT * FROM ({left}) l WHERE l.{test} (SELECT r.k FROM ({right}) r WHERE r.k < 99)"
            )),
            (inner.clone(), key(), measure).prop_map(|(rows, key, measure)| format!(
                "SELECT min(t.id) AS id, max(t.k) AS k, min(t.g) AS g, max(t.s) AS s, {measure} AS x FROM ({rows}) t GROUP BY t.{key}"
            )),
            (inner.clone(), key(), function).prop_map(|(rows, key, function)| format!(
                "SELECT id, k, g, s, {function} OVER w AS x FROM ({rows}) t WINDOW w AS (PARTITION BY t.{key} ORDER BY id ROWS 4 PRECEDING)"
            )),
            (inner.clone(), 1..700)
                .prop_map(|(rows, limit)| format!("SELECT * FROM ({rows}) ORDER BY x, id LIMIT {limit}")),
            (inner.clone(), inner).prop_map(|(left, right)| format!(
                "SELECT id * 2 AS id, k, g, s, x FROM ({left}) UNION ALL SELECT id * 2 + 1, k, g, s, x FROM ({right})"
            )),
        ]
    })
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn random_queries(query in random_query()) {
        check(&query);
    }
}
