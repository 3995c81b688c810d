//! Runs the real program in a scratch folder, and reads what it writes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Output};

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use sql_loader::arrow::array::RecordBatch;
use sql_loader::half::{bf16, f16};

pub const LOADER: &str = env!("CARGO_BIN_EXE_loader");
/// Sizes at which a few thousand rows make many runs, windows and parts, all of them on disk.
pub const TINY: &str =
    "run_bytes=8192,block_bytes=256,part_bytes=4096,partition_bytes=4096,resident_bytes=0";

/// A folder that is the program's working folder, and is removed on drop.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path
    }

    pub fn write_parquet(&self, name: &str, rows: &RecordBatch, rows_in_group: usize) -> PathBuf {
        let path = self.write(name, "");
        let options = parquet::file::properties::WriterProperties::builder()
            .set_max_row_group_row_count(Some(rows_in_group));
        let file = std::fs::File::create(&path).unwrap();
        let mut writer =
            parquet::arrow::ArrowWriter::try_new(file, rows.schema(), Some(options.build()))
                .unwrap();
        writer.write(rows).unwrap();
        writer.close().unwrap();
        path
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// The names in a subfolder, sorted. Empty if it does not exist.
    pub fn list(&self, name: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(name)).into_iter().flatten();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(LOADER);
        command.args(args).current_dir(self.0.path());
        command
    }

    pub fn run(&self, args: &[&str]) -> Run {
        Run::from(self.command(args).output().unwrap())
    }

    /// Runs `sql` with `flags`, which are split at spaces, and captures its batches.
    pub fn query(&self, sql: &str, flags: &str) -> Run {
        self.run(
            &[&["-c", sql, "--out", "-"][..], &flags.split_whitespace().collect::<Vec<_>>()]
                .concat(),
        )
    }

    /// Runs the program with at most 64 descriptors, and also gives its peak resident bytes as the
    /// kernel counts them.
    pub fn run_measured(&self, args: &[&str]) -> (Run, u64) {
        // A child's peak starts at its parent's size, so a small process stands in between.
        const MEASURE: &str = "import resource as r, subprocess, sys
r.setrlimit(r.RLIMIT_NOFILE, (64, 64))
code = subprocess.call(sys.argv[1:])
print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == 'darwin' else 1024), file=sys.stderr)
sys.exit(code)";
        let output = Command::new("python3")
            .args(["-c", MEASURE, LOADER])
            .args(args)
            .current_dir(self.0.path())
            .output();
        let run = Run::from(output.unwrap());
        let peak = run.stderr.lines().last().unwrap().parse().unwrap();
        (run, peak)
    }
}

pub struct Run {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        Self {
            code: output.status.code(),
            stdout: output.stdout,
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

impl Run {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    /// Asserts the exit status, and that there is one error, which holds all of `words`.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        assert_eq!(
            self.stderr.lines().filter(|line| line.starts_with("error:")).count(),
            1,
            "{}",
            self.stderr
        );
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in:\n{}", self.stderr);
        }
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// The batches on standard output, as the safetensors crate reads them.
    #[track_caller]
    pub fn batches(self) -> Vec<BTreeMap<String, Tensor>> {
        let stdout = self.ok().stdout;
        let (mut rest, mut batches) = (&stdout[..], Vec::new());
        while let Some((length, after)) = rest.split_first_chunk::<8>() {
            let header_bytes = u64::from_le_bytes(*length) as usize;
            let header: BTreeMap<String, Value> =
                serde_json::from_slice(&after[..header_bytes]).unwrap();
            let data_bytes = header
                .values()
                .map(|entry| entry["data_offsets"][1].as_u64().unwrap())
                .max()
                .unwrap();
            let file = rest.split_off(..8 + header_bytes + data_bytes as usize).unwrap();
            let tensors = SafeTensors::deserialize(file).unwrap().tensors().into_iter();
            let tensor = |view: safetensors::tensor::TensorView| Tensor {
                dtype: view.dtype(),
                shape: view.shape().to_vec(),
                bytes: view.data().to_vec(),
            };
            batches.push(tensors.map(|(name, view)| (name, tensor(view))).collect());
        }
        batches
    }

    /// An int64 tensor of each batch.
    #[track_caller]
    pub fn ints(self, name: &str) -> Vec<Vec<i64>> {
        self.batches().iter().map(|batch| batch[name].ints()).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn ints(&self) -> Vec<i64> {
        self.flat().iter().map(|value| value.as_i64().unwrap()).collect()
    }

    /// The elements in order, with booleans as 0 and 1.
    pub fn flat(&self) -> Vec<Value> {
        macro_rules! read {
            ($type:ty, $convert:expr) => {
                self.bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|bytes| json!($convert(<$type>::from_le_bytes(*bytes))))
                    .collect()
            };
        }
        match self.dtype {
            Dtype::BOOL | Dtype::U8 => read!(u8, u64::from),
            Dtype::U16 => read!(u16, u64::from),
            Dtype::U32 => read!(u32, u64::from),
            Dtype::U64 => read!(u64, u64::from),
            Dtype::I8 => read!(i8, i64::from),
            Dtype::I16 => read!(i16, i64::from),
            Dtype::I32 => read!(i32, i64::from),
            Dtype::I64 => read!(i64, i64::from),
            Dtype::F16 => read!(f16, f64::from),
            Dtype::BF16 => read!(bf16, f64::from),
            Dtype::F32 => read!(f32, f64::from),
            Dtype::F64 => read!(f64, f64::from),
            other => panic!("unexpected dtype {other}"),
        }
    }

    /// The elements as nested JSON arrays.
    pub fn nested(&self) -> Value {
        fn nest(shape: &[usize], flat: &mut impl Iterator<Item = Value>) -> Value {
            match shape {
                [] => flat.next().unwrap(),
                [len, rest @ ..] => (0..*len).map(|_| nest(rest, flat)).collect(),
            }
        }
        nest(&self.shape, &mut self.flat().into_iter())
    }
}

pub fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort();
    items
}

/// For property tests that try the same `cases` on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Default::default()
    }
}

/// Polls until `ready`, for at most a minute.
#[track_caller]
pub fn wait_until(mut ready: impl FnMut() -> bool) {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
    while !ready() {
        assert!(std::time::Instant::now() < deadline, "it never happened");
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
}

/// A table whose one column, `id`, holds `ids`.
pub fn id_table(ids: std::ops::Range<i64>) -> RecordBatch {
    let ids = sql_loader::arrow::array::Int64Array::from_iter_values(ids);
    RecordBatch::try_from_iter([("id", std::sync::Arc::new(ids) as _)]).unwrap()
}
