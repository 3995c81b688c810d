//! Results of jobs that another machine can take over: a few numbers, and runs.

use std::io::Cursor;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::ScalarValue;

use super::{BlockEnd, Run};
use crate::error::{Error, Result};
use crate::work::{Parcel, Remote, Role, Work};

impl Work {
    /// Like [`each`](Self::each), but on a cluster the executors share the jobs. So `job` must
    /// change nothing but its result, and what follows may depend on the results alone.
    pub fn each_anywhere<T: Portable + Send>(
        &self,
        count: usize,
        job: impl Fn(usize, &Work) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let Some(Role::Executor(replica)) = &self.role else { return self.each(count, job) };
        let packed = |index, work: &Work| {
            let mut parcel = Parcel::default();
            job(index, work)?.pack(&mut parcel)?;
            Ok(parcel)
        };
        let unpacked = replica.round(count, &packed, self)?.into_iter().map(|delivery| {
            let (notes, part) = (&delivery.notes, &delivery.part);
            T::unpack(&mut Unpacker { notes, part, next_run: 0, work: self })
        });
        unpacked.collect()
    }
}

pub(crate) trait Portable: Sized {
    fn pack(&self, parcel: &mut Parcel) -> Result<()>;
    fn unpack(from: &mut Unpacker) -> Result<Self>;
}

pub(crate) struct Unpacker<'a> {
    notes: &'a [u8],
    part: &'a Arc<dyn Remote>,
    /// Where in the part the next run starts.
    next_run: u64,
    pub work: &'a Work,
}

impl Unpacker<'_> {
    pub fn take<T: Portable>(&mut self) -> Result<T> {
        T::unpack(self)
    }
}

fn cut_short() -> Error {
    Error::state("an executor's result is cut short")
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Portable for $type {
            fn pack(&self, parcel: &mut Parcel) -> Result<()> {
                parcel.notes.extend(self.to_le_bytes());
                Ok(())
            }

            fn unpack(from: &mut Unpacker) -> Result<Self> {
                let (bytes, rest) = from.notes.split_first_chunk().ok_or_else(cut_short)?;
                from.notes = rest;
                Ok(Self::from_le_bytes(*bytes))
            }
        }
    )*};
}
numbers!(u8, u32, u64, u128, usize);

impl<T: Portable> Portable for Vec<T> {
    fn pack(&self, parcel: &mut Parcel) -> Result<()> {
        self.len().pack(parcel)?;
        self.iter().try_for_each(|item| item.pack(parcel))
    }

    fn unpack(from: &mut Unpacker) -> Result<Self> {
        (0..from.take::<usize>()?).map(|_| from.take()).collect()
    }
}

impl<T: Portable> Portable for Option<T> {
    fn pack(&self, parcel: &mut Parcel) -> Result<()> {
        u8::from(self.is_some()).pack(parcel)?;
        self.iter().try_for_each(|item| item.pack(parcel))
    }

    fn unpack(from: &mut Unpacker) -> Result<Self> {
        (from.take::<u8>()? != 0).then(|| from.take()).transpose()
    }
}

impl<A: Portable, B: Portable> Portable for (A, B) {
    fn pack(&self, parcel: &mut Parcel) -> Result<()> {
        self.0.pack(parcel)?;
        self.1.pack(parcel)
    }

    fn unpack(from: &mut Unpacker) -> Result<Self> {
        Ok((from.take()?, from.take()?))
    }
}

impl Portable for Arc<Run> {
    fn pack(&self, parcel: &mut Parcel) -> Result<()> {
        parcel.contents.push(Arc::clone(self) as _);
        let ends: Vec<_> = self.ends().iter().map(|end| (end.0, end.1)).collect();
        (ends, self.digest).pack(parcel)
    }

    fn unpack(from: &mut Unpacker) -> Result<Self> {
        let (ends, digest): (Vec<(u32, u32)>, u64) = from.take()?;
        let ends = ends.into_iter().map(|(bytes, rows)| BlockEnd(bytes, rows)).collect();
        let run = Run::remote(from.part, from.next_run, ends, digest, from.work)?;
        from.next_run += run.bytes_in(run.all()).len() as u64;
        Ok(run)
    }
}

impl Portable for ScalarValue {
    fn pack(&self, parcel: &mut Parcel) -> Result<()> {
        let batch = RecordBatch::try_from_iter_with_nullable([("", self.to_array()?, true)])?;
        let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
        writer.write(&batch)?;
        writer.into_inner()?.pack(parcel)
    }

    fn unpack(from: &mut Unpacker) -> Result<Self> {
        let mut reader = StreamReader::try_new(Cursor::new(from.take::<Vec<u8>>()?), None)?;
        Ok(Self::try_from_array(reader.next().ok_or_else(cut_short)??.column(0), 0)?)
    }
}
