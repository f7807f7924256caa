//! The system calls that the recorder has to know of. All others go straight to the kernel.

use std::ops::Range;

use super::lock;
use super::runtime::block::Block;
use super::runtime::{WATCH_AFTER, WATCH_BEFORE};
use super::session::refusal;
use super::space::Space;
use super::translator::USES_GS;
use crate::Error;
use crate::error::During;
use crate::os::PAGE_SIZE;

/// The refusal of a program that claims the addresses of the recorder's memory.
pub const REPLACES_OUR_MEMORY: &str = "replaces memory that the recorder has put into it";

const ARCH_SET_GS: u64 = 0x1001;
const ARCH_GET_GS: u64 = 0x1004;
const ARCH_SHSTK_ENABLE: u64 = 0x5001;
const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;

/// The entries of the runtime's watch table.
pub fn watched() -> impl Iterator<Item = (i64, u8)> {
    use libc::*;
    let before = [SYS_rseq, SYS_arch_prctl, SYS_prctl, SYS_seccomp, SYS_ptrace];
    let before = before.into_iter().chain([SYS_clone, SYS_clone3]);
    let after = [SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_pkey_mprotect, SYS_madvise];
    let after = after.into_iter().chain([SYS_open, SYS_openat, SYS_openat2]);
    before.map(|call| (call, WATCH_BEFORE)).chain(after.map(|call| (call, WATCH_AFTER)))
}

/// The system call that a thread is making.
pub struct Call {
    number: i64,
    arguments: [u64; 4],
}

impl Call {
    pub fn of(block: &Block) -> Self {
        let arguments = [&block.rdi, &block.rsi, &block.rdx, &block.r10].map(|word| word.get());
        Call { number: i64::from(block.number.get() as u32), arguments }
    }

    pub fn is_clone(&self) -> bool {
        use libc::{SYS_clone, SYS_clone3, SYS_fork, SYS_vfork};
        [SYS_clone, SYS_clone3, SYS_fork, SYS_vfork].contains(&self.number)
    }

    /// The `CLONE_*` flags, if the call creates a thread or a process.
    pub fn clone_flags(&self, space: &Space) -> u64 {
        match self.number {
            libc::SYS_clone => self.arguments[0],
            libc::SYS_clone3 => space.read_words(self.arguments[0]).map_or(0, |[flags]| flags),
            libc::SYS_vfork => (libc::CLONE_VM | libc::CLONE_VFORK) as u64,
            _ => 0,
        }
    }

    /// Whether the kernel may see the call. If not, it fails as one that the kernel lacks.
    pub fn approve(&self, space: &Space, tid: u32) -> Result<bool, Error> {
        let [first, second, ..] = self.arguments;
        let deed = match (self.number, first as i32) {
            // The kernel would not recognise critical sections that run from the cache.
            (libc::SYS_rseq, _) => return Ok(false),
            // Translations neither call nor return, so a shadow stack would be empty.
            (libc::SYS_arch_prctl, _) if first == ARCH_SHSTK_ENABLE => return Ok(false),
            (libc::SYS_arch_prctl, _) if matches!(first, ARCH_SET_GS | ARCH_GET_GS) => USES_GS,
            (libc::SYS_ptrace, _) => "uses ptrace",
            (libc::SYS_prctl, libc::PR_SET_TSC) if second == libc::PR_TSC_SIGSEGV as u64 => {
                "turns the time stamp counter off"
            }
            (libc::SYS_prctl, PR_SET_SYSCALL_USER_DISPATCH) if second != 0 => {
                "intercepts its own system calls"
            }
            (libc::SYS_prctl, libc::PR_SET_SECCOMP) if second == 1 => "uses strict seccomp",
            (libc::SYS_seccomp, 0) if second == 0 => "uses strict seccomp",
            _ if self.clone_flags(space) & libc::CLONE_UNTRACED as u64 != 0 => {
                "starts a thread to use ptrace, as LeakSanitizer does"
            }
            _ => return Ok(true),
        };
        Err(refusal(tid, deed))
    }

    /// Tells the translator what the call has done. Doing so twice is harmless.
    pub fn report(&self, result: u64, space: &Space, tid: u32) -> Result<(), Error> {
        let [address, length, third, _] = self.arguments;
        let has_failed = result > -4096i64 as u64;
        let is_executable = third & libc::PROT_EXEC as u64 != 0;
        let mut translator = lock(&space.translator);
        let mut unmapped = |range: Range<u64>| {
            if range.start < space.table.end && space.table.start < range.end {
                return Err(refusal(tid, REPLACES_OUR_MEMORY));
            }
            translator.memory_unmapped(range);
            Ok(())
        };
        // New code is recorded at once: perf needs a mapping to be older than the trace in it.
        let has_new_code = match self.number {
            // It may fail half way.
            libc::SYS_mprotect | libc::SYS_pkey_mprotect => {
                translator.memory_changed(pages(address, length));
                !has_failed && is_executable && !translator.is_announced(address)
            }
            libc::SYS_madvise if may_discard(third as i32) => {
                translator.memory_changed(pages(address, length));
                false
            }
            _ if has_failed => false,
            libc::SYS_mmap => unmapped(pages(result, length)).map(|()| is_executable)?,
            libc::SYS_munmap => unmapped(pages(address, length)).map(|()| false)?,
            libc::SYS_mremap => {
                unmapped(pages(address, length))?;
                unmapped(pages(result, third)).map(|()| false)?
            }
            libc::SYS_open | libc::SYS_openat | libc::SYS_openat2 => {
                let is_read_only = self.number == libc::SYS_open && length & 3 == 0;
                let path = std::fs::read_link(format!("/proc/{tid}/fd/{result}"));
                if !is_read_only
                    && path.is_ok_and(|it| it.starts_with("/proc") && it.ends_with("mem"))
                {
                    translator.distrust_all_code();
                }
                false
            }
            _ => false,
        };
        if has_new_code {
            translator.refresh_mappings().during("read the program's mappings")?;
        }
        Ok(())
    }
}

fn may_discard(advice: i32) -> bool {
    use libc::{MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_REMOVE};
    matches!(advice, MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE | MADV_REMOVE)
}

fn pages(address: u64, length: u64) -> Range<u64> {
    let end = address.saturating_add(length).saturating_add(PAGE_SIZE - 1);
    address & !(PAGE_SIZE - 1)..end & !(PAGE_SIZE - 1)
}
