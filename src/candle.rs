//! Batches as candle tensors.

use std::collections::HashMap;

use candle_core::{Device, WithDType};

use crate::batch::{Batch, DType, Element, Tensor};
use crate::error::{Error, Result};

impl Batch {
    /// Copies every tensor to `device`, by name. See [`Tensor::to_candle`].
    ///
    /// ```
    /// use sql_loader::candle_core::Device;
    ///
    /// let loader = sql_loader::Loader::builder().spec("SELECT [value, 7] AS x FROM
    /// range(2)").build()?; let batch = loader.epoch(0)?.next().expect("a
    /// batch")?.to_candle(&Device::Cpu)?; assert_eq!(batch["x"].to_vec2::<i64>()?, [[0, 7], [1,
    /// 7]]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn to_candle(&self, device: &Device) -> Result<HashMap<String, candle_core::Tensor>> {
        self.tensors().map(|tensor| Ok((tensor.name().into(), tensor.to_candle(device)?))).collect()
    }
}

impl Tensor<'_> {
    /// Copies it to `device`, once: candle owns the memory of its tensors.
    ///
    /// The types that candle lacks become ones that hold the same values: `bool` becomes `u8`,
    /// `int8` `i16`, `uint16` `u32`, and `uint64` `i64`, which fails for a value from 2^63 up.
    pub fn to_candle(&self, device: &Device) -> Result<candle_core::Tensor> {
        let shape = self.shape();
        let tensor = match self.dtype() {
            DType::Bool | DType::U8 => {
                candle_core::Tensor::from_slice(self.as_bytes(), shape, device)
            }
            DType::I8 => candle_core::Tensor::from_vec(self.widened::<i8, i16>()?, shape, device),
            DType::U16 => candle_core::Tensor::from_vec(self.widened::<u16, u32>()?, shape, device),
            DType::U64 => candle_core::Tensor::from_vec(self.widened::<u64, i64>()?, shape, device),
            DType::U32 => self.copied::<u32>(device)?,
            DType::I16 => self.copied::<i16>(device)?,
            DType::I32 => self.copied::<i32>(device)?,
            DType::I64 => self.copied::<i64>(device)?,
            DType::F16 => self.copied::<half::f16>(device)?,
            DType::BF16 => self.copied::<half::bf16>(device)?,
            DType::F32 => self.copied::<f32>(device)?,
            DType::F64 => self.copied::<f64>(device)?,
        };
        tensor.map_err(|cause| Error::io(format_args!("give \"{}\" to candle", self.name()), cause))
    }

    fn copied<T: Element + WithDType>(
        &self,
        device: &Device,
    ) -> Result<candle_core::Result<candle_core::Tensor>> {
        Ok(candle_core::Tensor::from_slice(self.as_slice::<T>()?, self.shape(), device))
    }

    fn widened<T: Element + std::fmt::Display, Wide: TryFrom<T>>(&self) -> Result<Vec<Wide>> {
        let widen = |&value: &T| {
            Wide::try_from(value).map_err(|_| {
                let name = self.name();
                Error::data(format!("\"{name}\" holds {value}, which no type of candle can hold"))
                    .with_help("bring it into the range of int64, for instance with hash_bucket")
            })
        };
        self.as_slice::<T>()?.iter().map(widen).collect()
    }
}
