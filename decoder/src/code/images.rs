//! The address spaces of a recording, once they are built.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use super::history::Content;
use super::sharing::{Relocations, Sharing};
use super::space::{Piece, Space, Table};
use super::{Mapping, Object, ObjectId, SpaceId};
use crate::config::AddressFilter;
use crate::perf::trace_info::FileFilter;
use crate::tasks::KERNEL_IMAGE;

/// A table, perhaps as it stood at one time.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub table: usize,
    pub frozen_at_ns: Option<u64>,
}

/// All the code of a recording.
pub(crate) struct CodeImages {
    pub objects: Vec<Object>,
    /// The process and the space of each of [`crate::tasks::Tasks::images`].
    pub image_spaces: Vec<(u32, SpaceId)>,
    /// The perf map of each process whose jitdump lies beside the recording.
    pub jit_names: FxHashMap<u32, Vec<u8>>,
    pub(super) tables: Vec<Table>,
    pub(super) spaces: Vec<View>,
    pub(super) sharing: OnceLock<Sharing>,
}

impl CodeImages {
    pub fn space(&self, id: SpaceId) -> Space<'_> {
        let (user, frozen_at_ns) = match self.sharing.get() {
            Some(sharing) if id == SpaceId::SHARED => (&sharing.table, None),
            _ => {
                let View { table, frozen_at_ns } = self.spaces[id.0 as usize];
                (&self.tables[table], frozen_at_ns)
            }
        };
        Space { objects: &self.objects, user, kernel: &self.tables[KERNEL_IMAGE], frozen_at_ns }
    }

    /// One row for each process, object and bias. It opens every mapped file.
    pub fn mappings(&self) -> Vec<Mapping> {
        let mut extents = BTreeMap::new();
        for &(pid, space) in &self.image_spaces {
            let View { table, frozen_at_ns } = self.spaces[space.0 as usize];
            let is_seen =
                |piece: &&Piece| frozen_at_ns.is_none_or(|at| piece.validity.contains(at));
            for piece in self.tables[table].pieces().filter(is_seen) {
                let Range { start, end } = piece.range;
                let Some((object, bias)) = self.bias_of(piece) else { continue };
                let extent = extents.entry((pid, object, bias)).or_insert((start, end));
                *extent = (start.min(extent.0), end.max(extent.1));
            }
        }
        let row = |((pid, object, bias), (start, end))| Mapping { pid, object, start, end, bias };
        extents.into_iter().map(row).collect()
    }

    /// A piece's object, and what is added to that object's addresses to give run-time ones.
    pub(super) fn bias_of(&self, piece: &Piece) -> Option<(ObjectId, u64)> {
        if let Content::Layer { object, bias } = piece.source.content {
            return Some((object, bias));
        }
        let (view, Range { start, end }) = (piece.source.file?, &piece.range);
        let offsets = start.wrapping_sub(view.base)..end.wrapping_sub(view.base);
        Some((view.object, view.base.wrapping_sub(self.displacement(view.object, offsets))))
    }

    /// The ways into [`SpaceId::SHARED`]. The first call says which spaces have trace.
    pub fn relocations(&self, spaces: impl Iterator<Item = SpaceId>) -> &Relocations {
        &self.sharing.get_or_init(|| Sharing::new(self, spaces)).relocations
    }

    /// Turns filters on file offsets into filters on the addresses of objects.
    pub fn resolve(&self, filters: &[FileFilter]) -> Vec<AddressFilter> {
        let mut resolved = Vec::new();
        for FileFilter { path, range, stops } in filters {
            let Some(path) = path else {
                resolved.push(AddressFilter { object: None, range: range.clone(), stops: *stops });
                continue;
            };
            for (id, object) in (0..).map(ObjectId).zip(&self.objects) {
                if object.path == *path {
                    let shift = self.displacement(id, range.clone());
                    let range = range.start.wrapping_add(shift)..range.end.wrapping_add(shift);
                    resolved.push(AddressFilter { object: Some(id), range, stops: *stops });
                }
            }
        }
        resolved
    }

    /// What turns these offsets in an object's file into its addresses; 0 without the file.
    fn displacement(&self, object: ObjectId, offsets: Range<u64>) -> u64 {
        let image =
            self.objects[object.0 as usize].file.as_ref().and_then(|file| file.image().ok());
        image
            .and_then(|image| image.segment_in(offsets))
            .map_or(0, |segment| segment.displacement())
    }
}
