//! Ranks, the end of an epoch, and resuming.

use proptest::prelude::*;
use proptest::sample::select;
use sql_loader::{Builder, ErrorKind, Loader, State};

use crate::support::{Scratch, TINY, id_table, seeded, sorted};

/// Each batch's real ids, and its number of rows.
fn take(loader: &Loader, epoch: u64, steps: usize) -> sql_loader::Result<Vec<(Vec<i64>, usize)>> {
    let batches = loader.epoch(epoch)?.take(steps).map(|batch| {
        let batch = batch?;
        let mut ids = batch.tensor("id")?.as_slice::<i64>()?.to_vec();
        if let Ok(real) = batch.tensor("__real") {
            let mut real = real.as_slice::<bool>()?.iter();
            ids.retain(|_| *real.next().unwrap());
        }
        Ok((ids, batch.rows()))
    });
    batches.collect()
}

fn ids_of(batches: impl IntoIterator<Item = (Vec<i64>, usize)>) -> Vec<i64> {
    batches.into_iter().flat_map(|(ids, _)| ids).collect()
}

/// The first `rows` even ids, from a file of 100 rows, a file of 1 row, and so on.
fn uneven_files(scratch: &Scratch, rows: i64, ending: &str) -> Builder {
    for (file, ids) in [0..100, 100..101, 101..201, 201..202, 202..302].into_iter().enumerate() {
        scratch.write_parquet(&format!("{file}.parquet"), &id_table(ids), 100);
    }
    Loader::builder()
        .spec(format!("SELECT id, range(id % 9) AS xs FROM read_parquet($files) WHERE id % 2 = 0 AND id < {} {ending}", 2 * rows))
        .param("files", scratch.path("*.parquet"))
        .set("tuning", "run_bytes=1500,block_bytes=150,partition_bytes=1")
}

fn endings() -> impl Strategy<Value = &'static str> {
    select(vec!["ORDER BY random()", "", "ORDER BY id DESC", "ORDER BY id % 3, random()"])
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn ranks_get_disjoint_rows_and_equal_steps(
        rows in prop_oneof![0..8i64, 0..151i64],
        batch in 1..12usize,
        world in 1..6usize,
        last in select(vec!["keep", "drop", "pad"]),
        ending in endings(),
    ) {
        let scratch = Scratch::new();
        let builder = uneven_files(&scratch, rows, ending).batch(batch).world(world).last(last);
        let (total, per_step) = (rows as usize, batch * world);
        let steps = if last == "drop" { total / per_step } else { total.div_ceil(per_step) };
        let mut seen = Vec::new();
        for rank in 0..world {
            let loader = builder.clone().rank(rank).build()?;
            if last == "keep" && total < steps * world {
                prop_assert_eq!(loader.steps(0).unwrap_err().kind(), ErrorKind::Setting);
                return Ok(());
            }
            prop_assert_eq!(loader.steps(0)?, Some(steps as u64));
            let batches = take(&loader, 0, usize::MAX)?;
            prop_assert_eq!(batches.len(), steps);
            for (step, (_, size)) in batches.iter().enumerate() {
                let may_be_short = last == "keep" && step + 2 >= steps;
                prop_assert!(*size == batch || may_be_short && (1..batch).contains(size));
            }
            let (ids, stats) = (ids_of(batches), loader.stats());
            prop_assert_eq!(stats.dropped_rows as usize, total.saturating_sub(steps * per_step));
            prop_assert_eq!(
                stats.added_rows as usize,
                if last == "pad" { steps * batch - ids.len() } else { 0 }
            );
            seen.extend(ids);
        }
        seen.sort();
        prop_assert_eq!(seen.len(), total.min(steps * per_step));
        prop_assert!(
            seen.is_sorted_by(|a, b| a < b) && seen.iter().all(|id| id % 2 == 0 && *id < 2 * rows)
        );
    }
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn resuming_at_every_step_equals_the_uninterrupted_run(
        rows in 30..151i64,
        batch in 6..12usize,
        world in 1..4usize,
        last in select(vec!["keep", "drop", "pad"]),
        ending in endings(),
    ) {
        let scratch = Scratch::new();
        let builder = uneven_files(&scratch, rows, ending)
            .batch(batch)
            .world(world)
            .rank(world - 1)
            .last(last)
            .epochs(2);
        let whole = builder.clone().build()?;
        let expected = [take(&whole, 0, usize::MAX)?, take(&whole, 1, usize::MAX)?].concat();
        let mut state = builder.clone().build()?.state();
        for step in 0..expected.len() {
            let loader = builder.clone().build()?;
            loader.resume(&State::from_json(&state.to_json())?)?;
            let saved = state;
            prop_assert_eq!(&take(&loader, loader.epochs().start, 1)?[..], &expected[step..=step]);
            state = loader.state();
            loader.resume(&saved)?;
            let rest = loader
                .epochs()
                .map(|epoch| take(&loader, epoch, usize::MAX))
                .collect::<Result<Vec<_>, _>>()?;
            prop_assert_eq!(&rest.concat()[..], &expected[step..]);
        }
    }

    #[test]
    fn four_ranks_resumed_as_three_and_then_five_give_every_row_once(
        rows in 120..151i64,
        batch in 2..5usize,
        stops in [1..4usize, 1..4usize],
        last in select(vec!["keep", "pad"]),
        ending in endings(),
        buckets in 0..3,
    ) {
        let scratch = Scratch::new();
        let builder = match buckets {
            0 => uneven_files(&scratch, rows, ending),
            1 => uneven_files(&scratch, rows, "ORDER BY random()").bucket_by("xs"),
            _ => uneven_files(&scratch, rows, "ORDER BY random()").bucket_by("xs").max_tokens(12),
        };
        let (mut seen, mut state) = (Vec::new(), None);
        for (world, steps) in [(4, stops[0]), (3, stops[1]), (5, usize::MAX)] {
            let (saved, mut counts) = (state.clone(), Vec::new());
            for rank in 0..world {
                let loader =
                    builder.clone().batch(batch).last(last).world(world).rank(rank).build()?;
                saved.iter().try_for_each(|state| loader.resume(state))?;
                let batches = take(&loader, 0, steps)?;
                counts.push(batches.len());
                seen.extend(ids_of(batches));
                state = Some(loader.state());
            }
            prop_assert!(counts.iter().all(|&count| count == counts[0]));
        }
        prop_assert_eq!(sorted(seen), Vec::from_iter((0..rows).map(|row| 2 * row)));
    }
}

