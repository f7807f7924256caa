//! Measures ptprof side by side with its peers and prints Markdown tables. `docs/performance.md`
//! explains the method.

mod hardware;
mod inputs;
mod lab;
mod measure;
mod sections;
mod table;
mod unpack;
mod workload;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::lab::Lab;
use crate::sections::Section;
use crate::workload::Program;

/// Measures ptprof side by side with its peers and prints Markdown tables.
#[derive(Parser)]
pub struct Options {
    /// What to measure [default: all but record-only and large]
    sections: Vec<Section>,

    /// The programs to record [default: all; xz, python3 and cc1 in the hardware section]
    #[arg(long, value_delimiter = ',')]
    programs: Vec<Program>,

    /// Where inputs and recordings are kept and reused; delete it after changing the recorder
    #[arg(long, value_name = "DIR", default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/target/work"))]
    work: PathBuf,

    /// Measure this binary instead of building the checkout
    #[arg(long, value_name = "FILE")]
    ptprof: Option<PathBuf>,

    /// Seed of the generated inputs
    #[arg(long, default_value_t = 1)]
    seed: u64,

    /// Size of the inputs: 1 is just over 1 G instructions a program
    #[arg(long, default_value_t = 1.0)]
    scale: f64,

    /// Size of the inputs in the large section, relative to --scale
    #[arg(long, default_value_t = 20.0)]
    large_scale: f64,

    /// Each command is repeated for this long, at most nine times, and the median is taken
    #[arg(long, value_name = "SECONDS", default_value_t = 1.0)]
    patience: f64,

    /// The hardware section also measures the *.data files here, each of one process
    #[arg(long, value_name = "DIR")]
    recordings: Option<PathBuf>,
}

fn main() -> Result<()> {
    let mut options = Options::parse();
    if options.sections.is_empty() {
        let all = Section::value_variants().iter().copied();
        options.sections = all.filter(|section| section.is_default()).collect();
    }
    let lab = Lab::new(options)?;
    println!("{}", lab.machine()?);
    lab.options.sections.iter().try_for_each(|section| section.run(&lab))
}
