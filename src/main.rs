//! The `ptprof` command: arguments, progress and messages.

#![forbid(unsafe_code)]

mod commands;
mod output_file;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

/// An exact profiler built on Intel Processor Trace, with a software recorder for other machines.
#[derive(Parser)]
#[command(name = "ptprof", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let runs_a_program = command.runs_a_program();
    command.execute().unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        terminal::say(format_args!("{error:#}"));
        match error.downcast_ref::<ptprof_recorder::Error>() {
            Some(error) if runs_a_program => error.exit_status().into(),
            None if runs_a_program => 125.into(),
            _ => ExitCode::FAILURE,
        }
    })
}

/// A reader that has seen enough, such as `head`, is no failure.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    causes.any(|cause| cause.kind() == std::io::ErrorKind::BrokenPipe)
}
