//! The order of rows: real, repeatable, and the same at any thread count and memory limit.

use std::collections::BTreeSet;

use crate::support::{Scratch, TINY, id_table, sorted};

const SHUFFLED: &str = "SELECT value AS id FROM range(5000) ORDER BY random()";

fn order(sql: &str, flags: &str) -> Vec<i64> {
    Scratch::new().query(sql, flags).ints("id").concat()
}

#[test]
fn the_same_bytes_come_out_at_any_threads_memory_or_cache() {
    let scratch = Scratch::new();
    (0..7).for_each(|file| {
        _ = scratch.write_parquet(
            &format!("data/{file}.parquet"),
            &id_table(file * 900..(file + 1) * 900),
            400,
        )
    });
    for ending in ["ORDER BY random()", "ORDER BY id % 5, random()", ""] {
        let sql = format!(
            "SELECT id, range(id % 4) AS xs, random() AS r FROM 'data' WHERE random() < 0.9 {ending}"
        );
        let run = |flags: &str| {
            scratch
                .query(&sql, &format!("--epochs 2 --batch 100 --tuning {TINY} {flags}"))
                .ok()
                .stdout
        };
        let expected = run("--threads 1 --memory 128MiB");
        for flags in [
            "--threads 2",
            "--threads 16 --memory 4GiB",
            "--cache cache",
            "--cache cache --threads 3",
        ] {
            assert!(run(flags) == expected, "{ending} {flags}");
        }
        let first_epoch = run("--epochs 1 --threads 5");
        assert!(!first_epoch.is_empty() && expected.starts_with(&first_epoch), "{ending}");
    }
}

#[test]
fn each_seed_and_epoch_has_its_own_order_of_all_the_rows() {
    for tuning in [String::new(), format!("--tuning {TINY}")] {
        let orders = ["", "--seed 1", "--epoch 1", "--seed 1 --epoch 1"]
            .map(|flags| order(SHUFFLED, &format!("{flags} {tuning}")));
        assert_eq!(orders.iter().collect::<BTreeSet<_>>().len(), 4);
        orders.iter().for_each(|ids| assert_eq!(sorted(ids.clone()), Vec::from_iter(0..5000)));
        assert_eq!(
            order(SHUFFLED, &format!("--epochs 2 {tuning}")),
            [&orders[0][..], &orders[2]].concat()
        );
    }
}

#[test]
fn limit_takes_the_first_rows_of_each_epoch() {
    let whole = order(SHUFFLED, "--epochs 2");
    assert_eq!(
        order(&format!("{SHUFFLED} LIMIT 10 OFFSET 3"), "--epochs 2"),
        [&whole[3..13], &whole[5003..5013]].concat()
    );
}

#[test]
fn identical_rows_are_spread_like_any_others() {
    let ids = order(
        "SELECT value / 2500 AS id FROM range(5000) ORDER BY random()",
        &format!("--tuning {TINY}"),
    );
    for batch in ids.chunks(500) {
        assert!((200..300).contains(&batch.iter().sum::<i64>()));
    }
}

#[test]
fn random_after_keys_shuffles_within_each_key_anew_in_each_epoch() {
    // Many small days, and one that spans many runs.
    let day = |id: i64| if (1000..4000).contains(&id) { 100 } else { id / 10 };
    let sql = "SELECT value AS id FROM range(5000) ORDER BY CASE WHEN value BETWEEN 1000 AND 3999 THEN 100 ELSE value / 10 END DESC, random()";
    let ids = order(sql, &format!("--epochs 2 --tuning {TINY}"));
    for epoch in ids.chunks(5000) {
        assert!(epoch.iter().map(|&id| -day(id)).is_sorted());
        assert_eq!(sorted(epoch.to_vec()), Vec::from_iter(0..5000));
        let mean = epoch[1000..1300].iter().sum::<i64>() / 300;
        assert!((2300..2700).contains(&mean), "{mean}");
    }
    assert!(ids[..1000] != ids[5000..6000] && ids[1000..4000] != ids[6000..9000]);
}

