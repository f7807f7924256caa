//! Files as slices of bytes. Memory maps are made and released here alone.

use std::fs::{File, Metadata};
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;

use memmap2::{Mmap, UncheckedAdvice};

/// The content of a file.
pub enum Bytes {
    /// In a memory map.
    Mapped(Mmap),
    /// In a buffer.
    Owned(Vec<u8>),
}

impl Bytes {
    const SWEEP: usize = 64 << 20;
    /// A file up to this size stays resident, as mapping it again for each pass takes time.
    const SMALL: usize = 256 << 20;

    pub(crate) fn map(file: &File) -> io::Result<Bytes> {
        // SAFETY: the map is read-only and all parsing of it is bounds-checked. As in any tool
        // that maps its input, another process must not rewrite the file meanwhile; recorders and
        // linkers replace files instead.
        unsafe { Mmap::map(file) }.map(Bytes::Mapped)
    }

    /// Maps a file that a recording names. Such a path is untrusted, and merely opening a device
    /// or a FIFO can block or have effects.
    pub fn map_regular_file(path: &Path) -> Option<(Bytes, Metadata)> {
        std::fs::metadata(path).ok().filter(|found| found.is_file() && found.len() > 0)?;
        let file = File::open(path).ok()?;
        Some((Bytes::map(&file).ok()?, file.metadata().ok()?))
    }

    /// Releases `range` with what reading it may have mapped on either side. Without this, a
    /// glance at each of thousands of streams leaves the whole file resident.
    pub(crate) fn release_around(&self, range: Range<usize>) {
        /// The most that one fault maps.
        const MARGIN: usize = 2 << 20;
        self.release(range.start.saturating_sub(MARGIN)..range.end + MARGIN);
    }

    /// Takes the pages of `range` out of the resident set. They can still be read.
    pub(crate) fn release(&self, range: Range<usize>) {
        let Bytes::Mapped(map) = self else { return };
        if map.len() <= Self::SMALL {
            return;
        }
        // A fault maps its neighbours too, also those already released. So a reader that passes
        // a multiple of `SWEEP` takes out the whole file.
        let is_sweep = range.start / Self::SWEEP != range.end / Self::SWEEP;
        let range = if is_sweep { 0..map.len() } else { range };
        let length = range.end.min(map.len()).saturating_sub(range.start);
        if length > 0 {
            // SAFETY: the range lies in a shared, read-only map of a file, so dropped pages come
            // back with the same content. A failure only leaves them resident.
            _ = unsafe {
                map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, length)
            };
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Bytes::Mapped(map) => map,
            Bytes::Owned(bytes) => bytes,
        }
    }
}

/// Releases the pages behind a reader that moves forward through a file.
pub(crate) struct Trail<'b> {
    bytes: &'b Bytes,
    start: usize,
}

impl<'b> Trail<'b> {
    const STRIDE: usize = 16 << 20;

    pub fn new(bytes: &'b Bytes, start: usize) -> Self {
        Trail { bytes, start }
    }

    pub fn reach(&mut self, offset: usize) {
        if offset.saturating_sub(self.start) >= Self::STRIDE {
            self.bytes.release(self.start..offset);
            self.start = offset;
        }
    }
}
