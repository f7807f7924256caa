//! Delivers signals so that the program cannot tell that it runs from a code cache.
//!
//! The kernel gets each signal as it comes, wherever the thread is, and pauses the thread again
//! before its next instruction. If it has built a frame for a handler by then, the registers in
//! the frame are replaced by the program's. There is no single-stepping and no breakpoint, which
//! would reset the program's own SIGTRAP handler while it is blocked.

use std::io;
use std::mem::offset_of;
use std::time::Duration;

use libc::c_int;

use super::context::in_frame_order;
use crate::Error;
use crate::error::During;
use crate::os::ptrace::{Tracee, UserRegisters};
use crate::software::lock;
use crate::software::runtime::block::Block;
use crate::software::runtime::{FRAME_REGISTERS, label};
use crate::software::server::Thread;
use crate::software::session::refusal;
use crate::software::system_calls::REPLACES_OUR_MEMORY;
use crate::software::translator::marks::Place;

const DELIVERING: &str = "deliver a signal to the program";

/// The kernel's own error for a call to restart unless a handler runs, and then to fail.
const RESTART_UNLESS_HANDLED: u64 = -514i64 as u64;
const INTERRUPTED: u64 = -libc::EINTR as u64;
/// Where `siginfo_t` has `si_addr`.
const FAULT_ADDRESS: u64 = 16;

/// A signal that the kernel has been told to deliver.
#[derive(Clone, Copy)]
pub struct Delivery {
    signal: c_int,
    /// The thread's registers before it.
    pub registers: UserRegisters,
    /// `si_addr` is the address of the instruction.
    names_instruction: bool,
}

impl Delivery {
    /// Hands the signal that a thread has stopped for to the kernel. The thread pauses next.
    pub fn begin(tracee: Tracee, thread: &Thread, signal: c_int) -> Result<Self, Error> {
        use libc::{SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
        let live = tracee.registers().during(DELIVERING)?;
        let mut names_instruction = false;
        if matches!(signal, SIGFPE | SIGILL | SIGSEGV | SIGSYS | SIGTRAP)
            && !thread.is_native(&live)
        {
            let (code, address) = tracee.signal_cause().during(DELIVERING)?;
            names_instruction = code > 0 && address == live.rip;
            if (signal, code) == (SIGTRAP, libc::TRAP_TRACE) {
                return Err(refusal(tracee.0, "single-steps itself"));
            }
            if signal == SIGSEGV && names_instruction && thread.space.cache.contains(&address) {
                return Err(refusal(tracee.0, REPLACES_OUR_MEMORY));
            }
        }
        tracee.interrupt().and_then(|()| tracee.resume(signal)).during(DELIVERING)?;
        Ok(Delivery { signal, registers: live, names_instruction })
    }

    /// Goes on with a thread that has paused.
    pub fn finish(self, tracee: Tracee, thread: &Thread) -> Result<(), Error> {
        use libc::{SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};
        let mut live = tracee.registers().during(DELIVERING)?;
        if (live.rip, live.rsp) != (self.registers.rip, self.registers.rsp) {
            live = self.enter_handler(thread, live)?;
        } else if matches!(self.signal, SIGCONT | SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU)
            || !hide_interruption(thread, &mut live)
        {
            return Ok(());
        }
        tracee.set_registers(&live).during(DELIVERING)
    }

    /// The registers with which a thread that the kernel has sent to a handler goes on.
    fn enter_handler(self, thread: &Thread, live: UserRegisters) -> Result<UserRegisters, Error> {
        let (info, frame) = (live.rsi, live.rdx + FRAME_REGISTERS);
        let mut interrupted = live;
        let words: [u64; 18] = thread.space.read_words(frame).during(DELIVERING)?;
        in_frame_order(&mut interrupted).into_iter().zip(words).for_each(|(to, word)| *to = word);
        if thread.is_native(&interrupted) {
            return Ok(live);
        }
        let mut program = thread.interrupt(&interrupted)?;
        let words = in_frame_order(&mut program).map(|word| *word);
        thread.space.write_words(frame, words).during(DELIVERING)?;
        if self.names_instruction {
            thread.space.write_words(info + FAULT_ADDRESS, [program.rip]).during(DELIVERING)?;
        }
        let UserRegisters { rip, rsp, rax, rdi, rsi, rdx, eflags, .. } = live;
        Ok(thread.enter(&UserRegisters { rip, rsp, rax, rdi, rsi, rdx, eflags, ..program }))
    }
}

/// Whether a SIGBUS is the recorder's doing: the program has set the flag that forbids unaligned
/// accesses, as Java does for a moment, and the log is not aligned.
pub fn is_our_alignment_fault(tracee: Tracee, thread: &Thread) -> io::Result<bool> {
    let Some(offset) = thread.space.cache_offset(tracee.registers()?.rip) else { return Ok(false) };
    let mark = lock(&thread.space.translator).mark_at(offset);
    let is_ours =
        mark.is_none_or(|mark| !matches!(mark.undo.place, Place::Copied | Place::Relocated));
    Ok(is_ours && tracee.signal_cause()?.0 == libc::BUS_ADRALN)
}

/// Restarts a system call that has failed only because the thread is traced: the kernel wakes
/// such a thread even for a signal that it ignores. Returns whether there is one.
pub fn hide_interruption(thread: &Thread, live: &mut UserRegisters) -> bool {
    if live.rax != INTERRUPTED || live.rip != thread.space.cache_address(label::returned()) {
        return false;
    }
    live.rax = RESTART_UNLESS_HANDLED;

    // The runtime restores the program's own arguments afterwards.
    let (block, clock) = (thread.block(), thread.session.clock);
    let elapsed =
        Duration::from_nanos(clock.now_ns().saturating_sub(clock.to_ns(block.call_tsc.get())));
    let (argument, timeout) = match live.orig_rax as i64 {
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => {
            if let Ok(timeout) = u64::try_from(block.r10.get() as i32) {
                live.r10 = timeout.saturating_sub(elapsed.as_millis() as u64);
            }
            return true;
        }
        libc::SYS_rt_sigtimedwait => (&mut live.rdx, block.rdx.get()),
        libc::SYS_semtimedop | libc::SYS_epoll_pwait2 => (&mut live.r10, block.r10.get()),
        libc::SYS_io_getevents => (&mut live.r8, block.r8.get()),
        _ => return true,
    };
    if let Ok([seconds, nanoseconds @ 0..1_000_000_000]) = thread.space.read_words(timeout) {
        let left = Duration::new(seconds, nanoseconds as u32).saturating_sub(elapsed);
        block.timeout[0].set(left.as_secs());
        block.timeout[1].set(left.subsec_nanos().into());
        *argument = thread.area.address + offset_of!(Block, timeout) as u64;
    }
    true
}
