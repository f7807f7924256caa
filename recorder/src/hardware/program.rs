//! A launched program: pausing it while the writer catches up, and collecting its status.
//!
//! Threads are paused with ptrace, not SIGSTOP. So no parent sees them stop, no SIGCONT is
//! delivered, a Ctrl-Z stays in force, and the kernel lets them go if ptprof is killed.

use rustc_hash::FxHashSet;

use crate::os::launch::{Launch, shell_status};
use crate::os::ptrace::{Event, Tracee};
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
            if !self.paused.contains(&tid) && is_running() && Tracee(tid).seize_quietly().is_ok() {
                // One that cannot be interrupted is ending.
                let _ = Tracee(tid).interrupt();
                self.paused.insert(tid);
            }
        }
    }

    /// Lets paused threads go. One that has not stopped yet is left for a later call.
    pub fn resume(&mut self) {
        for tid in std::mem::take(&mut self.paused) {
            if !self.collect(tid, false) {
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
            self.collect(self.launch.pid(), false);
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
            self.collect(self.launch.pid(), true);
        }
        self.resume();
        self.status.unwrap_or_default()
    }

    /// Takes a thread's stop, and then detaches, or its end. False if it has neither to report.
    fn collect(&mut self, tid: u32, may_block: bool) -> bool {
        let status = match Tracee(tid).next_event(may_block) {
            Ok(None) => return false,
            Ok(Some(Event::Ended(status))) => shell_status(status),
            // Detaching fails if the thread was killed meanwhile, and then its end is to come.
            Ok(Some(Event::Signal(signal))) => return Tracee(tid).detach(signal).is_ok(),
            Ok(Some(_)) => return Tracee(tid).detach(0).is_ok(),
            // Another thread has taken its place by `exec`.
            Err(_) => 0,
        };
        if tid == self.launch.pid() {
            self.status = Some(status);
            self.launch.shield.forget_program();
        }
        true
    }
}
