//! The command line. The settings' flags come from the library's table.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgGroup, ArgMatches, value_parser};
use sql_loader::{Builder, Loader, Setting};

use crate::output::OutputFormat;

pub enum Command {
    Run(Builder, RunOptions),
    Describe(Builder),
    /// With the step to show.
    Show(Builder, Option<u64>),
    Trace(Builder, TraceOptions),
    /// With the file for `--stats`.
    Prepare(Builder, Option<PathBuf>),
    Functions,
    Serve(ArgMatches),
    ListCache(PathBuf),
    ClearCache(PathBuf),
}

pub struct RunOptions {
    pub out: Option<PathBuf>,
    pub format: OutputFormat,
    pub steps: Option<u64>,
    pub save_state: Option<PathBuf>,
    pub resume: Option<PathBuf>,
    pub from_step: Option<u64>,
    pub stats: Option<PathBuf>,
    pub bad_rows: Option<PathBuf>,
}

pub struct TraceOptions {
    pub step: u64,
    pub resume: Option<PathBuf>,
    /// `--epoch` is given, and wins over the state's.
    pub names_epoch: bool,
}

/// Exits, with status 2, if the call is wrong.
pub fn parse() -> Command {
    let matches = program().get_matches();
    let path = |matches: &ArgMatches, name| matches.get_one::<PathBuf>(name).cloned();
    match matches.subcommand() {
        Some(("describe", matches)) => Command::Describe(builder(matches)),
        Some(("cluster", matches)) => Command::Serve(matches.clone()),
        Some(("functions", _)) => Command::Functions,
        Some(("show", matches)) => {
            Command::Show(builder(matches), matches.get_one("from-step").copied())
        }
        Some(("trace", matches)) => {
            let step = matches.get_one("step").copied().unwrap_or_default();
            let (resume, names_epoch) = (path(matches, "resume"), matches.contains_id("epoch"));
            Command::Trace(builder(matches), TraceOptions { step, resume, names_epoch })
        }
        Some(("prepare", matches)) => Command::Prepare(builder(matches), path(matches, "stats")),
        Some((_, matches)) => {
            let dir = path(matches, "dir").unwrap_or_default();
            match matches.get_one::<String>("action").map(String::as_str) {
                Some("clear") => Command::ClearCache(dir),
                _ => Command::ListCache(dir),
            }
        }
        None => {
            let format = match matches.get_one::<String>("format").map(String::as_str) {
                Some("npz") => OutputFormat::Npz,
                Some("parquet") => OutputFormat::Parquet,
                Some("arrow") => OutputFormat::Arrow,
                _ => OutputFormat::Safetensors,
            };
            let options = RunOptions {
                out: path(&matches, "out"),
                format,
                steps: matches.get_one("steps").copied(),
                save_state: path(&matches, "save-state"),
                resume: path(&matches, "resume"),
                from_step: matches.get_one("from-step").copied(),
                stats: path(&matches, "stats"),
                bad_rows: path(&matches, "bad-rows"),
            };
            Command::Run(builder(&matches), options)
        }
    }
}

