//! Keeps a fast timer from starving the program.
//!
//! A signal costs tens of microseconds here. A timer that is faster has fired again by the time
//! that its handler returns, and the program would never get any further. So such a signal is
//! blocked for a moment: until the program's next system call at the latest, which is the only
//! way in which it could find out.

use std::io;
use std::time::{Duration, Instant};

use libc::c_int;
use rustc_hash::FxHashMap;

use crate::os::ptrace::{Event, Tracee};
use crate::software::runtime::label;
use crate::software::server::Thread;

const LENGTH: Duration = Duration::from_micros(300);

struct Respite {
    /// The signals that the program itself blocks.
    mask: u64,
    /// When to interrupt the thread, unless that has been done.
    until: Option<Instant>,
    /// Where the runtime makes the program's system calls, as opposed to its own.
    program_calls: std::ops::Range<u64>,
}

/// The threads that run with a timer's signal held back.
#[derive(Default)]
pub struct Respites(FxHashMap<Tracee, Respite>);

impl Respites {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Holds back the signal that a thread has stopped for, if it should, and resumes the thread.
    pub fn grant(&mut self, tracee: Tracee, thread: &Thread, signal: c_int) -> io::Result<bool> {
        use libc::{SI_KERNEL, SI_TIMER, SIGALRM, SIGPROF, SIGVTALRM};
        let at = |label| thread.space.cache_address(label);
        if tracee.registers()?.rip != at(label::sigreturned()) {
            return Ok(false);
        }
        let cause = (tracee.signal_cause()?.0, signal);
        if !matches!(cause, (SI_TIMER, _) | (SI_KERNEL, SIGALRM | SIGPROF | SIGVTALRM)) {
            return Ok(false);
        }
        let mask = tracee.swap_signal_mask(u64::MAX)?;
        tracee.swap_signal_mask(mask | 1 << (signal - 1))?;
        // The kernel queues a signal again if it finds it blocked.
        tracee.resume_to_system_call(signal)?;
        let until = Some(Instant::now() + LENGTH);
        let program_calls = at(label::returned())..at(label::sigreturned());
        self.0.insert(tracee, Respite { mask, until, program_calls });
        Ok(true)
    }

    pub fn interrupt_overdue(&mut self) {
        for (tracee, respite) in &mut self.0 {
            if respite.until.take_if(|until| *until < Instant::now()).is_some() {
                // One that cannot be interrupted is ending.
                let _ = tracee.interrupt();
            }
        }
    }

    /// Ends a thread's respite at an event, unless that is a system call of the runtime's own.
    /// Then it resumes the thread, and returns true.
    pub fn absorbs(&mut self, tracee: Tracee, event: Event) -> io::Result<bool> {
        let Some(respite) = self.0.remove(&tracee) else { return Ok(false) };
        if matches!(event, Event::Ended(_) | Event::Exiting | Event::Executed) {
            return Ok(false);
        }
        if event == Event::SystemCall
            && respite.until.is_some()
            && !respite.program_calls.contains(&tracee.registers()?.rip)
        {
            tracee.resume_to_system_call(0)?;
            self.0.insert(tracee, respite);
            return Ok(true);
        }
        tracee.swap_signal_mask(respite.mask).map(|_| false)
    }
}
