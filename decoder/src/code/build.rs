//! Builds every address space from the mappings and the saved code of a recording.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::catalog::{Catalog, Family};
use super::history::{Content, FileView, History, Resident, Source, Stay};
use super::images::{CodeImages, View};
use super::layers::Saved;
use super::locate::Locator;
use super::space::{Piece, Table};
use super::{ObjectKind, SpaceId};
use crate::bytes::Bytes;
use crate::error::Defect;
use crate::perf::index::Index;
use crate::perf::layout::KERNEL_PID;
use crate::perf::sideband::Map;
use crate::tasks::{KERNEL_IMAGE, Tasks};
use crate::{jitdump, limits};

/// A change to an address space.
struct Change<'a> {
    time_ns: u64,
    /// Breaks ties in time.
    sequence: usize,
    /// Whether the time can be compared with the trace's.
    is_timed: bool,
    range: Range<u64>,
    what: What<'a>,
}

enum What<'a> {
    Map(Option<FileView>),
    Code(&'a [u8]),
    UnknownCode,
}

impl CodeImages {
    pub fn build(index: &Index, tasks: &Tasks, locator: Locator) -> Result<CodeImages, Defect> {
        let locator = Arc::new(locator);
        let jitdumps = find_jitdumps(index, tasks, &locator);
        let mut builder = Builder {
            index,
            is_timed: tasks.is_ordered,
            catalog: Catalog::new(locator.clone()),
            changes: tasks.images.iter().map(|_| Vec::new()).collect(),
            code_size: 0,
            work: 0,
        };
        builder.add_kcore(&locator);
        for mapped in &tasks.maps {
            builder.add_map(mapped.image, mapped.time_ns, mapped.sequence, mapped.map)?;
        }
        for code in &index.code {
            let what = code.bytes.map_or(What::UnknownCode, What::Code);
            // Before the event that follows it in the file.
            let (time_ns, sequence, is_timed) = (code.time_ns, 2 * code.sequence, builder.is_timed);
            let change = Change { time_ns, sequence, is_timed, range: code.range.clone(), what };
            builder.add(tasks.image_at(code.pid, time_ns), change)?;
        }
        for poke in &index.text_pokes {
            let (time_ns, is_timed) = (poke.time_ns, builder.is_timed);
            builder.add_code(KERNEL_IMAGE, poke.address, &poke.bytes, time_ns, is_timed)?;
        }
        let mut jit_names: FxHashMap<u32, Vec<u8>> = FxHashMap::default();
        for (image, file) in &jitdumps {
            builder.add_jitdump(
                *image,
                file,
                jit_names.entry(tasks.images[*image].pid).or_default(),
            )?;
        }
        builder.finish(tasks, jit_names)
    }
}

/// The jitdumps that perf's processes announced. ptprof's recorders save such code themselves.
fn find_jitdumps(index: &Index, tasks: &Tasks, locator: &Locator) -> Vec<(usize, Bytes)> {
    let is_perfs = index.info.backend == crate::Backend::Perf;
    let announced =
        tasks.maps.iter().filter(|mapped| is_perfs && jitdump::is_jitdump(&mapped.map.path));
    let paths: BTreeMap<_, _> = announced.map(|mapped| (mapped.image, &mapped.map.path)).collect();
    paths
        .into_iter()
        .filter_map(|(image, path)| Some((image, locator.find_companion(path)?)))
        .collect()
}

struct Builder<'a> {
    index: &'a Index<'a>,
    is_timed: bool,
    catalog: Catalog<'a>,
    /// For each image.
    changes: Vec<Vec<Change<'a>>>,
    code_size: usize,
    work: usize,
}

impl<'a> Builder<'a> {
    fn add(&mut self, image: Option<usize>, change: Change<'a>) -> Result<(), Defect> {
        if let What::Code(bytes) = change.what {
            self.code_size += bytes.len();
        }
        self.work += 1;
        if let Some(image) = image {
            self.changes[image].push(change);
        }
        limits::CODE_RANGES.check(self.work)?;
        limits::SAVED_CODE.check(self.code_size)
    }

    fn add_kcore(&mut self, locator: &Locator) {
        let Some(path) = &locator.kcore else { return };
        let object = self.catalog.kcore(path);
        for segment in self.catalog.image(object).map_or(&[][..], |image| &image.segments) {
            let range = segment.address..segment.offsets.end.wrapping_add(segment.displacement());
            let what = What::Map(Some(FileView { object, base: segment.displacement() }));
            let change = Change { time_ns: 0, sequence: 0, is_timed: true, range, what };
            self.changes[KERNEL_IMAGE].push(change);
        }
    }

