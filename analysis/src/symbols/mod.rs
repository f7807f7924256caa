//! Gives addresses their functions, names and source lines. Start with [`Symbols`].
//!
//! Everything is read on first use, object by object. Finding functions needs only symbols and
//! unwind entries; DWARF is read for the batches of addresses that are asked about.

mod cold;
mod debug_files;
mod debuginfod;
mod dwarf;
mod elf;
mod image;
mod names;
mod ranges;
mod roles;
mod shorten;
mod table;
#[cfg(test)]
mod tests;
mod text_maps;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use ptprof_decoder::{CodeAddress, ObjectId, ObjectKind, Recording};

use self::debug_files::Finder;
pub use self::debuginfod::Debuginfod;
pub use self::dwarf::SourceLine;
pub use self::elf::stack_maps::{LiveValue, StackMapRecord};
pub use self::elf::xray::{Sled, SledKind};
use self::image::{Image, Owner};
pub(crate) use self::names::path_bytes;
pub use self::names::{Name, demangle, is_named};
pub use self::roles::{Role, V8Role};
pub use self::shorten::shorten;

/// Where to look for debug files.
#[derive(Clone, Debug)]
pub struct SymbolOptions {
    /// A folder that mirrors the recording machine's root, searched before this machine's.
    pub symfs: Option<PathBuf>,
    /// The servers to ask for files that are not on disk.
    pub debuginfod: Option<Debuginfod>,
}

impl Default for SymbolOptions {
    /// No `symfs`, and the servers in `DEBUGINFOD_URLS` if the user has set it.
    fn default() -> Self {
        SymbolOptions { symfs: None, debuginfod: Debuginfod::from_environment() }
    }
}

/// Identifies a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionRef {
    /// For patched code, the file below. For generated code, the process's first version.
    pub object: ObjectId,
    /// The address of its first instruction.
    pub entry: u64,
}

/// The function around an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    /// For a cold part, its parent if that is known.
    pub function: FunctionRef,
    /// What the function means for call frames.
    pub role: Role,
    /// The contiguous part that holds the address.
    pub range: Range<u64>,
    /// The address is known to be a function's first instruction, so a jump there is a tail call.
    pub is_entry: bool,
    /// The part was split off a function, and runs in that function's frame.
    pub is_cold: bool,
}

/// One level of an instruction's inlining.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InlineFrame {
    /// The demangled name.
    pub function: Arc<str>,
    /// The line in that function: of the next level's call or, last, of the instruction.
    pub line: Option<SourceLine>,
}

/// Names for the code of one recording.
pub struct Symbols<'r> {
    recording: &'r Recording,
    finder: Finder,
    images: Vec<OnceLock<Box<Image<'r>>>>,
}

impl<'r> Symbols<'r> {
    /// Reads nothing yet.
    pub fn new(recording: &'r Recording, options: &SymbolOptions) -> Self {
        Symbols {
            recording,
            finder: Finder { options: options.clone(), warnings: Warnings::default() },
            images: recording.objects().iter().map(|_| OnceLock::new()).collect(),
        }
    }

    /// The object that owns the functions of `object`, as in [`FunctionRef::object`].
    pub fn base_object(&self, object: ObjectId) -> ObjectId {
        self.recording.objects()[object.0 as usize].base
    }

    pub(crate) fn is_generated(&self, object: ObjectId) -> bool {
        matches!(self.recording.objects()[object.0 as usize].kind, ObjectKind::Generated { .. })
    }

