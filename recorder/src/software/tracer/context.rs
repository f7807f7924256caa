//! Converts between the registers of a stopped thread and those that the program believes in.

use std::sync::atomic::Ordering::SeqCst;

use crate::Error;
use crate::os::cpu::now_tsc;
use crate::os::ptrace::UserRegisters;
use crate::software::lock;
use crate::software::runtime::block::{Block, state};
use crate::software::runtime::{FRAME_RIP, WATCH_AFTER, label};
use crate::software::server::Thread;
use crate::software::session::refusal;
use crate::software::system_calls::Call;
use crate::software::trace::Stream;
use crate::software::translator::marks::{Mark, Place, SWAPPED};

/// `orig_rax` of a thread that is in no system call, so that the kernel restarts none.
const NO_SYSTEM_CALL: u64 = u64::MAX;

/// A register by its number in instructions.
fn register(it: &mut UserRegisters, number: u32) -> &mut u64 {
    let UserRegisters { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, .. } = it;
    let low = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi];
    let high = [&mut it.r8, &mut it.r9, &mut it.r10, &mut it.r11];
    let highest = [&mut it.r12, &mut it.r13, &mut it.r14, &mut it.r15];
    low.into_iter().chain(high).chain(highest).nth(number as usize).expect("there are 16")
}

/// The registers in the order of a signal frame.
pub fn in_frame_order(it: &mut UserRegisters) -> [&mut u64; 18] {
    let UserRegisters { r8, r9, r10, r11, r12, r13, r14, r15, .. } = it;
    let (rdi, rsi, rbp, rbx) = (&mut it.rdi, &mut it.rsi, &mut it.rbp, &mut it.rbx);
    let (rdx, rax, rcx, rsp) = (&mut it.rdx, &mut it.rax, &mut it.rcx, &mut it.rsp);
    let (rip, flags) = (&mut it.rip, &mut it.eflags);
    [r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, flags]
}

/// The program's state at the instruction boundary nearest to where a thread has stopped.
struct Context {
    registers: UserRegisters,
    /// The end of the thread's log, unless it has handed all of it over.
    log: Option<u64>,
    /// When it entered the kernel by a system call or a trap that the log lacks.
    kernel_entry: Option<u64>,
}

/// The registers that a thread, or its new child, has on return from the program's system call.
pub fn after_system_call(block: &Block, live: &UserRegisters) -> UserRegisters {
    let next = block.next.get();
    UserRegisters { rip: next, rcx: next, rax: live.rax, r11: live.r11, ..saved(block, live) }
}

/// The registers that the runtime has saved.
fn saved(block: &Block, live: &UserRegisters) -> UserRegisters {
    UserRegisters {
        rip: block.address.get(),
        rax: block.rax.get(),
        rcx: block.rcx.get(),
        rdx: block.rdx.get(),
        rsi: block.rsi.get(),
        rdi: block.rdi.get(),
        r8: block.r8.get(),
        r10: block.r10.get(),
        r11: block.r11.get(),
        eflags: block.saved_flags(live.eflags),
        ..*live
    }
}

impl Thread {
    /// Whether the thread runs the program's own code, as it does once tracing is over.
    pub fn is_native(&self, live: &UserRegisters) -> bool {
        self.block().state.load(SeqCst) == state::NATIVE && !self.space.cache.contains(&live.rip)
    }

    /// Whether a dying thread's registers say how far it got. They do not if it was killed while
    /// the tracer was setting them, or after an `exec` that it had no time to tell of.
    pub fn is_told_by(&self, live: &UserRegisters) -> bool {
        match self.block().state.load(SeqCst) {
            state::ENTERING => false,
            state::IN_KERNEL => self.space.cache.contains(&live.rip),
            _ => true,
        }
    }

    /// Takes a stopped thread out of whatever it was doing, and its trace up to there. Returns
    /// the program's registers, which it can go on from only by [`Thread::enter`] or natively.
    pub fn interrupt(&self, live: &UserRegisters) -> Result<UserRegisters, Error> {
        if self.is_native(live) {
            return Ok(*live);
        }
        let mut stream = self.stream();
        let stream = stream.as_mut().expect("only the tracer ends a thread");
        let offset = self.space.cache_offset(live.rip);
        let Context { mut registers, log, kernel_entry } = match offset {
            Some(offset) if offset < label::end() => self.in_runtime(offset, live),
            Some(offset) => {
                let mark = lock(&self.space.translator).mark_at(offset);
                self.in_translation(mark.expect("all translated code has marks"), live)
            }
            // It was sent to an address that cannot be fetched, where it should have faulted.
            None if live.rip != self.block().address.get() => {
                return Err(refusal(self.tid, "runs code that cannot be read"));
            }
            None => self.ready(UserRegisters { r11: self.block().r11.get(), ..*live }, live.r11),
        };
        let block = self.block();
        // This withdraws any request.
        block.state.store(state::ENTERING, SeqCst);
        if offset != Some(label::returned()) {
            registers.orig_rax = NO_SYSTEM_CALL;
        }
        self.pack_up_to(log, stream);
        match kernel_entry {
            Some(tsc) => stream.packer.enter_kernel(tsc),
            None => stream.packer.interrupt(registers.rip, now_tsc()),
        }
        let has_returned =
            offset.is_some_and(|it| (label::returned()..label::logged()).contains(&it));
        if has_returned && block.watch.load(SeqCst) & u32::from(WATCH_AFTER) != 0 {
            Call::of(block).report(registers.rax, &self.space, self.tid)?;
        }
        Ok(registers)
    }

