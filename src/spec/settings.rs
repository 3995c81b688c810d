//! The one table of settings, behind the flags, `SET loader.…`, the builder and Python's keywords.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use arrow::compute::kernels::cast_utils::string_to_datetime;

use super::params::{Assignment, Params};
use super::shares::ShareChanges;
use super::skip_list::SkipList;
use crate::bad_rows::MaxErrors;
use crate::batch::{DType, Nulls};
use crate::epoch::{Last, PackMode};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{MIB, MIN_LIMIT_BYTES, system};
use crate::message::cut;
use crate::store::is_url;
use crate::tuning::Tuning;
use crate::value::Value;
use crate::warning::{Policy, Warning};

/// Calls `$then!` with the table. A row is its help, then
/// `name(what the builder takes) "placeholder" "default in words" who: type = default, parser;`.
macro_rules! with_settings {
    ($then:ident) => {
        $then! {
            /// Rows in a batch, on each rank.
            batch(usize) "N" "1024" anyone: usize = 1024, |value| count(value, 1..=1 << 30);
            /// In place of `batch`: the rows of a step over all ranks, which are then the same on
            /// every `world` that divides it.
            global_batch(usize) "N" "none" anyone: Option<u64> = None,
                |value| count(value, 1..=1 << 30).map(Some);
            /// The memory limit, at least 128MiB. `MiB` and a bare `m` are binary, `MB` is decimal.
            memory(impl Into<Value>) "SIZE" "1GiB, or half the container's limit if less"
                anyone: usize = default_memory(), memory;
            /// The most threads to work on. Fewer run if memory is short.
            threads(usize) "N" "the cores this process may use" anyone: usize = default_threads(),
                |value| count(value, 1..=4096);
            /// What the shuffle and `random()` follow from.
            seed(u64) "N" "0" anyone: u64 = 0, |value| count(value, 0..=u64::MAX);
            /// The first epoch to run.
            epoch(u64) "N" "0" anyone: u64 = 0, |value| count(value, 0..=1 << 48);
            /// How many epochs to run, counted from `epoch`, after a resume too.
            epochs(u64) "N" "1" anyone: u64 = 1, |value| count(value, 1..=1 << 48);
            /// Which of the `world` processes this is, from 0.
            rank(usize) "N" "0" anyone: usize = 0, |value| count(value, 0..=MAX_WORLD - 1);
            /// How many processes share each epoch. They get disjoint rows and equally many
            /// batches.
            world(usize) "N" "1" anyone: usize = 1, |value| count(value, 1..=MAX_WORLD);
            /// How an epoch ends: `keep` every row, `drop` what fills no batch, or `pad` the last
            /// batch and mark it in `__real`.
            last(&str) "WORD" "keep" anyone: Last = Last::Keep, |value| choice(value, Last::WORDS);
            /// What a null does: `error`, or `mask` to write 0 and add `x__valid` for every column.
            nulls(&str) "WORD" "error" anyone: Nulls = Nulls::Error,
                |value| choice(value, Nulls::WORDS);
            /// Narrows every float tensor to `f32`, `f16` or `bf16`.
            float(&str) "WORD" "as typed" anyone: Option<DType> = None,
                |value| choice(value, FLOAT_WORDS).map(Some);
            /// Which tensors to give, and under what names: `ids AS input_ids, ids__mask AS
            /// attention_mask`.
            tensors(&str) "LIST" "all" anyone: Option<String> = None, |value| text(value).map(Some);
            /// A column of lists or of numbers: rows of like length, or like number, share a batch.
            bucket_by(&str) "COLUMN" "none" anyone: Option<String> = None,
                |value| text(value).map(Some);
            /// With `bucket_by`, in place of `batch`: as many rows as keep rows × longest within
            /// this.
            max_tokens(usize) "N" "none" anyone: Option<u64> = None,
                |value| count(value, 1..=1 << 32).map(Some);
            /// Packs rows, whose lists are of one length, into sequences of this length.
            pack(usize) "LENGTH" "none" anyone: Option<usize> = None,
                |value| count(value, 1..=1 << 24).map(Some);
            /// How `pack` fills a sequence: with `whole` rows; `split`, which cuts only a row that
            /// is too long, into several; or `concat`, which lays rows end to end.
            pack_mode(&str) "WORD" "whole" anyone: PackMode = PackMode::Whole,
                |value| choice(value, PackMode::WORDS);
            /// A column of numbers from 0: how often each row comes in an epoch, on average.
            sample_by(&str) "COLUMN" "none" anyone: Option<String> = None,
                |value| text(value).map(Some);
            /// The shares of `interleave`, from given steps of the run on: `0: web=0.7, code=0.3;
            /// 5000: web=0.4, code=0.6`.
            shares(impl Into<Value>) "SCHEDULE" "as in the spec" anyone: Option<ShareChanges> = None,
                |value| ShareChanges::parse(value).map(Some);
            /// Places that `trace` gave, or a file of them. Those rows come no more, and all others
            /// keep their steps.
            skip_rows(impl Into<Value>) "LIST" "none" anyone: Option<SkipList> = None,
                |value| SkipList::parse(value).map(Some);
            /// What a row that cannot be parsed or decoded does: `fail`, or `skip` to leave it out,
            /// and count and list it.
            on_error(&str) "WORD" "fail" anyone: bool = false,
                |value| choice(value, &[("fail", false), ("skip", true)]);
            /// Under `skip`, how many rows of a table or an epoch may be bad: a count, or a share
            /// such as `5%`.
            max_errors(impl Into<Value>) "N" "1%" anyone: MaxErrors = MaxErrors::Percent(1.0),
                |value| MaxErrors::parse(value).ok_or_else(|| "a count, or a share such as '5%'".into());
            /// A folder that `save_fitted` wrote. The fitted functions load their state from it,
            /// and learn nothing.
            fitted(impl Into<Value>) "DIR" "none" anyone: Option<PathBuf> = None,
                |value| local(value).map(Some);
            /// With `fitted`: each vocabulary keeps all its ids, and appends the values that are
            /// new.
            grow_fitted(bool) "BOOL" "false" anyone: bool = false,
                |value| value.as_bool().ok_or_else(|| "true or false".into());
            /// A folder to write what the fitted functions learned to, and the types of the tables'
            /// columns.
            save_fitted(impl Into<Value>) "DIR" "none" caller: Option<PathBuf> = None, path;
            /// `global`; `progressive`, which starts at once and builds the snapshot behind the
            /// training; or `streaming`, which is approximate and writes nothing.
            shuffle(&str) "WORD" "global" anyone: Shuffle = Shuffle::Global,
                |value| choice(value, Shuffle::WORDS);
            /// With `interleave`, or the progressive or streaming shuffle, the batches that each
            /// rank takes in an epoch. The first needs it, as do several streaming ranks.
            steps_per_epoch(u64) "N" "until the rows end" anyone: Option<u64> = None,
                |value| count(value, 1..=1 << 48).map(Some);
            /// A folder or URL that keeps the snapshot between runs and shares it between ranks.
            cache(impl Into<Value>) "DIR" "none" caller: Option<PathBuf> = None, path_or_url;
            /// With a `cache` in a store, a folder in which this machine's ranks keep what they
            /// have downloaded, for later epochs and runs.
            local_cache(impl Into<Value>) "DIR" "none" caller: Option<PathBuf> = None, path;
            /// The most that `cache` may hold or, if that is set, `local_cache`. What was used
            /// least recently goes first.
            cache_size(impl Into<Value>) "SIZE" "no bound" caller: Option<u64> = None,
                |value| size(value).map(Some);
            /// Leaves out the files that were modified after this time, which is in UTC unless it
            /// names a zone.
            as_of(impl Into<Value>) "TIME" "none" anyone: Option<i64> = None,
                |value| time(value).map(Some);
            /// When a run takes in files that have landed since it began: `never`, or at each
            /// `epoch`.
            refresh(&str) "WORD" "never" anyone: bool = false,
                |value| choice(value, &[("never", false), ("epoch", true)]);
            /// The scheduler of a cluster, which builds the snapshot into `cache`.
            cluster(&str) "HOST:PORT" "none" caller: Option<String> = None,
                |value| text(value).map(Some);
            /// Where rows go that do not fit in memory.
            spill_dir(impl Into<Value>) "DIR" "a temporary folder on a real disk"
                caller: Option<PathBuf> = None, path;
            /// The most disk that spilling may use.
            max_spill(impl Into<Value>) "SIZE" "the free space" anyone: Option<u64> = None,
                |value| size(value).map(Some);
            /// The names of warnings that are meant, and so are not given: `integer_division,
            /// fixed_draw`.
            allow(impl Into<Value>) "LIST" "none" anyone: Vec<Warning> = Vec::new(), warnings;
            /// Makes an error of each warning that is not in `allow`.
            strict(bool) "BOOL" "false" anyone: bool = false,
                |value| value.as_bool().ok_or_else(|| "true or false".into());
        }
    };
}
pub(crate) use with_settings;

