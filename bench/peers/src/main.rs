//! Runs one of ptprof's peers on a recording that the benchmark has unpacked into a folder of
//! `N.pt` streams and `ADDRESS.code` pieces, and prints a count that shows what it saw.
//!
//! The peers are spared the perf.data container and the ELF files, and write no report.

mod iptr;
mod libipt;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use memmap2::Mmap;

use crate::libipt::Libipt;

/// Executable memory.
struct Code {
    address: u64,
    path: PathBuf,
    bytes: Mmap,
}

/// An unpacked recording.
#[derive(Default)]
struct Trace {
    streams: Vec<Mmap>,
    code: Vec<Code>,
}

impl Trace {
    fn open(folder: &Path) -> Result<Self> {
        let mut trace = Trace::default();
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            // SAFETY: the benchmark does not change these files while a peer runs.
            let bytes = unsafe { Mmap::map(&File::open(&path)?)? };
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            match name.strip_suffix(".code").map(|address| u64::from_str_radix(address, 16)) {
                Some(address) => trace.code.push(Code { address: address?, path, bytes }),
                None => trace.streams.push(bytes),
            }
        }
        Ok(trace)
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [peer, folder] = &arguments[..] else { bail!("usage: PEER FOLDER, or PEER --version") };
    let open = || Trace::open(folder.as_ref()).with_context(|| folder.display().to_string());
    let library = match peer.to_str() {
        Some("libipt-system") => Libipt::system()?,
        Some("libipt-crate") => Libipt::bundled(),
        Some("iptr") => {
            println!("{}", iptr::covered_edges(&open()?)?);
            return Ok(());
        }
        _ => bail!("the peers are libipt-system, libipt-crate and iptr"),
    };
    if folder == "--version" {
        println!("{}", library.version());
    } else {
        println!("{}", library.count_instructions(&open()?)?);
    }
    Ok(())
}
