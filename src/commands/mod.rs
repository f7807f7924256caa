//! One module for each subcommand.

mod doctor;
mod import;
mod manual;
mod reading;
mod record;
mod report;
mod tables;

use std::process::ExitCode;

/// Where a recording goes, and is looked for, unless the user names a file.
const DEFAULT_RECORDING: &str = "ptprof.data";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Record every branch that a program takes
    Record(record::Arguments),
    /// Summarise a recording, or write it in another format
    Report(report::Arguments),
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
            Command::Import(arguments) => import::execute(arguments),
            Command::Doctor => doctor::execute(),
            Command::Completions(arguments) => manual::completions(arguments),
            Command::Man => manual::man(),
        }
    }

    /// Such a command exits with the program's status, so its own failures are 125 to 127.
    pub fn runs_a_program(&self) -> bool {
        matches!(self, Command::Record(_))
    }
}