#[test]
fn an_ordered_result_is_dealt_in_turn_and_a_shuffled_one_moves_between_ranks() {
    let second =
        |sql, flags| Scratch::new().query(sql, &format!("--world 2 --rank 1 {flags}")).ints("id");
    assert_eq!(
        second("SELECT value AS id FROM range(11)", "--batch 2"),
        [vec![2, 3], vec![6, 7], vec![10]]
    );
    let epochs = second(
        "SELECT value AS id FROM range(4000) ORDER BY random()",
        &format!("--batch 2000 --epochs 2 --tuning {TINY}"),
    );
    let again = epochs[0].iter().filter(|id| epochs[1].contains(id)).count();
    assert!((800..1200).contains(&again), "{again}");
}

#[test]
fn state_from_another_run_is_refused_naming_what_changed() {
    let scratch = Scratch::new();
    scratch.write_parquet("data/a.parquet", &id_table(0..100), 100);
    let sql = "SELECT id FROM 'data' WHERE id < $n ORDER BY random()";
    let resume = |sql: &str, flags: &str| {
        scratch.query(sql, &format!("--batch 10 --param n=90 --resume state {flags}"))
    };
    scratch.query(sql, "--batch 10 --param n=90 --steps 2 --save-state state").ok();
    let rest = resume(
        &format!("-- a comment\nSET loader.threads = 1;\n{}", sql.replace(" FROM", "\n  from")),
        "",
    )
    .ints("id");
    assert_eq!(rest.len(), 7);

    resume(&sql.replace('<', "<="), "").fails(1, &["the spec has changed"]);
    resume(sql, "--param n=80").fails(1, &["the parameter $n has changed"]);
    resume(sql, "--seed 4").fails(1, &["seed was 0, and is now 4"]);
    // The same rows in a new file, as after a download, are no change.
    scratch.write_parquet("data/a.parquet", &id_table(0..100), 100);
    assert_eq!(resume(sql, "").ints("id"), rest);
    scratch.write_parquet("data/a.parquet", &id_table(1..101), 100);
    resume(sql, "").fails(1, &["the files of 'data' have changed"]);
    scratch.write_parquet("data/b.parquet", &id_table(0..1), 100);
    resume(sql, "").fails(1, &["the files of 'data' have changed", "1 files"]);

    scratch.write("state", r#"{"version": 99}"#);
    resume(sql, "").fails(1, &["version 99"]);
    scratch.write("state", "{");
    resume(sql, "").fails(1, &["not a loader's state"]);
}

#[test]
fn ranks_that_could_disagree_must_share_a_cache() {
    let sql = "SELECT value FROM range(9) WHERE to_timestamp(value) < now()";
    let scratch = Scratch::new();
    scratch.query(sql, "--world 2").fails(2, &["now()", "--cache"]);
    assert_eq!(
        scratch.query(sql, "--world 2 --cache cache").ints("value").concat(),
        [0, 1, 2, 3, 4]
    );
    assert!(
        scratch.run(&["describe", "-c", sql]).ok().text().contains("now() differs from run to run")
    );
}