    fn image(&self, object: ObjectId) -> &Image<'r> {
        let index = self.base_object(object).0 as usize;
        self.images[index].get_or_init(|| {
            let object = &self.recording.objects()[index];
            Box::new(match object.kind {
                ObjectKind::Generated { pid } => {
                    let map = self.recording.jit_names(pid).unwrap_or_default();
                    Image::of_table(&object.path, text_maps::perf_map(map))
                }
                _ => match object.kallsyms() {
                    Some(text) => Image::of_table(&object.path, text_maps::kallsyms(&text)),
                    None => {
                        Image::of_elf(&object.path, object.file().unwrap_or_default(), &self.finder)
                    }
                },
            })
        })
    }

    /// The function around an address. Reads no DWARF and demangles nothing. Code that no symbol
    /// or unwind entry covers is one function for each uncovered range.
    pub fn function_at(&self, at: CodeAddress) -> Extent {
        let Owner { entry, role, range, is_entry, is_cold } =
            self.image(at.object).owner(at.address);
        let function = FunctionRef { object: self.base_object(at.object), entry };
        Extent { function, role, range, is_entry, is_cold }
    }

    /// The function's best name, demangled.
    pub fn name(&self, function: FunctionRef) -> Name {
        self.image(function.object).name(function.entry)
    }

    /// `function+0x1a`, `function.cold+0x4` or, without a symbol, `object+0x1234`.
    pub fn location(&self, at: CodeAddress) -> String {
        self.image(at.object).location(at.address)
    }

    /// The function's address ranges, starting with the one that holds its entry. An uncovered
    /// range of generated code may reach far beyond the code.
    pub fn parts(&self, function: FunctionRef) -> Vec<Range<u64>> {
        self.image(function.object).parts(function.entry)
    }

    /// The object's functions in order, including those that never ran, but not uncovered ranges.
    pub fn functions(&self, object: ObjectId) -> Vec<FunctionRef> {
        let object = self.base_object(object);
        self.image(object).entries().map(|entry| FunctionRef { object, entry }).collect()
    }

    /// Whether the object has DWARF, in itself or in a debug file. This reads none of it.
    pub fn has_debug_info(&self, object: ObjectId) -> bool {
        self.image(object).has_debug_info()
    }

    /// The line of each address, in the innermost inlined function. Make one call for an object:
    /// each reads the compilation units that hold its addresses.
    pub fn lines(&self, object: ObjectId, addresses: &[u64]) -> Vec<Option<SourceLine>> {
        self.image(object).lines(&self.finder, addresses)
    }

    /// For each address, its function and then those inlined there, outermost first. The last
    /// line is the one that [`Self::lines`] gives. Empty where DWARF says nothing.
    pub fn inline_frames(&self, object: ObjectId, addresses: &[u64]) -> Vec<Vec<InlineFrame>> {
        self.image(object).inline_frames(&self.finder, addresses)
    }

    /// Where an exception lands that passes through the call with this return address.
    pub fn landing_pad(&self, return_address: CodeAddress) -> Option<u64> {
        self.image(return_address.object).landing_pad(return_address.address)
    }

    /// Whether some call of the function around this address has its landing pad here.
    pub fn is_landing_pad(&self, at: CodeAddress) -> bool {
        self.image(at.object).is_landing_pad(at.address)
    }

    /// The code from an address to the end of its piece; empty if there is none.
    pub(crate) fn code_at(&self, at: CodeAddress) -> &'r [u8] {
        self.recording.objects()[at.object.0 as usize].code_at(at.address).unwrap_or_default()
    }

    /// The object's XRay sleds, in the order of its map.
    pub fn xray_sleds(&self, object: ObjectId) -> Vec<Sled> {
        self.image(object).xray_sleds()
    }

    /// The object's LLVM stack map records, in the order of its tables.
    pub fn stack_maps(&self, object: ObjectId) -> Vec<StackMapRecord> {
        self.image(object).stack_maps(&self.finder)
    }

    /// What has gone wrong so far that the user should hear of, one line each.
    pub fn warnings(&self) -> Vec<String> {
        self.finder.warnings.lock().iter().cloned().collect()
    }
}

#[derive(Default)]
struct Warnings(Mutex<BTreeSet<String>>);

impl Warnings {
    fn lock(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.0.lock().expect("no panic happens under this lock")
    }

    fn add(&self, warning: String) {
        self.lock().insert(warning);
    }
}
