//! The cache: what its key is, how little is read, and what survives damage and killing.

use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::support::{Run, Scratch, TINY, id_table, sorted, wait_until};

fn is_hit(scratch: &Scratch, sql: &str, flags: &str) -> bool {
    scratch.query(sql, &format!("--cache cache --stats stats {flags}")).ok();
    scratch.json("stats")["cache_hit"].as_bool().unwrap()
}

#[test]
fn the_key_follows_the_stored_rows_and_nothing_else() {
    let scratch = Scratch::new();
    scratch.write_parquet("a.parquet", &id_table(0..50), 100);
    let sql = "SELECT id, pad(range(id), 3) AS xs FROM 'a.parquet' WHERE id < $n ORDER BY random()";
    assert!(!is_hit(&scratch, sql, "--param n=40"));
    assert!(is_hit(
        &scratch,
        sql,
        "--param n=40 --batch 7 --seed 3 --epoch 2 --world 2 --nulls mask"
    ));
    let respelt = "/* again */ select random() AS r, ragged(range(ID)) AS ys,\n id from 'a.parquet' where id < $n order by random()";
    assert!(is_hit(&scratch, respelt, "--param n=40"));

    assert!(!is_hit(&scratch, sql, "--param n=41"));
    assert!(!is_hit(&scratch, &sql.replace("range(id)", "range(id + 1)"), "--param n=40"));
    assert!(!is_hit(&scratch, &sql.replace(" ORDER BY random()", ""), "--param n=40"));
    let sampled = sql.replace("$n", "50 * random()");
    assert!(
        !is_hit(&scratch, &sampled, "")
            && is_hit(&scratch, &sampled, "")
            && !is_hit(&scratch, &sampled, "--seed 1")
    );
    let long =
        |last| format!("SELECT * FROM (VALUES (1), (2), (3), (4), (5), (6), ({last})) t(id)");
    assert!(!is_hit(&scratch, &long(7), "") && !is_hit(&scratch, &long(8), ""));
}

#[test]
fn a_changed_file_is_never_served_stale_even_with_its_size_and_time_kept() {
    let scratch = Scratch::new();
    let path = scratch.write("a.csv", "id\n1\n");
    let modified = path.metadata().unwrap().modified().unwrap();
    assert_eq!(scratch.query("SELECT id FROM 'a.csv'", "--cache cache").ints("id"), [[1]]);
    scratch.write("a.csv", "id\n2\n");
    std::fs::File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
    assert_eq!(scratch.query("SELECT id FROM 'a.csv'", "--cache cache").ints("id"), [[2]]);
}

#[test]
fn a_rank_reads_only_its_share_and_resuming_is_a_seek() {
    for ending in ["ORDER BY random()", ""] {
        let (scratch, sql) =
            (Scratch::new(), format!("SELECT value AS id FROM range(100000) {ending}"));
        let read = |flags: &str| {
            scratch.query(&sql, &format!("--cache cache --stats stats --batch 500 --tuning run_bytes=16384,block_bytes=1024 {flags}")).ok();
            let stats = scratch.json("stats");
            stats["snapshot_bytes_read"].as_f64().unwrap()
                / stats["snapshot_bytes"].as_f64().unwrap()
        };
        for rank in [0, 3, 7] {
            assert!((1.0 / 8.0..=1.25 / 8.0).contains(&read(&format!("--world 8 --rank {rank}"))));
        }
        // The last 1% is all that is left to read, give or take the window that it starts in.
        read("--steps 198 --save-state state");
        assert!(read("--resume state") < 0.02);
    }
}

#[test]
fn damage_anywhere_is_detected_and_never_delivered() {
    let scratch = Scratch::new();
    let run = || {
        scratch.query(
            "SELECT value AS id, range(value % 3) AS xs FROM range(600) ORDER BY random()",
            &format!("--cache cache --batch 50 --tuning {TINY}"),
        )
    };
    let expected = run().ok().stdout;
    let path = scratch.path("cache").join(&scratch.list("cache")[0]);
    let sound = std::fs::read(&path).unwrap();
    let flipped = (0..40).map(|part| part * (sound.len() - 1) / 39).map(|at| {
        let mut bytes = sound.clone();
        bytes[at] ^= 0x10;
        bytes
    });
    for damaged in
        flipped.chain([0, 5, sound.len() / 2, sound.len() - 1].map(|len| sound[..len].to_vec()))
    {
        std::fs::write(&path, damaged).unwrap();
        let first = run();
        assert!(first.stderr.contains("is damaged"), "{}", first.stderr);
        assert!(
            first.code == Some(0) && first.stdout == expected
                || first.code == Some(1) && expected.starts_with(&first.stdout)
        );
        assert!(run().ok().stdout == expected);
    }
}

