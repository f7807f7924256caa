//! The memory through which one thread of the program and the recorder talk.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// The most segments that a thread's ring of log can have.
pub const MAX_SEGMENTS: u32 = 32;

/// Values of [`Block::state`].
pub mod state {
    /// In the code cache, or on the way there.
    pub const RUNNING: u32 = 0;
    /// Waits for the answer to [`super::Block::request`].
    pub const WAITING: u32 = 1;
    /// In a system call of the program's, and holds no address of a translation.
    pub const IN_KERNEL: u32 = 2;
    /// Has been stopped by the tracer, and has run nothing since.
    pub const ENTERING: u32 = 3;
    /// Runs the program's own code, since tracing is over.
    pub const NATIVE: u32 = 4;
}

/// Values of [`Block::bell`].
pub mod bell {
    pub const AWAKE: u32 = 0;
    pub const RUNG: u32 = 1;
    pub const SLEEPING: u32 = 2;
}

/// Why a thread has entered the runtime. All but the last are requests to the recorder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Action {
    /// A direct branch leads to code without a translation.
    MissingEntry,
    /// The target of an indirect branch is not in the lookup table.
    MissingPad,
    /// The code is no longer what was translated.
    Stale,
    /// The next instruction cannot be translated.
    Unsupported,
    /// An `xbegin` has aborted at once.
    Aborted,
    /// The thread has seen [`Block::must_park`].
    Park,
    BeforeSystemCall,
    AfterSystemCall,
    SystemCall,
}

impl Action {
    pub fn from_request(value: u32) -> Option<Self> {
        use Action::*;
        let requests = [MissingEntry, MissingPad, Stale, Unsupported, Aborted, Park];
        let mut requests = requests.into_iter().chain([BeforeSystemCall, AfterSystemCall]);
        requests.find(|&action| action as u32 == value)
    }
}

/// A word that both processes use. The program can scribble on it, so no value is trusted.
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }
}

/// What a thread's GS base points at. Addresses in it are the program's.
#[repr(C)]
pub struct Block {
    /// The thread ticks when its log pointer reaches this.
    pub limit: Word,
    /// For checks that must leave the flags alone.
    pub negative_limit: Word,
    /// The log pointer, while r11 does not hold it.
    pub log: Word,
    /// The program's r11, while the register holds the log pointer.
    pub r11: Word,
    /// A register lent to an instruction that also names r11.
    pub borrowed: Word,

    /// The program's instruction pointer and registers, while the runtime runs.
    pub address: Word,
    pub rax: Word,
    pub rcx: Word,
    pub rdx: Word,
    pub rsi: Word,
    pub rdi: Word,
    pub r8: Word,
    pub r10: Word,
    /// `lahf` in the second byte, the overflow flag in the first.
    pub flags: Word,
    /// Where the runtime jumps when it is done.
    pub resume: Word,

    /// The system call to make.
    pub number: Word,
    /// Where the program goes on after it.
    pub next: Word,
    /// When it began.
    pub call_tsc: Word,
    /// A `timespec` with what is left of its timeout, if it had to be restarted.
    pub timeout: [Word; 2],

    /// The block's own address.
    pub this: Word,
    /// The address of the lookup table.
    pub table: Word,
    pub segment_size: Word,
    /// The thread hands its segment over at the first tick past this.
    pub segment_end: Word,
    /// The log pointer at the latest system call in the current segment, or 0. What precedes it
    /// is final.
    pub settled: Word,
    /// Where each segment that was handed over ends.
    pub ends: [Word; MAX_SEGMENTS as usize],

    pub action: AtomicU32,
    /// The current system call's entry in the watch table.
    pub watch: AtomicU32,
    /// A futex on which the thread waits for an answer.
    pub state: AtomicU32,
    /// An [`Action`].
    pub request: AtomicU32,
    /// A futex on which the server sleeps.
    pub bell: AtomicU32,
    /// Segments that the thread has handed over.
    pub filled: AtomicU32,
    /// Segments that the recorder has packed; a futex on which the thread waits for room.
    pub drained: AtomicU32,
    /// One less than the number of segments in the ring.
    pub ring_mask: AtomicU32,
    /// The translation that the thread is in may be dead: it must not go back there after a tick.
    pub is_disturbed: AtomicU32,
    /// The thread must ask before it enters the code cache again.
    pub must_park: AtomicU32,
}

const OVERFLOW_BIT: u32 = 11;
/// The flags that `lahf` copies and `sahf` restores.
const LOW_STATUS_FLAGS: u64 = 0xd5;

impl Block {
    /// Makes the thread tick at its next check.
    pub fn force_tick(&self) {
        self.limit.set(0);
        self.negative_limit.set(0);
    }

    /// Makes the thread leave its translation at its next check.
    pub fn disturb(&self) {
        self.is_disturbed.store(1, SeqCst);
        self.force_tick();
    }

    /// Makes the thread ask before it runs more translated code.
    pub fn park(&self) {
        self.must_park.store(1, SeqCst);
        self.disturb();
    }

    /// `eflags` with the status flags that the runtime has saved.
    pub fn saved_flags(&self, eflags: u64) -> u64 {
        let saved = self.flags.get();
        let status = (saved >> 8 & LOW_STATUS_FLAGS) | (saved & 1) << OVERFLOW_BIT;
        eflags & !(LOW_STATUS_FLAGS | 1 << OVERFLOW_BIT) | status
    }

    pub fn save_flags(&self, eflags: u64) {
        self.flags.set((eflags & LOW_STATUS_FLAGS) << 8 | (eflags >> OVERFLOW_BIT & 1));
    }
}
