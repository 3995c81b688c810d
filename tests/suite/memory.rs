//! The limit, on the absolute peak of a child process; leaks; and injected faults.

use crate::support::{Scratch, TINY};

const LIMIT_BYTES: u64 = 128 << 20;

/// About 200 MB of rows, where half of them share one value of `hot`.
const WIDE: &str = "CREATE VIEW t AS SELECT value AS id, value % 1000 AS k, CASE WHEN value % 2 = 0 THEN 0 ELSE value END AS hot,
    CAST(value AS VARCHAR) || repeat('x', 2000) AS s FROM range(100000);";

fn stays_in_the_limit(sql: &str, flags: &str, rows: u64) {
    let scratch = Scratch::new();
    let args = ["-c", sql, "--memory", "128MiB", "--threads", "64", "--stats", "stats"];
    let (run, peak) =
        scratch.run_measured(&[&args[..], &flags.split_whitespace().collect::<Vec<_>>()].concat());
    run.ok();
    assert!(peak <= LIMIT_BYTES, "{} MiB: {sql}", peak >> 20);
    assert_eq!(scratch.json("stats")["rows"], rows, "{sql}");
}

#[test]
fn every_shape_stays_in_the_limit() {
    let shapes = [
        ("SELECT id, s FROM t ORDER BY random()", 100_000),
        ("SELECT s FROM t ORDER BY k DESC LIMIT 90000", 90_000),
        ("SELECT a.s AS a, b.s AS b FROM t a JOIN t b ON a.hot = b.id", 100_000),
        ("SELECT a.id, coalesce(b.s, '') AS s FROM t a LEFT JOIN t b ON a.id = b.hot", 149_999),
        ("SELECT id FROM t WHERE s NOT IN (SELECT nullif(s, '') FROM t WHERE id >= 10)", 10),
        ("SELECT s FROM t UNION SELECT s FROM t WHERE k = 0", 100_000),
        ("SELECT count(DISTINCT s) AS n, median(id) AS m FROM t GROUP BY hot = 0", 2),
        ("SELECT array_agg(s ORDER BY id DESC) AS texts FROM t GROUP BY id / 10", 10_000),
        (
            "SELECT s, id - avg(id) OVER () AS d, lag(id, 1, 0) OVER (PARTITION BY hot ORDER BY id) AS p FROM t",
            100_000,
        ),
        ("SELECT repeat(s, 50) AS wide, unnest(range(500)) AS n FROM t WHERE id < 5", 2500),
    ];
    std::thread::scope(|scope| {
        for half in shapes.chunks(5) {
            scope.spawn(move || {
                half.iter().for_each(|(query, rows)| {
                    stays_in_the_limit(&format!("{WIDE} {query}"), "--batch 32", *rows)
                })
            });
        }
    });
}

#[test]
fn the_progressive_shuffle_builds_and_delivers_within_one_limit() {
    let sql = format!("{WIDE} SELECT id, s FROM t ORDER BY random()");
    for cache in ["", "--cache cache"] {
        let flags =
            format!("--batch 32 --shuffle progressive --tuning partition_bytes=65536 {cache}");
        stays_in_the_limit(&sql, &flags, 100_000);
    }
}

#[test]
fn a_value_that_cannot_fit_is_refused_before_it_is_built() {
    for value in ["repeat('x', 1000000000 + value)", "range(value + 100000000)"] {
        let (run, peak) = Scratch::new().run_measured(&[
            "-c",
            &format!("SELECT {value} AS x FROM range(2)"),
            "--memory",
            "128MiB",
        ]);
        run.fails(1, &["one value of", "--memory"]);
        assert!(peak <= LIMIT_BYTES, "{peak}");
    }
}

#[test]
fn what_cannot_fit_names_a_limit_that_would_do() {
    let cases = [
        (
            "SELECT array_agg(value ORDER BY -value) AS xs FROM range(4000000)",
            "the array_agg of one group",
        ),
        (
            "SELECT CAST(value AS VARCHAR) || repeat('x', 60000) AS s FROM range(1024) ORDER BY random()",
            "a batch of 1024 rows",
        ),
    ];
    for (sql, what) in cases {
        let (run, peak) = Scratch::new().run_measured(&["-c", sql, "--memory", "128MiB"]);
        let message = run.fails(1, &[what]).stderr;
        assert!(peak <= LIMIT_BYTES, "{peak}");
        let limit = message.split("--memory ").nth(1).unwrap().split(' ').next().unwrap();
        Scratch::new().run(&["-c", sql, "--memory", limit]).ok();
    }
}

