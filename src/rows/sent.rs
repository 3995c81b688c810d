//! Serde adapters for runs and codecs. A message says where a run lies, and never holds its rows.

use std::rc::Rc;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::codec::Codec;
use super::remote::{PartId, RemotePart};
use super::run::Run;
use crate::error::Result;
use crate::memory::Pool;
use crate::wire::{self, read_once, write_once};

/// Where runs are kept that other processes read.
pub(crate) trait RunLocator {
    /// The part that holds `run`, or will by the time that the message is read, and its start
    /// there.
    fn locate(&self, run: &Arc<Run>) -> (PartId, u64);

    fn open(&self, part: PartId) -> Arc<dyn RemotePart>;

    /// Counts the indexes of the runs that are read.
    fn pool(&self) -> &Arc<Pool>;
}

scoped_tls::scoped_thread_local!(pub(crate) static RUN_LOCATOR: Rc<dyn RunLocator>);

pub(crate) mod run {
    use super::*;

    pub fn serialize<S: Serializer>(run: &Arc<Run>, to: S) -> Result<S::Ok, S::Error> {
        write_once(run, to, || Ok((RUN_LOCATOR.with(|it| it.locate(run)), run.ends(), run.digest)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<Run>, D::Error> {
        read_once(from, |((part, start), ends, digest)| {
            RUN_LOCATOR.with(|it| Run::remote(&it.open(part), start, ends, digest, it.pool()))
        })
    }
}

pub(crate) mod optional_run {
    use super::*;

    #[derive(Deserialize, Serialize)]
    struct Present(#[serde(with = "run")] Arc<Run>);

    pub fn serialize<S: Serializer>(run: &Option<Arc<Run>>, to: S) -> Result<S::Ok, S::Error> {
        run.clone().map(Present).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Arc<Run>>, D::Error> {
        Ok(Option::deserialize(from)?.map(|Present(run)| run))
    }
}

pub(crate) mod codec {
    use super::*;

    #[derive(Deserialize, Serialize)]
    struct CodecLayout(#[serde(with = "wire::schema")] SchemaRef, Vec<u8>, bool);

    pub fn serialize<S: Serializer>(codec: &Arc<Codec>, to: S) -> Result<S::Ok, S::Error> {
        write_once(codec, to, || {
            Ok(CodecLayout(Arc::clone(codec.schema()), codec.widths.clone(), codec.is_keyed))
        })
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<Codec>, D::Error> {
        read_once(from, |CodecLayout(schema, widths, is_keyed)| {
            Codec::lay_out(&schema, &widths, is_keyed)
        })
    }
}
