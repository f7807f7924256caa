//! `ptprof record`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::ensure;
use clap::ValueHint;
use indicatif::HumanBytes;
use ptprof_analysis::symbols::demangle;
use ptprof_recorder::{BackendChoice, HardwareOptions, Options, Outcome, Output, Progress, Target};

use crate::terminal::{Meter, say};

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to write the recording; the previous one is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = super::DEFAULT_RECORDING)]
    output: PathBuf,

    #[command(flatten)]
    recording: RecordOptions,
}

/// What to record and how: the options that `record` and `run` share.
#[derive(clap::Args)]
#[command(next_help_heading = "Recording")]
pub struct RecordOptions {
    /// Which recorder to use
    #[arg(long, value_enum, default_value = "auto")]
    backend: Backend,

    /// Stop tracing when the recording reaches this size; the program runs on
    #[arg(long, value_name = "SIZE", default_value = "20G", value_parser = parse_size)]
    max_size: u64,

    /// Leave out objects that have a build id; reports then need them on disk
    #[arg(long)]
    no_embed: bool,

    /// Make every return a TIP packet, for comparisons with decoders that need that
    #[arg(long, hide = true)]
    no_return_compression: bool,

    /// Attach to a running process, until it ends or Ctrl-C
    #[arg(short, long, conflicts_with = "command", help_heading = HARDWARE)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i32::MAX as i64))]
    pid: Option<u32>,

    /// With --pid, stop after this long
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, help_heading = HARDWARE)]
    #[arg(requires = "pid", conflicts_with = "command")]
    duration: Option<Duration>,

    /// Keep only the last stretch, written at the end, at a crash and at each SIGUSR2
    #[arg(long, help_heading = HARDWARE)]
    snapshot: bool,

    /// Trace only this function's own code; FUNCTION@FILE for one in a library
    #[arg(long, value_name = "FUNCTION", help_heading = HARDWARE)]
    filter: Vec<OsString>,

    /// Count cycles, for finer times and a trace several times larger
    #[arg(long, help_heading = HARDWARE)]
    cycles: bool,

    /// Trace the kernel too; needs root
    #[arg(long, help_heading = HARDWARE)]
    kernel: bool,

    /// Trace buffer for each CPU [default: the most that the lock limit allows]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = HARDWARE)]
    buffer_size: Option<u64>,

    /// Never pause the program when writing falls behind; trace may then be lost
    #[arg(long, help_heading = HARDWARE)]
    no_throttle: bool,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required_unless_present = "pid", trailing_var_arg = true)]
    #[arg(value_hint = ValueHint::CommandWithArguments, help_heading = None)]
    command: Vec<OsString>,
}

/// The meter shares the terminal with the program, so it is drawn only when the file has grown
/// by this much. An interactive program that waits for input is then left alone.
const METER_STEP: u64 = 32 << 20;

const HARDWARE: &str = "Recording with Intel PT only";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Backend {
    /// Intel PT if it can be used, else software
    Auto,
    /// Intel PT
    Hardware,
    /// A translator that runs on any x86-64 processor
    Software,
}

pub fn execute(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let outcome = arguments.recording.record(&arguments.output)?;
    announce(&arguments.output, &outcome);
    Ok((outcome.status as u8).into())
}

impl RecordOptions {
    /// Records into `path`, showing progress and warning if the recording is incomplete.
    pub fn record(self, path: &Path) -> anyhow::Result<Outcome> {
        let output = Output { embed: !self.no_embed, max_size: self.max_size, ..output_at(path)? };
        let backend = match self.backend {
            Backend::Auto => BackendChoice::Auto,
            Backend::Hardware => BackendChoice::Hardware,
            Backend::Software => BackendChoice::Software,
        };
        let hardware = HardwareOptions {
            snapshot: self.snapshot,
            filters: self.filter,
            cycles: self.cycles,
            kernel: self.kernel,
            buffer_size: self.buffer_size,
            no_throttle: self.no_throttle,
        };
        let target = match self.pid {
            Some(pid) => Target::Process { pid, duration: self.duration },
            None => Target::Command(self.command),
        };
        let meter = Meter::new("recording", None);
        let shown = AtomicU64::new(0);
        let show = |progress: Progress| match progress {
            Progress::Size(size) if size >= shown.load(Relaxed) + METER_STEP => {
                shown.store(size, Relaxed);
                meter.set(size);
            }
            Progress::Size(_) => {}
            Progress::Notice(notice) => meter.say(notice),
        };
        let outcome = ptprof_recorder::record(
            target,
            &Options {
                output,
                backend,
                hardware,
                no_return_compression: self.no_return_compression,
                demangle,
            },
            &show,
        )?;
        if let Some(reason) = &outcome.incomplete {
            meter.say(format_args!("warning: the recording is incomplete: {reason}"));
        }
        Ok(outcome)
    }
}

/// Tells the user where the recording is.
pub fn announce(path: &Path, outcome: &Outcome) {
    say(format_args!("wrote {} ({})", path.display(), HumanBytes(outcome.size)));
}

/// A self-contained recording at `path`.
pub fn output_at(path: &Path) -> anyhow::Result<Output> {
    ensure!(path != Path::new("-"), "a recording cannot go to standard output: give -o a file");
    Ok(Output::new(path))
}

/// A number of bytes, with K, M, G or T for powers of 1024.
fn parse_size(text: &str) -> Result<u64, &'static str> {
    const EXPECTED: &str = "expected a size such as 512K, 64M or 1.5G";
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 1,
        "M" | "MB" | "MIB" => 2,
        "G" | "GB" | "GIB" => 3,
        "T" | "TB" | "TIB" => 4,
        _ => return Err(EXPECTED),
    };
    let size = number.trim().parse::<f64>().map_err(|_| EXPECTED)? * 1024f64.powi(power);
    if size >= 4096.0 { Ok(size as u64) } else { Err("the smallest size is 4K") }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|&seconds| seconds > 0.0);
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("expected a positive number of seconds")
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_powers_of_1024() {
        assert_eq!(parse_size("4096"), Ok(4096));
        assert_eq!(parse_size("16k"), Ok(16 << 10));
        assert_eq!(parse_size("1.5GiB"), Ok(3 << 29));
        assert_eq!(parse_size("20G"), Ok(ptprof_recorder::Output::DEFAULT_MAX_SIZE));
        for bad in ["", "M", "-1M", "0", "12X", "nan", "inf"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }
}
