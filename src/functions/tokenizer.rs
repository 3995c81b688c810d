//! A `tokenizer.json`, shared by the calls that name it and counted in the pool.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use tokenizers::Encoding;

use super::call::{Loadable, not_ready};
use super::site::File;
use super::{Room, Site};
use crate::error::{Error, Result};
use crate::memory::{KIB, Kind, MIB, Pool, Reservation, system};
use crate::query::Relation;
use crate::work::Work;

/// What the crate holds, as a multiple of its file without the spacing: while parsing, and after.
const PARSING_FACTOR: usize = 32;
const LOADED_FACTOR: usize = 16;
/// Its code, its tables of Unicode and its regular expressions.
const FIXED_BYTES: usize = 4 * MIB;
/// While it works on a text, it keeps the origin of each byte and a string for each token.
const BYTES_PER_TEXT_BYTE: usize = 128;
/// A shorter text fits in a thread's scratch memory.
const LONG_TEXT_BYTES: usize = 8 * KIB;

pub(super) struct Tokenizer {
    /// As the spec spells it.
    pub spelled: PathBuf,
    path: PathBuf,
    digest: String,
    pool: Arc<Pool>,
    loaded: OnceLock<(tokenizers::Tokenizer, Reservation)>,
}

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
        let (digest, pool) = (site.read(&spelled)?.digest(), Arc::clone(&site.shared.work.pool));
        let tokenizer = Self { spelled, path: path.clone(), digest, pool, loaded: OnceLock::new() };
        Ok(Arc::clone(site.shared.tokenizers.entry(path).or_insert(Arc::new(tokenizer))))
    }

    pub fn folder(&self) -> &Path {
        self.spelled.parent().unwrap_or(Path::new(""))
    }

    /// With `offsets`, each token knows the bytes of `text` that it came from.
    pub fn encode(&self, text: &str, special: bool, offsets: bool) -> Result<Encoding> {
        let (tokenizer, _) = self.loaded.get().ok_or_else(not_ready)?;
        let _memory = (text.len() > LONG_TEXT_BYTES)
            .then(|| {
                let what = format_args!("tokenizing a text of {} bytes", text.len());
                self.pool.reserve(Kind::Query, text.len() * BYTES_PER_TEXT_BYTE, what)
            })
            .transpose()?;
        let encoded = match offsets {
            true => tokenizer.encode(text, special),
            false => tokenizer.encode_fast(text, special),
        };
        encoded.map_err(|cause| {
            let start: String = text.chars().take(60).collect();
            Error::data(format!("the tokenizer failed on the text that starts {start:?}: {cause}"))
        })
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
        system::trim_heap();
        memory.resize(FIXED_BYTES + bytes * LOADED_FACTOR, &label)?;
        let _ = self.loaded.set((tokenizer, memory));
        Ok(())
    }
}
