//! A tokenizer, shared by the calls that name it and counted in the pool.

mod ascii;
mod encoder;
mod folder;
mod frame;
mod hub;
mod sentencepiece;
mod vocab;
mod word_cache;
mod words;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokenizers::PostProcessorWrapper;

use super::loadable::{Loadable, not_ready};
use super::site::{CallSite, LoadedFile};
use super::store::MemoryBudget;
use crate::error::{Error, Result};
use crate::memory::{KIB, Kind, MIB, system};
use crate::query::Relation;
use crate::task::{Driver, HelperThreads, Threads};
use encoder::LoadedTokenizer;
pub(super) use encoder::{Detail, EncodeOptions, TextEncoder, Tokens};
pub(super) use folder::{CONFIG, Folder};
use frame::Frame;
use vocab::BertOptions;
use words::ByWord;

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
    bert: Option<BertOptions>,
    /// The loader's own, whose token outlasts that of the epoch that loads it.
    threads: Threads,
    loaded: OnceLock<LoadedTokenizer>,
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

type EncodeRow<'a> = &'a (dyn Fn(&mut TextEncoder, usize, &mut Tokens) -> Result<()> + Sync);

impl Tokenizer {
    /// The one that the argument `tokenizer` names. It is parsed only if it has to run.
    pub fn of(site: &mut CallSite) -> Result<Arc<Self>> {
        let (folder, spelled, path) = Folder::locate(&site.text("tokenizer")?, site)?;
        let known = site.shared.find(|known: &Self| known.path == path);
        if let Some(known) = known.clone().filter(|known| known.bert.is_none()) {
            site.note(&spelled, known.digest.clone());
            return Ok(known);
        }
        let threads = site.shared.threads.clone();
        let file = LoadedFile::read(&path, &threads.pool)?;
        let digest = file.digest();
        site.note(&spelled, digest.clone());
        let is_vocabulary =
            path.extension().is_some_and(|it| it == "txt") && !file.bytes.starts_with(b"{");
        let bert =
            is_vocabulary.then(|| BertOptions::read(site, &folder, &file.bytes)).transpose()?;
        Ok(known.unwrap_or_else(|| {
            let tokenizer = Arc::new(Self {
                spelled,
                folder,
                path,
                digest,
                bert,
                threads,
                loaded: OnceLock::new(),
            });
            site.shared.resources.push(Arc::clone(&tokenizer) as _);
            tokenizer
        }))
    }

    /// Whether it starts a text with a special token, and whether it ends one so. It need not be
    /// loaded.
    pub fn special_ends(&self) -> Result<[bool; 2]> {
        #[derive(serde::Deserialize)]
        struct PostProcessorOnly {
            post_processor: Option<PostProcessorWrapper>,
        }
        if self.bert.is_some() {
            return Ok([true; 2]);
        }
        let head = serde_json::from_slice::<PostProcessorOnly>(
            &LoadedFile::read(&self.path, &self.threads.pool)?.bytes,
        );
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
    pub fn encode_rows(&self, rows: usize, bytes: usize, encode: EncodeRow) -> Result<Tokens> {
        let loaded = self.loaded.get().ok_or_else(not_ready)?;
        let count = (bytes / SLICE_BYTES).clamp(1, rows.max(1));
        let bounds = (0..count).map(|slice| rows * slice / count..rows * (slice + 1) / count);
        let mut slices = Vec::from_iter(bounds.map(|rows| (rows, Tokens::default())));
        loaded.helpers.for_each(&mut slices, |(rows, tokens), (): &mut ()| {
            loaded.threads.cancel.check()?;
            *tokens = Tokens::default();
            let mut encoder = TextEncoder::new(loaded);
            rows.clone().try_for_each(|row| {
                let before = tokens.ids.len();
                encode(&mut encoder, row, tokens)?;
                tokens.lengths.push(tokens.ids.len() - before);
                Ok(())
            })
        })?;
        let all_ids: usize = slices.iter().map(|(_, tokens)| tokens.ids.len()).sum();
        let mut slices = slices.into_iter().map(|(_, tokens)| tokens);
        let mut all = slices.next().unwrap_or_default();
        all.ids.reserve_exact(all_ids - all.ids.len());
        for Tokens { ids, labels, details, lengths, cut } in slices {
            all.ids.extend(ids);
            all.labels.extend(labels);
            all.details.extend(details);
            all.lengths.extend(lengths);
            all.cut += cut;
        }
        Ok(all)
    }
}

impl Loadable for Tokenizer {
    fn label(&self) -> String {
        format!("the tokenizer '{}'", self.spelled.display())
    }

    fn load(&self, _: Option<Relation>, _: &MemoryBudget, driver: &Driver) -> Result<()> {
        let (file, label) = (LoadedFile::read(&self.path, &self.threads.pool)?, self.label());
        if file.digest() != self.digest {
            return Err(Error::data(format!("{label} was changed after the spec was planned"))
                .with_help("run again once nothing is writing to it"));
        }
        let built = self.bert.as_ref().map(|bert| bert.build(&file.bytes)).transpose()?;
        let json = built.as_ref().unwrap_or(&file.bytes);
        let bytes = json.iter().filter(|byte| !byte.is_ascii_whitespace()).count();
        let mut memory =
            self.threads.pool.reserve(Kind::Query, FIXED_BYTES + bytes * PARSING_FACTOR, &label)?;
        let wrong = |cause| self.unreadable(cause);
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json).map_err(wrong)?;
        // Cutting and padding are the loader's, which counts them.
        tokenizer.with_padding(None).with_truncation(None).map_err(wrong)?;
        let frame = |texts, special| {
            Frame::of(tokenizer.get_post_processor(), texts, special).map_err(wrong)
        };
        let frames = [[frame(1, false)?, frame(1, true)?], [frame(2, false)?, frame(2, true)?]];
        drop((file, built));
        let by_word = ByWord::of(&tokenizer);
        system::trim_heap();
        memory.resize(FIXED_BYTES + bytes * LOADED_FACTOR, &label)?;
        let _ = self.loaded.set(LoadedTokenizer {
            by_word,
            frames,
            tokenizer,
            idle_caches: Mutex::default(),
            helpers: HelperThreads::new(&self.threads),
            threads: self.threads.clone(),
            cache_bytes: driver.tuning().part_bytes,
            _memory: memory,
        });
        Ok(())
    }
}
