//! JSON values that lie in files of another format.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field};

use super::build::{JsonColumn, Meter};
use super::parse::read_whole;
use super::shape::JsonShape;
use crate::error::Result;
use crate::memory::{Kind, Pool};
use crate::monitor::Monitor;
use crate::source::file::SourceFile;
use crate::warning::Warning;

/// Infers their type.
#[derive(Default)]
pub(in crate::source) struct JsonSurvey(JsonShape);

impl JsonSurvey {
    pub fn see(&mut self, json: &[u8], pool: &Arc<Pool>) -> Result<()> {
        read_whole(json, |parser| self.0.see_record(parser, &mut pool.nothing(Kind::Readers)))
    }

    pub fn merge(&mut self, other: Self) {
        self.0.merge_records(other.0);
    }

    pub fn data_type(&self, name: &str, monitor: &Monitor) -> DataType {
        let mut mixed = Vec::new();
        let data_type = self.0.data_type(name, &mut mixed);
        if let Some(path) = mixed.first() {
            let warning = format_args!(
                "\"{path}\" holds JSON values of several kinds, so all are read as text"
            );
            monitor.warn(Warning::JsonKinds, warning);
        }
        data_type
    }
}

/// Makes an array of them.
pub(in crate::source) struct JsonValues(JsonColumn, Meter);

impl JsonValues {
    pub fn new(field: &Field, file: &Arc<SourceFile>) -> Result<Self> {
        let reservation = file.pool().nothing(Kind::Readers);
        let meter = Meter { bytes: 0, reservation, file: Arc::clone(file) };
        Ok(Self(JsonColumn::new(field.name(), field.data_type(), false)?, meter))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, json: &[u8]) -> Result<()> {
        read_whole(json, |parser| self.0.push_row(parser, &mut self.1, &mut |_| ()))
    }

    pub fn push_null(&mut self) {
        self.0.push_null();
    }

    pub fn finish(&mut self) -> Result<ArrayRef> {
        self.1.bytes = 0;
        self.0.finish()
    }
}
