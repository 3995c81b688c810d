//! The program as a user meets it: its output, its messages and its signals.

use std::io::Read;
use std::process::Stdio;

use crate::support::{Run, Scratch, TINY, id_table, wait_until};

const ENDLESS: &str = "SELECT value AS id FROM range(1000000000000)";

fn signal(child: &std::process::Child, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_child(child), signal).unwrap();
}

#[test]
fn every_shipped_spec_runs_from_another_folder() {
    let specs = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/queries"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let specs: Vec<_> =
        specs.filter(|path| path.extension().is_some_and(|extension| extension == "sql")).collect();
    assert!(specs.len() >= 3);
    for spec in specs {
        assert!(
            !Scratch::new().run(&[spec.to_str().unwrap(), "--out", "-"]).batches().is_empty(),
            "{spec:?}"
        );
    }
}

#[test]
fn a_spec_saved_on_windows_reads_paths_from_its_own_folder() {
    let scratch = Scratch::new();
    scratch.write_parquet("specs/it's.parquet", &id_table(0..3), 10);
    scratch
        .write("specs/a.sql", "\u{feff}-- ids\r\nSELECT \"it's\".id\r\nFROM 'it''s.parquet';\r\n");
    assert_eq!(scratch.run(&["specs/a.sql", "--out", "-"]).ints("id"), [[0, 1, 2]]);
    scratch.run(&["absent.sql"]).fails(2, &["cannot read the spec absent.sql"]);
}

#[test]
fn the_summary_and_the_stats_tell_what_was_made() {
    let scratch = Scratch::new();
    let sql = "SELECT pad(range(value), 4) AS xs FROM range(7) ORDER BY random()";
    let run = scratch.run(&["-c", sql, "--batch", "4", "--stats", "stats"]).ok();
    for words in [
        "xs           int64  [3..4, 4]",
        "7 rows in 2 batches",
        "2 rows truncated",
        "padding fills 35.7%",
        "nothing spilled",
        "shuffle ",
    ] {
        assert!(run.stderr.contains(words), "no {words:?} in {}", run.stderr);
    }
    let stats = scratch.json("stats");
    assert!(
        run.stdout.is_empty()
            && stats["rows"] == 7
            && stats["batches"] == 2
            && stats["memory"]["spilled_bytes"] == 0
    );
    assert!(
        stats["memory"]["shuffle"]["peak_bytes"].as_u64() > Some(0)
            && stats["stage_seconds"]["shuffling"].is_number()
    );
    assert!(
        scratch.run(&["-c", "SELECT * FROM range(0)"]).ok().stderr.contains("the result is empty")
    );
}

