//! `ptprof report`: turns a recording into a summary or a file.

use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use ptprof_analysis::output::lcov::Coverage;
use ptprof_analysis::output::perfetto::Timeline;
use ptprof_analysis::output::stacks::Stacks;
use ptprof_analysis::output::summary::Summary;
use ptprof_analysis::output::{Screen, callgrind, write_json};
use ptprof_analysis::{Analysis, Profile, ProfileOptions, ThreadGap};
use ptprof_decoder::{Backend, ThreadId};

use super::reading::{Input, ReadOptions};
use super::tables::{self, TableOptions};
use crate::output_file::{self, is_stdout, write_to};
use crate::terminal::{say, screen_of};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    report: ReportOptions,

    #[command(flatten)]
    read: ReadOptions,
}

/// What to write and where: the options that `report` and `run` share.
#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct ReportOptions {
    /// Where to write the report; - is standard output
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,

    /// Write the summary as JSON, with every function [default: -]
    #[arg(long, group = "format")]
    json: bool,

    /// Write a Callgrind file, for KCachegrind and callgrind_annotate [default: callgrind.out.PID]
    #[arg(long, group = "format")]
    callgrind: bool,

    /// Write one Callgrind file for each thread, with -01, -02 and so on after the name
    #[arg(long, conflicts_with_all = ["json", "parquet", "flamegraph", "folded", "perfetto", "lcov"])]
    separate_threads: bool,

    #[command(flatten)]
    tables: TableOptions,

    /// Write an interactive flame graph [default: ptprof.svg]
    #[arg(long, group = "format")]
    flamegraph: bool,

    /// Write each call stack and its instructions on a line [default: -]
    #[arg(long, group = "format")]
    folded: bool,

    /// Write a timeline of calls, for ui.perfetto.dev [default: ptprof.pftrace]
    #[arg(long, group = "format")]
    perfetto: bool,

    /// With --perfetto, merge the shortest calls into their callers until this many are left
    #[arg(long, value_name = "N", requires = "perfetto")]
    #[arg(default_value_t = Timeline::DEFAULT_MAX_CALLS)]
    max_calls: usize,

    /// Write line, function and branch coverage, for genhtml [default: ptprof.info]
    #[arg(long, group = "format")]
    lcov: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Summary,
    Json,
    Callgrind,
    Parquet,
    FlameGraph,
    Folded,
    Perfetto,
    Lcov,
}

/// The command that wants a report.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    Report,
    /// Standard output is the program's, and the summary goes to standard error.
    Run,
}

pub fn execute(Arguments { input, report, read }: Arguments) -> anyhow::Result<ExitCode> {
    report.check(Caller::Report, Some(input.path()))?;
    read.analyse(input.path(), |analysis| report.write(analysis, &read, Caller::Report))?;
    Ok(ExitCode::SUCCESS)
}

impl ReportOptions {
    fn format(&self, caller: Caller) -> Format {
        let chosen = [
            (self.json, Format::Json),
            (self.tables.parquet, Format::Parquet),
            (self.flamegraph, Format::FlameGraph),
            (self.folded, Format::Folded),
            (self.perfetto, Format::Perfetto),
            (self.lcov, Format::Lcov),
            (self.callgrind || self.separate_threads || caller == Caller::Run, Format::Callgrind),
        ];
        chosen.into_iter().find(|it| it.0).map_or(Format::Summary, |it| it.1)
    }

    fn path(&self, caller: Caller, pid: u32) -> PathBuf {
        self.output.clone().unwrap_or_else(|| match (self.format(caller), caller) {
            (Format::Callgrind, _) => format!("callgrind.out.{pid}").into(),
            (Format::Parquet, _) => tables::DEFAULT_FOLDER.into(),
            (Format::FlameGraph, _) => "ptprof.svg".into(),
            (Format::Perfetto, _) => "ptprof.pftrace".into(),
            (Format::Lcov, _) => "ptprof.info".into(),
            (Format::Json, Caller::Run) => "ptprof.json".into(),
            (Format::Folded, Caller::Run) => "ptprof.folded".into(),
            (Format::Summary | Format::Json | Format::Folded, _) => "-".into(),
        })
    }

    /// Finds what would keep the report from being written, before the work begins.
    pub fn check(&self, caller: Caller, recording: Option<&Path>) -> anyhow::Result<()> {
        let path = self.path(caller, 0);
        ensure!(
            !(self.separate_threads && is_stdout(&path)),
            "--separate-threads writes several files; give -o a file name"
        );
        if self.tables.parquet {
            self.tables.check(&path)?;
        }
        match self.tables.parquet || self.separate_threads {
            true => output_file::check(&path, recording),
            false => output_file::check_file(&path, recording),
        }
    }

