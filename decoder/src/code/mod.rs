//! The code that ran: objects, and which of them lay at each address of a process at each time.

mod build;
mod catalog;
mod file;
mod history;
mod images;
mod layers;
mod locate;
mod sharing;
mod space;

use std::path::PathBuf;
use std::sync::Arc;

use file::ObjectFile;
pub(crate) use images::CodeImages;
pub(crate) use locate::Locator;
pub(crate) use sharing::{Relocation, Relocations, is_stand_in};
pub use space::Space;

/// An index into [`crate::Recording::objects`]. Objects are sorted by path and then version, so ids
/// do not depend on load addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(pub u32);

/// A place in an object. It has one content for the whole recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CodeAddress {
    /// The object.
    pub object: ObjectId,
    /// The ELF virtual address; for generated code, the run-time address.
    pub address: u64,
}

/// An address space: a process between execs. A forked child that changes nothing shares its
/// parent's, if that has no versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SpaceId(pub u32);

impl SpaceId {
    /// The made-up space that holds the code of several processes.
    pub(crate) const SHARED: Self = Self(u32::MAX);
}

/// Where an object's bytes came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    /// A mapped file, or the vdso.
    Elf,
    /// One version of the code that a process wrote into memory.
    Generated {
        /// The process.
        pid: u32,
    },
    /// One version of the changes made to a file's code, at that file's ELF addresses.
    Patched {
        /// The file.
        of: ObjectId,
    },
    /// The kernel and its modules, as an ELF file of their run-time addresses.
    Kernel,
}

/// A file of code, or one sparse layer of generated or patched code.
pub struct Object {
    /// The recorded path; `[generated]` for generated code.
    pub path: PathBuf,
    /// The GNU build id, if the recording has it.
    pub build_id: Option<Vec<u8>>,
    /// Where its bytes came from.
    pub kind: ObjectKind,
    /// The file that a patch lies over, the first version of generated code, or else itself.
    pub base: ObjectId,
    /// For a patch, the file below.
    file: Option<Arc<ObjectFile>>,
    /// A layer's disjoint pieces, by rising address.
    pieces: Vec<(u64, Vec<u8>)>,
}

impl Object {
    /// The whole ELF file (for a patch, the one below), found and checked on first use.
    pub fn file(&self) -> Result<&[u8], &Unavailable> {
        self.file.as_ref().ok_or(&Unavailable::NotElf)?.image()?.elf().ok_or(&Unavailable::NotElf)
    }

    /// For the kernel that `perf record --kcore` copied, the list of symbols saved beside it.
    pub fn kallsyms(&self) -> Option<crate::Bytes> {
        let wanted = &self.file.as_ref()?.wanted;
        let kcore = wanted.locator.kcore.as_ref().filter(|&kcore| *kcore == wanted.path)?;
        Some(crate::Bytes::map_regular_file(&kcore.with_file_name("kallsyms"))?.0)
    }

    /// The code from `address` to the end of its contiguous piece.
    pub fn code_at(&self, address: u64) -> Option<&[u8]> {
        if matches!(self.kind, ObjectKind::Elf | ObjectKind::Kernel) {
            return self.file.as_ref()?.image().ok()?.code_at_address(address);
        }
        let after = self.pieces.partition_point(|&(start, _)| start <= address);
        let (start, bytes) = &self.pieces[after.checked_sub(1)?];
        bytes.get((address - start) as usize..).filter(|rest| !rest.is_empty())
    }

    /// 32 or 64, by the class of the ELF file; 64 for generated code.
    pub fn bitness(&self) -> u8 {
        self.file.as_ref().and_then(|file| file.image().ok()).map_or(64, |image| image.bitness)
    }
}

impl std::fmt::Debug for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({:?})", self.path.display(), self.kind)
    }
}

/// Why an object's file cannot be used. The text follows the object's path in a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Unavailable {
    /// No candidate exists.
    #[error("not found; put a copy under --symfs")]
    NotFound,
    /// A file exists, but it is another build.
    #[error("has a different build id than when it ran; put that build under --symfs")]
    BuildIdDiffers,
    /// Without a build id to go by, a file younger than the recording is taken for another build.
    #[error("was modified after the recording; put the file that ran under --symfs")]
    Modified,
    /// The recorder could not read it, and it has no build id to be found by.
    #[error("was not saved in the recording")]
    NotSaved,
    /// It is generated code, or a mapped file of another format.
    #[error("is no ELF file")]
    NotElf,
}

/// Why there is no code at an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum MissingCode {
    /// No side-band record covers it, or it lies outside the code of the mapped file.
    #[error("no mapping")]
    NoMapping,
    /// It is anonymous memory whose content was not saved.
    #[error("generated code that was not saved")]
    Generated,
    /// It is in the kernel, of which the recording has no copy.
    #[error("kernel code that was not saved; perf record needs --kcore")]
    Kernel,
    /// The mapped file cannot be used.
    #[error("object {} {reason}", path.display())]
    Object {
        /// The recorded path.
        path: PathBuf,
        /// Why.
        reason: Unavailable,
    },
    /// The recorder knew that it changed, but not to what.
    #[error("code changed unseen")]
    ChangedUnseen,
    /// It held different code at different times, and the recording cannot tell when.
    #[error("code changed, and the recording has no times to tell the versions apart")]
    Ambiguous,
}

/// The span of time `from_ns..until_ns` for which an answer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Validity {
    /// The first moment.
    pub from_ns: u64,
    /// The first moment after; `u64::MAX` stands for never.
    pub until_ns: u64,
}

impl Validity {
    /// All of time.
    pub const ALWAYS: Validity = Validity { from_ns: 0, until_ns: u64::MAX };

    /// Whether the answer holds at `time_ns`.
    #[inline]
    pub fn contains(self, time_ns: u64) -> bool {
        self.from_ns <= time_ns && time_ns.min(u64::MAX - 1) < self.until_ns
    }

    /// The span for which both answers hold.
    pub fn intersect(self, other: Validity) -> Validity {
        Validity {
            from_ns: self.from_ns.max(other.from_ns),
            until_ns: self.until_ns.min(other.until_ns),
        }
    }
}

/// The code at a run-time address.
#[derive(Clone, Copy, Debug)]
pub struct Code<'r> {
    /// The same place in its object.
    pub at: CodeAddress,
    /// Never empty. It runs to the end of this piece; the next piece may be adjacent.
    pub bytes: &'r [u8],
    /// 32 or 64, by the class of the ELF file.
    pub bitness: u8,
}

/// Where an object lay in a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mapping {
    /// The process.
    pub pid: u32,
    /// The object.
    pub object: ObjectId,
    /// The run-time address of its first executable byte.
    pub start: u64,
    /// The run-time address after its last.
    pub end: u64,
    /// A run-time address less the object's own address, modulo 2^64.
    pub bias: u64,
}
