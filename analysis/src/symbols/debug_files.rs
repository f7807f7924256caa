//! Finds separate debug files where GDB looks for them.

use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ptprof_decoder::Bytes;

use super::elf::Elf;
use super::{SymbolOptions, Warnings, debuginfod};

const DEBUG_ROOT: &str = "/usr/lib/debug";

pub struct DebugFile {
    pub path: PathBuf,
    pub bytes: Bytes,
}

pub struct Finder {
    pub options: SymbolOptions,
    pub warnings: Warnings,
}

impl Finder {
    /// The file with the symbols and DWARF that were stripped from `elf`, which was at `path`.
    pub fn separate(&self, elf: &Elf, path: &Path) -> Option<DebugFile> {
        if super::dwarf::is_present(elf) {
            return None;
        }
        let build_id = elf.build_id();
        let local = build_id.and_then(|id| self.by_build_id(id));
        let whole = local.or_else(|| self.by_link(elf, path)).or_else(|| self.download(build_id?));
        whole.or_else(|| embedded(elf, path))
    }

    /// The file into which `dwz` moved the DWARF that `elf` shares with others.
    pub fn supplement(&self, elf: &Elf, path: &Path) -> Option<DebugFile> {
        let (name, build_id) = split_name(elf.section(".gnu_debugaltlink")?.bytes)?;
        // The name is relative to the real file, which `.build-id` only links to.
        let real = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let named = self.open(&real.parent()?.join(name), |it| has_build_id(it, build_id));
        named.or_else(|| self.by_build_id(build_id)).or_else(|| self.download(build_id))
    }

    /// Opens `path`, first under the `symfs` folder, if it is a file that `matches`.
    pub fn open(&self, path: &Path, matches: impl Fn(&[u8]) -> bool) -> Option<DebugFile> {
        let moved = self.options.symfs.as_ref().map(|root| root.join(without_root(path)));
        let mut files = moved.into_iter().chain([path.to_owned()]).filter_map(map);
        files.find(|file| matches(&file.bytes))
    }

    fn by_build_id(&self, build_id: &[u8]) -> Option<DebugFile> {
        let (first, rest) = build_id.split_at_checked(1)?;
        let path = format!("{DEBUG_ROOT}/.build-id/{}/{}.debug", hex(first), hex(rest));
        self.open(Path::new(&path), |it| has_build_id(it, build_id))
    }

    fn by_link(&self, elf: &Elf, path: &Path) -> Option<DebugFile> {
        let (name, rest) = split_name(elf.section(".gnu_debuglink")?.bytes)?;
        let checksum = u32::from_le_bytes(*rest.last_chunk()?);
        let matches = |bytes: &[u8]| {
            let candidate = Elf::parse(bytes);
            // A link may name the stripped file itself, or one that is there under `symfs`.
            let adds_something =
                super::dwarf::is_present(&candidate) || candidate.section(".symtab").is_some();
            adds_something
                && match (elf.build_id(), candidate.build_id()) {
                    (Some(wanted), Some(found)) => wanted == found,
                    _ => libdeflater::crc32(bytes) == checksum,
                }
        };
        let folder = path.parent()?;
        let mirrored = Path::new(DEBUG_ROOT).join(without_root(folder));
        let folders = [folder.join(".debug"), mirrored, folder.to_owned()];
        folders.iter().find_map(|folder| self.open(&folder.join(name), matches))
    }

    fn download(&self, build_id: &[u8]) -> Option<DebugFile> {
        let client = self.options.debuginfod.as_ref()?;
        let matches = |path: &Path| {
            map(path.to_owned()).is_some_and(|file| has_build_id(&file.bytes, build_id))
        };
        debuginfod::fetch(client, &hex(build_id), matches)
            .unwrap_or_else(|problem| {
                self.warnings.add(format!("debuginfod: {problem}"));
                None
            })
            .and_then(map)
    }
}

/// Fedora's *MiniDebugInfo*: a file with just the symbols, compressed into a section.
fn embedded(elf: &Elf, path: &Path) -> Option<DebugFile> {
    // Symbols shrink to a tenth or so. This bounds what a damaged section can take.
    const MAX_RATIO: u64 = 200;
    let packed = elf.section(".gnu_debugdata")?.bytes;
    let mut bytes = Vec::new();
    let reader = lzma_rust2::XzReader::new(packed, false);
    reader.take(packed.len() as u64 * MAX_RATIO).read_to_end(&mut bytes).ok()?;
    Some(DebugFile { path: path.to_owned(), bytes: Bytes::Owned(bytes) })
}

fn has_build_id(bytes: &[u8], build_id: &[u8]) -> bool {
    Elf::parse(bytes).build_id() == Some(build_id)
}

/// Splits a link section into its file name and what follows the terminator.
fn split_name(section: &[u8]) -> Option<(&OsStr, &[u8])> {
    let end = memchr::memchr(0, section)?;
    Some((OsStr::from_bytes(&section[..end]), &section[end + 1..]))
}

fn without_root(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn map(path: PathBuf) -> Option<DebugFile> {
    Some(DebugFile { bytes: Bytes::map_regular_file(&path)?.0, path })
}
