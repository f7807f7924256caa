//! What every command that reads a recording has in common.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use ptprof_analysis::output::incompleteness;
use ptprof_analysis::symbols::{SymbolOptions, Symbols};
use ptprof_analysis::{Analysis, Profile, ProfileOptions, Scope, SourceFinder, ThreadGap};
use ptprof_decoder::{Decoder, OpenOptions, Recording, ThreadId};

use super::DEFAULT_RECORDING;
use crate::terminal::{self, Meter};

/// Bytes that are not UTF-8 become U+FFFD, as they do in symbols.
pub fn function_name() -> impl TypedValueParser<Value = String> {
    OsStringValueParser::new().map(|name| name.to_string_lossy().into_owned())
}

/// Names the recording.
#[derive(clap::Args)]
pub struct Input {
    /// The recording, from `ptprof record` or `perf record` [default: ptprof.data]
    #[arg(value_name = "FILE")]
    file: Option<PathBuf>,

    /// The same as FILE, as perf spells it
    #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
    input: Option<PathBuf>,
}

impl Input {
    pub fn path(&self) -> &Path {
        self.file.as_deref().or(self.input.as_deref()).unwrap_or(Path::new(DEFAULT_RECORDING))
    }
}

/// A stretch of each thread's clock.
#[derive(clap::Args)]
pub struct Window {
    /// Begin at this clock: the number of instructions that the thread has executed
    #[arg(long, value_name = "CLOCK")]
    from: Option<u64>,

    /// End before this clock
    #[arg(long, value_name = "CLOCK")]
    to: Option<u64>,
}

impl Window {
    pub fn clocks(&self) -> anyhow::Result<Range<u64>> {
        let clocks = self.from.unwrap_or(0)..self.to.unwrap_or(u64::MAX);
        ensure!(
            !clocks.is_empty(),
            "the range of clocks is empty; --to must be greater than --from"
        );
        Ok(clocks)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reading")]
pub struct ReadOptions {
    /// Decode on this many cores [default: all]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,

    /// Look only at this process
    #[arg(long, value_name = "PID")]
    process: Option<u32>,

    /// Look only at this thread
    #[arg(long, value_name = "TID")]
    thread: Option<u32>,

    /// Look only at what runs while this function is on the stack
    #[arg(long, value_name = "FUNCTION", value_parser = function_name())]
    within: Option<String>,

    /// Look for the recorded machine's files under this folder
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,

    /// Fail if the trace has a gap or is incomplete
    #[arg(long)]
    strict: bool,

    /// What decodes the trace; Intel's libipt is far slower, and serves as a check
    #[cfg(feature = "libipt")]
    #[arg(long, value_name = "NAME", value_parser = ["ptprof", "libipt"], default_value = "ptprof")]
    decoder: String,
}

impl ReadOptions {
    fn open_options(&self) -> OpenOptions {
        let decoder = Decoder::Own;
        #[cfg(feature = "libipt")]
        let decoder = if self.decoder == "libipt" { Decoder::Libipt } else { decoder };
        OpenOptions { symfs: self.symfs.clone(), decoder }
    }

    /// Opens a recording and hands it to `work`, with the scope set and progress shown.
    pub fn analyse<T>(
        &self,
        path: &Path,
        work: impl FnOnce(&mut Analysis<'_>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        if let Some(symfs) = self.symfs.as_ref().filter(|symfs| !symfs.is_dir()) {
            terminal::say(format_args!("warning: --symfs {} is not a folder", symfs.display()));
        }
        if let Some(jobs) = self.jobs {
            // It fails for a second recording, as the pool is there by then.
            _ = rayon::ThreadPoolBuilder::new().num_threads(jobs.into()).build_global();
        }
        let recording = Recording::open(path, &self.open_options())?;
        let symbols = Symbols::new(
            &recording,
            &SymbolOptions { symfs: self.symfs.clone(), ..SymbolOptions::default() },
        );
        let pass = Mutex::new(None);
        let progress = |bytes, total| {
            let mut pass = pass.lock().expect("no worker has panicked");
            let (meter, done) =
                pass.get_or_insert_with(|| (Meter::new("decoding", Some(total)), 0));
            *done += bytes;
            meter.set(*done);
            pass.take_if(|(_, done)| *done >= total);
        };

        let mut analysis = Analysis::new(&recording, &symbols);
        analysis.scope = Scope { threads: self.threads(&recording)?, within: self.within.clone() };
        analysis.jobs =
            self.jobs.and_then(|jobs| NonZeroUsize::new(jobs.into())).unwrap_or(analysis.jobs);
        analysis.shares_code = true;
        analysis.progress = Some(&progress);
        let result = work(&mut analysis);
        symbols
            .warnings()
            .iter()
            .for_each(|warning| terminal::say(format_args!("warning: {warning}")));
        result
    }

    /// The profile, after a warning if it is not whole.
    pub fn profile(
        &self,
        analysis: &Analysis<'_>,
        options: &ProfileOptions,
    ) -> anyhow::Result<Profile> {
        let profile = analysis.profile(options);
        self.check_whole(analysis, &profile.gaps)?;
        self.check_has_run(profile.total.instructions > 0)?;
        Ok(profile)
    }

    /// Fails if `--within` is why nothing ran.
    pub fn check_has_run(&self, has_run: bool) -> anyhow::Result<()> {
        if let Some(function) = self.within.as_ref().filter(|_| !has_run) {
            bail!(
                "no function named {function} ran, unless inlined; `ptprof report` lists those that did"
            );
        }
        Ok(())
    }

    pub fn sources(&self) -> SourceFinder {
        SourceFinder { symfs: self.symfs.clone() }
    }

    /// Warns of gaps or, with `--strict`, fails on them.
    pub fn check_whole(&self, analysis: &Analysis<'_>, gaps: &[ThreadGap]) -> anyhow::Result<()> {
        if let Some(reason) = incompleteness(analysis.recording, gaps) {
            ensure!(!self.strict, "the trace is incomplete: {reason}");
            terminal::say(format_args!("warning: the trace is incomplete: {reason}"));
        }
        Ok(())
    }

    fn threads(&self, recording: &Recording) -> anyhow::Result<Option<Vec<ThreadId>>> {
        let wanted = match (self.process, self.thread) {
            (None, None) => return Ok(None),
            (Some(pid), None) => format!("process {pid}"),
            (None, Some(tid)) => format!("thread {tid}"),
            (Some(pid), Some(tid)) => format!("thread {tid} in process {pid}"),
        };
        let threads = recording.threads().iter().zip(0..).filter(|(thread, _)| {
            self.process.is_none_or(|pid| pid == thread.pid)
                && self.thread.is_none_or(|tid| tid == thread.tid)
        });
        let threads: Vec<_> = threads.map(|(_, id)| ThreadId(id)).collect();
        ensure!(
            !threads.is_empty(),
            "the recording has no {wanted}; `ptprof report` lists its threads"
        );
        Ok(Some(threads))
    }
}
