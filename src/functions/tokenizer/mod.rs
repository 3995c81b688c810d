//! A `tokenizer.json`, shared by the calls that name it and counted in the pool.

mod ascii;
mod encoder;
mod words;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::call::{Loadable, not_ready};
use super::site::File;
use super::{Room, Site};
use crate::error::{Error, Result};
use crate::memory::{KIB, Kind, MIB, Reservation, system};
use crate::query::Relation;
use crate::work::{Work, thread};
pub(super) use encoder::{Encoder, Tokens};
use words::{ByWord, WordCache};

/// What the crate holds, as a multiple of its file without the spacing: while parsing, and after.
const PARSING_FACTOR: usize = 32;
const LOADED_FACTOR: usize = 16;
/// Its code, its tables of Unicode and its regular expressions.
const FIXED_BYTES: usize = 4 * MIB;
/// The text that is worth handing to another thread.
const SLICE_BYTES: usize = 32 * KIB;

pub(super) struct Tokenizer {
    /// As the spec spells it.
    pub spelled: PathBuf,
    path: PathBuf,
    digest: String,
    /// The loader's own, which outlasts that of the epoch that loads it.
    work: Work,
    loaded: OnceLock<Loaded>,
}

struct Loaded {
    tokenizer: tokenizers::Tokenizer,
    by_word: Option<ByWord>,
    idle_caches: Mutex<Vec<WordCache>>,
    /// The threads that are tokenizing.
    busy: AtomicUsize,
    work: Work,
    _memory: Reservation,
}

type EncodeRow<'a> = &'a (dyn Fn(&mut Encoder, usize, &mut Tokens) -> Result<()> + Sync);

impl Tokenizer {
    /// The one that the argument `tokenizer` names. It is parsed only if it has to run.
    pub fn of(site: &mut Site) -> Result<Arc<Self>> {
        let mut spelled = PathBuf::from(site.text("tokenizer")?);
        if site.shared.base.join(&spelled).is_dir() {
            spelled.push("tokenizer.json");
        }
        let path = site.shared.base.join(&spelled);
        if let Some(known) = site.shared.tokenizers.get(&path).cloned() {
            site.note(&spelled, known.digest.clone());
            return Ok(known);
        }
        let (digest, work) = (site.read(&spelled)?.digest(), site.shared.work.clone());
        let tokenizer = Self { spelled, path: path.clone(), digest, work, loaded: OnceLock::new() };
        Ok(Arc::clone(site.shared.tokenizers.entry(path).or_insert(Arc::new(tokenizer))))
    }

    pub fn folder(&self) -> &Path {
        self.spelled.parent().unwrap_or(Path::new(""))
    }

    /// Has `encode` append each of `rows` rows, which have about `bytes` of text together.
    ///
    /// A file of some tens of MiB is one piece, which would keep one thread busy for long. So as
    /// many threads help as the loader has that are not tokenizing already.
    pub fn encode_rows(&self, rows: usize, bytes: usize, encode: EncodeRow) -> Result<Tokens> {
        let loaded = self.loaded.get().ok_or_else(not_ready)?;
        let count = (bytes / SLICE_BYTES).clamp(1, rows.max(1));
        let append = |slice: usize, tokens: &mut Tokens| {
            loaded.work.check()?;
            let mut encoder = Encoder::new(loaded);
            (rows * slice / count..rows * (slice + 1) / count).try_for_each(|row| {
                let before = tokens.ids.len();
                encode(&mut encoder, row, tokens)?;
                tokens.lengths.push(tokens.ids.len() - before);
                Ok::<_, Error>(())
            })
        };
        let (done, next) =
            (Vec::from_iter((0..count).map(|_| OnceLock::new())), AtomicUsize::new(0));
        let most = loaded.work.affordable_threads();
        // A slice that fails is left for the last loop, which meets errors alone and in order.
        let take_slices = |is_helper: bool| {
            while !(is_helper && loaded.busy.load(Relaxed) > most) {
                let (slice, mut tokens) = (next.fetch_add(1, Relaxed), Tokens::default());
                if slice >= count || append(slice, &mut tokens).is_err() {
                    break;
                }
                let _ = done[slice].set(tokens);
            }
        };
        let helpers = most.saturating_sub(loaded.busy.fetch_add(1, Relaxed) + 1).min(count - 1);
        std::thread::scope(|scope| {
            for _ in 0..helpers {
                let _ = thread().spawn_scoped(scope, || {
                    loaded.busy.fetch_add(1, Relaxed);
                    take_slices(true);
                    loaded.busy.fetch_sub(1, Relaxed);
                });
            }
            if helpers > 0 {
                take_slices(false);
            }
        });
        let mut all = Tokens::default();
        let result = done.into_iter().enumerate().try_for_each(|(slice, done)| {
            let Some(Tokens { ids, labels, lengths }) = done.into_inner() else {
                return append(slice, &mut all);
            };
            all.ids.extend(ids);
            all.labels.extend(labels);
            all.lengths.extend(lengths);
            Ok(())
        });
        loaded.busy.fetch_sub(1, Relaxed);
        result.map(|()| all)
    }
}

impl Loadable for Tokenizer {
    fn label(&self) -> String {
        format!("the tokenizer '{}'", self.spelled.display())
    }

    fn load(&self, _: Option<Relation>, _: &Room, work: &Work) -> Result<()> {
        let (file, label) = (File::read(&self.path, work)?, self.label());
        if file.digest() != self.digest {
            return Err(Error::data(format!("{label} was changed after the spec was planned"))
                .with_help("run again once nothing is writing to it"));
        }
        let bytes = file.bytes.iter().filter(|byte| !byte.is_ascii_whitespace()).count();
        let mut memory =
            work.pool.reserve(Kind::Query, FIXED_BYTES + bytes * PARSING_FACTOR, &label)?;
        let wrong = |cause| {
            Error::spec(format!("{label} cannot be read: {cause}"))
                .with_help("name the tokenizer.json of a Hugging Face tokenizer")
        };
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(&file.bytes).map_err(wrong)?;
        // Cutting and padding are the loader's, which counts them.
        tokenizer.with_padding(None).with_truncation(None).map_err(wrong)?;
        drop(file);
        system::trim_heap();
        memory.resize(FIXED_BYTES + bytes * LOADED_FACTOR, &label)?;
        let _ = self.loaded.set(Loaded {
            by_word: ByWord::of(&tokenizer),
            tokenizer,
            idle_caches: Mutex::default(),
            busy: AtomicUsize::new(0),
            work: self.work.clone(),
            _memory: memory,
        });
        Ok(())
    }
}
