//! The Parquet tables.
//!
//! Ids are sorted by object and address, so they are known only once everything has been counted.
//! That makes two passes: the [`Profile`], from which most tables follow, and a replay that
//! streams the tables of `sequence`.
//!
//! ```no_run
//! # use ptprof_analysis::output::parquet::{Folder, Table, profile_options, write};
//! # fn example(analysis: &ptprof_analysis::Analysis<'_>) -> std::io::Result<()> {
//! let folder = Folder::open("ptprof.tables".as_ref(), &Table::ALL)?;
//! let profile = analysis.profile(&profile_options(analysis, &Table::ALL));
//! write(analysis, &profile, 0..u64::MAX, folder)
//! # }
//! ```

mod code;
mod control_flow;
mod encode;
mod folder;
mod markers;
mod recording;
mod report;
mod sequence;
mod table;

use std::io;
use std::ops::Range;

pub use folder::Folder;
use report::Report;
pub use table::Table;

use crate::{Analysis, Profile, ProfileOptions};

/// Rises when a table or column goes or changes its meaning, but not when one is added.
pub const FORMAT_VERSION: u32 = 1;

/// The cheapest profile from which these tables can be written.
pub fn profile_options(analysis: &Analysis<'_>, tables: &[Table]) -> ProfileOptions {
    let frames = analysis.scope.within.is_some() || tables.iter().any(|table| table.needs_frames());
    ProfileOptions { frames, time: false, stable_ids: true }
}

/// Writes the folder's tables, from a profile made with [`profile_options`]. The sequence tables
/// get the rows that overlap `clocks`.
pub fn write(
    analysis: &Analysis<'_>,
    profile: &Profile,
    clocks: Range<u64>,
    folder: Folder,
) -> io::Result<()> {
    let report = Report::new(analysis, profile, clocks, &folder);
    sequence::write(&report)?;
    recording::write(&report)?;
    control_flow::write(&report)?;
    code::write(&report)?;
    markers::write(&report)?;
    drop(report);
    folder.publish()
}
