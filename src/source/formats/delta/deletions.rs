//! Deletion vectors: the rows of a file that the table no longer has.

use std::sync::Arc;

use roaring::RoaringTreemap;

use super::actions::DeletionVector;
use super::log::name_below;
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::source::file::SourceFile;
use crate::task::CancelToken;

/// What a bitmap in Roaring's portable form follows.
const MAGIC: u32 = 1_681_511_377;

impl DeletionVector {
    /// The name of its file below the table's `location`, unless the log holds it.
    pub fn file_name(&self, location: &str, table: &str) -> Result<Option<String>> {
        let text = &self.path_or_inline_dv;
        let of_uuid = || {
            let (folder, uuid) = text.split_at_checked(text.len().checked_sub(20)?)?;
            let uuid = u128::from_be_bytes(z85::decode(uuid).ok()?.try_into().ok()?);
            let hex = format!("{uuid:032x}");
            let uuid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
            let slash = if folder.is_empty() { "" } else { "/" };
            Some(format!("{folder}{slash}deletion_vector_{uuid}.bin"))
        };
        let name = match self.storage_type.as_str() {
            "i" => return Ok(None),
            "p" => Some(name_below(location, text, table)?),
            "u" => of_uuid(),
            _ => None,
        };
        name.map(Some).ok_or_else(|| {
            Error::data(format!("the log of '{table}' has a damaged deletion vector"))
        })
    }

    /// The deleted rows of `data`. `stored` is the file that [`file_name`](Self::file_name) names.
    pub fn read(
        &self,
        stored: Option<&Arc<SourceFile>>,
        data: &SourceFile,
        cancel: &CancelToken,
    ) -> Result<(RoaringTreemap, Reservation)> {
        let damaged = || Error::data(format!("the deletion vector of {data} is damaged"));
        let len = self.size_in_bytes as usize;
        let memory = data.pool().reserve(
            Kind::Readers,
            4 * len,
            format_args!("the deletion vector of {data}"),
        )?;
        let bytes = match stored {
            None => z85::decode(&self.path_or_inline_dv).map_err(|_| damaged())?.into(),
            Some(stored) => {
                // Its length comes before it, and its checksum after.
                let start = u64::from(self.offset.unwrap_or(1)) + 4;
                let bytes = stored
                    .open(cancel)?
                    .read(start..start + len as u64 + 4, "a deletion vector")?;
                let is_whole = bytes[len..] == crc32fast::hash(&bytes[..len]).to_be_bytes();
                is_whole.then_some(bytes).ok_or_else(damaged)?
            }
        };
        let bitmap = bytes.get(..len).and_then(|it| it.strip_prefix(&MAGIC.to_le_bytes()));
        let rows = bitmap.and_then(|bitmap| RoaringTreemap::deserialize_from(bitmap).ok());
        Ok((rows.filter(|rows| rows.len() == self.cardinality).ok_or_else(damaged)?, memory))
    }
}
