//! Split DWARF: the entries that `-gsplit-dwarf` leaves in `.dwo` files or a `.dwp` package.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use gimli::{Dwarf, DwarfPackage, Unit, UnitRef};

use super::inlines::{self, InlinedCall};
use super::lines::Files;
use super::sections::SectionCache;
use super::units::Units;
use super::{LinkedFile, Query};
use crate::symbols::debug_files::Finder;
use crate::symbols::elf::{Cursor, Elf, cursor};

pub struct SplitFiles<'s> {
    finder: &'s Finder,
    object: &'s Path,
    package: Option<DwarfPackage<Cursor<'s>>>,
}

impl<'s> SplitFiles<'s> {
    pub fn new(
        finder: &'s Finder,
        object: &'s Path,
        package: &'s OnceLock<Option<LinkedFile>>,
    ) -> Self {
        let package = package.get_or_init(|| {
            let mut path = object.as_os_str().to_owned();
            path.push(".dwp");
            finder.open(Path::new(&path), |_| true).map(LinkedFile::new)
        });
        let package = package.as_ref().and_then(|package| {
            let sections = package.sections(".dwo");
            DwarfPackage::load(|id| sections.get(id), cursor(&[])).ok()
        });
        SplitFiles { finder, object, package }
    }

    /// As [`inlines::find`], for a skeleton unit. `None` if its other half is not found.
    pub fn inlined_calls(
        &self,
        skeleton: UnitRef<Cursor<'s>>,
        files: &mut Files,
        query: &Query,
    ) -> Option<Vec<Vec<InlinedCall>>> {
        let id = skeleton.dwo_id?;
        let packaged = self.package.as_ref().and_then(|it| it.find_cu(id, skeleton.dwarf).ok()?);
        packaged.and_then(|dwarf| search(&dwarf, skeleton.unit, files, query)).or_else(|| {
            self.candidates(skeleton)?.iter().find_map(|path| {
                let file = self.finder.open(path, |_| true)?;
                let cache = SectionCache::default();
                let sections = cache.load(&Elf::parse(&file.bytes), ".dwo");
                let mut dwarf = Dwarf::load(|id| sections.get(id)).ok()?;
                dwarf.make_dwo(skeleton.dwarf);
                search(&dwarf, skeleton.unit, files, query)
            })
        })
    }

    /// Where the compiler wrote the file, and where it would be had it moved with the object.
    fn candidates(&self, skeleton: UnitRef<Cursor<'s>>) -> Option<[PathBuf; 3]> {
        let path = |text: Cursor<'s>| Path::new(OsStr::from_bytes(text.slice()));
        let name = path(skeleton.attr_string(skeleton.dwo_name().ok()??).ok()?);
        let built_in = skeleton.comp_dir.map_or(Path::new(""), path);
        let beside = self.object.parent()?;
        Some([built_in.join(name), beside.join(name), beside.join(name.file_name()?)])
    }
}

fn search<'a>(
    dwarf: &Dwarf<Cursor<'a>>,
    skeleton: &Unit<Cursor<'a>>,
    files: &mut Files,
    query: &Query,
) -> Option<Vec<Vec<InlinedCall>>> {
    let units = Units::new(dwarf);
    // A file from another build has another id.
    let mut parsed = (0..units.count()).filter_map(|index| units.parse(index));
    let mut unit = parsed.find(|unit| unit.dwo_id == skeleton.dwo_id)?;
    unit.copy_relocated_attributes(skeleton);
    Some(inlines::find(&units, unit.unit_ref(dwarf), files, query))
}
