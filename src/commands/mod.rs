//! One module for each subcommand.

mod annotate;
mod diff;
mod doctor;
mod import;
mod manual;
mod reading;
mod record;
mod report;
mod run;
mod tables;
mod trace;

use std::process::ExitCode;

/// Where a recording goes, and is looked for, unless the user names a file.
const DEFAULT_RECORDING: &str = "ptprof.data";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Record every branch that a program takes
    Record(record::Arguments),
    /// Summarise a recording, or write it in another format
    Report(report::Arguments),
    /// Record a program and report on it: a summary, and a Callgrind file or another format
    Run(run::Arguments),
    /// Show a function's source and disassembly, with counts
    Annotate(annotate::Arguments),
    /// Print what ran, in order: blocks, calls, instructions or packets
    Trace(trace::Arguments),
    /// Compare two recordings, and find the branches behind the change
    Diff(diff::Arguments),
    /// Make a recording of a raw Intel PT stream from another tool
    Import(import::Arguments),
    /// Show what this machine can record, and how to fix what it cannot
    Doctor,
    /// Print a completion script for a shell
    Completions(manual::CompletionArguments),
    /// Print the manual page, for `man -l -`
    Man,
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Command::Record(arguments) => record::execute(arguments),
            Command::Report(arguments) => report::execute(arguments),
            Command::Run(arguments) => run::execute(arguments),
            Command::Annotate(arguments) => annotate::execute(arguments),
            Command::Trace(arguments) => trace::execute(arguments),
            Command::Diff(arguments) => diff::execute(arguments),
            Command::Import(arguments) => import::execute(arguments),
            Command::Doctor => doctor::execute(),
            Command::Completions(arguments) => manual::completions(arguments),
            Command::Man => manual::man(),
        }
    }

    /// Such a command exits with the program's status, so its own failures are 125 to 127.
    pub fn runs_a_program(&self) -> bool {
        matches!(self, Command::Record(_) | Command::Run(_))
    }
}
