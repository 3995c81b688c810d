//! Embeds a loader in an async program, with a table and a SQL function of the program's own.
//!
//! `cargo run --release --example stream`

use std::sync::Arc;

use futures::TryStreamExt;
use sql_loader::Loader;
use sql_loader::arrow::array::{
    ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, RecordBatchIterator,
};
use sql_loader::arrow::datatypes::{DataType, Float64Type};
use sql_loader::datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};

type Failure = Box<dyn std::error::Error + Send + Sync>;

const SPEC: &str = "
    SELECT sensor, celsius(fahrenheit) AS degrees
    FROM readings
    WHERE sensor < $sensors
    ORDER BY random()";

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let readings = readings()?;
    let builder = Loader::builder()
        .spec(SPEC)
        .param("sensors", 8)
        .batch(256)
        .table("readings", RecordBatchIterator::new([Ok(readings.clone())], readings.schema()))
        .function(celsius());
    // Planning reads the footers of a spec's files, so it is kept off the runtime's own threads.
    let loader = tokio::task::spawn_blocking(|| builder.build()).await??;

    for epoch in 0..2 {
        let mut batches = loader.epoch(epoch)?.into_stream();
        let (mut rows, mut sum) = (0, 0.0);
        while let Some(batch) = batches.try_next().await? {
            rows += batch.rows();
            sum += batch.tensor("degrees")?.as_slice::<f64>()?.iter().sum::<f64>();
        }
        println!("epoch {epoch}: {rows} readings, {:.1} °C on average", sum / rows as f64);
    }
    Ok(())
}

/// Sensor `n` of ten reads `5n` °C, a hundred times.
fn readings() -> Result<RecordBatch, Failure> {
    let sensors = Int64Array::from_iter_values((0..1000).map(|row| row % 10));
    let fahrenheit: Float64Array = sensors.unary(|sensor| 32.0 + 9.0 * sensor as f64);
    let columns: [(_, ArrayRef); 2] =
        [("sensor", Arc::new(sensors)), ("fahrenheit", Arc::new(fahrenheit))];
    Ok(RecordBatch::try_from_iter(columns)?)
}

fn celsius() -> ScalarUDF {
    let convert = |arguments: &[ColumnarValue]| {
        let arrays = ColumnarValue::values_to_arrays(arguments)?;
        let fahrenheit = arrays[0].as_primitive::<Float64Type>();
        let celsius: Float64Array = fahrenheit.unary(|degrees| (degrees - 32.0) / 1.8);
        Ok(ColumnarValue::Array(Arc::new(celsius)))
    };
    let float = DataType::Float64;
    create_udf("celsius", vec![float.clone()], float, Volatility::Immutable, Arc::new(convert))
}
