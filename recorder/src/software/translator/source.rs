//! The program's code as it is in memory now.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ptprof_decoder::range_map::RangeMap;

use crate::os::PAGE_SIZE;
use crate::procfs::{self, Mapping, PageMap};

/// A copy of a page of code.
pub struct Page {
    pub bytes: Box<[u8; PAGE_SIZE as usize]>,
    /// It can change without a system call.
    pub is_volatile: bool,
    /// It is the mapped file's own page, not a copy that has been written to.
    pub is_pristine: bool,
}

/// Reads the executable memory of one address space.
///
/// The files are opened at the start, since the program may later forbid that.
pub struct Source {
    memory: Arc<File>,
    maps: File,
    /// Some kernels lack it; then no page counts as pristine.
    pagemap: Option<PageMap>,
    /// Executable ranges, and whether each is volatile. What is not here is looked up again.
    executable: RangeMap<bool>,
    pages: BTreeMap<u64, Page>,
    volatile_pages: Vec<u64>,
    /// The program can write anywhere through `/proc`.
    is_all_volatile: bool,
}

impl Source {
    pub fn open(pid: u32, memory: Arc<File>) -> io::Result<Self> {
        Ok(Source {
            memory,
            maps: File::open(format!("/proc/{pid}/maps"))?,
            pagemap: PageMap::open(pid).ok(),
            executable: RangeMap::default(),
            pages: BTreeMap::new(),
            volatile_pages: Vec::new(),
            is_all_volatile: false,
        })
    }

    /// Reads the list of mappings again, and returns the executable ones but `ours`.
    pub fn refresh(&mut self, ours: u64) -> io::Result<Vec<Mapping>> {
        let mut text = Vec::with_capacity(64 << 10);
        self.maps.rewind()?;
        self.maps.read_to_end(&mut text)?;
        let mut mappings = procfs::parse_mappings(&text);
        mappings.retain(|mapping| mapping.is_executable() && !mapping.range().contains(&ours));
        for mapping in &mappings {
            self.executable.insert(mapping.range(), mapping.is_volatile());
        }
        Ok(mappings)
    }

    /// A system call may have changed this range.
    pub fn forget(&mut self, range: Range<u64>) {
        self.executable.remove(range.clone());
        self.forget_pages(range);
    }

    pub fn forget_pages(&mut self, range: Range<u64>) {
        while let Some((&address, _)) = self.pages.range(range.clone()).next() {
            self.pages.remove(&address);
        }
    }

    pub fn forget_volatile_pages(&mut self) {
        for address in self.volatile_pages.drain(..) {
            self.pages.remove(&address);
        }
    }

    /// Returns whether this is news.
    pub fn make_all_volatile(&mut self) -> bool {
        !std::mem::replace(&mut self.is_all_volatile, true)
    }

    /// The page that starts at `address`, if it is known to be executable and can be read.
    pub fn page(&mut self, address: u64) -> Option<&Page> {
        use std::collections::btree_map::Entry;
        let entry = match self.pages.entry(address) {
            Entry::Occupied(entry) => return Some(entry.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let is_volatile = self.executable.get(address)? || self.is_all_volatile;
        let mut bytes = Box::new([0; PAGE_SIZE as usize]);
        self.memory.read_exact_at(&mut bytes[..], address).ok()?;
        if is_volatile {
            self.volatile_pages.push(address);
        }
        let is_private = |map: &PageMap| map.has_private_pages(address..address + PAGE_SIZE).ok();
        let is_pristine = !is_volatile && self.pagemap.as_ref().and_then(is_private) == Some(false);
        Some(entry.insert(Page { bytes, is_volatile, is_pristine }))
    }
}
