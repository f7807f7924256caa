//! Finds the file that a process really mapped, so that it can be copied into the recording.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use object::Object as _;
use ptprof_decoder::FileIdentity;
use ptprof_decoder::perf::layout::VDSO;
use rustc_hash::FxHashMap;

use crate::procfs::{self, Mapping};

/// The content of the mappings with one path.
pub(crate) struct Object {
    pub path: PathBuf,
    pub content: Content,
}

pub(crate) enum Content {
    File(File),
    /// An ELF image that no file holds.
    Image(Vec<u8>),
    /// It is gone or has changed, so its code is a gap.
    Unavailable,
}

impl Content {
    pub(super) fn build_id(&self) -> Option<Vec<u8>> {
        fn read<'a>(data: impl object::ReadRef<'a>) -> Option<Vec<u8>> {
            Some(object::File::parse(data).ok()?.build_id().ok()??.to_vec())
        }
        match self {
            Content::File(file) => read(&object::ReadCache::new(file)),
            Content::Image(image) => read(&image[..]),
            Content::Unavailable => None,
        }
    }

    pub(super) fn size_and_identity(&self) -> (u64, FileIdentity) {
        match self {
            Content::File(file) => (file.metadata())
                .map(|metadata| (metadata.len(), FileIdentity::of(&metadata)))
                .unwrap_or_default(),
            Content::Image(image) => (image.len() as u64, FileIdentity::default()),
            Content::Unavailable => Default::default(),
        }
    }

    pub(super) fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Content::File(file) => return file.read_exact_at(bytes, offset),
            Content::Image(image) => {
                bytes.copy_from_slice(&image[offset as usize..][..bytes.len()])
            }
            Content::Unavailable => {}
        }
        Ok(())
    }
}

/// What a path stands for in the recording so far.
#[derive(Clone, Copy, PartialEq)]
enum Version {
    File(FileIdentity, u64),
    Vdso { is_64_bit: bool },
    Unavailable,
}

/// Remembers which objects the recording has, so that each is copied once.
#[derive(Default)]
pub(crate) struct Objects {
    versions: FxHashMap<PathBuf, Version>,
}

impl Objects {
    /// Whether the latest object with this path has a content.
    pub fn has(&self, path: &Path) -> bool {
        self.versions.get(path).is_some_and(|&version| version != Version::Unavailable)
    }

    /// The object that must precede the mapping in the recording, if any. `mapped_at` is given
    /// when the process has run on since, and may have rewritten the file.
    pub fn find(
        &mut self,
        tid: u32,
        mapping: &Mapping,
        mapped_at: Option<SystemTime>,
    ) -> Option<Object> {
        let known = self.versions.get(&mapping.path).copied();
        let found = if mapping.path.as_os_str() == VDSO {
            let is_64_bit = mapping.start >> 32 != 0;
            let version = Version::Vdso { is_64_bit };
            if known == Some(version) {
                return None;
            }
            vdso(tid, mapping, is_64_bit).map(|image| (version, Content::Image(image)))
        } else if mapping.inode == 0 {
            return None;
        } else {
            open_mapped(tid, mapping).and_then(|file| {
                let metadata = file.metadata().ok()?;
                let modified = metadata.modified().ok()?;
                // A date in the future is a wrong clock, not a write.
                let is_rewritten =
                    mapped_at.is_some_and(|time| time < modified && modified <= SystemTime::now());
                let version = Version::File(FileIdentity::of(&metadata), metadata.len());
                (!is_rewritten && is_elf(&file)).then_some((version, Content::File(file)))
            })
        };
        let (version, content) = found.unwrap_or((Version::Unavailable, Content::Unavailable));
        (known != Some(version)).then(|| {
            self.versions.insert(mapping.path.clone(), version);
            Object { path: mapping.path.clone(), content }
        })
    }
}

fn is_elf(file: &File) -> bool {
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == object::elf::ELFMAG
}

/// All 64-bit processes have the recorder's own vdso, which is there even when they have ended.
fn vdso(tid: u32, mapping: &Mapping, is_64_bit: bool) -> Option<Vec<u8>> {
    let image = if is_64_bit {
        let own_pid = std::process::id();
        let own =
            procfs::mappings(own_pid).ok()?.into_iter().find(|own| own.path == mapping.path)?;
        procfs::read_memory(own_pid, own.range())
    } else {
        procfs::read_memory(tid, mapping.range())
    };
    image.ok().filter(|image| image.starts_with(&object::elf::ELFMAG))
}

/// Opens the mapped file itself, also if it is deleted, renamed or in another mount namespace.
pub(crate) fn open_mapped(tid: u32, mapping: &Mapping) -> Option<File> {
    // On overlayfs and btrfs, stat and mappings disagree about the device, and on overlayfs about
    // the inode's high bits.
    let open = |path: &Path| {
        let file = procfs::open_regular(path).ok()?;
        (file.metadata().ok()?.ino() as u32 == mapping.inode as u32).then_some(file)
    };
    let by_name = |path: &Path| open(&procfs::seen_from(tid, path)).or_else(|| open(path));
    let by_present_name = || {
        let now = procfs::mappings(tid).ok()?;
        by_name(&now.iter().find(|now| now.range().contains(&mapping.start))?.path)
    };
    let by_link = || {
        let (process, range) = (PathBuf::from(format!("/proc/{tid}")), mapping.range());
        let map_file = process.join(format!("map_files/{:x}-{:x}", range.start, range.end));
        let descriptors = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        let links =
            [process.join("exe"), map_file].into_iter().chain(descriptors.map(|fd| fd.path()));
        // An inode number alone could be that of a file on another device.
        let is_same =
            |link: &PathBuf| fs::read_link(link).is_ok_and(|to| same_name(&to, &mapping.path));
        links.filter(is_same).find_map(|link| open(&link))
    };
    by_name(&mapping.path).or_else(by_present_name).or_else(by_link)
}

/// Whether two of the kernel's paths are equal, though the file was deleted in between.
fn same_name(a: &Path, b: &Path) -> bool {
    fn name(path: &Path) -> &[u8] {
        let bytes = path.as_os_str().as_encoded_bytes();
        bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)
    }
    name(a) == name(b)
}
