//! Safe wrappers of `ptrace` and `waitpid`. Only the thread that attached may use them.

use std::io;
use std::mem::MaybeUninit;

use libc::{c_int, c_uint};

use super::checked;

pub type UserRegisters = libc::user_regs_struct;

/// Every event that matters; and the program dies with its tracer.
const OPTIONS: c_int = libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACEEXIT
    | libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_EXITKILL;

/// What `waitpid` says of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// It is gone, with this wait status.
    Ended(c_int),
    /// It is about to get this signal.
    Signal(c_int),
    /// It is new or has been interrupted; or job control has stopped it.
    Paused {
        by_job_control: bool,
    },
    /// It enters or leaves a system call.
    SystemCall,
    /// It has made a thread or a process.
    Cloned,
    Executed,
    Exiting,
}

impl Event {
    fn of(status: c_int) -> Self {
        if !libc::WIFSTOPPED(status) {
            return Event::Ended(status);
        }
        match (status >> 16, libc::WSTOPSIG(status)) {
            (0, signal) if signal == libc::SIGTRAP | 0x80 => Event::SystemCall,
            (0, signal) => Event::Signal(signal),
            (libc::PTRACE_EVENT_STOP, signal) => {
                Event::Paused { by_job_control: signal != libc::SIGTRAP }
            }
            (libc::PTRACE_EVENT_EXEC, _) => Event::Executed,
            (libc::PTRACE_EVENT_EXIT, _) => Event::Exiting,
            _ => Event::Cloned,
        }
    }
}

