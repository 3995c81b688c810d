//! Fuzzing the spec, a cached snapshot and a saved state, through the public API.

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{Dice, mutate, run};
use crate::epoch::State;
use crate::error::{ErrorKind, Result};
use crate::loader::{Builder, Loader};

/// Whether it succeeded. A panic in the library arrives as an internal error.
fn is_accepted<T>(outcome: &Result<T>, input: &[u8]) -> bool {
    if let Err(error) = outcome {
        assert!(error.kind() != ErrorKind::Internal, "{error}\nfrom {}", input.escape_ascii());
    }
    outcome.is_ok()
}

/// A hash of the first batches of the next epoch.
fn digest(loader: &Loader) -> Result<u64> {
    let mut hash = Xxh3::new();
    for batch in loader.epoch(loader.epochs().start)?.take(50) {
        batch?.tensors().for_each(|tensor| hash.update(tensor.as_bytes()));
    }
    Ok(hash.digest())
}

const SPECS: &[&str] = &[
    "SET loader.batch = 4; SET param.share = 0.5;\nCREATE VIEW h AS SELECT id, array_agg(x ORDER BY x) AS xs FROM 't.csv' WHERE x < $share GROUP BY id;\nSELECT h.id, pad(xs, 5, side => 'left', keep => 'last') AS xs FROM h JOIN 't.csv' u ON u.id = h.id ORDER BY random() LIMIT 3;",
    "SELECT * EXCLUDE (name), ragged(l[2:]) AS r FROM (SELECT *, [id, 2, 3] AS l FROM read_csv('t.csv', header => true, types => {x: 'FLOAT'})) t ORDER BY id DESC, random()",
    "CREATE TABLE a AS SELECT id, row_number() OVER (PARTITION BY name ORDER BY x) AS n FROM 't.csv' QUALIFY n < 2; SELECT * FROM a WHERE random() < 0.5 UNION ALL SELECT 1, 2 -- end",
    "WITH c AS (SELECT array_transform([1, 2], v -> v + 1) AS m, named_struct('a', \"ID\") AS s FROM 't.csv') SELECT s.a, unnest(m) AS m, CASE WHEN s.a IN (SELECT value FROM range(1, 9, 2)) THEN 1.5e0 ELSE CAST('2' AS DOUBLE) END AS k FROM c",
    "SELECT name, count(DISTINCT id) AS n, median(x) FROM 't.csv' /* all */ WHERE name LIKE 'a%' AND NOT EXISTS (SELECT 1 FROM generate_series(3)) GROUP BY 1 HAVING sum(x) > 0 ORDER BY 2 OFFSET 1",
    "SET param.t = 't.csv'; SELECT categorify(name, min_count => 1) AS name, label_encode(id) AS y, stack(standardize(COLUMNS('id|x'))) AS dense, windows([id, 2], 2, step => 1) AS w, enumerate([x]) AS e FROM $t WHERE hash_fraction(id, salt => 1) < 0.9",
    "CREATE VIEW a AS SELECT id, x FROM 't.csv'; CREATE VIEW b AS SELECT id, x FROM 't.csv' TABLESAMPLE BERNOULLI (50); SELECT lookup(id, 'a') AS v, negatives('a', 2, exclude => id) AS n, hash_bucket(id, 7) AS h, quantile_bucket(x, 3) AS q FROM mix(a => 0.7, b => 0.3, rows => 9) ORDER BY random()",
    "SET loader.pack = 8; SET loader.tensors = 'ids AS input, __positions'; SELECT range(id) AS ids FROM 't.csv' ORDER BY random()",
];
const SQL_WORDS: &[&str] = &[
    "(",
    ")",
    "[",
    "]",
    "{",
    "}",
    ",",
    ";",
    "'",
    "\"",
    "$",
    "$share",
    "$1",
    "=>",
    "->",
    "::",
    ":",
    ".",
    "*",
    "-",
    "--",
    "/*",
    "é",
    "\n",
    "NULL",
    "0",
    "-1",
    "1e999",
    "99999999999999999999",
    "SELECT",
    "FROM",
    "WHERE",
    "AS",
    "ORDER BY",
    "GROUP BY",
    "LIMIT",
    "JOIN",
    "LATERAL",
    "UNION",
    "DISTINCT",
    "OVER ()",
    "random()",
    "pad(",
    "ragged(",
    "COLUMNS('.*')",
    "stack(",
    "VALUES (1)",
    "SET loader.",
    "INTERVAL '1' DAY",
    "RECURSIVE",
    "ALL",
    "[]",
    "unnest(",
    "x",
    "id",
];

/// Swaps whole words, which more often than bytes gives SQL that gets past the parser.
fn mutate_words(spec: &str, dice: &mut Dice) -> Vec<u8> {
    let split = |spec: &&'static str| spec.split_inclusive([' ', '(']).collect::<Vec<_>>();
    let mut words: Vec<String> = spec.split_inclusive([' ', '(']).map(Into::into).collect();
    let (at, other) = (dice.below(words.len()), split(dice.pick(SPECS)));
    let start = dice.below(other.len());
    let new = match dice.below(3) {
        0 => vec![format!("{} ", dice.pick(SQL_WORDS))],
        _ => other[start..].iter().take(dice.below(5)).map(|word| word.to_string()).collect(),
    };
    words.splice(at..words.len().min(at + dice.below(3)), new);
    words.concat().into_bytes()
}

#[test]
fn fuzz_specs() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("t.csv"), "id,x,name\n1,0.25,a\n2,0.75,b\n").unwrap();
    let path = dir.path().join("spec.sql");
    for spec in SPECS {
        std::fs::write(&path, spec).unwrap();
        Loader::builder().spec_file(&path).build().unwrap();
    }
    run("specs", 600, |dice| {
        let seed = dice.pick(SPECS);
        let spec = if dice.below(3) == 0 {
            mutate(seed.as_bytes(), SQL_WORDS, dice)
        } else {
            mutate_words(seed, dice)
        };
        // A change must not turn a path into one outside the scratch folder.
        let leaves_folder = spec.iter().enumerate().any(|(at, &byte)| {
            byte == b'/' && spec.get(at + 1) != Some(&b'*') && !spec[..at].ends_with(b"*")
        });
        if leaves_folder
            || [&b".."[..], b"'/", b"'~"].iter().any(|it| memchr::memmem::find(&spec, it).is_some())
        {
            return false;
        }
        std::fs::write(&path, &spec).unwrap();
        let loader = Loader::builder().spec_file(&path).threads(1).build();
        is_accepted(&loader.and_then(|loader| loader.describe()), &spec)
    });
}

