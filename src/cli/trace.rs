//! `loader trace`: the rows of one batch, as CSV.

use std::io::IsTerminal;

use sql_loader::Builder;
use sql_loader::arrow::csv::Writer;

use crate::args::TraceOptions;
use crate::progress::Display;
use crate::run::read_state;
use crate::{Failure, print, words};

pub fn trace(spec: Builder, options: &TraceOptions, display: &Display) -> Result<(), Failure> {
    let loader = display.build(spec)?;
    let first_epoch = loader.epochs().start;
    if let Some(path) = &options.resume {
        loader.resume(&read_state(path)?)?;
    }
    let epoch = if options.names_epoch { first_epoch } else { loader.epochs().start };
    let rows = loader.trace_epoch(epoch, options.step)?;
    display.finish();
    let mut csv = Writer::new(Vec::new());
    csv.write(&rows).map_err(sql_loader::Error::from)?;
    let csv = csv.into_inner();
    let csv = String::from_utf8_lossy(&csv);
    match std::io::stdout().is_terminal() {
        true => print(String::from_iter(csv.lines().map(|line| words::escaped(line) + "\n"))),
        false => print(csv),
    }
}