const MAX_WORLD: u64 = 1 << 16;
/// Not in the table, since it is for this project's tests and promises nothing.
const TUNING: &str = "tuning";

/// How `ORDER BY random()` is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shuffle {
    /// Over all rows, through a snapshot.
    Global,
    /// Approximately, at once, and with nothing written.
    Streaming,
    /// At once, from the first parts of a snapshot that is built meanwhile.
    Progressive,
}

impl Last {
    pub(crate) const WORDS: &[(&str, Self)] =
        &[("keep", Self::Keep), ("drop", Self::Drop), ("pad", Self::Pad)];
}

impl PackMode {
    pub(crate) const WORDS: &[(&str, Self)] =
        &[("whole", Self::Whole), ("split", Self::Split), ("concat", Self::Concat)];
}

impl Nulls {
    pub(crate) const WORDS: &[(&str, Self)] = &[("error", Self::Error), ("mask", Self::Mask)];
}

impl Shuffle {
    pub(crate) const WORDS: &[(&str, Self)] = &[
        ("global", Self::Global),
        ("progressive", Self::Progressive),
        ("streaming", Self::Streaming),
    ];
}

pub(crate) const FLOAT_WORDS: &[(&str, DType)] =
    &[("f32", DType::F32), ("f16", DType::F16), ("bf16", DType::BF16)];

