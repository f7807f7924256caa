//! What the recorder puts into the program: a few routines, and the memory that both share.

pub mod block;
pub mod shared;

use std::mem::offset_of;

use self::block::{Action, Block, bell, state};
use super::trace::log;

/// System calls below this number have an entry in the watch table.
const WATCH_TABLE_SIZE: usize = 512;
/// An entry of the watch table: ask the recorder before making the call.
pub const WATCH_BEFORE: u8 = 1;
/// An entry of the watch table: tell the recorder after it.
pub const WATCH_AFTER: u8 = 2;

/// Where a signal frame's registers begin in its `ucontext_t`.
pub const FRAME_REGISTERS: u64 = offset_of!(libc::ucontext_t, uc_mcontext.gregs) as u64;
/// Where its instruction pointer is.
pub const FRAME_RIP: u64 = FRAME_REGISTERS + 8 * libc::REG_RIP as u64;

macro_rules! assemble {
    (fields: $($field:ident)*; $($name:ident = $value:expr,)*) => {
        std::arch::global_asm!(
            include_str!("runtime.s"),
            $($field = const offset_of!(Block, $field),)*
            $($name = const $value,)*
        );
    };
}

assemble! {
    fields: limit negative_limit log r11 address rax rcx rdx rsi rdi r8 r10 flags resume number next
        call_tsc this table segment_size segment_end settled ends action watch state request bell filled
        drained ring_mask is_disturbed must_park;
    RUNNING = state::RUNNING,
    WAITING = state::WAITING,
    IN_KERNEL = state::IN_KERNEL,
    BELL_RUNG = bell::RUNG,
    BELL_SLEEPING = bell::SLEEPING,
    MISSING_PAD = Action::MissingPad as u32,
    PARK = Action::Park as u32,
    BEFORE_SYSTEM_CALL = Action::BeforeSystemCall as u32,
    AFTER_SYSTEM_CALL = Action::AfterSystemCall as u32,
    SYSTEM_CALL = Action::SystemCall as u32,
    TAG_TICK = log::TICK,
    TAG_SYSTEM_CALL = log::SYSTEM_CALL,
    TICK_INTERVAL = log::TICK_INTERVAL,
    SEGMENT_STRIDE = log::SEGMENT_STRIDE,
    RING_OFFSET = shared::RING_OFFSET,
    WATCH_TABLE_SIZE = WATCH_TABLE_SIZE,
    WATCH_BEFORE = WATCH_BEFORE,
    WATCH_AFTER = WATCH_AFTER,
    FRAME_RIP = FRAME_RIP,
    SYS_FUTEX = libc::SYS_futex,
    SYS_MMAP = libc::SYS_mmap,
    SYS_OPENAT = libc::SYS_openat,
    SYS_RT_SIGRETURN = libc::SYS_rt_sigreturn,
    FUTEX_WAIT = libc::FUTEX_WAIT,
    FUTEX_WAKE = libc::FUTEX_WAKE,
    PROT_EXEC = libc::PROT_EXEC,
    MAP_FIXED = libc::MAP_FIXED,
    O_ACCMODE = 3,
}

macro_rules! labels {
    ($($name:ident)*) => {
        /// The offset of each label of `runtime.s` from the start of the code cache.
        pub mod label {
            $(pub fn $name() -> u32 {
                unsafe extern "C" {
                    #[link_name = concat!("ptprof_runtime_", stringify!($name))]
                    static LABEL: u8;
                }
                (&raw const LABEL as usize - &raw const super::START as usize) as u32
            })*
        }
    };
}

unsafe extern "C" {
    #[link_name = "ptprof_runtime_start"]
    static START: u8;
}

labels! {
    missing_pad over_limit enter entered saved lacks_segment has_segment reenter look_up go_native
    system_call returned sigreturn frame_redirected sigreturned sigreturned_entered unlogged logged
    moved_on watch_table end
}

/// The routines' bytes, watching these system calls.
pub fn image(watched: impl Iterator<Item = (i64, u8)>) -> Vec<u8> {
    // SAFETY: both labels lie in one read-only section.
    let routines = unsafe { std::slice::from_raw_parts(&raw const START, label::end() as usize) };
    let mut image = routines.to_vec();
    for (number, watch) in watched {
        image[label::watch_table() as usize + number as usize] |= watch;
    }
    image
}
