//! `ptprof report`: turns a recording into a summary or a file.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use ptprof_analysis::output::callgrind;
use ptprof_analysis::{Analysis, ProfileOptions};
use ptprof_decoder::{Backend, ThreadId};

use super::reading::{Input, ReadOptions};
use super::tables::TableOptions;
use crate::output_file::{is_stdout, write_to};
use crate::terminal;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    report: ReportOptions,

    #[command(flatten)]
    read: ReadOptions,
}

#[derive(clap::Args)]
pub struct ReportOptions {
    /// Write a Callgrind file, for KCachegrind and callgrind_annotate [default: callgrind.out.PID]
    #[arg(long, group = "format")]
    callgrind: bool,

    /// Write one Callgrind file for each thread, with -01, -02 and so on after the name
    #[arg(long)]
    separate_threads: bool,

    #[command(flatten)]
    tables: TableOptions,

    /// Where to write the report; - is standard output
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
}

pub fn execute(Arguments { input, report, read }: Arguments) -> anyhow::Result<ExitCode> {
    read.analyse(input.path(), |analysis| {
        if report.tables.parquet {
            return report.tables.write(analysis, &read, report.output.as_deref());
        }
        report.write_callgrind(analysis, &read)
    })?;
    Ok(ExitCode::SUCCESS)
}

impl ReportOptions {
    fn write_callgrind(
        &self,
        analysis: &mut Analysis<'_>,
        read: &ReadOptions,
    ) -> anyhow::Result<()> {
        let info = analysis.recording.info();
        let path =
            self.output.clone().unwrap_or_else(|| format!("callgrind.out.{}", info.pid).into());
        // The software recorder stretches time, unevenly.
        let options =
            ProfileOptions { time: info.backend != Backend::Software, ..ProfileOptions::default() };
        let write = |analysis: &Analysis<'_>, path: &Path| {
            let profile = read.profile(analysis, &options)?;
            write_to(path, |out| callgrind::write(analysis, &profile, out))?;
            if !is_stdout(path) {
                terminal::say(format_args!("wrote {}", path.display()));
            }
            Ok(())
        };
        if !self.separate_threads {
            return write(analysis, &path);
        }
        ensure!(!is_stdout(&path), "--separate-threads writes several files; give -o a file name");
        let all = || (0..analysis.recording.threads().len() as u32).map(ThreadId).collect();
        for thread in analysis.scope.threads.clone().unwrap_or_else(all) {
            let mut path = path.clone().into_os_string();
            path.push(format!("-{:02}", thread.0 + 1));
            analysis.scope.threads = Some(vec![thread]);
            write(analysis, path.as_ref())?;
        }
        Ok(())
    }
}
