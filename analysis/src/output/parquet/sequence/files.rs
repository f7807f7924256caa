//! The files of the sequence tables, which receive the rows of each batch in turn.

use std::fs;
use std::io;
use std::path::PathBuf;

use ptprof_decoder::{CodeAddress, ThreadId};
use rustc_hash::FxHashMap;

use super::{calls, flow};
use crate::output::parquet::Table;
use crate::output::parquet::encode::{Encoded, Labels, RowGroup, TableFile};
use crate::output::parquet::folder::part_name;
use crate::output::parquet::report::Report;
use crate::symbols::Symbols;

/// A file's footer stays in memory until it is closed, and a reader parses all of it.
const GROUPS_PER_PART: usize = 512;

pub struct Time {
    pub thread: ThreadId,
    pub clock: u64,
    pub time_ns: u64,
}

pub struct PtWrite {
    pub thread: ThreadId,
    pub clock: u64,
    pub at: CodeAddress,
    pub value: u64,
}

/// A batch has few times and PTWRITEs as a rule, too few for a row group, so those come raw.
pub struct BatchRows {
    pub flow: Vec<io::Result<Encoded>>,
    pub calls: Vec<io::Result<Encoded>>,
    pub times: Vec<Time>,
    pub ptwrites: Vec<PtWrite>,
}

pub struct Files {
    flow: Option<Sink>,
    calls: Option<Sink>,
    times: Option<Sink>,
    ptwrites: Option<Sink>,
    ptwrite_locations: FxHashMap<CodeAddress, String>,
}

impl Files {
    pub fn create(report: &Report<'_, '_>) -> io::Result<Self> {
        let sink = |table, add_none: fn(&mut RowGroup)| {
            report.wants(table).then(|| Sink::create(report, table, add_none)).transpose()
        };
        Ok(Self {
            flow: sink(Table::Flow, |group| flow::add_rows(group, ThreadId(0), &[]))?,
            calls: sink(Table::Calls, |group| calls::add_rows(group, ThreadId(0), &[]))?,
            times: sink(Table::Times, |group| add_times(group, &[]))?,
            ptwrites: sink(Table::PtWrites, |group| {
                add_ptwrites(group, &[], &FxHashMap::default())
            })?,
            ptwrite_locations: FxHashMap::default(),
        })
    }

    pub fn append(&mut self, rows: BatchRows, symbols: &Symbols<'_>) -> io::Result<()> {
        for (sink, groups) in [(&mut self.flow, rows.flow), (&mut self.calls, rows.calls)] {
            if let Some(sink) = sink {
                groups.into_iter().try_for_each(|group| sink.append(group?))?;
            }
        }
        if let Some(sink) = &mut self.times {
            sink.append_raw(&rows.times, add_times)?;
        }
        if let Some(sink) = &mut self.ptwrites {
            for &PtWrite { at, .. } in &rows.ptwrites {
                self.ptwrite_locations.entry(at).or_insert_with(|| symbols.location(at));
            }
            sink.append_raw(&rows.ptwrites, |group, rows| {
                add_ptwrites(group, rows, &self.ptwrite_locations)
            })?;
        }
        Ok(())
    }

    pub fn close(self) -> io::Result<()> {
        [self.flow, self.calls, self.times, self.ptwrites]
            .into_iter()
            .flatten()
            .try_for_each(Sink::close)
    }
}

fn add_times(group: &mut RowGroup, rows: &[Time]) {
    group
        .add(rows)
        .column("thread_id", |row| row.thread)
        .column("clock", |row| row.clock)
        .column("time_ns", |row| row.time_ns);
}

fn add_ptwrites(
    group: &mut RowGroup,
    rows: &[PtWrite],
    locations: &FxHashMap<CodeAddress, String>,
) {
    group
        .add(rows)
        .column("thread_id", |row| row.thread)
        .column("clock", |row| row.clock)
        .column("location", |row| locations[&row.at].as_str())
        .column("value", |row| row.value);
}

/// The file that a table is being written to.
struct Sink {
    file: TableFile,
    /// Knows the columns, and gathers raw rows.
    group: RowGroup,
    labels: Box<Labels>,
    /// For a table of parts, their folder and the index of the open one.
    parts: Option<(PathBuf, usize)>,
}

impl Sink {
    fn create(
        report: &Report<'_, '_>,
        table: Table,
        add_none: fn(&mut RowGroup),
    ) -> io::Result<Self> {
        let mut group = RowGroup::default();
        add_none(&mut group);
        let mut path = report.folder.staged(table);
        let parts = table.has_parts().then(|| (path.clone(), 0));
        if table.has_parts() {
            fs::create_dir(&path)?;
            path.push(part_name(0));
        }
        let file = TableFile::create(&path, &group, &report.labels)?;
        Ok(Self { file, group, labels: report.labels[..].into(), parts })
    }

    fn append(&mut self, group: Encoded) -> io::Result<()> {
        if let Some((folder, index)) = &mut self.parts
            && self.file.row_groups() >= GROUPS_PER_PART
            && !group.is_empty()
        {
            *index += 1;
            let next =
                TableFile::create(&folder.join(part_name(*index)), &self.group, &self.labels)?;
            std::mem::replace(&mut self.file, next).close()?;
        }
        self.file.append(group)
    }

    fn append_raw<R>(&mut self, rows: &[R], add: impl Fn(&mut RowGroup, &[R])) -> io::Result<()> {
        for rows in rows.chunks(RowGroup::STRIDE) {
            add(&mut self.group, rows);
            if self.group.is_full() {
                self.file.append(self.group.finish()?)?;
            }
        }
        Ok(())
    }

    fn close(mut self) -> io::Result<()> {
        self.file.append(self.group.finish()?)?;
        self.file.close()
    }
}
