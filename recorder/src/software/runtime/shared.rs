//! The recorder's view of the memory that it shares with one address space of the program.
//!
//! It is one memfd: the lookup table, the code cache, then an area for each thread. The program
//! maps the first two without write permission.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};

use super::block::{Block, MAX_SEGMENTS};
use crate::os::{PAGE_SIZE, checked};
use crate::software::trace::log::SEGMENT_STRIDE;

/// The lookup table is indexed by the low 16 bits of an address.
pub const TABLE_ENTRIES: usize = 1 << 16;
pub const TABLE_SIZE: u64 = TABLE_ENTRIES as u64 * 8;
/// Bytes of code cache for each address space. A full one is cleared.
pub const CACHE_SIZE: u32 = 128 << 20;
/// In a thread's area the ring follows the block.
pub const RING_OFFSET: u64 = PAGE_SIZE;
/// The last page is only there for the next area to be mapped from.
pub const AREA_SIZE: u64 = RING_OFFSET + MAX_SEGMENTS as u64 * SEGMENT_STRIDE + PAGE_SIZE;

fn map(file: &File, offset: u64, size: u64) -> io::Result<MmapRaw> {
    file.set_len(offset + size)?;
    MmapOptions::new().offset(offset).len(size as usize).map_raw(file)
}

/// The lookup table and the code cache. Threads run the code while it is being extended.
pub struct CodeMemory {
    memory: MmapRaw,
    /// Where the program has the table.
    pub table_address: u64,
    /// Where the program has the cache. Positions in the cache are offsets from here.
    pub address: u64,
}

impl CodeMemory {
    pub fn new(file: &File, table_address: u64, address: u64) -> io::Result<Self> {
        let memory = map(file, 0, TABLE_SIZE + u64::from(CACHE_SIZE))?;
        Ok(CodeMemory { memory, table_address, address })
    }

    fn pointer(&self, offset: u32, length: usize) -> *mut u8 {
        assert!(offset as usize + length <= CACHE_SIZE as usize, "outside the code cache");
        self.memory.as_mut_ptr().wrapping_add(TABLE_SIZE as usize + offset as usize)
    }

    /// Writes code that no thread can reach yet.
    pub fn write(&mut self, offset: u32, code: &[u8]) {
        // SAFETY: `pointer` checks the range, and only the recorder writes there.
        unsafe { self.pointer(offset, code.len()).copy_from(code.as_ptr(), code.len()) }
    }

    pub fn read<const N: usize>(&self, offset: u32) -> [u8; N] {
        // SAFETY: as in `write`.
        unsafe { self.pointer(offset, N).cast::<[u8; N]>().read() }
    }

    /// Points the branch whose 32-bit displacement is at `site` to `target`. Threads that run
    /// it see either the old target or the new, as no site straddles a fetch block.
    pub fn patch(&mut self, site: u32, target: u32) {
        let displacement = target.wrapping_sub(site + 4);
        // SAFETY: as in `write`. Assembly makes it one store, after all earlier ones.
        unsafe {
            std::arch::asm!(
                "mov [{}], {:e}",
                in(reg) self.pointer(site, 4),
                in(reg) displacement,
                options(nostack, preserves_flags),
            );
        }
    }

    /// Sends indirect branches whose targets end in `index` to `target`.
    pub fn set_table_entry(&mut self, index: u16, target: u32) {
        // SAFETY: the table has an aligned entry for every `u16`.
        let entry = unsafe { &*self.memory.as_ptr().cast::<AtomicU64>().add(index.into()) };
        entry.store(self.address + u64::from(target), std::sync::atomic::Ordering::Release);
    }
}

/// One thread's block and ring of log.
pub struct ThreadArea {
    memory: MmapRaw,
    file_offset: u64,
    /// Where the program has it.
    pub address: u64,
}

impl ThreadArea {
    /// Extends the file by an area.
    pub fn new(file: &File, address: u64) -> io::Result<Self> {
        let file_offset = file.metadata()?.len();
        Ok(ThreadArea { memory: map(file, file_offset, AREA_SIZE)?, file_offset, address })
    }

    pub fn block(&self) -> &Block {
        const { assert!(size_of::<Block>() as u64 <= RING_OFFSET) };
        // SAFETY: the mapping starts with an aligned page, and a block is all atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// The address of the segment that the thread fills after `count` others.
    pub fn segment(&self, count: u32) -> u64 {
        let index = count & self.block().ring_mask.load(SeqCst) & (MAX_SEGMENTS - 1);
        self.address + RING_OFFSET + u64::from(index) * SEGMENT_STRIDE
    }

    /// The ring between two of the program's addresses, which the thread must be done with.
    pub fn log(&self, start: u64, end: u64) -> Option<&[u8]> {
        let offset = start.checked_sub(self.address + RING_OFFSET)? + RING_OFFSET;
        let length = end.checked_sub(start)?;
        // SAFETY: the range is checked, and any bytes are valid.
        (offset.checked_add(length)? <= AREA_SIZE).then(|| unsafe {
            std::slice::from_raw_parts(self.memory.as_ptr().add(offset as usize), length as usize)
        })
    }

    /// Zeroes the area and frees its memory.
    pub fn clear(&self, file: &File) -> io::Result<()> {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: it only changes the file's content, which is never trusted.
        let result = unsafe {
            libc::fallocate(file.as_raw_fd(), mode, self.file_offset as i64, AREA_SIZE as i64)
        };
        checked(result).map(drop)
    }
}

/// Sleeps while `word` is `value`, for `timeout` at most.
pub fn futex_wait(word: &AtomicU32, value: u32, timeout: Duration) {
    let timeout =
        libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: `word` and `timeout` are valid.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &timeout) };
}

/// Wakes the one thread that may sleep on `word`.
pub fn futex_wake(word: &AtomicU32) {
    // SAFETY: `word` is valid.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1) };
}