/// The next event of `pid`, or of any thread for -1. Never `None` if it `may_block`.
fn wait(pid: c_int, may_block: bool) -> io::Result<Option<(Tracee, Event)>> {
    let flags = libc::__WALL | libc::__WNOTHREAD | if may_block { 0 } else { libc::WNOHANG };
    let mut status = 0;
    loop {
        // SAFETY: `status` is valid for writing.
        let result = unsafe { libc::waitpid(pid, &mut status, flags) };
        match checked(result) {
            Ok(0) => return Ok(None),
            Ok(tid) => return Ok(Some((Tracee(tid as u32), Event::of(status)))),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// The next event of any traced thread. It fails when none is left.
pub fn next_event(may_block: bool) -> io::Result<Option<(Tracee, Event)>> {
    wait(-1, may_block)
}

/// The error of a thread that has been killed.
pub fn killed() -> io::Error {
    io::Error::from_raw_os_error(libc::ESRCH)
}

/// Kills the process of a traced thread that has not been reaped.
pub fn kill(tid: u32) {
    // SAFETY: it touches no memory.
    unsafe { libc::syscall(libc::SYS_tkill, tid, libc::SIGKILL) };
}

/// A traced thread, by its id. A request fails with `ESRCH` if it has just been killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tracee(pub u32);

impl Tracee {
    /// For requests whose arguments are no pointers.
    fn command(self, request: c_uint, data: c_int) -> io::Result<()> {
        // SAFETY: none of the callers' requests touches our memory.
        checked(unsafe { libc::ptrace(request as _, self.0, 0usize, data as usize) }).map(drop)
    }

    /// # Safety
    /// The request must fill in exactly a `T`.
    unsafe fn get<T>(self, request: c_uint, address: usize) -> io::Result<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: as the caller promises.
        unsafe {
            checked(libc::ptrace(request as _, self.0, address, value.as_mut_ptr()))?;
            Ok(value.assume_init())
        }
    }

    /// # Safety
    /// The request must read no more than a `T`.
    unsafe fn set<T>(self, request: c_uint, address: usize, value: &T) -> io::Result<()> {
        // SAFETY: as the caller promises.
        checked(unsafe { libc::ptrace(request as _, self.0, address, value as *const T) }).map(drop)
    }

    /// Attaches to this thread alone, to hear of nothing but signals and interruptions.
    pub fn seize_quietly(self) -> io::Result<()> {
        self.command(libc::PTRACE_SEIZE as _, 0)
    }

    /// Attaches to the thread and all that it starts.
    pub fn seize(self) -> io::Result<()> {
        self.command(libc::PTRACE_SEIZE as _, OPTIONS)
    }

    /// Lets the thread's process live on if the tracer ends.
    pub fn spare_at_exit(self) -> io::Result<()> {
        self.command(libc::PTRACE_SETOPTIONS as _, OPTIONS & !libc::PTRACE_O_EXITKILL)
    }

    /// `signal` is the one to deliver, or 0.
    pub fn detach(self, signal: c_int) -> io::Result<()> {
        self.command(libc::PTRACE_DETACH as _, signal)
    }

    /// `signal` is the one to deliver, or 0.
    pub fn resume(self, signal: c_int) -> io::Result<()> {
        self.command(libc::PTRACE_CONT as _, signal)
    }

    pub fn resume_to_system_call(self, signal: c_int) -> io::Result<()> {
        self.command(libc::PTRACE_SYSCALL as _, signal)
    }

    pub fn step(self, signal: c_int) -> io::Result<()> {
        self.command(libc::PTRACE_SINGLESTEP as _, signal)
    }

    /// Leaves a thread that job control has stopped to wait for SIGCONT.
    pub fn listen(self) -> io::Result<()> {
        self.command(libc::PTRACE_LISTEN as _, 0)
    }

    /// Pauses the thread. One that is stopped pauses again before its next instruction.
    pub fn interrupt(self) -> io::Result<()> {
        self.command(libc::PTRACE_INTERRUPT as _, 0)
    }

    pub fn next_event(self, may_block: bool) -> io::Result<Option<Event>> {
        Ok(wait(self.0 as c_int, may_block)?.map(|(_, event)| event))
    }

    pub fn wait(self) -> io::Result<Event> {
        Ok(self.next_event(true)?.expect("a blocking wait has an event"))
    }

    pub fn registers(self) -> io::Result<UserRegisters> {
        // SAFETY: the request fills in this type.
        unsafe { self.get(libc::PTRACE_GETREGS as _, 0) }
    }

    pub fn set_registers(self, registers: &UserRegisters) -> io::Result<()> {
        // SAFETY: the request reads this type.
        unsafe { self.set(libc::PTRACE_SETREGS as _, 0, registers) }
    }

    /// The new thread after [`Event::Cloned`]; the thread's former id after [`Event::Executed`].
    pub fn other_thread(self) -> io::Result<Tracee> {
        // SAFETY: the request fills in an unsigned long.
        let tid: u64 = unsafe { self.get(libc::PTRACE_GETEVENTMSG as _, 0) }?;
        // The message of a thread that has been killed since is its exit status.
        if self.has_left_stop() { Err(killed()) } else { Ok(Tracee(tid as u32)) }
    }

    /// `si_code` and `si_addr` of the signal that the thread is about to get.
    pub fn signal_cause(self) -> io::Result<(c_int, u64)> {
        // SAFETY: the request fills in this type, all of whose variants are plain integers.
        unsafe {
            let info: libc::siginfo_t = self.get(libc::PTRACE_GETSIGINFO as _, 0)?;
            Ok((info.si_code, info.si_addr() as u64))
        }
    }

    /// Whether the thread has moved on from a stop by itself, which only SIGKILL makes it do.
    pub fn has_left_stop(self) -> bool {
        !self.signal_cause().is_ok_and(|(code, _)| code >> 8 != libc::PTRACE_EVENT_EXIT)
    }

    /// Sets which signals the thread blocks, and returns which it did.
    pub fn swap_signal_mask(self, mask: u64) -> io::Result<u64> {
        // SAFETY: the address is the size of the mask.
        unsafe {
            let old = self.get(libc::PTRACE_GETSIGMASK as _, 8)?;
            self.set(libc::PTRACE_SETSIGMASK as _, 8, &mask)?;
            Ok(old)
        }
    }
}
