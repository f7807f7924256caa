//! Collects the objects that mappings and saved code refer to, and numbers them.
//!
//! Ids given out here are provisional, until [`Catalog::finish`] has sorted the objects.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::file::{Image, ObjectFile};
use super::layers::{Layers, Saved};
use super::locate::{Locator, VDSO_32, Wanted};
use super::{Object, ObjectId, ObjectKind};
use crate::perf::FileIdentity;
use crate::perf::index::{DescribedObject, Index};
use crate::perf::layout::{KERNEL_PATH, VDSO};
use crate::perf::sideband::Map;

const GENERATED: &str = "[generated]";

/// Whose layers: a process's, or a file's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Family {
    Generated { pid: u32 },
    Patches { of: ObjectId },
}

/// What makes two mappings be of the same file.
type FileKey = (PathBuf, Option<Vec<u8>>, Option<(FileIdentity, u64)>);

pub(super) struct Catalog<'a> {
    locator: Arc<Locator>,
    pub objects: Vec<Object>,
    files: FxHashMap<FileKey, ObjectId>,
    /// With the object of each version.
    families: FxHashMap<Family, (Layers<'a>, Vec<ObjectId>)>,
}

impl<'a> Catalog<'a> {
    pub fn new(locator: Arc<Locator>) -> Self {
        let (files, families) = Default::default();
        Catalog { locator, objects: Vec::new(), files, families }
    }

    /// The file of a mapping, or `None` for anonymous memory.
    pub fn mapped_file(&mut self, map: &Map, kind: ObjectKind, index: &Index) -> Option<ObjectId> {
        let described = map.described.map(|number| &index.objects[number]);
        if described.is_none() && is_anonymous(&map.path) {
            return None;
        }
        let is_32_bit_vdso =
            described.is_none() && map.path == Path::new(VDSO) && map.range.start >> 32 == 0;
        let path = if is_32_bit_vdso { Path::new(VDSO_32) } else { &map.path };
        let build_id = match described {
            Some(described) => described.build_id.as_ref(),
            None => map.build_id.as_ref().or(index.features.build_ids.get(path)),
        };
        // Files with one build id have the same code, wherever they were copied from.
        let identity = described.filter(|_| build_id.is_none());
        let key = (path.into(), build_id.cloned(), identity.map(|file| (file.identity, file.size)));
        if let Some(&id) = self.files.get(&key) {
            return Some(id);
        }
        let id = self.add_file(path, path, kind, build_id.cloned(), described.cloned());
        self.files.insert(key, id);
        Some(id)
    }

    /// The copy of the kernel that `perf record --kcore` made.
    pub fn kcore(&mut self, path: &Path) -> ObjectId {
        self.add_file(Path::new(KERNEL_PATH), path, ObjectKind::Kernel, None, None)
    }

    fn add_file(
        &mut self,
        name: &Path,
        path: &Path,
        kind: ObjectKind,
        build_id: Option<Vec<u8>>,
        described: Option<DescribedObject>,
    ) -> ObjectId {
        let id = ObjectId(self.objects.len() as u32);
        let locator = self.locator.clone();
        let wanted = Wanted { locator, path: path.into(), build_id: build_id.clone(), described };
        let file = Some(Arc::new(ObjectFile::new(wanted)));
        self.objects.push(Object {
            path: name.into(),
            build_id,
            kind,
            base: id,
            file,
            pieces: Vec::new(),
        });
        id
    }

    pub fn image(&self, file: ObjectId) -> Option<&Image> {
        self.objects[file.0 as usize].file.as_ref()?.image().ok()
    }

    /// Stores code in a layer of `family`, and tells which.
    pub fn save(&mut self, family: Family, code: Saved<'a>) -> ObjectId {
        let (layers, ids) = self.families.entry(family).or_default();
        let version = layers.add(code);
        if version == ids.len() {
            ids.push(ObjectId(self.objects.len() as u32));
            self.objects.push(match family {
                Family::Generated { pid } => Object {
                    path: GENERATED.into(),
                    build_id: None,
                    kind: ObjectKind::Generated { pid },
                    base: ids[0],
                    file: None,
                    pieces: Vec::new(),
                },
                Family::Patches { of } => {
                    let below = &self.objects[of.0 as usize];
                    Object {
                        path: below.path.clone(),
                        build_id: below.build_id.clone(),
                        kind: ObjectKind::Patched { of },
                        base: of,
                        file: below.file.clone(),
                        pieces: Vec::new(),
                    }
                }
            });
        }
        ids[version]
    }

    /// The sorted objects, and the final id of each provisional one.
    pub fn finish(mut self) -> (Vec<Object>, Vec<ObjectId>) {
        for (layers, ids) in self.families.into_values() {
            for (pieces, id) in layers.into_pieces().zip(ids) {
                self.objects[id.0 as usize].pieces = pieces;
            }
        }
        let mut numbered: Vec<_> = self.objects.into_iter().enumerate().collect();
        numbered.sort_by(|(_, a), (_, b)| {
            (a.path.as_os_str(), a.base).cmp(&(b.path.as_os_str(), b.base))
        });
        let mut final_ids = vec![ObjectId(0); numbered.len()];
        for (rank, (provisional, _)) in numbered.iter().enumerate() {
            final_ids[*provisional] = ObjectId(rank as u32);
        }
        let renumber = |(_, mut object): (usize, Object)| {
            object.base = final_ids[object.base.0 as usize];
            if let ObjectKind::Patched { of } = &mut object.kind {
                *of = object.base;
            }
            object
        };
        (numbered.into_iter().map(renumber).collect(), final_ids)
    }
}

/// Whether the kernel's name for a mapping stands for memory that no file holds.
fn is_anonymous(path: &Path) -> bool {
    const PREFIXES: [&str; 5] = ["//anon", "/dev/zero", "/anon_hugepage", "/memfd:", "/SYSV"];
    let name = path.as_os_str().as_encoded_bytes();
    let is_special = !name.starts_with(b"/") && name != VDSO.as_bytes();
    is_special || PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}
