//! `ptprof trace`: prints the sequence of what ran.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;

use ptprof_analysis::output::trace::{self, TraceOptions, Unit};

use super::reading::{Input, ReadOptions, Window};
use crate::output_file::{Draft, check_file, is_stdout};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    input: Input,

    /// Each block, with the exit that it took [default]
    #[arg(long, group = "unit")]
    blocks: bool,

    /// Each basic block; takes a first pass
    #[arg(long, group = "unit")]
    basic_blocks: bool,

    /// A tree of calls, with call sites and costs
    #[arg(long, group = "unit")]
    calls: bool,

    /// Each instruction, with its run-time address first
    #[arg(long, group = "unit")]
    instructions: bool,

    /// The Intel PT packets
    #[arg(long, group = "unit", conflicts_with_all = ["ids", "from", "to", "last", "within"])]
    packets: bool,

    /// Add the ids that the tables use; takes a first pass
    #[arg(long)]
    ids: bool,

    #[command(flatten)]
    window: Window,

    /// Only the last N lines of each thread, and the calls that it was still in
    #[arg(long, value_name = "N")]
    last: Option<NonZeroU64>,

    /// Where to write; - is standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,

    #[command(flatten)]
    read: ReadOptions,
}

pub fn execute(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let Arguments { input, ids, last, output, read, .. } = &arguments;
    let unit = match arguments {
        Arguments { basic_blocks: true, .. } => Unit::BasicBlocks,
        Arguments { calls: true, .. } => Unit::Calls,
        Arguments { instructions: true, .. } => Unit::Instructions,
        _ => Unit::Blocks,
    };
    let options = TraceOptions { unit, ids: *ids, clocks: arguments.window.clocks()?, last: *last };
    check_file(output, Some(input.path()))?;
    read.analyse(input.path(), |analysis| {
        analysis.shares_code = !options.shows_addresses();
        let profile = options.first_pass(analysis).map(|pass| read.profile(analysis, &pass));
        let profile = profile.transpose()?;
        if is_stdout(output) && last.is_none() {
            // A meter would be drawn among the lines, or over a pager.
            analysis.progress = None;
        }
        let mut gaps = Vec::new();
        let draft = Draft::write(output, |out| {
            gaps = match arguments.packets {
                true => trace::write_packets(analysis, out)?,
                false => trace::write(analysis, &options, profile.as_ref(), out)?,
            };
            Ok(())
        })?;
        // A first pass has said all there is to say.
        if profile.is_none() {
            read.check_whole(analysis, &gaps)?;
        }
        draft.publish()?;
        Ok(ExitCode::SUCCESS)
    })
}
