//! One address space of the program.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::runtime::shared::ThreadArea;
use super::translator::Translator;

/// An address space with a code cache in it. Threads share one, and so does a `vfork` child.
pub struct Space {
    /// Locked after a thread's own lock, if both are needed.
    pub translator: Mutex<Translator>,
    /// See [`Translator::has_versions`].
    pub has_versions: Arc<AtomicBool>,
    /// Where the program has the code cache.
    pub cache: Range<u64>,
    /// And the lookup table.
    pub table: Range<u64>,
    /// The program's `/proc/PID/mem`.
    pub memory: Arc<File>,
    /// The memfd behind all that is shared.
    pub shared: File,
    pub areas: Mutex<Areas>,
}

/// The areas that have been mapped for threads.
pub struct Areas {
    pub unused: Vec<Arc<ThreadArea>>,
    /// Where the program has the one at the end of the memfd.
    pub last_address: u64,
}

impl Space {
    /// The program's address of an offset in the cache.
    pub fn cache_address(&self, offset: u32) -> u64 {
        self.cache.start + u64::from(offset)
    }

    /// The offset in the cache of one of the program's addresses.
    pub fn cache_offset(&self, address: u64) -> Option<u32> {
        self.cache.contains(&address).then(|| (address - self.cache.start) as u32)
    }

    pub fn read_words<const N: usize>(&self, address: u64) -> io::Result<[u64; N]> {
        let mut bytes = [[0; 8]; N];
        self.memory.read_exact_at(bytes.as_flattened_mut(), address)?;
        Ok(bytes.map(u64::from_le_bytes))
    }

    pub fn write_words<const N: usize>(&self, address: u64, words: [u64; N]) -> io::Result<()> {
        self.memory.write_all_at(words.map(u64::to_le_bytes).as_flattened(), address)
    }
}
