//! One module for each subcommand.

mod record;

use std::process::ExitCode;

/// Where a recording goes, and is looked for, unless the user names a file.
const DEFAULT_RECORDING: &str = "ptprof.data";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Record every branch that a program takes
    Record(record::Arguments),
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Command::Record(arguments) => record::execute(arguments),
        }
    }

    /// Such a command exits with the program's status, so its own failures are 125 to 127.
    pub fn runs_a_program(&self) -> bool {
        matches!(self, Command::Record(_))
    }
}
