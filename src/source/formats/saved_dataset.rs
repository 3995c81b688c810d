//! A folder that `save_to_disk` of Hugging Face's datasets wrote.

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::source::list::Listed;
use crate::task::CancelToken;

#[derive(Deserialize)]
struct DatasetState {
    #[serde(rename = "_data_files")]
    files: Vec<SavedFile>,
    #[serde(default, rename = "_indices_data_files")]
    indices: Option<Vec<SavedFile>>,
}

#[derive(Deserialize)]
struct SavedFile {
    filename: String,
}

/// Only the files of its rows, if `listed` is such a folder. What `map` cached lies beside them.
pub(super) fn data_files(mut listed: Vec<Listed>, cancel: &CancelToken) -> Result<Vec<Listed>> {
    let find = |name: &str| listed.iter().find(|it| *it.file.name == *name).map(|it| &it.file);
    if let Some(index) = find("dataset_dict.json") {
        let splits = listed.iter().filter_map(|it| it.file.name.strip_suffix("/state.json"));
        let (folder, splits) = (&index.root.spelled, Vec::from_iter(splits));
        if let Some(first) = splits.first() {
            return Err(Error::spec(format!(
                "'{folder}' holds a dataset's splits: {}",
                splits.join(", ")
            ))
            .with_help(format!("name one, as in '{folder}{first}'")));
        }
    }
    let Some(file) = find("state.json").filter(|_| find("dataset_info.json").is_some()).cloned()
    else {
        return Ok(listed);
    };
    let text = file.open(cancel)?.read(0..file.bytes, "the whole")?;
    let state: DatasetState = serde_json::from_slice(&text).map_err(|cause| file.damaged(cause))?;
    if state.indices.is_some_and(|indices| !indices.is_empty()) {
        return Err(Error::data(format!("{file} chooses its rows through a file of indices"))
            .with_help("call flatten_indices() on the dataset, and save it again"));
    }
    let mut take = |SavedFile { filename }: SavedFile| {
        let place = listed.iter().position(|it| *it.file.name == filename);
        let missing = || Error::data(format!("{file} names {filename}, which is not there"));
        Ok(Listed { named: true, ..listed.swap_remove(place.ok_or_else(missing)?) })
    };
    match state.files.is_empty() {
        true => Err(Error::data(format!("{file} names no file of rows"))),
        false => state.files.into_iter().map(&mut take).collect(),
    }
}