#[test]
fn describe_does_not_run_the_query_and_show_prints_values() {
    let scratch = Scratch::new();
    let sql = "SELECT value / 0 AS x, pad([value], 5) AS xs, random() AS r FROM range(1000000000000) ORDER BY random()";
    let page = scratch.run(&["describe", "-c", sql, "--memory", "256m"]).ok().text();
    for words in [
        "xs           int64     [B, 5]",
        "Runs once",
        "Shuffle all rows",
        "r = random",
        "256.0 MiB  the limit",
    ] {
        assert!(page.contains(words), "no {words:?} in {page}");
    }
    let page = scratch
        .run(&["show", "-c", "SELECT [value, 7] AS xs, chr(27) || '[2J' AS s FROM range(2)"])
        .ok()
        .text();
    assert!(
        page.contains("[1, 7]") && page.contains(r#""\u{1b}[2J""#) && !page.contains('\u{1b}'),
        "{page}"
    );
}

#[test]
fn out_writes_numbered_files_and_overwrites_none() {
    let scratch = Scratch::new();
    scratch.run(&["-c", ENDLESS, "--steps", "2", "--out", "out"]).ok();
    assert_eq!(scratch.list("out"), ["batch-000000.safetensors", "batch-000001.safetensors"]);
    let files = scratch
        .list("out")
        .into_iter()
        .flat_map(|name| std::fs::read(scratch.path("out").join(name)).unwrap());
    assert!(files.eq(scratch.query(ENDLESS, "--steps 2").stdout));
    scratch.run(&["-c", ENDLESS, "--out", "out"]).fails(2, &["already holds batches"]);

    scratch.write("file", "");
    scratch.run(&["-c", ENDLESS, "--out", "file/out"]).fails(1, &["cannot write", "file/out"]);
    scratch
        .run(&["-c", ENDLESS, "--stats", "absent/stats"])
        .fails(1, &["cannot write absent/stats"]);
    scratch.run(&["-c", ENDLESS, "--bacth", "2"]).fails(2, &["--batch"]);
}

#[test]
fn a_closed_pipe_is_success() {
    let scratch = Scratch::new();
    let mut child = scratch
        .command(&["-c", ENDLESS, "--out", "-"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    assert_eq!(Run::from(child.wait_with_output().unwrap()).ok().stderr, "");
}

#[test]
fn ctrl_c_leaves_whole_files_and_a_state_that_follows_them() {
    let scratch = Scratch::new();
    let child = scratch
        .command(&["-c", ENDLESS, "--batch", "100000", "--out", "out", "--save-state", "state"])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until(|| scratch.list("out").len() > 3);
    signal(&child, rustix::process::Signal::INT);
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(130));
    for name in scratch.list("out") {
        let bytes = std::fs::read(scratch.path("out").join(&name)).unwrap();
        assert!(
            name.starts_with("batch-") && safetensors::SafeTensors::deserialize(&bytes).is_ok(),
            "{name}"
        );
    }
    assert_eq!(scratch.json("state")["taken"][0]["steps"], scratch.list("out").len());
}

#[cfg(target_os = "linux")]
#[test]
fn a_signal_that_finds_the_pipe_full_saves_the_state_of_the_whole_batches() {
    let scratch = Scratch::new();
    let mut child = scratch
        .command(&["-c", ENDLESS, "--batch", "10000", "--out", "-", "--save-state", "state"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut pipe = child.stdout.take().unwrap();
    let is_asleep = || {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap();
        stat.contains(") S ")
    };
    wait_until(|| rustix::io::ioctl_fionread(&pipe).unwrap() > 900_000 && is_asleep());
    signal(&child, rustix::process::Signal::TERM);
    assert_eq!(child.wait().unwrap().code(), Some(143));
    let mut bytes = Vec::new();
    pipe.read_to_end(&mut bytes).unwrap();
    let batch_bytes = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize + 80_000;
    assert_eq!(scratch.json("state")["taken"][0]["steps"], bytes.len() / batch_bytes);
}

#[cfg(target_os = "linux")]
#[test]
fn spill_files_have_no_name_so_they_vanish_after_sigkill() {
    let scratch = Scratch::new();
    let sql = format!("{ENDLESS} ORDER BY random()");
    for (flags, temporary) in [(&["--spill-dir", "spill"][..], "/tmp"), (&[], "/dev/shm")] {
        let mut command = scratch.command(&[&["-c", &sql, "--tuning", TINY], flags].concat());
        let mut child = command.env("TMPDIR", temporary).spawn().unwrap();
        let open_files = || {
            std::fs::read_dir(format!("/proc/{}/fd", child.id()))
                .unwrap()
                .filter_map(|fd| fd.ok()?.path().read_link().ok())
        };
        let spilled = || {
            open_files()
                .map(|path| path.display().to_string())
                .filter(|path| path.ends_with("(deleted)"))
                .collect::<Vec<_>>()
        };
        wait_until(|| spilled().len() > 3);
        assert!(spilled().iter().all(|path| !path.starts_with("/dev/shm")));
        child.kill().unwrap();
        child.wait().unwrap();
    }
    assert!(scratch.path("spill").is_dir() && scratch.list("spill").is_empty());
}

#[test]
fn spilling_with_no_room_is_one_clear_error() {
    let (scratch, sql) = (Scratch::new(), format!("{ENDLESS} ORDER BY random()"));
    scratch
        .query(&sql, &format!("--tuning {TINY} --max-spill 1MiB"))
        .fails(1, &["max_spill, 1.0 MiB", "--max-spill"]);
    scratch
        .query(&sql, &format!("--tuning {TINY},fail_spill_write=3 --spill-dir here"))
        .fails(1, &["spill file in", "here", "--spill-dir"]);
    scratch.write("file", "");
    scratch
        .query(&sql, &format!("--tuning {TINY} --spill-dir file/spill"))
        .fails(1, &["cannot create a spill file", "--spill-dir"]);
}

#[test]
fn specs_past_the_limits_are_refused_and_large_ones_work() {
    let scratch = Scratch::new();
    let run = |sql: String| {
        scratch.run(&[scratch.write("spec.sql", sql).to_str().unwrap(), "--out", "-"])
    };
    let sum =
        |terms: usize| format!("SELECT {} AS x FROM range(1, 2)", vec!["value"; terms].join(" + "));
    assert_eq!(run(sum(300)).ints("x"), [[300]]);
    run(sum(90_000)).fails(2, &["chains more than"]);
    run(sum(500_000)).fails(2, &["over the limit"]);
    run(format!("SELECT {}1{} AS x", "(".repeat(5000), ")".repeat(5000)))
        .fails(2, &["levels deep"]);
    let views: String = (1..40)
        .map(|n| {
            format!("CREATE VIEW v{n} AS SELECT x FROM v{0} UNION ALL SELECT x FROM v{0};", n - 1)
        })
        .collect();
    run(format!("CREATE VIEW v0 AS SELECT 1 AS x; {views} SELECT x FROM v39"))
        .fails(2, &["CREATE TABLE"]);
}

#[test]
fn the_reference_of_settings_is_the_table_in_the_code() {
    let page =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md")).unwrap();
    let row = |setting: &sql_loader::Setting| {
        format!(
            "| `{}`{} | {} | {} |\n",
            setting.name,
            if setting.caller_only { " *" } else { "" },
            setting.default,
            setting.help
        )
    };
    let table: String = sql_loader::Setting::ALL.iter().map(row).collect();
    assert!(
        page.contains(&format!("|---|---|---|\n{table}\n")),
        "docs/settings.md should list:\n{table}"
    );
}