/// The description of one setting, for building a command line or a reference page.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// As in `SET loader.max_spill`. A flag has dashes for its underscores.
    pub name: &'static str,
    /// A word for its value in a usage line, such as `SIZE`.
    pub placeholder: &'static str,
    /// Its default, in words.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
    /// Whether a spec is refused if it sets it. These say where to write, or what to remove.
    pub caller_only: bool,
}

macro_rules! define {
    ($(
        $(#[doc = $help:literal])+
        $name:ident($argument:ty) $placeholder:literal $words:literal
        $who:ident: $type:ty = $default:expr, $parse:expr;
    )*) => {
        #[derive(Clone, Debug)]
        pub(crate) struct Settings {
            $(pub $name: $type,)*
            pub tuning: Tuning,
        }

        impl Setting {
            /// Every setting.
            pub const ALL: &[Self] = &[$(Self {
                name: stringify!($name),
                placeholder: $placeholder,
                default: $words,
                help: concat!($($help),+).trim_ascii(),
                caller_only: matches!(stringify!($who).as_bytes(), b"caller"),
            }),*];
        }

        impl Settings {
            fn defaults() -> Self {
                Self { $($name: $default,)* tuning: Tuning::default() }
            }

            fn set(&mut self, name: &str, value: &Value) -> Result<()> {
                let wrong = |wanted| {
                    let value = cut(&value.to_string(), 200);
                    Error::setting(format!("{name} must be {wanted}, not {value}"))
                };
                match name {
                    $(stringify!($name) => {
                        let parse: fn(&Value) -> Parsed<$type> = $parse;
                        self.$name = parse(value).map_err(wrong)?;
                    })*
                    TUNING => self.tuning = Tuning::parse(&text(value).map_err(wrong)?)?,
                    _ => {
                        let known = Setting::ALL.iter().map(|setting| setting.name);
                        let unknown = Error::setting(format!("unknown setting \"{name}\""));
                        return Err(unknown.suggest(name, known));
                    }
                }
                Ok(())
            }
        }
    };
}
with_settings!(define);

impl Settings {
    /// The defaults, then what the spec sets, then what the caller does.
    pub fn resolve(
        in_spec: &[Assignment],
        params: &Params,
        by_caller: &[(String, Value)],
        spec_folder: &std::path::Path,
    ) -> Result<Self> {
        let mut settings = Self::defaults();
        for Assignment { name, value, span } in in_spec {
            if name == TUNING
                || Setting::ALL.iter().any(|setting| setting.name == name && setting.caller_only)
            {
                return Err(Error::spec(format!("a spec only reads, so it cannot set {name}"))
                    .with_help(format!("pass --{} instead", name.replace('_', "-")))
                    .at(*span));
            }
            settings
                .set(name, &params.constant(value)?)
                .map_err(|error| error.with_kind(ErrorKind::Spec).at(*span))?;
        }
        settings.fitted = settings.fitted.take().map(|dir| spec_folder.join(dir));
        settings.skip_rows.iter_mut().for_each(|list| list.start_at(spec_folder));
        by_caller.iter().try_for_each(|(name, value)| settings.set(name, value))?;
        let is_given = |name: &str| by_caller.iter().any(|it| it.0 == name);
        // A caller's `global_batch` takes the place of a spec's `batch`.
        let has_batch = is_given("batch")
            || !is_given("global_batch") && in_spec.iter().any(|it| it.name == "batch");
        settings.divide_global_batch(has_batch)?;
        settings.fitted =
            settings.fitted.take().map(|dir| std::path::absolute(&dir).unwrap_or(dir));
        settings.check_together()?;
        Ok(settings)
    }

    /// Those that decide a request's tensors, or where its tables are kept.
    pub fn for_serving(self) -> Self {
        let Self { memory, threads, seed, nulls, float, tensors, fitted, as_of, .. } = self;
        let Self { spill_dir, max_spill, allow, strict, tuning, .. } = self;
        Self {
            memory,
            threads,
            seed,
            nulls,
            float,
            tensors,
            fitted,
            as_of,
            spill_dir,
            max_spill,
            allow,
            strict,
            tuning,
            ..Self::defaults()
        }
    }

    pub fn policy(&self) -> Policy {
        Policy { allowed: self.allow.clone(), strict: self.strict }
    }

    /// How rows are packed, and to what length, if each epoch does that.
    pub fn epoch_packing(&self) -> Option<(PackMode, u32)> {
        let length = self.pack.filter(|_| self.pack_mode != PackMode::Whole)?;
        Some((self.pack_mode, length as u32))
    }

    /// Works out `batch`, which must agree if it is also set.
    fn divide_global_batch(&mut self, has_batch: bool) -> Result<()> {
        let (Some(rows), world) = (self.global_batch, self.world as u64) else { return Ok(()) };
        if !rows.is_multiple_of(world) {
            let below = Some(rows / world * world).filter(|&it| it > 0);
            let near = below.map_or(String::new(), |below| format!("{below} or "));
            return Err(Error::setting(format!(
                "world is {world}, which does not divide global_batch, {rows}"
            ))
            .with_help(format!(
                "run on another number of ranks, or make it {near}{}",
                rows.next_multiple_of(world)
            )));
        } else if has_batch && self.batch as u64 * world != rows {
            return Err(Error::setting(format!(
                "global_batch is {rows}, and batch gives {} rows to each of {world} ranks",
                self.batch
            ))
            .with_help("leave out one or the other"));
        }
        self.batch = (rows / world) as usize;
        Ok(())
    }

    fn check_together(&self) -> Result<()> {
        let streaming = self.shuffle == Shuffle::Streaming;
        let by_position = [
            ("global_batch", self.global_batch.is_some()),
            ("sample_by", self.sample_by.is_some()),
            ("skip_rows", self.skip_rows.is_some()),
        ];
        if let Some((name, _)) = by_position.iter().find(|it| it.1 && streaming) {
            return Err(Error::setting(format!(
                "{name} must count the rows and find each again, which the streaming shuffle does not"
            ))
            .with_help("use --shuffle progressive, which also starts at once"));
        }
        let conflicts = [
            (
                self.rank >= self.world,
                "rank must be less than world",
                "ranks count from 0; set world to the number of processes",
            ),
            (
                self.max_tokens.is_some() && self.bucket_by.is_none(),
                "max_tokens needs bucket_by",
                "name the list column whose tokens it counts",
            ),
            (
                self.pack.is_some() && self.bucket_by.is_some(),
                "pack gives sequences of one length, so bucket_by would do nothing",
                "leave out one or the other",
            ),
            (
                self.pack.is_some() && streaming,
                "pack needs the global shuffle, or the progressive one",
                "leave out one or the other",
            ),
            (
                self.pack.is_none() && self.pack_mode != PackMode::Whole,
                "pack_mode needs pack",
                "set pack to the length of a sequence",
            ),
            (
                self.global_batch.is_some() && self.max_tokens.is_some(),
                "global_batch gives every step as many rows, and max_tokens as many as fit",
                "leave out one or the other; with pack, global_batch also fixes a step's tokens",
            ),
            (
                self.sample_by.is_some()
                    && self.pack.is_some()
                    && self.pack_mode == PackMode::Whole,
                "sample_by draws rows in each epoch, and pack_mode 'whole' packs them only once",
                "set pack_mode to 'split', which also keeps each row whole that fits",
            ),
            (
                self.skip_rows.is_some() && self.refresh,
                "skip_rows goes by the places of rows, which the files that refresh takes in would move",
                "leave out refresh, or filter the rows out with WHERE",
            ),
            (
                self.cluster.is_some() && !cfg!(feature = "cluster"),
                "this loader was built without a cluster",
                "build it with the Cargo feature cluster, as in cargo install --features cluster",
            ),
            (
                self.cluster.is_some() && self.cache.is_none(),
                "a cluster needs a cache to build the snapshot in",
                "name a shared folder or a bucket with --cache",
            ),
            (
                self.cluster.is_some() && self.shuffle == Shuffle::Progressive,
                "a cluster builds the whole snapshot before the first batch, so it cannot be progressive",
                "use --shuffle global, or let the ranks share the build through --cache",
            ),
            (
                self.grow_fitted && self.fitted.is_none(),
                "grow_fitted needs the state to grow from",
                "pass --fitted with the folder that the last run saved; on the first run, leave out grow_fitted",
            ),
            (
                self.grow_fitted && (streaming || self.refresh),
                "grow_fitted must first see every row, which the streaming shuffle and refresh do not allow",
                "grow it with `loader prepare --save-fitted DIR`, and then pass only --fitted DIR",
            ),
            (
                self.cache_size.is_some() && self.cache.is_none(),
                "cache_size needs a cache",
                "name one with --cache",
            ),
            (
                self.local_cache.is_some()
                    && !self.cache.as_ref().and_then(|it| it.to_str()).is_some_and(is_url),
                "local_cache keeps downloads, so it needs a cache in a store",
                "name one with --cache s3://…; a cache in a folder is read where it is",
            ),
            (
                self.refresh && self.as_of.is_some(),
                "as_of leaves out the files that refresh would take in",
                "leave out one or the other",
            ),
            (
                streaming && self.cache.is_some(),
                "the streaming shuffle has no snapshot to cache",
                "leave out one or the other",
            ),
            (
                streaming && self.bucket_by.is_some(),
                "bucket_by needs the global shuffle, or the progressive one",
                "leave out one or the other",
            ),
            (
                streaming && self.world > 1 && self.steps_per_epoch.is_none(),
                "with several ranks, the streaming shuffle needs steps_per_epoch to keep them equal",
                "pass --steps-per-epoch with about rows / (batch × world)",
            ),
        ];
        match conflicts.iter().find(|(holds, ..)| *holds) {
            Some((_, message, help)) => Err(Error::setting(message).with_help(help)),
            None => Ok(()),
        }
    }
}

/// A value, or what it should have been.
type Parsed<T> = Result<T, String>;

fn count<T: TryFrom<i128>>(value: &Value, range: RangeInclusive<u64>) -> Parsed<T> {
    let (least, most) = range.into_inner();
    let number = value.as_int().filter(|number| (least.into()..=most.into()).contains(number));
    number
        .and_then(|number| number.try_into().ok())
        .ok_or_else(|| format!("a whole number from {least} to {most}"))
}

fn text(value: &Value) -> Parsed<String> {
    value
        .as_text()
        .filter(|text| !text.is_empty())
        .map(Into::into)
        .ok_or_else(|| "text that is not empty".into())
}

fn local(value: &Value) -> Parsed<PathBuf> {
    let text = text(value)?;
    if text.contains("://") { Err("a local folder".into()) } else { Ok(text.into()) }
}

/// Made absolute, since the process may change its folder later.
fn path(value: &Value) -> Parsed<Option<PathBuf>> {
    std::path::absolute(local(value)?).map(Some).map_err(|_| "a path".into())
}

fn path_or_url(value: &Value) -> Parsed<Option<PathBuf>> {
    match value.as_text().filter(|text| is_url(text)) {
        Some(url) => Ok(Some(url.into())),
        None => path(value),
    }
}

fn choice<T: Copy>(value: &Value, choices: &[(&str, T)]) -> Parsed<T> {
    let chosen = choices
        .iter()
        .find(|(word, _)| value.as_text().is_some_and(|text| text.eq_ignore_ascii_case(word)));
    let words = || choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
    chosen.map(|(_, choice)| *choice).ok_or_else(|| format!("one of {}", words()))
}

/// A list of names, or text with commas between them.
fn warnings(value: &Value) -> Parsed<Vec<Warning>> {
    let wanted = || {
        let names: Vec<_> = Warning::ALL.iter().map(|warning| warning.name()).collect();
        format!("names from: {}", names.join(", "))
    };
    let names: Vec<_> = match value {
        Value::List(names) => names.iter().map(Value::as_text).collect(),
        Value::Text(text) => text.split(',').map(|name| Some(name.trim())).collect(),
        _ => vec![None],
    };
    let named = |name: Option<&str>| {
        let mut all = Warning::ALL.iter().copied();
        all.find(|it| name.is_some_and(|name| it.name().eq_ignore_ascii_case(name)))
    };
    let names = names.into_iter().filter(|name| *name != Some(""));
    names.map(|name| named(name).ok_or_else(wanted)).collect()
}

fn size(value: &Value) -> Parsed<u64> {
    let text =
        value.as_text().map_or_else(|| value.to_string(), |text| text.trim().to_ascii_lowercase());
    // A bare prefix is binary, as in `docker --memory 2g`.
    let binary = if text.ends_with(['k', 'm', 'g', 't']) { "i" } else { "" };
    let size = format!("{text}{binary}").parse::<bytesize::ByteSize>().ok();
    size.map(|size| size.as_u64())
        .filter(|&bytes| bytes < 10u64.pow(18))
        .ok_or_else(|| "a size such as 512MiB or 2GB".into())
}

/// In microseconds since 1970.
fn time(value: &Value) -> Parsed<i64> {
    let text = value.as_text().map_or_else(|| value.to_string(), |text| text.trim().into());
    // Fewer seconds are more likely a date with no dashes.
    let seconds = text.parse::<f64>().ok().filter(|seconds| (1e8..1e11).contains(seconds));
    let written = || string_to_datetime(&chrono::Utc, &text).ok().map(|it| it.timestamp_micros());
    (seconds.map(|seconds| (seconds * 1e6).round() as i64).or_else(written))
        .ok_or_else(|| "a time such as 2026-03-01T06:00:00+01:00, or seconds since 1970".into())
}

fn memory(value: &Value) -> Parsed<usize> {
    let bytes = usize::try_from(size(value)?).unwrap_or(usize::MAX);
    if bytes < MIN_LIMIT_BYTES {
        Err(format!("at least {}MiB", MIN_LIMIT_BYTES / MIB))
    } else {
        Ok(bytes)
    }
}

fn default_memory() -> usize {
    system::container_limit()
        .map_or(usize::MAX, |limit| limit / 2)
        .clamp(MIN_LIMIT_BYTES, 1024 * MIB)
}

fn default_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
