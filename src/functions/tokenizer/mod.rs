//! A tokenizer, shared by the calls that name it and counted in the pool.

mod ascii;
mod encoder;
mod folder;
mod frame;
mod hub;
mod vocab;
mod words;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokenizers::PostProcessorWrapper;

use super::call::{Loadable, not_ready};
use super::site::File;
use super::{Room, Site};
use crate::error::{Error, Result};
use crate::memory::{KIB, Kind, MIB, Reservation, system};
use crate::query::Relation;
use crate::work::{Work, thread};
pub(super) use encoder::{Detail, Encoder, Options, Tokens};
pub(super) use folder::Folder;
use frame::Frame;
use vocab::Recipe;
use words::{ByWord, WordCache};

pub(super) const CONFIG: &str = "tokenizer_config.json";

/// What the crate holds, as a multiple of its file without the spacing: while parsing, and after.
const PARSING_FACTOR: usize = 32;
const LOADED_FACTOR: usize = 16;
/// Its code, its tables of Unicode and its regular expressions.
const FIXED_BYTES: usize = 4 * MIB;
/// The text that is worth handing to another thread.
const SLICE_BYTES: usize = 32 * KIB;

pub(super) struct Tokenizer {
    /// As the spec spells it.
    spelled: PathBuf,
    pub folder: Folder,
    path: PathBuf,
    digest: String,
    /// With one, the file is a `vocab.txt`.
    recipe: Option<Recipe>,
    /// The loader's own, which outlasts that of the epoch that loads it.
    work: Work,
    loaded: OnceLock<Loaded>,
}

struct Loaded {
    tokenizer: tokenizers::Tokenizer,
    by_word: Option<ByWord>,
    /// For one text and for a pair, without special tokens and with them.
    frames: [[Frame; 2]; 2],
    idle_caches: Mutex<Vec<WordCache>>,
    /// The threads that are tokenizing.
    busy: AtomicUsize,
    work: Work,
    _memory: Reservation,
}

pub(super) struct Vocabulary<'a> {
    tokenizer: &'a tokenizers::Tokenizer,
    /// With the added tokens.
    pub size: usize,
}

impl Vocabulary<'_> {
    pub fn id(&self, token: &str) -> Option<i64> {
        self.tokenizer.token_to_id(token).map(i64::from)
    }

    pub fn is_special(&self, id: i64) -> bool {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        u32::try_from(id).ok().and_then(|id| added.get(&id)).is_some_and(|token| token.special)
    }
}

type EncodeRow<'a> = &'a (dyn Fn(&mut Encoder, usize, &mut Tokens) -> Result<()> + Sync);

impl Tokenizer {
    /// The one that the argument `tokenizer` names. It is parsed only if it has to run.
    pub fn of(site: &mut Site) -> Result<Arc<Self>> {
        let (folder, spelled, path) = Folder::locate(&site.text("tokenizer")?, site)?;
        let known = site.shared.tokenizers.get(&path).filter(|known| known.recipe.is_none());
        if let Some(known) = known.cloned() {
            site.note(&spelled, known.digest.clone());
            return Ok(known);
        }
        let work = site.shared.work.clone();
        let file = File::read(&path, &work)?;
        let digest = file.digest();
        site.note(&spelled, digest.clone());
        let is_vocabulary =
            path.extension().is_some_and(|it| it == "txt") && !file.bytes.starts_with(b"{");
        let recipe = is_vocabulary.then(|| Recipe::read(site, &folder, &file.bytes)).transpose()?;
        let (key, loaded) = (path.clone(), OnceLock::new());
        let tokenizer = Self { spelled, folder, path, digest, recipe, work, loaded };
        Ok(Arc::clone(site.shared.tokenizers.entry(key).or_insert(Arc::new(tokenizer))))
    }

    /// Whether it starts a text with a special token, and whether it ends one so. It need not be loaded.
    pub fn special_ends(&self) -> Result<[bool; 2]> {
        #[derive(serde::Deserialize)]
        struct Head {
            post_processor: Option<PostProcessorWrapper>,
        }
        if self.recipe.is_some() {
            return Ok([true; 2]);
        }
        let head = serde_json::from_slice::<Head>(&File::read(&self.path, &self.work)?.bytes);
        let frame =
            head.map_err(Into::into).and_then(|it| Frame::of(it.post_processor.as_ref(), 1, true));
        Ok(frame.map_err(|cause| self.unreadable(cause))?.ends())
    }

    pub fn vocabulary(&self) -> Result<Vocabulary<'_>> {
        let tokenizer = &self.loaded.get().ok_or_else(not_ready)?.tokenizer;
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder().keys();
        let size =
            added.fold(tokenizer.get_vocab_size(false), |size, &id| size.max(id as usize + 1));
        Ok(Vocabulary { tokenizer, size })
    }

    fn unreadable(&self, cause: tokenizers::Error) -> Error {
        Error::spec(format!("{} cannot be read: {cause}", self.label()))
            .with_help("name the tokenizer.json of a Hugging Face tokenizer")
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
            let Some(Tokens { ids, labels, details, lengths, cut }) = done.into_inner() else {
                return append(slice, &mut all);
            };
            all.ids.extend(ids);
            all.labels.extend(labels);
            all.details.extend(details);
            all.lengths.extend(lengths);
            all.cut += cut;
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
        let built = self.recipe.as_ref().map(|recipe| recipe.build(&file.bytes)).transpose()?;
        let json = built.as_ref().unwrap_or(&file.bytes);
        let bytes = json.iter().filter(|byte| !byte.is_ascii_whitespace()).count();
        let mut memory =
            work.pool.reserve(Kind::Query, FIXED_BYTES + bytes * PARSING_FACTOR, &label)?;
        let wrong = |cause| self.unreadable(cause);
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json).map_err(wrong)?;
        // Cutting and padding are the loader's, which counts them.
        tokenizer.with_padding(None).with_truncation(None).map_err(wrong)?;
        let frame = |texts, special| {
            Frame::of(tokenizer.get_post_processor(), texts, special).map_err(wrong)
        };
        let frames = [[frame(1, false)?, frame(1, true)?], [frame(2, false)?, frame(2, true)?]];
        drop((file, built));
        system::trim_heap();
        memory.resize(FIXED_BYTES + bytes * LOADED_FACTOR, &label)?;
        let _ = self.loaded.set(Loaded {
            by_word: ByWord::of(&tokenizer),
            frames,
            tokenizer,
            idle_caches: Mutex::default(),
            busy: AtomicUsize::new(0),
            work: self.work.clone(),
            _memory: memory,
        });
        Ok(())
    }
}
