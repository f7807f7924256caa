//! `ptprof run`: records a program and reports on it, as `valgrind --tool=callgrind` does.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use super::reading::ReadOptions;
use super::record::RecordOptions;
use super::report::{Caller, ReportOptions};

#[derive(clap::Args)]
pub struct Arguments {
    /// Keep the recording, as this file
    #[arg(long, value_name = "FILE")]
    keep: Option<PathBuf>,

    #[command(flatten)]
    report: ReportOptions,

    #[command(flatten)]
    read: ReadOptions,

    #[command(flatten)]
    recording: RecordOptions,
}

pub fn execute(Arguments { keep, report, read, recording }: Arguments) -> anyhow::Result<ExitCode> {
    report.check(Caller::Run, keep.as_deref())?;
    let (path, folder) = match keep {
        Some(path) => (path, None),
        None => {
            // Not the usual temporary folder, which is often held in memory, nor the current one,
            // where the program would see it.
            let builder = tempfile::Builder::new().prefix("ptprof-").clone();
            let large = std::env::var_os("TMPDIR").unwrap_or_else(|| "/var/tmp".into());
            let folder = builder.tempdir_in(large).or_else(|_| builder.tempdir());
            let folder =
                folder.context("cannot make a temporary folder; set TMPDIR or give --keep")?;
            (folder.path().join(super::DEFAULT_RECORDING), Some(folder))
        }
    };
    let outcome = recording.record(&path)?;
    let written = read.analyse(&path, |analysis| {
        // The recording is mapped by now. Deleting it here leaves nothing behind after a Ctrl-C.
        drop(folder);
        report.write(analysis, &read, Caller::Run)
    });
    match written {
        Err(error) if !crate::is_closed_pipe(&error) => Err(error),
        _ => Ok((outcome.status as u8).into()),
    }
}
