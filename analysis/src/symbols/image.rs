//! The functions, names and lines of one ELF file or one process's generated code.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::debug_files::{DebugFile, Finder};
use super::dwarf::{Carrier, DebugInfo, Source};
use super::elf::lsda::LandingPads;
use super::elf::{self, Elf};
use super::names::{Name, printable};
use super::table::{Origin, PartId, Table, Verdict};
use super::{InlineFrame, Role, Sled, SourceLine, StackMapRecord, cold, roles};

/// BOLT may split a part that the compiler has split already.
const MAX_SPLITS: usize = 4;

pub struct Image<'r> {
    path: &'r Path,
    elf: Elf<'r>,
    debug_file: Option<DebugFile>,
    has_debug_info: bool,
    table: Table,
    landing_pads: LandingPads,
    debug_info: DebugInfo,
    ranges_by_entry: OnceLock<FxHashMap<u64, Vec<Range<u64>>>>,
}

/// The function that an address belongs to.
pub struct Owner {
    pub entry: u64,
    pub role: Role,
    pub range: Range<u64>,
    pub is_entry: bool,
    pub is_cold: bool,
}

impl<'r> Image<'r> {
    pub fn of_elf(path: &'r Path, bytes: &'r [u8], finder: &Finder) -> Self {
        let elf = Elf::parse(bytes);
        let debug_file = finder.separate(&elf, path);
        let debug_elf = debug_file.as_ref().map(|file| Elf::parse(&file.bytes));
        let fdes = elf::eh_frame::read(&elf);
        let table = elf::functions::table(&elf, debug_elf.as_ref(), &fdes);
        let landing_pads = LandingPads::new(&fdes);
        let has_debug_info = super::dwarf::is_present(debug_elf.as_ref().unwrap_or(&elf));
        Image { elf, debug_file, has_debug_info, landing_pads, ..Image::of_table(path, table) }
    }

    /// For code that has names but no file.
    pub fn of_table(path: &'r Path, table: Table) -> Self {
        Image {
            path,
            elf: Elf::parse(&[]),
            debug_file: None,
            has_debug_info: false,
            table,
            landing_pads: LandingPads::default(),
            debug_info: DebugInfo::default(),
            ranges_by_entry: OnceLock::new(),
        }
    }

    pub fn has_debug_info(&self) -> bool {
        self.has_debug_info
    }

    pub fn owner(&self, address: u64) -> Owner {
        let (range, id) = self.table.piece_at(address);
        let (function, verdict) = (self.root(id), self.verdict(id));
        let part = &self.table.parts[id];
        let role = match verdict {
            Verdict::Function(Role::Plain) if self.table.symbol(id).is_empty() => {
                roles::of_code(self.elf.bytes_in(&range)).unwrap_or(Role::Plain)
            }
            Verdict::Function(role) => role,
            Verdict::Cold { .. } => self.table.parts[function].role,
        };
        let is_cold = matches!(verdict, Verdict::Cold { .. });
        let is_entry = address == part.entry && !is_cold && !matches!(part.origin, Origin::Unsure);
        Owner { entry: self.table.parts[function].entry, role, range, is_entry, is_cold }
    }

    fn verdict(&self, id: PartId) -> Verdict {
        let part = &self.table.parts[id];
        match &part.origin {
            Origin::Function | Origin::Unsure => Verdict::Function(part.role),
            &Origin::Cold { parent } => Verdict::Cold { parent },
            Origin::MaybeCold { suspicion, verdict } => {
                *verdict.get_or_init(|| cold::judge(&self.elf, &self.table, suspicion))
            }
        }
    }

    /// The part that holds the entry of the function to which `id` belongs.
    fn root(&self, id: PartId) -> PartId {
        let mut root = id;
        for _ in 0..MAX_SPLITS {
            match self.verdict(root) {
                Verdict::Cold { parent: Some(parent) } => root = parent,
                _ => return root,
            }
        }
        id
    }

    pub fn name(&self, entry: u64) -> Name {
        match self.table.symbol(self.table.piece_at(entry).1) {
            [] => Name::without_symbol(self.offset_in_object(entry)),
            symbol => Name::of_symbol(symbol),
        }
    }