    fn add_map(
        &mut self,
        image: usize,
        time_ns: u64,
        sequence: usize,
        map: &Map,
    ) -> Result<(), Defect> {
        // The files that perf names for the kernel are not the code that ran: it patches itself.
        if image == KERNEL_IMAGE && map.described.is_none() || jitdump::is_jitdump(&map.path) {
            return Ok(());
        }
        let kind = if image == KERNEL_IMAGE { ObjectKind::Kernel } else { ObjectKind::Elf };
        // The offset of a vdso mapping is not one into the vdso.
        let is_file = map.path.is_absolute() || kind == ObjectKind::Kernel;
        let base = map.range.start.wrapping_sub(if is_file { map.offset } else { 0 });
        let file = self.catalog.mapped_file(map, kind, self.index);
        limits::OBJECTS.check(self.catalog.objects.len())?;
        let mut range = map.range.clone();
        if let Some(object) = file.filter(|_| !self.is_timed) {
            range = self.code_range(FileView { object, base }, range);
        }
        let what = What::Map(file.map(|object| FileView { object, base }));
        let (sequence, is_timed) = (2 * sequence + 1, self.is_timed);
        self.add(Some(image), Change { time_ns, sequence, is_timed, range, what })
    }

    /// The part of a mapping that has code. Loaders map more at first, and without times a later
    /// mapping in the excess would look like a change.
    fn code_range(&self, view: FileView, range: Range<u64>) -> Range<u64> {
        let segments = self.catalog.image(view.object).map_or(&[][..], |image| &image.segments);
        let ends = segments.iter().map(|segment| segment.offsets.end.wrapping_add(view.base));
        range.start..ends.max().map_or(range.end, |end| end.min(range.end))
    }

    fn add_code(
        &mut self,
        image: usize,
        address: u64,
        bytes: &'a [u8],
        time_ns: u64,
        is_timed: bool,
    ) -> Result<(), Defect> {
        let Some(end) = address.checked_add(bytes.len() as u64) else { return Ok(()) };
        let (range, what) = (address..end, What::Code(bytes));
        self.add(Some(image), Change { time_ns, sequence: usize::MAX, is_timed, range, what })
    }

    fn add_jitdump(
        &mut self,
        image: usize,
        file: &'a [u8],
        names: &mut Vec<u8>,
    ) -> Result<(), Defect> {
        let is_timed = self.is_timed && jitdump::has_tsc_times(file);
        for load in jitdump::loads(file) {
            let time_ns =
                if is_timed { self.index.config.tsc_conversion.to_ns(load.time) } else { u64::MAX };
            self.code_size += load.name.len();
            self.add_code(image, load.address, load.code, time_ns, is_timed)?;
            load.write_name(names);
        }
        Ok(())
    }

    fn finish(
        mut self,
        tasks: &Tasks,
        jit_names: FxHashMap<u32, Vec<u8>>,
    ) -> Result<CodeImages, Defect> {
        let mut histories: Vec<Vec<Stay>> = Vec::new();
        let mut has_versions: Vec<bool> = Vec::new();
        let mut spaces: Vec<View> = Vec::new();
        let mut image_spaces: Vec<(u32, SpaceId)> = Vec::new();
        for (image, changes) in tasks.images.iter().zip(std::mem::take(&mut self.changes)) {
            let forked = image.parent.map(|parent| {
                let space = image_spaces[parent].1;
                let view = spaces[space.0 as usize];
                (space, view, view.frozen_at_ns.unwrap_or(image.start_ns))
            });
            let view = match forked {
                Some((space, view, at_ns)) if changes.is_empty() => {
                    if view.frozen_at_ns.is_some() || !has_versions[view.table] {
                        image_spaces.push((image.pid, space));
                        continue;
                    }
                    View { frozen_at_ns: Some(at_ns), ..view }
                }
                _ => {
                    let start = forked
                        .map(|(_, view, at_ns)| History::forked(&histories[view.table], at_ns));
                    let stays = self.replay(start.unwrap_or_default(), image.pid, changes)?;
                    has_versions
                        .push(stays.first().is_some_and(|stay| stay.validity.until_ns != u64::MAX));
                    histories.push(stays);
                    View { table: histories.len() - 1, frozen_at_ns: None }
                }
            };
            image_spaces.push((image.pid, SpaceId(spaces.len() as u32)));
            spaces.push(view);
        }

        let (objects, final_ids) = self.catalog.finish();
        let piece = |Stay { range, validity, resident: Resident { mut source, .. } }| {
            if let Some(view) = &mut source.file {
                view.object = final_ids[view.object.0 as usize];
            }
            if let Content::Layer { object, .. } = &mut source.content {
                *object = final_ids[object.0 as usize];
            }
            Piece { range, validity, source }
        };
        let tables =
            histories.into_iter().map(|stays| Table::new(stays.into_iter().map(piece))).collect();
        debug_assert_eq!(image_spaces[KERNEL_IMAGE].0, KERNEL_PID);
        Ok(CodeImages {
            objects,
            image_spaces,
            jit_names,
            tables,
            spaces,
            sharing: Default::default(),
        })
    }