fn program() -> clap::Command {
    let file = |name: &'static str, help| {
        Arg::new(name).long(name).value_name("FILE").value_parser(value_parser!(PathBuf)).help(help)
    };
    let count = |name: &'static str, help| {
        Arg::new(name).long(name).value_name("N").value_parser(value_parser!(u64)).help(help)
    };
    let stats =
        file("stats", "Write rows, batches, times by stage, memory by kind and spill, as JSON");
    let with_spec =
        |name: &'static str, about| spec_arguments(clap::Command::new(name).about(about));
    let cache = clap::Command::new("cache")
        .about("List the snapshots in a cache, or remove those that are not in use")
        .arg(Arg::new("action").required(true).value_parser(["list", "clear"]))
        .arg(Arg::new("dir").required(true).value_name("DIR").value_parser(value_parser!(PathBuf)));
    with_spec("loader", "Runs a SQL spec and gives shuffled, padded tensors inside a memory limit")
        .version(env!("CARGO_PKG_VERSION"))
        .arg_required_else_help(true)
        .args_conflicts_with_subcommands(true)
        .subcommand_negates_reqs(true)
        .arg(
            file(
                "out",
                "Write batch-000000.safetensors, … into this folder, or with - to standard output",
            )
            .value_name("DIR"),
        )
        .arg(
            Arg::new("format")
                .long("format")
                .value_parser(["safetensors", "npz", "parquet", "arrow"])
                .requires("out")
                .help("The files that --out writes; parquet and arrow have the query's rows, unpadded, in a file for each epoch"),
        )
        .arg(count("steps", "Stop after this many batches"))
        .arg(count(
            "from-step",
            "Start at this step of the first epoch, or of the state's, counted from 0",
        ))
        .arg(file("save-state", "Write where the run stopped, as small JSON"))
        .arg(file("resume", "Start where a saved state stopped, on any world"))
        .arg(stats.clone())
        .arg(file("bad-rows", "Write the rows that --on-error skip left out, as JSON Lines"))
        .subcommand(with_spec(
            "describe",
            "Print the tensors, the plan and the memory budget, without running the query",
        ))
        .subcommand(
            with_spec(
                "show",
                "Print the first batch and the lengths of lists, for a person to read",
            )
            .arg(count("from-step", "Print the batch of this step, from the whole result")),
        )
        .subcommand(
            with_spec("trace", "Print which rows make one batch, as CSV that --skip-rows takes")
                .arg(count("step", "The step of the epoch, counted from 0").required(true))
                .arg(file(
                    "resume",
                    "Trace the run that saved this state: its files, its worlds and its epoch",
                )),
        )
        .subcommand(
            with_spec("prepare", "Build the snapshot into a cache, and stop")
                .mut_arg("cache", |cache| cache.required_unless_present("save_fitted"))
                .arg(stats),
        )
        .subcommand(
            clap::Command::new("functions").about("Print the reference of the SQL functions"),
        )
        .subcommand(cache)
        .subcommand(crate::cluster::command())
}

pub fn setting_flags(is_wanted: fn(&str) -> bool) -> impl Iterator<Item = Arg> {
    let flags = Setting::ALL.iter().filter(move |setting| is_wanted(setting.name)).map(|setting| {
        let is_switch = setting.placeholder == "BOOL";
        let flag = match is_switch {
            true => Arg::new(setting.name).num_args(0..=1).require_equals(true),
            false => Arg::new(setting.name),
        };
        flag.default_missing_values(is_switch.then_some("true"))
            .long(setting.name.replace('_', "-"))
            .value_name(setting.placeholder)
            .allow_negative_numbers(true)
            .help(format!("{} [default: {}]", setting.help.trim_end_matches('.'), setting.default))
            .help_heading("Settings (each wins over the spec's SET loader.…)")
    });
    flags.chain([Arg::new("tuning").long("tuning").hide(true)])
}

fn spec_arguments(command: clap::Command) -> clap::Command {
    let pair = |text: &str| match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err("write it as NAME=VALUE"),
    };
    command
        .args_override_self(true)
        .arg(
            Arg::new("spec")
                .value_name("SPEC")
                .value_parser(value_parser!(PathBuf))
                .help("A SQL file; its paths start at its folder"),
        )
        .arg(
            Arg::new("sql")
                .short('c')
                .value_name("SQL")
                .allow_hyphen_values(true)
                .help("The spec as text; its paths start at the working folder"),
        )
        .group(ArgGroup::new("source").args(["spec", "sql"]).required(true))
        .arg(
            Arg::new("param")
                .long("param")
                .value_name("NAME=VALUE")
                .action(ArgAction::Append)
                .value_parser(pair)
                .help("Give $NAME a value"),
        )
        .args(setting_flags(|_| true))
}

fn builder(matches: &ArgMatches) -> Builder {
    let mut builder = match matches.get_one::<PathBuf>("spec") {
        Some(path) => Loader::builder().spec_file(path),
        None => {
            Loader::builder().spec(matches.get_one::<String>("sql").cloned().unwrap_or_default())
        }
    };
    for (name, value) in matches.get_many::<(String, String)>("param").into_iter().flatten() {
        builder = builder.param(name, value);
    }
    for name in Setting::ALL.iter().map(|setting| setting.name).chain(["tuning"]) {
        if let Some(value) = matches.get_one::<String>(name) {
            builder = builder.set(name, value);
        }
    }
    builder
}