#[test]
fn random_is_drawn_each_epoch_in_the_select_list_and_once_elsewhere() {
    let sql = "SELECT once, random() AS anew FROM (SELECT random() AS once FROM range(2000))";
    let batches = Scratch::new().query(sql, "--epochs 2 --batch 2000").batches();
    assert_eq!(batches[0]["once"], batches[1]["once"]);
    assert!(batches[0]["anew"] != batches[1]["anew"] && batches[0]["anew"] != batches[0]["once"]);
    assert!(
        Scratch::new().query(sql, "--seed 1 --batch 2000").batches()[0]["once"]
            != batches[0]["once"]
    );
    let mean =
        batches[1]["anew"].flat().iter().map(|value| value.as_f64().unwrap()).sum::<f64>() / 2000.0;
    assert!((0.47..0.53).contains(&mean), "{mean}");
}

#[test]
fn many_tiny_runs_are_mixed_too() {
    let ids = order(
        "SELECT value AS id FROM range(400000) WHERE value % 10 = 0 ORDER BY random()",
        "--tuning run_bytes=65536,block_bytes=2048,partition_bytes=4000",
    );
    let mut batch_of = vec![0; 40_000];
    ids.iter().enumerate().for_each(|(position, id)| batch_of[*id as usize / 10] = position / 256);
    let together = batch_of.windows(2).filter(|pair| pair[0] == pair[1]).count();
    // A uniform shuffle keeps 255 of the pairs together.
    assert!(together < 2 * 255, "{together}");
}

const STREAMED: &str = "SELECT value AS id FROM range(20000) WHERE value % 7 > 0 ORDER BY random()";
const STREAMING: &str = "--shuffle streaming --batch 100 --tuning run_bytes=8192";

#[test]
fn the_streaming_shuffle_is_seeded_mixes_distant_rows_and_writes_nothing() {
    let ids = order(STREAMED, &format!("{STREAMING} --max-spill 0 --threads 1"));
    assert_eq!(sorted(ids.clone()), Vec::from_iter((0..20000).filter(|id| id % 7 > 0)));
    assert_eq!(order(STREAMED, &format!("{STREAMING} --threads 4")), ids);
    assert!(order(STREAMED, &format!("{STREAMING} --epoch 1")) != ids);
    for batch in ids.chunks_exact(100) {
        assert_eq!(batch.iter().map(|id| id / 5000).collect::<BTreeSet<_>>().len(), 4);
    }
}

#[test]
fn streaming_ranks_take_equal_steps_of_disjoint_rows() {
    let share = |rank, steps| {
        Scratch::new().query(
            STREAMED,
            &format!("{STREAMING} --world 3 --rank {rank} --steps-per-epoch {steps}"),
        )
    };
    let ids: Vec<_> = (0..3).flat_map(|rank| share(rank, 50).ints("id").concat()).collect();
    assert_eq!((ids.len(), ids.iter().collect::<BTreeSet<_>>().len()), (15000, 15000));
    let long = share(0, 90);
    assert!(long.stderr.contains("come twice"), "{}", long.stderr);
    assert_eq!(long.ints("id").concat().len(), 9000);

    Scratch::new()
        .query(STREAMED, &format!("{STREAMING} --world 3"))
        .fails(2, &["steps_per_epoch"]);
    Scratch::new()
        .query("SELECT DISTINCT value FROM range(9) ORDER BY random()", STREAMING)
        .fails(2, &["row-wise", "DISTINCT"]);
    let nothing = "SELECT value FROM range(9) WHERE value > 9 ORDER BY random()";
    Scratch::new()
        .query(nothing, &format!("{STREAMING} --steps-per-epoch 2"))
        .fails(1, &["no rows"]);
}

#[test]
fn a_streaming_run_resumes_without_reading_what_it_has_had() {
    let scratch = Scratch::new();
    let whole = scratch.query(STREAMED, &format!("{STREAMING} --epochs 2")).ints("id");
    let mut parts = scratch
        .query(STREAMED, &format!("{STREAMING} --epochs 2 --steps 150 --save-state state"))
        .ints("id");
    assert!(scratch.json("state")["stream"][1]["piece"].as_u64().unwrap() > 5);
    for steps in [22, 1, 500] {
        parts.extend(
            scratch
                .query(
                    STREAMED,
                    &format!(
                        "{STREAMING} --epochs 2 --steps {steps} --resume state --save-state state"
                    ),
                )
                .ints("id"),
        );
    }
    assert!(parts == whole);
}