/// Loaders over a few small runs, one for each way that rows are arranged.
fn loaders() -> [Builder; 3] {
    let spec = |ending: &str| {
        let columns = "value AS id, range(value % 5) AS xs, repeat('é', value % 3) AS text";
        let builder = Loader::builder().spec(format!("SELECT {columns} FROM range(60) {ending}"));
        builder.batch(8).threads(1).set("tuning", "run_bytes=1024,block_bytes=256")
    };
    [
        spec("ORDER BY random()"),
        spec("ORDER BY id % 2, random()"),
        spec("ORDER BY random()").bucket_by("xs"),
    ]
}

const JSON_WORDS: &[&str] = &[
    "0",
    "1",
    "9",
    "00",
    "-1",
    "65536",
    "4294967295",
    "72057594037927936",
    "18446744073709551615",
    "null",
    "[]",
    "[",
    "]",
    "{",
    "}",
    ",",
    "\"",
];

/// Puts another number in place of one, which leaves the JSON valid.
fn mutate_json(json: &[u8], dice: &mut Dice) -> Vec<u8> {
    if dice.below(4) == 0 {
        return mutate(json, JSON_WORDS, dice);
    }
    let starts: Vec<_> = (1..json.len())
        .filter(|&at| json[at].is_ascii_digit() && b":[,".contains(&json[at - 1]))
        .collect();
    let start = *dice.pick(&starts);
    let len = json[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let number = if dice.below(2) == 0 {
        dice.pick(&JSON_WORDS[..10]).to_string()
    } else {
        dice.below(1 << (dice.seed % 12)).to_string()
    };
    [&json[..start], number.as_bytes(), &json[start + len..]].concat()
}

/// Changes a snapshot's index or manifest, and mends their checksums so that they are believed.
fn forge(file: &[u8], dice: &mut Dice) -> Vec<u8> {
    let (rest, footer) = file.split_at(file.len() - 24);
    let (rest, manifest) =
        rest.split_at(rest.len() - bytemuck::pod_read_unaligned::<usize>(&footer[..8]));
    let mut fields: serde_json::Value = serde_json::from_slice(manifest).unwrap();
    let (runs, index) = rest.split_at(fields["index_start"].as_u64().unwrap() as usize);
    let (index, manifest) = if dice.below(2) == 0 {
        let index = mutate(index, &["\0"], dice);
        fields["index_hash"] = xxh3_64(&index).into();
        (index, serde_json::to_vec(&fields).unwrap())
    } else {
        (index.to_vec(), mutate_json(manifest, dice))
    };
    [
        runs,
        &index,
        &manifest,
        &manifest.len().to_le_bytes(),
        &xxh3_64(&manifest).to_le_bytes(),
        &footer[16..],
    ]
    .concat()
}

#[test]
fn fuzz_snapshots() {
    let dir = tempfile::tempdir().unwrap();
    let sound = loaders().map(|builder| {
        let cache = tempfile::tempdir_in(&dir).unwrap().keep();
        let builder = builder.cache(cache.clone());
        let batches = digest(&builder.clone().build().unwrap()).unwrap();
        let path = crate::list_cache(cache).unwrap().remove(0).path;
        (builder, batches, std::fs::read(&path).unwrap(), path)
    });
    run("snapshots", 150, |dice| {
        let (builder, batches, file, path) = dice.pick(&sound);
        let is_forged = dice.below(2) == 0;
        std::fs::write(
            path,
            if is_forged { forge(file, dice) } else { mutate(file, &["\0"], dice) },
        )
        .unwrap();
        let outcome = digest(&builder.clone().build().unwrap());
        assert!(
            is_forged || outcome.as_ref().map_or(true, |it| it == batches),
            "damage changed the rows"
        );
        is_accepted(&outcome, b"")
    });
}

#[test]
fn fuzz_states() {
    let streaming = Loader::builder()
        .spec("SELECT value FROM range(60) ORDER BY random()")
        .shuffle("streaming")
        .batch(8)
        .threads(1);
    let saved: Vec<_> = (loaders().into_iter().chain([streaming]))
        .map(|builder| {
            let loader = builder.clone().build().unwrap();
            loader.epoch(0).unwrap().take(2).for_each(drop);
            (builder, loader.state().to_json())
        })
        .collect();
    run("states", 200, |dice| {
        let (builder, json) = dice.pick(&saved);
        let json = mutate_json(json.as_bytes(), dice);
        let outcome = State::from_json(&String::from_utf8_lossy(&json)).and_then(|state| {
            let loader = builder.clone().build()?;
            loader.resume(&state)?;
            digest(&loader)
        });
        is_accepted(&outcome, &json)
    });
}
