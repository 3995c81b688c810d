//! The benchmarks' baseline: runs a query on DataFusion as it comes, and discards the rows.

use futures::TryStreamExt;
use sql_loader::datafusion::error::Result;
use sql_loader::datafusion::prelude::SessionContext;

#[tokio::main]
async fn main() -> Result<()> {
    let script = std::env::args().nth(1).expect("usage: plain_datafusion 'SQL; SQL; …'");
    let context = SessionContext::new().enable_url_table();
    let mut rows = 0;
    for statement in script.split(';') {
        let batches = context.sql(statement).await?.execute_stream().await?;
        rows =
            batches.try_fold(0, |rows, batch| async move { Ok(rows + batch.num_rows()) }).await?;
    }
    println!("{rows}");
    Ok(())
}
