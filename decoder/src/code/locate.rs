//! Finds the bytes that ran: in the recording, under `--symfs`, in perf's cache or at their path.

use std::fmt::Write;
use std::fs::Metadata;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::Unavailable;
use super::file::build_id;
use crate::bytes::Bytes;
use crate::perf::FileIdentity;
use crate::perf::index::DescribedObject;
use crate::perf::layout::VDSO;

/// perf's name for the vdso of a 32-bit process.
pub(super) const VDSO_32: &str = "[vdso32]";

/// The places in which files are looked for.
pub(crate) struct Locator {
    pub recording: Arc<Bytes>,
    /// When the recording was last written.
    pub recorded_at: Option<SystemTime>,
    /// The folder that holds the recording.
    pub folder: Option<PathBuf>,
    /// The copy of the kernel that `perf record --kcore` made.
    pub kcore: Option<PathBuf>,
    pub symfs: Option<PathBuf>,
    /// perf's `~/.debug`.
    pub build_id_cache: Option<PathBuf>,
    /// The recording names this machine and its running kernel, and so had this process's vdso.
    pub is_same_kernel: bool,
}

impl Locator {
    fn under_symfs(&self, path: &Path) -> Option<PathBuf> {
        Some(self.symfs.as_ref()?.join(path.strip_prefix("/").unwrap_or(path)))
    }

    /// A file that nothing identifies but its name, which may have been copied with the recording.
    pub(super) fn find_companion(&self, path: &Path) -> Option<Bytes> {
        let beside = self.folder.as_ref().zip(path.file_name()).map(|(dir, name)| dir.join(name));
        let candidates = [self.under_symfs(path), Some(path.to_owned()), beside];
        candidates.iter().flatten().find_map(|path| Some(Bytes::map_regular_file(path)?.0))
    }
}

/// What is known about the file of an object.
pub(super) struct Wanted {
    pub locator: Arc<Locator>,
    pub path: PathBuf,
    pub build_id: Option<Vec<u8>>,
    pub described: Option<DescribedObject>,
}

impl Wanted {
    pub fn find(&self) -> Result<Bytes, Unavailable> {
        if let Some(bytes) = self.described.as_ref().and_then(|saved| self.embedded(saved)) {
            return Ok(bytes);
        }
        match &self.build_id {
            Some(id) => self.find_by_build_id(id),
            None if self.described.is_some() => Err(Unavailable::NotSaved),
            None => self.find_by_name(),
        }
    }

    fn embedded(&self, saved: &DescribedObject) -> Option<Bytes> {
        let pieces = saved.pieces.as_ref()?;
        // Mapping the original costs only the pages that ran; gathering copies them all.
        if let Some((bytes, metadata)) = self.at_recorded_path()
            && (FileIdentity::of(&metadata), metadata.len()) == (saved.identity, saved.size)
            && self.build_id.as_ref().is_none_or(|id| has_build_id(&bytes, id))
        {
            return Some(bytes);
        }
        let size: usize = pieces.iter().map(ExactSizeIterator::len).sum();
        if size as u64 != saved.size {
            return None;
        }
        let recording = &self.locator.recording;
        let mut gathered = Vec::with_capacity(size);
        for piece in pieces {
            gathered.extend_from_slice(&recording[piece.clone()]);
        }
        recording.release(pieces.first()?.start..pieces.last()?.end);
        Some(Bytes::Owned(gathered))
    }

    fn at_recorded_path(&self) -> Option<(Bytes, Metadata)> {
        Bytes::map_regular_file(Some(self.path.as_path()).filter(|path| path.is_absolute())?)
    }

    fn find_by_build_id(&self, id: &[u8]) -> Result<Bytes, Unavailable> {
        let locator = &self.locator;
        let mut entry = String::from(".build-id/");
        for (index, byte) in id.iter().enumerate() {
            _ = write!(entry, "{byte:02x}{}", if index == 0 { "/" } else { "" });
        }
        let caches = [locator.under_symfs(Path::new(".debug")), locator.build_id_cache.clone()];
        let entries = caches.into_iter().flatten().map(|cache| cache.join(&entry));
        // An old perf made the entry a link to the file, not to a folder.
        let cached = entries.flat_map(|entry| [entry.join("elf"), entry.join("vdso"), entry]);
        let copies = locator.under_symfs(&self.path).into_iter().chain(cached);
        let found = (self.at_recorded_path().into_iter())
            .chain(copies.filter_map(|path| Bytes::map_regular_file(&path)))
            .map(|(bytes, _)| bytes)
            .chain(std::iter::once_with(|| self.own_vdso()).flatten());
        let mut failure = Unavailable::NotFound;
        for bytes in found {
            if has_build_id(&bytes, id) {
                return Ok(bytes);
            }
            failure = Unavailable::BuildIdDiffers;
        }
        Err(failure)
    }

    /// perf stores no build ids with `-z`, in pipe format, or when it is killed.
    fn find_by_name(&self) -> Result<Bytes, Unavailable> {
        let locator = &self.locator;
        let copy = locator.under_symfs(&self.path).and_then(|path| Bytes::map_regular_file(&path));
        let vdso = || locator.is_same_kernel.then(|| self.own_vdso()).flatten();
        if let Some(bytes) = copy.map(|(bytes, _)| bytes).or_else(vdso) {
            return Ok(bytes);
        }
        let (bytes, metadata) = self.at_recorded_path().ok_or(Unavailable::NotFound)?;
        let is_part_of_recording = locator.kcore.as_ref() == Some(&self.path);
        match locator.recorded_at.filter(|_| !is_part_of_recording).zip(metadata.modified().ok()) {
            Some((recorded, modified)) if modified > recorded => Err(Unavailable::Modified),
            _ => Ok(bytes),
        }
    }

    /// This process's vdso, if a vdso is wanted.
    fn own_vdso(&self) -> Option<Bytes> {
        if self.path != Path::new(VDSO) {
            return None;
        }
        let maps = std::fs::read("/proc/self/maps").ok()?;
        let maps = String::from_utf8_lossy(&maps);
        let line = maps.lines().find(|line| line.ends_with(VDSO))?;
        let mut bounds = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).ok());
        let (start, end) = (bounds.next()??, bounds.next()??);
        let mut bytes = vec![0; (end - start) as usize];
        std::fs::File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, start).ok()?;
        Some(Bytes::Owned(bytes))
    }
}

/// perf keeps 20 bytes of an id: longer ones are cut, and an old perf pads shorter ones.
fn has_build_id(file: &[u8], recorded: &[u8]) -> bool {
    build_id(file).is_some_and(|id| {
        let padded = id.iter().copied().chain(std::iter::repeat(0)).take(20);
        id == recorded || padded.eq(recorded.iter().copied())
    })
}
