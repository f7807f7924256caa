//! `ptprof import`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{OsStringValueParser, TypedValueParser};
use ptprof_recorder::Import;

use super::record::{announce, output_at};

#[derive(clap::Args)]
#[command(after_help = "Numbers are decimal, or hexadecimal after 0x.")]
pub struct Arguments {
    /// The packets, as simple-pt, LLDB or ptxed keep them
    #[arg(long, value_name = "RAW")]
    pt: PathBuf,

    /// An ELF file that ran; BASE is where its lowest segment was loaded
    #[arg(long, value_name = "FILE[:BASE]", value_parser = OsStringValueParser::new().map(placed))]
    elf: Vec<(PathBuf, Option<u64>)>,

    /// A file of bare code, and its address
    #[arg(long, value_name = "FILE:ADDRESS", value_parser = OsStringValueParser::new().try_map(raw))]
    raw: Vec<(PathBuf, u64)>,

    /// The processor that traced, so that its errata are allowed for
    #[arg(long, value_name = "FAMILY/MODEL[/STEPPING]", value_parser = processor)]
    cpu: Option<(u32, u32, u32)>,

    /// For a ring that was saved as it lay in memory, the offset of its oldest byte
    #[arg(long, value_name = "OFFSET", default_value = "0", value_parser = number)]
    wrap: u64,

    /// Where to write the recording; the previous one is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = super::DEFAULT_RECORDING)]
    output: PathBuf,
}

pub fn execute(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let Arguments { pt, elf, raw, cpu, wrap, output } = arguments;
    let import = Import { trace: pt, wrap_offset: wrap, elf_files: elf, raw_files: raw, cpu };
    let outcome = ptprof_recorder::import(&import, &output_at(&output)?)?;
    if let Some(reason) = &outcome.incomplete {
        anyhow::bail!("{} holds only part of the stream: {reason}", output.display());
    }
    announce(&output, &outcome);
    Ok(ExitCode::SUCCESS)
}

fn number(text: &str) -> Result<u64, std::num::ParseIntError> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16))
}

/// Splits a trailing `:NUMBER` from a path.
fn placed(argument: OsString) -> (PathBuf, Option<u64>) {
    let split = || {
        let mut parts = argument.as_bytes().rsplitn(2, |&byte| byte == b':');
        let address = number(std::str::from_utf8(parts.next()?).ok()?).ok()?;
        Some((OsStr::from_bytes(parts.next()?).into(), Some(address)))
    };
    split().unwrap_or((argument.into(), None))
}

fn raw(argument: OsString) -> Result<(PathBuf, u64), &'static str> {
    let (path, address) = placed(argument);
    Ok((path, address.ok_or("expected a file and an address, such as code.bin:0x401000")?))
}

fn processor(text: &str) -> Result<(u32, u32, u32), &'static str> {
    let fields = text.split('/').map(|field| u32::try_from(number(field).ok()?).ok());
    match fields.collect::<Option<Vec<_>>>().as_deref() {
        Some(&[family, model]) => Ok((family, model, 0)),
        Some(&[family, model, stepping]) => Ok((family, model, stepping)),
        _ => Err("expected a family and a model, such as 6/94"),
    }
}
