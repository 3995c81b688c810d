//! Learns which orders are returned, by logistic regression on the sum of their prices.
//!
//! `cargo run --release --example train`

use sql_loader::Loader;

const LEARNING_RATE: f64 = 0.5;

fn main() -> sql_loader::Result<()> {
    let spec = concat!(env!("CARGO_MANIFEST_DIR"), "/queries/orders.sql");
    let loader = Loader::builder().spec_file(spec).batch(32).memory("256MiB").build()?;
    let (mut weight, mut bias) = (0.0, 0.0);
    for epoch in 0..10 {
        let (mut right, mut rows) = (0, 0);
        for batch in loader.epoch(epoch)? {
            let batch = batch?;
            // [B, L], padded with 0, which adds nothing to a sum.
            let prices = batch.tensor("items__price")?;
            let orders = prices.as_slice::<f64>()?.chunks(prices.shape()[1]);
            let (mut weight_step, mut bias_step) = (0.0, 0.0);
            for (prices, &returned) in orders.zip(batch.tensor("returned")?.as_slice::<bool>()?) {
                let total = prices.iter().sum::<f64>() / 40.0 - 2.0;
                let chance = 1.0 / (1.0 + f64::exp(-weight * total - bias));
                let error = f64::from(returned) - chance;
                (weight_step, bias_step) = (weight_step + error * total, bias_step + error);
                right += usize::from((chance > 0.5) == returned);
            }
            weight += LEARNING_RATE * weight_step / batch.rows() as f64;
            bias += LEARNING_RATE * bias_step / batch.rows() as f64;
            rows += batch.rows();
        }
        println!("epoch {epoch}: {right} of {rows} right");
    }
    Ok(())
}
