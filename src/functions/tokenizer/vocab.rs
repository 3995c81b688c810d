//! BERT's tokenizer from its `vocab.txt`, as transformers builds it.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::folder::{CONFIG, Folder};
use crate::error::{Error, Result};
use crate::functions::site::CallSite;
use crate::warning::Warning;

/// The classes of transformers that are BERT's under another name. Others read the file otherwise.
const CLASSES: [&str; 10] = [
    "Bert",
    "ConvBert",
    "DistilBert",
    "DPRContextEncoder",
    "DPRQuestionEncoder",
    "Electra",
    "LayoutLM",
    "Lxmert",
    "MobileBert",
    "SqueezeBert",
];

/// What goes with the vocabulary.
pub(super) struct BertOptions {
    config: Json,
    lowercase: bool,
}

fn tokens(vocabulary: &[u8]) -> Result<impl Iterator<Item = &str>> {
    let text = str::from_utf8(vocabulary).map_err(|_| Error::spec("vocab.txt is not UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').lines())
}

impl BertOptions {
    pub fn read(site: &mut CallSite, folder: &Folder, vocabulary: &[u8]) -> Result<Self> {
        let mut config = folder.json(site, CONFIG)?;
        if let Some(class) = config["tokenizer_class"].as_str()
            && !CLASSES.contains(&class.trim_end_matches("Fast").trim_end_matches("Tokenizer"))
        {
            return Err(Error::spec(format!(
                "a vocab.txt serves only BERT's tokenizer, not {class}"
            ))
            .with_help("have transformers' save_pretrained write its tokenizer.json"));
        }
        if !config.is_object() {
            config = json!({});
        }
        if config.get("added_tokens_decoder").is_none() {
            let added = folder.json(site, "added_tokens.json")?;
            let added = added.as_object().into_iter().flatten();
            let added = added.map(|(token, id)| (id.to_string(), json!({"content": token})));
            config["added_tokens_decoder"] = Json::Object(added.collect());
        }
        let has_capitals = tokens(vocabulary)?.any(|token| token == "A");
        let told = config["do_lower_case"].as_bool();
        if told.is_none() && has_capitals {
            site.shared.monitor.warn(Warning::VocabCase, format_args!(
                "{} has capitals, so text keeps its case, where transformers would lower it; set do_lower_case in {CONFIG}",
                folder.spelled("vocab.txt").display()
            ));
        }
        Ok(Self { lowercase: told.unwrap_or(!has_capitals), config })
    }

    /// The `tokenizer.json` that says the same.
    pub fn build(&self, vocabulary: &[u8]) -> Result<Vec<u8>> {
        let (config, ids) = (&self.config, BTreeMap::from_iter(tokens(vocabulary)?.zip(0u32..)));
        let named = |name: &str| {
            let token = &config[format!("{name}_token")];
            let given = token.as_str().or(token["content"].as_str());
            given.map_or_else(|| format!("[{}]", name.to_uppercase()), String::from)
        };
        let known = |name| {
            let token = named(name);
            ids.get(token.as_str()).map(|&id| (token.clone(), id)).ok_or_else(|| {
                Error::spec(format!("vocab.txt has no {token}, so it is not BERT's"))
                    .with_help("name the model's tokenizer.json")
            })
        };
        let special = ["pad", "unk", "cls", "sep", "mask"].into_iter().flat_map(known);
        let special = special.map(|(token, id)| (id, json!({"content": token, "special": true})));
        let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
        let listed = listed.filter_map(|(id, token)| Some((id.parse().ok()?, token.clone())));
        let added = BTreeMap::from_iter(listed.chain(special)).into_iter().map(|(id, token)| {
            let flag = |name: &str| token[name] == true;
            json!({
                "id": id, "content": token["content"], "special": flag("special"),
                "single_word": flag("single_word"),
                "lstrip": flag("lstrip"), "rstrip": flag("rstrip"),
                "normalized": token["normalized"].as_bool().unwrap_or(!flag("special")),
            })
        });
        let tokenizer = json!({
            "added_tokens": added.collect::<Vec<_>>(),
            "normalizer": {
                "type": "BertNormalizer", "clean_text": true, "lowercase": self.lowercase,
                "handle_chinese_chars": config["tokenize_chinese_chars"] != false,
                "strip_accents": config["strip_accents"],
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {
                "type": "BertProcessing", "cls": known("cls")?, "sep": known("sep")?
            },
            "model": {
                "type": "WordPiece", "unk_token": known("unk")?.0, "vocab": ids,
                "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
            },
        });
        Ok(tokenizer.to_string().into_bytes())
    }
}
