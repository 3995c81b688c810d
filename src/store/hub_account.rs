//! Where the Hugging Face Hub is and who asks, from the variables that huggingface_hub reads.

use std::path::PathBuf;

use url::Url;

use crate::error::{Error, Result};

const ENDPOINT: &str = "https://huggingface.co";

fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

pub(crate) fn is_on(names: &[&str]) -> bool {
    variable(names).is_some_and(|it| matches!(&*it.to_lowercase(), "1" | "on" | "yes" | "true"))
}

pub(crate) fn folder(names: &[&str]) -> Option<PathBuf> {
    variable(names).map(|path| match path.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => path.into(),
    })
}

pub(crate) fn home() -> PathBuf {
    let caches = || std::env::home_dir().unwrap_or_default().join(".cache");
    let usual = || folder(&["XDG_CACHE_HOME"]).unwrap_or_else(caches).join("huggingface");
    folder(&["HF_HOME"]).unwrap_or_else(usual)
}

pub(crate) fn token() -> Option<String> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    let path = folder(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home().join("token"));
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]);
    let token = token.or_else(|| std::fs::read_to_string(path).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

pub(crate) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The URL of `path` on the Hub. Each of its levels stays one level, whatever it holds.
pub(crate) fn url_of<'a>(path: impl IntoIterator<Item = &'a str>) -> Result<Url> {
    let wrong = || Error::setting("HF_ENDPOINT is not the URL of a web server");
    let mut url =
        Url::parse(&variable(&["HF_ENDPOINT"]).unwrap_or(ENDPOINT.into())).map_err(|_| wrong())?;
    url.path_segments_mut().map_err(|()| wrong())?.pop_if_empty().extend(path);
    Ok(url)
}