    pub fn write(
        &self,
        analysis: &mut Analysis<'_>,
        read: &ReadOptions,
        caller: Caller,
    ) -> anyhow::Result<()> {
        let (format, info) = (self.format(caller), analysis.recording.info());
        let path = self.path(caller, info.pid);
        let options = ProfileOptions {
            // The software recorder stretches time, unevenly.
            time: format == Format::Callgrind && info.backend != Backend::Software,
            ..ProfileOptions::default()
        };
        // The others make passes of their own.
        let is_profiled = matches!(format, Format::Summary | Format::Json | Format::Lcov)
            || format == Format::Callgrind && !self.separate_threads;
        let check = |gaps: &[ThreadGap], is_empty: bool| match caller {
            Caller::Report => {
                read.check_whole(analysis, gaps).and_then(|()| read.check_has_run(!is_empty))
            }
            Caller::Run => Ok(()),
        };
        let profile = match is_profiled || caller == Caller::Run {
            true => read.profile(analysis, &options)?,
            false => Profile::default(),
        };
        if caller == Caller::Run {
            // There is nowhere to report a failure of standard error.
            let screen = screen_of(&io::stderr());
            let screen = Screen { height: screen.height - 2, ..screen };
            let mut out = io::BufWriter::new(io::stderr());
            _ = Summary::new(analysis, &profile).write_text(&screen, &mut out);
        }

        // The process ends after this, which is quicker than freeing its many parts.
        let profile = ManuallyDrop::new(profile);
        match format {
            Format::Summary => {
                let screen =
                    if is_stdout(&path) { screen_of(&io::stdout()) } else { Screen::default() };
                save(&path, |out| Summary::new(analysis, &profile).write_text(&screen, out))
            }
            Format::Json => save(&path, |out| write_json(&Summary::new(analysis, &profile), out)),
            Format::Callgrind if self.separate_threads => {
                each_thread(analysis, read, &options, &path)
            }
            Format::Callgrind => save(&path, |out| callgrind::write(analysis, &profile, out)),
            Format::FlameGraph | Format::Folded => {
                let stacks = Stacks::new(analysis, (caller == Caller::Run).then_some(&*profile));
                check(stacks.gaps(), stacks.is_empty())?;
                save(&path, |out| match format {
                    Format::Folded => stacks.write_folded(out),
                    _ => stacks.write_flame_graph(out),
                })
            }
            Format::Perfetto => {
                let timeline = Timeline::new(analysis, self.max_calls);
                check(&timeline.gaps(), timeline.is_empty())?;
                timeline.notes().iter().for_each(say);
                save(&path, |out| timeline.write(out))
            }
            Format::Parquet => self.tables.write(analysis, read, &path),
            Format::Lcov => coverage(analysis, read, &profile, &path),
        }
    }
}

fn save(
    path: &Path,
    write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
) -> anyhow::Result<()> {
    write_to(path, write)?;
    if !is_stdout(path) {
        say(format_args!("wrote {}", path.display()));
    }
    Ok(())
}

fn each_thread(
    analysis: &mut Analysis<'_>,
    read: &ReadOptions,
    options: &ProfileOptions,
    path: &Path,
) -> anyhow::Result<()> {
    let all = || (0..analysis.recording.threads().len() as u32).map(ThreadId).collect();
    let mut has_run = false;
    for thread in analysis.scope.threads.clone().unwrap_or_else(all) {
        analysis.scope.threads = Some(vec![thread]);
        let profile = analysis.profile(options);
        read.check_whole(analysis, &profile.gaps)?;
        if profile.total.instructions > 0 {
            let mut path = path.as_os_str().to_owned();
            path.push(format!("-{:02}", thread.0 + 1));
            save(path.as_ref(), |out| callgrind::write(analysis, &profile, out))?;
            has_run = true;
        }
    }
    read.check_has_run(has_run)
}

fn coverage(
    analysis: &Analysis<'_>,
    read: &ReadOptions,
    profile: &Profile,
    path: &Path,
) -> anyhow::Result<()> {
    let coverage = Coverage::new(analysis, profile, &read.sources());
    ensure!(
        !coverage.is_empty(),
        "no source file of the code that ran was found; build with -g, or give --symfs"
    );
    if let Some(first) = coverage.missing_files.first() {
        let count = coverage.missing_files.len();
        say(format_args!(
            "left out source files that are not on this machine: {count}, such as {first}"
        ));
    }
    save(path, |out| coverage.write(out))
}
