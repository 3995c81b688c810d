//! `loader cluster scheduler` and `loader cluster executor`.

use clap::{Arg, ArgMatches, value_parser};

use crate::Failure;
use crate::args::setting_flags;
use crate::progress::Display;

pub fn command() -> clap::Command {
    let address =
        |name: &'static str, help| Arg::new(name).long(name).value_name("HOST:PORT").help(help);
    let scheduler = clap::Command::new("scheduler")
        .about("Deal the work of loader prepare --cluster to executors")
        .arg(address("listen", "Where to listen [default: 127.0.0.1:50050]"))
        .arg(
            Arg::new("executor-timeout")
                .long("executor-timeout")
                .value_name("SECONDS")
                .value_parser(value_parser!(u64).range(3..=86_400))
                .help("How long an executor may be silent before its work goes to others [default: 30]"),
        );
    let executor = clap::Command::new("executor")
        .about("Run the tasks of builds inside a memory limit")
        .arg(address("scheduler", "The scheduler to join").required(true))
        .arg(address(
            "listen",
            "Where to listen, on that port and the next [default: free ports of 127.0.0.1]",
        ))
        .arg(
            Arg::new("advertise")
                .long("advertise")
                .value_name("HOST")
                .help("The host under which the others reach it [default: the one it listens on]"),
        )
        .args(
            setting_flags(|name| OWN_SETTINGS.contains(&name))
                .map(|flag| flag.help_heading("Settings")),
        );
    clap::Command::new("cluster")
        .about("Start a server of a cluster. Without SQL_LOADER_CLUSTER_SECRET, whoever can reach its ports can read what the executors can")
        .subcommand_required(true)
        .subcommands([scheduler, executor])
}

const OWN_SETTINGS: [&str; 5] = ["memory", "threads", "spill_dir", "max_spill", "tuning"];

#[cfg(feature = "cluster")]
pub fn serve(matches: &ArgMatches, display: &Display) -> Result<(), Failure> {
    use sql_loader::{Executor, Scheduler};

    let Some((server, matches)) = matches.subcommand() else { return Ok(()) };
    let text = |name| matches.get_one::<String>(name).into_iter();
    let display = display.clone();
    let log = move |line: &str| display.say(line);
    if server == "scheduler" {
        let timeout =
            matches.get_one("executor-timeout").copied().map(std::time::Duration::from_secs);
        let scheduler = text("listen").fold(Scheduler::default(), Scheduler::listen);
        return Ok(timeout.into_iter().fold(scheduler, Scheduler::executor_timeout).run(log)?);
    }
    let mut executor = Executor::new(text("scheduler").cloned().collect::<String>());
    executor = text("listen").fold(executor, Executor::listen);
    executor = text("advertise").fold(executor, Executor::advertise);
    for name in OWN_SETTINGS {
        executor = text(name).fold(executor, |executor, value| executor.set(name, value));
    }
    Ok(executor
        .limit_whole_process(crate::guard::enforce)
        .reclaim_with(crate::trim::trim_code)
        .run(log)?)
}

#[cfg(not(feature = "cluster"))]
pub fn serve(_: &ArgMatches, _: &Display) -> Result<(), Failure> {
    Err(Failure::Usage(
        "this program was built without a cluster\nhelp: install it with --features cluster".into(),
    ))
}
