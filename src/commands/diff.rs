//! `ptprof diff`: compares two recordings.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use ptprof_analysis::ProfileOptions;
use ptprof_analysis::diff::{Diff, Snapshot};
use ptprof_analysis::output;

use super::reading::ReadOptions;
use crate::output_file::write_to;
use crate::terminal::{say, screen_of};

/// The exit status when `--fail-above` fails.
const FAILED_GATE: u8 = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// The recording from before the change
    old: PathBuf,

    /// The recording from after it
    new: PathBuf,

    /// Exit with status 3 if instructions grew by more than this, or a recording is incomplete
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent, allow_negative_numbers = true)]
    fail_above: Option<f64>,

    /// Print every change, as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    read: ReadOptions,
}

pub fn execute(
    Arguments { old, new, fail_above, json, read }: Arguments,
) -> anyhow::Result<ExitCode> {
    let snapshot = |path: &Path| {
        read.analyse(path, |analysis| {
            let profile = read.profile(analysis, &ProfileOptions::default());
            Ok(Snapshot::new(analysis, &profile.with_context(|| path.display().to_string())?))
        })
    };
    let diff = Diff::new(&snapshot(&old)?, &snapshot(&new)?);
    let written = write_to(Path::new("-"), |out| match json {
        true => output::write_json(&diff, out),
        false => output::diff::write(&diff, &screen_of(&std::io::stdout()), out),
    });
    // A closed pipe must not open the gate.
    match fail_above.and_then(|limit| failure(&diff, limit)) {
        Some(reason) => {
            say(format_args!("--fail-above: {reason}"));
            Ok(FAILED_GATE.into())
        }
        None => written.map(|()| ExitCode::SUCCESS),
    }
}

fn failure(diff: &Diff, limit: f64) -> Option<String> {
    if !diff.old.is_complete || !diff.new.is_complete {
        return Some("a recording is incomplete, so the totals cannot be compared".into());
    }
    let growth = diff.change_percent.unwrap_or(if diff.change > 0 { f64::INFINITY } else { 0.0 });
    (growth > limit).then(|| format!("instructions changed by {growth:+.2}%, more than {limit}%"))
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse::<f64>();
    number.ok().filter(|number| number.is_finite()).ok_or("expected a percentage such as 2 or 0.5")
}
