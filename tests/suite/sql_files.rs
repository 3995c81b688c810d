//! Runs the cases in `tests/sql/*.sql` through the real program. A new case needs no compiling.
//!
//! ```text
//! -- case: what it shows
//! -- flags: --batch 2
//! SELECT value AS x FROM range(3);
//! -- x I64 [0, 1] [2]          a line for every tensor: its dtype, then its value in each batch
//! -- error 2: some | words     or the exit status, and words of the message
//! ```

use std::collections::BTreeMap;

use serde_json::Value;

use crate::support::{Scratch, TINY};

#[derive(Default)]
struct Case {
    title: String,
    flags: String,
    sql: String,
    tensors: BTreeMap<String, (String, Vec<Value>)>,
    error: Option<(i32, String)>,
}

fn parse(file: &str, text: &str) -> Vec<Case> {
    let mut cases: Vec<Case> = Vec::new();
    for line in text.lines() {
        if let Some(title) = line.strip_prefix("-- case: ") {
            cases.push(Case { title: format!("{file}: {title}"), ..Case::default() });
            continue;
        }
        let Some(case) = cases.last_mut() else { continue };
        if let Some(flags) = line.strip_prefix("-- flags: ") {
            case.flags = flags.into();
        } else if let Some((code, words)) =
            line.strip_prefix("-- error ").and_then(|rest| rest.split_once(": "))
        {
            case.error = Some((code.parse().unwrap(), words.into()));
        } else if let Some(expected) = line.strip_prefix("-- ") {
            let [name, dtype, values] = expected.splitn(3, ' ').collect::<Vec<_>>()[..] else {
                panic!("{file}: {line}")
            };
            let values = serde_json::Deserializer::from_str(values)
                .into_iter()
                .map(Result::unwrap)
                .collect();
            case.tensors.insert(name.into(), (dtype.into(), values));
        } else {
            case.sql += &format!("{line}\n");
        }
    }
    cases
}

fn check(case: &Case, strategy: &str) {
    let run = Scratch::new().query(&case.sql, &format!("{strategy} {}", case.flags));
    if let Some((code, words)) = &case.error {
        run.fails(*code, &words.split(" | ").collect::<Vec<_>>());
        return;
    }
    assert!(!case.tensors.is_empty(), "the case expects nothing");
    let mut found: BTreeMap<String, (String, Vec<Value>)> = BTreeMap::new();
    for (name, tensor) in run.batches().into_iter().flatten() {
        found.entry(name).or_insert((tensor.dtype.to_string(), Vec::new())).1.push(tensor.nested());
    }
    assert_eq!(
        serde_json::to_string(&found).unwrap(),
        serde_json::to_string(&case.tensors).unwrap()
    );
}

#[test]
fn every_case_holds_under_every_strategy() {
    let strategies =
        [String::new(), format!("--threads 1 --memory 128MiB --cache cache --tuning {TINY}")];
    let (mut count, mut failed) = (0, Vec::new());
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sql")).unwrap() {
        let path = entry.unwrap().path();
        for case in parse(
            path.file_name().unwrap().to_str().unwrap(),
            &std::fs::read_to_string(&path).unwrap(),
        ) {
            count += 1;
            if strategies
                .iter()
                .any(|strategy| std::panic::catch_unwind(|| check(&case, strategy)).is_err())
            {
                eprintln!("FAILED: {}\n", case.title);
                failed.push(case.title);
            }
        }
    }
    assert!(count > 0 && failed.is_empty(), "{failed:#?}");
}