    pub fn location(&self, address: u64) -> String {
        let (_, id) = self.table.piece_at(address);
        let (symbol, parent) = (self.table.symbol(id), self.table.symbol(self.root(id)));
        let name = |symbol| Name::of_symbol(symbol).name;
        let name = match (symbol, parent) {
            ([], []) => return self.offset_in_object(address),
            ([], _) => name(parent) + ".cold",
            _ => match cold::split_name(symbol) {
                // The demangler would write `f() [clone .cold]`.
                Some((stem, _)) if symbol != parent && !parent.is_empty() => {
                    name(parent) + &printable(&symbol[stem.len()..])
                }
                _ => name(symbol),
            },
        };
        // The lazy half of a stub lies before its entry.
        match address.checked_sub(self.table.parts[id].entry) {
            Some(offset) => format!("{name}+{offset:#x}"),
            None => format!("{name}-{:#x}", self.table.parts[id].entry - address),
        }
    }

    fn offset_in_object(&self, address: u64) -> String {
        let name = self.path.file_name().unwrap_or(self.path.as_os_str());
        match address {
            0 => printable(name.as_bytes()),
            _ => format!("{}+{address:#x}", printable(name.as_bytes())),
        }
    }

    pub fn parts(&self, entry: u64) -> Vec<Range<u64>> {
        let ranges = self.ranges_by_entry.get_or_init(|| {
            let mut ranges: FxHashMap<_, Vec<_>> = FxHashMap::default();
            for (range, id) in &self.table.pieces {
                let entry = self.table.parts[self.root(*id)].entry;
                ranges.entry(entry).or_default().push(range.clone());
            }
            ranges
        });
        let mut parts = ranges.get(&entry).cloned().unwrap_or_default();
        parts.sort_by_key(|range| !range.contains(&entry));
        parts
    }

    /// The entries of the functions that a symbol, unwind entry or stub vouches for, in order.
    pub fn entries(&self) -> impl Iterator<Item = u64> {
        let entry = |&(ref range, id): &(Range<u64>, PartId)| {
            let part = &self.table.parts[id];
            let is_known =
                !matches!(part.origin, Origin::Unsure) || !self.table.symbol(id).is_empty();
            (is_known && range.contains(&part.entry) && self.root(id) == id).then_some(part.entry)
        };
        self.table.pieces.iter().filter_map(entry)
    }

    pub fn lines(&self, finder: &Finder, addresses: &[u64]) -> Vec<Option<SourceLine>> {
        self.with_dwarf(|carrier| self.debug_info.lines(carrier, finder, addresses))
    }

    pub fn inline_frames(&self, finder: &Finder, addresses: &[u64]) -> Vec<Vec<InlineFrame>> {
        let mut names: FxHashMap<u64, Arc<str>> = FxHashMap::default();
        let frames = |(&address, source): (&u64, Source)| {
            if source.line.is_none() && source.inlined.is_empty() {
                return Vec::new();
            }
            // The symbol's name rather than DWARF's, so that a function has one spelling.
            let entry = self.table.parts[self.root(self.table.piece_at(address).1)].entry;
            let mut function =
                names.entry(entry).or_insert_with(|| self.name(entry).name.into()).clone();
            let mut frames = Vec::with_capacity(source.inlined.len() + 1);
            for call in source.inlined {
                frames.push(InlineFrame { function, line: call.call_site });
                function = call.callee;
            }
            frames.push(InlineFrame { function, line: source.line });
            frames
        };
        let sources = self.with_dwarf(|it| self.debug_info.sources(it, finder, addresses));
        addresses.iter().zip(sources).map(frames).collect()
    }

    fn with_dwarf<T>(&self, read: impl FnOnce(&Carrier) -> T) -> T {
        let separate = self.debug_file.as_ref().map(|it| (Elf::parse(&it.bytes), &*it.path));
        let (elf, path) = separate.as_ref().map_or((&self.elf, self.path), |it| (&it.0, it.1));
        read(&Carrier { elf, path, object: self.path })
    }

    pub fn landing_pad(&self, return_address: u64) -> Option<u64> {
        self.landing_pads.after_call(&self.elf, return_address)
    }

    pub fn is_landing_pad(&self, address: u64) -> bool {
        self.landing_pads.is_pad(&self.elf, address)
    }

    pub fn xray_sleds(&self) -> Vec<Sled> {
        elf::xray::sleds(&self.elf)
    }

    pub fn stack_maps(&self, finder: &Finder) -> Vec<StackMapRecord> {
        let mut records = Vec::new();
        if let Err(error) = elf::stack_maps::read(&self.elf, &mut records) {
            let path = printable(self.path.as_os_str().as_bytes());
            finder.warnings.add(format!("some stack maps of {path} are left out: {error}"));
        }
        records
    }
}