    /// Takes the trace of a thread whose registers are lost. It is whole if the thread was in a
    /// system call, such as `exec`.
    pub fn finish_without_registers(&self, stream: &mut Stream) {
        let block = self.block();
        let state = block.state.load(SeqCst);
        self.pack_up_to((state == state::IN_KERNEL).then(|| block.log.get()), stream);
        match state {
            state::IN_KERNEL => stream.packer.enter_kernel(block.call_tsc.get()),
            state::ENTERING => stream.packer.interrupt(block.address.get(), now_tsc()),
            state::NATIVE => {}
            _ => {
                self.session.mark_incomplete("a thread was killed before its trace could be taken")
            }
        }
    }

    /// The registers with which a new or interrupted thread goes on at the program's `registers`.
    pub fn enter(&self, registers: &UserRegisters) -> UserRegisters {
        let block = self.block();
        if !self.session.is_tracing() {
            block.state.store(state::NATIVE, SeqCst);
            return UserRegisters { gs_base: 0, ..*registers };
        }
        if let Some(stream) = self.stream().as_mut() {
            stream.packer.resume(registers.rip, now_tsc());
        }
        block.address.set(registers.rip);
        block.rax.set(registers.rax);
        block.rcx.set(registers.rcx);
        block.rdx.set(registers.rdx);
        block.rsi.set(registers.rsi);
        block.rdi.set(registers.rdi);
        block.r8.set(registers.r8);
        block.r10.set(registers.r10);
        block.r11.set(registers.r11);
        block.save_flags(registers.eflags);
        let rip = self.space.cache_address(label::reenter());
        UserRegisters { rip, gs_base: self.area.address, orig_rax: NO_SYSTEM_CALL, ..*registers }
    }

    fn ready(&self, registers: UserRegisters, log: u64) -> Context {
        Context { registers, log: Some(log), kernel_entry: None }
    }

    /// The word that has been spilled at `address`, just past the log.
    fn spill(&self, address: u64) -> u64 {
        let bytes = self.area.log(address, address.wrapping_add(8));
        bytes.and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_le_bytes)
    }

    fn in_translation(&self, mark: Mark, live: &UserRegisters) -> Context {
        let (block, undo) = (self.block(), mark.undo);
        let mut registers = UserRegisters { rip: mark.address, ..*live };
        let is_swapped = undo.spilled & SWAPPED != 0;
        let log = if is_swapped { block.log.get() } else { live.r11 };
        if !is_swapped {
            registers.r11 = block.r11.get();
        }
        let spilled = (0..16).filter(|number| (undo.spilled & !SWAPPED) >> number & 1 != 0);
        for (slot, number) in (0..).zip(spilled) {
            let value = if is_swapped { block.borrowed.get() } else { self.spill(log + 8 * slot) };
            *register(&mut registers, number) = value;
        }
        match undo.place {
            Place::Target => registers.rip = live.r10,
            Place::Popped => registers.rsp -= 8,
            Place::Copied | Place::Relocated | Place::Before | Place::Trapped => {}
        }
        let kernel_entry = (undo.place == Place::Trapped).then(now_tsc);
        Context { registers, log: Some(log - u64::from(undo.logged)), kernel_entry }
    }

    /// Follows the labels of `runtime.s`.
    fn in_runtime(&self, offset: u32, live: &UserRegisters) -> Context {
        let block = self.block();
        let within = |start: fn() -> u32, end: fn() -> u32| (start()..end()).contains(&offset);
        let (saved, next, log) = (saved(block, live), block.next.get(), block.log.get());
        let after_call = |registers| Context {
            registers,
            log: Some(log),
            kernel_entry: Some(block.call_tsc.get()),
        };
        if offset < label::entered() {
            let (rcx, r10) = (self.spill(live.r11), self.spill(live.r11 + 8));
            self.ready(UserRegisters { rip: live.r10, rcx, r10, r11: saved.r11, ..*live }, live.r11)
        } else if offset < label::saved() {
            self.ready(UserRegisters { eflags: live.eflags, ..saved }, log)
        } else if within(label::lacks_segment, label::has_segment) {
            Context { registers: saved, log: None, kernel_entry: None }
        } else if offset == label::system_call() && live.rcx != 0 {
            // The kernel has wound it back to make the call again.
            after_call(UserRegisters { rip: saved.rip, ..after_system_call(block, live) })
        } else if within(label::returned, label::sigreturn) {
            after_call(after_system_call(block, live))
        } else if within(label::frame_redirected, label::sigreturned) {
            // The frame is there: the thread has just written to it.
            let _ = self.space.write_words(live.rsp + FRAME_RIP, [next]);
            self.ready(saved, log)
        } else if within(label::sigreturned, label::sigreturned_entered) {
            after_call(UserRegisters { rip: next, ..*live })
        } else if within(label::sigreturned_entered, label::unlogged) {
            after_call(UserRegisters { rip: next, eflags: live.eflags, ..saved })
        } else if within(label::unlogged, label::logged) {
            after_call(UserRegisters { rip: next, ..saved })
        } else if within(label::logged, label::moved_on) {
            self.ready(UserRegisters { rip: next, ..saved }, log)
        } else {
            self.ready(saved, log)
        }
    }
}