#[test]
fn list_shows_and_clear_removes_only_our_unused_files() {
    let scratch = Scratch::new();
    scratch.write("mine.sql", "SELECT value FROM range(1234)");
    scratch.run(&["prepare", "mine.sql", "--cache", "cache"]).ok();
    let foreign = ["notes.snapshot", "v1-00000000000000000000000000000000.snapshot"];
    foreign.iter().for_each(|name| _ = scratch.write(&format!("cache/{name}"), "someone else's"));
    let listing = scratch.run(&["cache", "list", "cache"]).ok().text();
    assert!(
        listing.lines().count() == 2
            && ["mine.sql", "1,234", "KiB", "second"].iter().all(|word| listing.contains(word)),
        "{listing}"
    );

    let user = sql_loader::Loader::builder()
        .spec("SELECT 1 AS x")
        .cache(scratch.path("cache"))
        .build()
        .unwrap();
    user.prepare().unwrap();
    assert!(scratch.run(&["cache", "clear", "cache"]).ok().text().contains("kept 1 in use"));
    assert_eq!(scratch.list("cache").len(), 3);
    user.close();
    // A child that another test is starting may hold the descriptor for a moment.
    wait_until(|| {
        scratch.run(&["cache", "clear", "cache"]).code == Some(0)
            && scratch.list("cache") == foreign
    });
}

const LARGE: &str = "SELECT value AS id FROM range(60000) ORDER BY random()";

fn start_prepare(scratch: &Scratch) -> std::process::Child {
    scratch
        .command(&["prepare", "-c", LARGE, "--cache", "cache", "--tuning", TINY])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

#[test]
fn ranks_that_start_together_build_once() {
    let scratch = Scratch::new();
    let ranks = [(); 4].map(|()| start_prepare(&scratch));
    let messages = ranks.map(|rank| Run::from(rank.wait_with_output().unwrap()).ok().stderr);
    assert_eq!(
        messages.iter().filter(|message| message.contains("built a snapshot")).count(),
        1,
        "{messages:?}"
    );
}

#[test]
fn killing_racing_builders_at_any_moment_leaves_a_sound_cache_and_no_litter() {
    let scratch = Scratch::new();
    let flags = format!("--tuning {TINY} --cache cache --batch 60000");
    let started = Instant::now();
    let expected = scratch.query(LARGE, &flags).ints("id");
    let build_time = started.elapsed();
    assert_eq!(sorted(expected.concat()), Vec::from_iter(0..60000));
    let mut interrupted = 0;
    for round in 0..50u64 {
        scratch.run(&["cache", "clear", "cache"]).ok();
        let mut ranks = [(); 4].map(|()| start_prepare(&scratch));
        wait_until(|| !scratch.list("cache").is_empty());
        let draw = xxhash_rust::xxh3::xxh3_64(&round.to_le_bytes());
        // In every other round one rank lives on, and takes over if the builder was killed.
        let (killed, survivors) = ranks.split_at_mut(4 - round as usize % 2);
        for (index, rank) in killed.iter_mut().enumerate() {
            std::thread::sleep(
                Duration::min(build_time / 3, Duration::from_millis(100))
                    * (draw >> (8 * index) & 0xff) as u32
                    / 256,
            );
            rank.kill().unwrap();
            rank.wait().unwrap();
        }
        survivors.iter_mut().for_each(|rank| assert!(rank.wait().unwrap().success()));
        interrupted +=
            scratch.list("cache").iter().filter(|name| name.ends_with(".building")).count();
        assert!(scratch.query(LARGE, &flags).ints("id") == expected);
        assert!(matches!(&scratch.list("cache")[..], [only] if only.ends_with(".snapshot")));
    }
    assert!(interrupted > 0, "no kill came in the middle of a build");
}

/// The files in `tests/formats/v1` were written by the release that introduced version 1.
#[test]
fn a_snapshot_and_a_state_of_version_1_still_open() {
    let (scratch, samples) =
        (Scratch::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/v1"));
    let sample = |name: &str| std::fs::read(format!("{samples}/{name}")).unwrap();
    std::fs::create_dir(scratch.path("parts")).unwrap();
    for folder in [".", "parts"] {
        for entry in std::fs::read_dir(format!("{samples}/{folder}")).unwrap().map(Result::unwrap) {
            let name = format!("{folder}/{}", entry.file_name().to_str().unwrap());
            if entry.path().is_file() {
                scratch.write(&name, sample(&name));
            }
        }
    }
    let run = |flags: &[&str]| {
        scratch.run(
            &[&["spec.sql", "--tuning", TINY, "--out", "-", "--resume", "state.json"], flags]
                .concat(),
        )
    };
    let expected: Vec<Vec<i64>> = serde_json::from_slice(&sample("rest.json")).unwrap();
    for cache in [".", "parts"] {
        assert_eq!(run(&["--cache", cache, "--stats", "stats"]).ints("id"), expected);
        assert_eq!(scratch.json("stats")["cache_hit"], true);
    }
    assert!(run(&["--cache", "."]).ok().stdout == run(&[]).ok().stdout);
}
