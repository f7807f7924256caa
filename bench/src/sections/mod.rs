//! One module for each peer or question. Each prints its own tables.

mod callgrind;
mod decoders;
mod large;
mod own;
mod perf;

use anyhow::Result;
use clap::ValueEnum;

use crate::lab::Lab;

const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy, ValueEnum)]
pub enum Section {
    /// Only make the recordings, and list them
    RecordOnly,
    /// `report --callgrind` against libipt's block decoder
    Libipt,
    /// The `edges` table against iptr
    Iptr,
    /// Per-CPU, interrupted and cycle-accurate traces against libipt
    Hardware,
    /// Two jobs against one
    Jobs,
    /// Recording and reporting against Callgrind
    Callgrind,
    /// Summaries, stacks, traces and tables against perf
    Perf,
    /// The size of the `flow` table
    Tables,
    /// `record true`, and reports on `ls`
    Small,
    /// Time and memory of every output on long traces; takes an hour or more
    Large,
}

impl Section {
    pub fn is_default(self) -> bool {
        !matches!(self, Section::RecordOnly | Section::Large)
    }

    pub fn run(self, lab: &Lab) -> Result<()> {
        match self {
            Section::RecordOnly => own::recordings(lab),
            Section::Libipt => decoders::libipt(lab),
            Section::Iptr => decoders::iptr(lab),
            Section::Hardware => decoders::hardware(lab),
            Section::Jobs => own::jobs(lab),
            Section::Callgrind => callgrind::run(lab),
            Section::Perf => perf::run(lab),
            Section::Tables => own::tables(lab),
            Section::Small => own::small(lab),
            Section::Large => large::run(lab),
        }
    }
}
