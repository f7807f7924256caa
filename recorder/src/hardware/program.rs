//! A launched program: pausing it while the writer catches up, and collecting its status.
//!
//! Threads are paused with ptrace, not SIGSTOP. So no parent sees them stop, no SIGCONT is
//! delivered, a Ctrl-Z stays in force, and the kernel lets them go if ptprof is killed.

use rustc_hash::FxHashSet;

use crate::launch::{Launch, shell_status};
use crate::procfs;

/// All calls must come from one thread, which is the tracer of those that are paused.
pub(super) struct Program {
    pub launch: Launch,
    status: Option<i32>,
    paused: FxHashSet<u32>,
}

impl Program {
    pub fn new(launch: Launch) -> Self {
        Program { launch, status: None, paused: FxHashSet::default() }
    }

    /// Stops those of `threads` that are running. A sleeping one makes no trace, and stopping
    /// it could make its system call fail with EINTR.
    pub fn pause(&mut self, threads: impl Iterator<Item = u32>) {
        for tid in threads {
            let is_running = || procfs::Stat::of(tid).is_some_and(|stat| stat.is_running);
            if !self.paused.contains(&tid)
                && is_running()
                && ptrace(libc::PTRACE_SEIZE as _, tid, 0)
            {
                ptrace(libc::PTRACE_INTERRUPT as _, tid, 0);
                self.paused.insert(tid);
            }
        }
    }

    /// Lets paused threads go. One that has not stopped yet is left for a later call.
    pub fn resume(&mut self) {
        for tid in std::mem::take(&mut self.paused) {
            if !self.collect(tid, libc::WNOHANG) {
                self.paused.insert(tid);
            }
        }
    }

    pub fn is_paused(&self) -> bool {
        !self.paused.is_empty()
    }

    /// The status of the first process, if it has ended.
    pub fn status(&mut self) -> Option<i32> {
        if self.status.is_none() && !self.paused.contains(&self.launch.pid()) {
            self.collect(self.launch.pid(), libc::WNOHANG);
        }
        self.status
    }

    /// Lets the program run to its end.
    pub fn wait(&mut self) -> i32 {
        while self.is_paused() && self.status.is_none() {
            self.resume();
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        while self.status.is_none() {
            self.collect(self.launch.pid(), 0);
        }
        self.resume();
        self.status.unwrap_or_default()
    }

    /// Takes a thread's stop, and then detaches, or its end. False if it has neither to report.
    fn collect(&mut self, tid: u32, flags: i32) -> bool {
        let mut status = 0;
        // SAFETY: `status` is valid for writing.
        let result = unsafe { libc::waitpid(tid as i32, &mut status, flags | libc::__WALL) };
        if result > 0 && libc::WIFSTOPPED(status) {
            // A signal that came first is passed on.
            let is_signal = status >> 16 == 0;
            let signal = if is_signal { libc::WSTOPSIG(status) } else { 0 };
            // This fails if the thread was killed meanwhile, and then its end is still to come.
            return ptrace(libc::PTRACE_DETACH as _, tid, signal as usize);
        }
        if result != 0 && tid == self.launch.pid() {
            self.status = Some(shell_status(status));
            self.launch.shield.forget_program();
        }
        result != 0
    }
}

fn ptrace(request: i32, tid: u32, data: usize) -> bool {
    // SAFETY: none of this module's requests takes a pointer.
    unsafe { libc::ptrace(request as _, tid as libc::pid_t, 0usize, data) == 0 }
}
