//! `ptprof annotate`: one function's source and disassembly, with counts.

use std::path::Path;
use std::process::ExitCode;

use anyhow::bail;
use ptprof_analysis::ProfileOptions;
use ptprof_analysis::output::annotate::{self, Subject};
use ptprof_analysis::symbols::shorten;

use super::reading::{Input, ReadOptions, function_name};
use crate::output_file::write_to;
use crate::terminal::{say, screen_of};

const LISTED_CANDIDATES: usize = 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// The function's name, or part of it; inlined functions count too
    #[arg(value_parser = function_name())]
    function: String,

    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    read: ReadOptions,
}

pub fn execute(Arguments { function, input, read }: Arguments) -> anyhow::Result<ExitCode> {
    read.analyse(input.path(), |analysis| {
        let profile = read.profile(analysis, &ProfileOptions::default())?;
        let screen = screen_of(&std::io::stdout());
        match &Subject::candidates(analysis, &profile, &function)[..] {
            [] => {
                bail!("no function that ran matches {function}; `ptprof report --json` lists them")
            }
            [subject] => write_to(Path::new("-"), |out| {
                annotate::write(analysis, &profile, subject, &read.sources(), &screen, out)
            })?,
            candidates => {
                let count = candidates.len();
                say(format_args!("{count} functions match {function}; give more of the name:"));
                for Subject { name, instructions, .. } in candidates.iter().take(LISTED_CANDIDATES)
                {
                    say(format_args!("  {} ({instructions} instructions)", shorten(name, 500)));
                }
                if count > LISTED_CANDIDATES {
                    say(format_args!("  and {} more", count - LISTED_CANDIDATES));
                }
                return Ok(ExitCode::FAILURE);
            }
        }
        Ok(ExitCode::SUCCESS)
    })
}
