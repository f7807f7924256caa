//! `ptprof completions` and `ptprof man`, both made from the argument definitions.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::CommandFactory;
use clap_mangen::Man;

use crate::output_file::write_to;

#[derive(clap::Args)]
pub struct CompletionArguments {
    /// The shell to complete for
    shell: clap_complete::Shell,
}

pub fn completions(arguments: CompletionArguments) -> anyhow::Result<ExitCode> {
    // The generator panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut crate::Cli::command(), "ptprof", &mut script);
    write_to(Path::new("-"), |out| out.write_all(&script))?;
    Ok(ExitCode::SUCCESS)
}

/// One page, with a section for each subcommand.
pub fn man() -> anyhow::Result<ExitCode> {
    let mut command = crate::Cli::command().disable_help_subcommand(true);
    command.build();
    let mut page = Vec::new();
    let top = Man::new(command.clone());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    for subcommand in command.get_subcommands() {
        writeln!(page, ".SH \"PTPROF {}\"", subcommand.get_name().to_uppercase())?;
        let mut sections = Vec::new();
        let part = Man::new(subcommand.clone());
        part.render_synopsis_section(&mut sections)?;
        part.render_description_section(&mut sections)?;
        part.render_options_section(&mut sections)?;
        page.extend(String::from_utf8(sections)?.replace("\n.SH ", "\n.SS ").bytes());
    }
    top.render_version_section(&mut page)?;
    write_to(Path::new("-"), |out| out.write_all(&page))?;
    Ok(ExitCode::SUCCESS)
}
