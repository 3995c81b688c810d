//! The `loader` program: a thin shell over the library's public API.

mod args;
mod cache;
mod cluster;
mod guard;
mod histogram;
mod output;
mod partial;
mod progress;
mod run;
mod show;
mod table_output;
mod trace;
mod trim;
mod words;

use std::io::{self, Write};
use std::process::ExitCode;

use args::Command;
use sql_loader::{ErrorKind, Monitor};

/// Why the program did not succeed.
enum Failure {
    /// A wrong call or spec.
    Usage(String),
    Other(String),
    /// The reader of standard output has gone, which is its right.
    ClosedPipe,
}

impl From<sql_loader::Error> for Failure {
    fn from(error: sql_loader::Error) -> Self {
        match error.kind() {
            ErrorKind::Spec | ErrorKind::Setting => Self::Usage(error.to_string()),
            _ => Self::Other(error.to_string()),
        }
    }
}

impl Failure {
    fn writing(what: impl std::fmt::Display, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::Other(format!(
                "cannot write {}: {cause}\nhelp: name a place that is writable and has room",
                words::escaped(&what.to_string())
            )),
        }
    }
}

fn print(text: impl std::fmt::Display) -> Result<(), Failure> {
    write!(io::stdout().lock(), "{text}")
        .map_err(|cause| Failure::writing("to standard output", cause))
}

fn main() -> ExitCode {
    guard::tune_allocator();
    // The library turns a panic into an error, which is printed once like any other.
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().name() == Some("main")
            || std::env::var_os("SQL_LOADER_BACKTRACE").is_some()
        {
            usual_hook(panic);
        }
    }));
    let command = args::parse();
    let monitor = Monitor::default();
    let interrupts = guard::watch_signals(&monitor);
    let display = progress::Display::start(&monitor);
    let outcome = match command {
        Command::Run(spec, options) => run::run(spec, &options, &display),
        Command::Describe(spec) => run::describe(spec, &display),
        Command::Show(spec, step) => show::show(spec, step, &display),
        Command::Trace(spec, options) => trace::trace(spec, &options, &display),
        Command::Prepare(spec, stats) => run::prepare(spec, stats.as_deref(), &display),
        Command::Functions => print(sql_loader::function_reference()),
        Command::Serve(matches) => cluster::serve(&matches, &display),
        Command::ListCache(dir) => cache::list(&dir),
        Command::ClearCache(dir) => cache::clear(&dir),
    };
    display.finish();
    let (message, code) = match outcome {
        _ if interrupts.signal().is_some() => return interrupts.exit(),
        Ok(()) | Err(Failure::ClosedPipe) => return ExitCode::SUCCESS,
        Err(Failure::Usage(message)) => (message, 2),
        Err(Failure::Other(message)) => (message, 1),
    };
    display.say(format_args!("error: {message}"));
    ExitCode::from(code)
}