#[test]
fn failing_the_nth_reservation_or_spill_write_gives_the_right_answer_or_a_clean_error() {
    let sql = "SELECT k, array_agg(a.value ORDER BY r DESC) AS xs
        FROM (SELECT value, value % 9 AS k, row_number() OVER (ORDER BY -value) AS r FROM range(100)) a
        JOIN range(150) b ON a.value = b.value GROUP BY k ORDER BY random()";
    let scratch = Scratch::new();
    let run = |fault: &str, threads| {
        let builder = sql_loader::Loader::builder()
            .spec(sql)
            .batch(4)
            .threads(threads)
            .spill_dir(scratch.path("spill"));
        let loader = builder
            .set("tuning", format!("{TINY},part_bytes=2000,block_bytes=1024{fault}"))
            .build()?;
        let batches = loader.epoch(0)?.map(|batch| Ok(batch?.tensor("xs")?.as_bytes().to_vec()));
        let outcome: sql_loader::Result<Vec<_>> = batches.collect();
        assert_eq!(loader.close().to_string(), "everything was released");
        outcome.map(|bytes| {
            (
                bytes,
                loader.monitor().take_warnings().iter().any(|warning| warning.contains("injected")),
            )
        })
    };
    let (expected, _) = run("", 1).unwrap();
    for (fault, kind) in [
        ("fail_reservation", sql_loader::ErrorKind::Memory),
        ("fail_spill_write", sql_loader::ErrorKind::Io),
    ] {
        // Until a run makes fewer than `nth` calls, and so meets no fault.
        let calls = (1..).find(|nth| match run(&format!(",{fault}={nth}"), 1 + nth % 2) {
            Ok((found, met_fault)) => {
                assert!(found == expected, "{fault} {nth}");
                !met_fault
            }
            Err(error) => {
                assert_eq!(error.kind(), kind, "{fault} {nth}: {error}");
                false
            }
        });
        assert!(calls > Some(5) && scratch.list("spill").is_empty(), "{calls:?}");
    }
}

/// Runs the test `name` again, alone in a process, unless this is that process.
#[cfg(target_os = "linux")]
fn is_alone(name: &str) -> bool {
    if std::env::var_os("SUITE_ALONE").is_some() {
        return true;
    }
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let output =
        command.args(["--exact", name, "--nocapture"]).env("SUITE_ALONE", "1").output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    eprintln!("{text}");
    false
}

/// Resident MiB, threads and descriptors.
#[cfg(target_os = "linux")]
fn footprint() -> [usize; 3] {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let field = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<usize>()
            .unwrap()
    };
    [field("VmRSS:") >> 10, field("Threads:"), std::fs::read_dir("/proc/self/fd").unwrap().count()]
}

#[cfg(target_os = "linux")]
#[test]
fn memory_threads_and_descriptors_stay_flat() {
    if !is_alone("memory::memory_threads_and_descriptors_stay_flat") {
        return;
    }
    let scratch = Scratch::new();
    scratch.write_parquet("a.parquet", &crate::support::id_table(0..4000), 500);
    let open = || {
        let builder = sql_loader::Loader::builder()
            .spec("SELECT id, range(id % 200) AS xs FROM read_parquet($file) ORDER BY random()");
        builder
            .param("file", scratch.path("a.parquet"))
            .set("tuning", "run_bytes=1000000,resident_bytes=0")
            .threads(4)
            .build()
            .unwrap()
    };
    let stays_flat = |what: &str, count: u64, round: &dyn Fn(u64)| {
        (0..count / 5).for_each(round);
        std::thread::sleep(std::time::Duration::from_millis(100));
        let early = footprint();
        (count / 5..count).for_each(round);
        // A thread that has been joined may still be listed for a moment.
        crate::support::wait_until(|| footprint()[1..] <= early[1..]);
        let late = footprint();
        println!("{what}: resident MiB, threads and descriptors went from {early:?} to {late:?}");
        assert!(late[0] <= early[0] + 8 && late[2] <= early[2]);
    };
    let loader = open();
    stays_flat("50 epochs", 50, &|epoch| {
        loader.epoch(epoch).unwrap().for_each(|batch| {
            std::thread::sleep(std::time::Duration::from_micros(2 * batch.unwrap().rows() as u64))
        });
    });
    loader.close();
    stays_flat("200 loaders", 200, &|round| {
        let loader = open();
        assert_eq!(
            loader.epoch(0).unwrap().take(round as usize % 3).flatten().count(),
            round as usize % 3
        );
        assert_eq!(loader.close().other_bytes, 0);
    });
}