    fn replay(
        &mut self,
        mut history: History<'a>,
        pid: u32,
        mut changes: Vec<Change<'a>>,
    ) -> Result<Vec<Stay<'a>>, Defect> {
        changes.sort_by_key(|change| (change.time_ns, change.sequence));
        for Change { time_ns, is_timed, range, what, .. } in changes {
            let time_ns = is_timed.then_some(time_ns.min(u64::MAX - 1));
            match what {
                What::Map(file) => history.map(range, file, time_ns),
                What::Code(bytes) => {
                    self.overlay(&mut history, pid, Saved { address: range.start, bytes }, time_ns);
                }
                What::UnknownCode => {
                    for (part, old) in history.current.cover(range) {
                        let file = old.and_then(|old| old.source.file);
                        history.place(
                            part,
                            Source { file, content: Content::ChangedUnseen },
                            None,
                            time_ns,
                        );
                    }
                }
            }
            limits::CODE_RANGES.check(self.work + history.work)?;
            limits::OBJECTS.check(self.catalog.objects.len())?;
        }
        self.work += history.work;
        Ok(history.finish())
    }

    /// Lays saved code over a space: as a patch where a file is mapped, else as generated code.
    fn overlay(
        &mut self,
        history: &mut History<'a>,
        pid: u32,
        code: Saved<'a>,
        time_ns: Option<u64>,
    ) {
        let parts = history.current.cover(code.range());
        history.work += parts.len();
        let file_of = |(_, old): &(_, Option<Resident>)| old.and_then(|old| old.source.file);
        for run in parts.chunk_by(|a, b| file_of(a) == file_of(b)) {
            let file = file_of(&run[0]);
            let is_unchanged = |(part, old): &(Range<u64>, Option<Resident>)| {
                let old =
                    old.filter(Resident::is_certain).and_then(|old| match old.source.content {
                        Content::Mapped => Some(self.file_code(file?, part)?.1),
                        _ => Some(old.saved?.part(part)),
                    });
                old == Some(code.part(part))
            };
            if run.iter().all(is_unchanged) {
                continue;
            }
            let range = run[0].0.start..run[run.len() - 1].0.end;
            let saved = Saved { address: range.start, bytes: code.part(&range) };
            let below = file.and_then(|view| Some((view.object, self.file_code(view, &range)?)));
            let content = match below {
                Some((_, (_, original))) if original == saved.bytes => Content::Mapped,
                Some((of, (address, _))) => Content::Layer {
                    object: self.catalog.save(Family::Patches { of }, Saved { address, ..saved }),
                    bias: range.start.wrapping_sub(address),
                },
                None => Content::Layer {
                    object: self.catalog.save(Family::Generated { pid }, saved),
                    bias: 0,
                },
            };
            history.place(range, Source { file, content }, Some(saved), time_ns);
        }
    }

    /// The ELF address of a run-time range, and the file's bytes for it (fewer where they end).
    fn file_code(&self, view: FileView, range: &Range<u64>) -> Option<(u64, &[u8])> {
        let offset = range.start.wrapping_sub(view.base);
        let (address, bytes) = self.catalog.image(view.object)?.code_at_offset(offset)?;
        let length = range.end - range.start;
        address.checked_add(length)?;
        Some((address, &bytes[..bytes.len().min(length as usize)]))
    }
}
