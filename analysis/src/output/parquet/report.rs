//! What the writers of all tables share.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use ptprof_decoder::Backend;
use rayon::prelude::*;

use super::encode::{RowGroup, TableFile};
use super::{FORMAT_VERSION, Folder, Table};
use crate::output::incompleteness;
use crate::profile::ControlFlow;
use crate::{Analysis, Profile, Scope};

/// How many items one task encodes. It does not depend on the jobs, so neither do the files.
const ITEMS_PER_TASK: usize = 1 << 14;

pub struct Report<'a, 'r> {
    pub analysis: &'a Analysis<'r>,
    pub profile: &'a Profile,
    /// The stretch of each thread's clock that the sequence tables cover.
    pub clocks: Range<u64>,
    pub folder: &'a Folder,
    /// Every file carries these, since any may be the only one that is written or read.
    pub labels: Vec<(&'static str, String)>,
    /// By function id, whether it has a row. The profile also holds those outside the scope.
    is_listed: Vec<bool>,
    control_flow: OnceLock<ControlFlow>,
}

impl<'a, 'r> Report<'a, 'r> {
    pub fn new(
        analysis: &'a Analysis<'r>,
        profile: &'a Profile,
        clocks: Range<u64>,
        folder: &'a Folder,
    ) -> Self {
        let is_whole = analysis.scope == Scope::default();
        let functions = profile.functions.iter();
        let mut is_listed: Vec<_> = functions
            .map(|function| is_whole || function.calls > 0 || function.inclusive.instructions > 0)
            .collect();
        for edge in profile.call_edges.iter().filter(|edge| edge.total().count > 0) {
            is_listed[edge.caller as usize] = true;
        }

        let mut labels = vec![("ptprof.format_version", FORMAT_VERSION.to_string())];
        let incomplete = incompleteness(analysis.recording, &profile.gaps);
        labels.extend(incomplete.map(|reason| ("ptprof.incomplete", reason)));
        if is_time_stretched(analysis) {
            labels.push(("ptprof.time", "stretched".into()));
        }
        Self { analysis, profile, clocks, folder, labels, is_listed, control_flow: OnceLock::new() }
    }

    pub fn wants(&self, table: Table) -> bool {
        self.folder.tables().contains(&table)
    }

    /// The id again, if the `functions` table has it.
    pub fn listed(&self, function: Option<u32>) -> Option<u32> {
        function.filter(|&id| self.is_listed[id as usize])
    }

    pub fn control_flow(&self) -> &ControlFlow {
        self.control_flow.get_or_init(|| ControlFlow::new(self.profile))
    }

    /// Writes a table if it is wanted, and only then asks for its `items`. `add` turns some of
    /// them into rows. It is called on all cores, and once with none to learn the columns.
    pub fn write<T: Sync, I: IntoIterator<Item = T>>(
        &self,
        table: Table,
        items: impl FnOnce() -> I,
        add: impl Fn(&mut RowGroup, &[T]) + Sync,
    ) -> io::Result<()> {
        if !self.wants(table) {
            return Ok(());
        }
        let mut columns = RowGroup::default();
        add(&mut columns, &[]);
        let mut file = TableFile::create(&self.folder.staged(table), &columns, &self.labels)?;

        let encode = |group: &mut RowGroup, items: &[T]| {
            let mut encoded = Vec::new();
            for stride in items.chunks(RowGroup::STRIDE) {
                add(group, stride);
                if group.is_full() {
                    encoded.push(group.finish());
                }
            }
            encoded.push(group.finish());
            encoded
        };
        let items: Vec<_> = items().into_iter().collect();
        let groups = items.par_chunks(ITEMS_PER_TASK).map_init(RowGroup::default, encode);
        for group in groups.flatten_iter().collect::<Vec<_>>() {
            file.append(group?)?;
        }
        file.close()
    }
}

pub fn is_time_stretched(analysis: &Analysis<'_>) -> bool {
    analysis.recording.info().backend == Backend::Software
}

/// Pairs each item of one of the profile's lists with its id.
pub fn with_ids<T>(items: &[T]) -> impl Iterator<Item = (u32, &T)> {
    (0..).zip(items)
}
