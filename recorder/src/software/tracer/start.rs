//! Brings new threads, processes and programs under the translator.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use super::context::after_system_call;
use super::inject::Injector;
use super::{FOLLOWING, Task, Tracer};
use crate::Error;
use crate::error::During;
use crate::os::ptrace::{Event, Tracee, UserRegisters};
use crate::procfs;
use crate::software::lock;
use crate::software::runtime::shared::ThreadArea;
use crate::software::server::{Served, Thread};
use crate::software::session::refusal;
use crate::software::space::Space;
use crate::software::system_calls::Call;
use crate::software::trace::Stream;
use crate::software::translator::History;

const SHARING: &str = "share memory with the program (the software recorder needs memfd_create, \
                       executable shared mappings, /proc/PID/mem and room under `ulimit -v -f`)";

/// The code segment of 64-bit programs.
const USER_CS: u64 = 0x33;

/// Where to ask for the cache: within reach of the libraries, which are mapped downwards from
/// the loader, but so far below that they land where they would natively.
fn cache_hint(entry_point: u64) -> u64 {
    const GIB: u64 = 1 << 30;
    if entry_point > 4 * GIB { (entry_point - GIB) & !0x1f_ffff } else { 256 * GIB }
}

/// Whether `exec` has left out the user or group of a set-id file, because of ptrace.
fn has_lost_privilege(pid: u32) -> bool {
    let Ok(file) = std::fs::metadata(format!("/proc/{pid}/exe")) else { return false };
    let is_withheld = |bit: u32, owner: u32, field| {
        let effective = |ids: String| ids.split_whitespace().nth(1)?.parse::<u32>().ok();
        file.mode() & bit == bit
            && procfs::status_field(pid, field).and_then(effective) != Some(owner)
    };
    (is_withheld(libc::S_ISUID, file.uid(), "Uid")
        || is_withheld(libc::S_ISGID | libc::S_IXGRP, file.gid(), "Gid"))
        && procfs::status_field(pid, "NoNewPrivs").as_deref() == Some("0")
}

impl Tracer<'_> {
    /// A thread has replaced its program, and has its process's id now.
    pub(super) fn executed(&mut self, tracee: Tracee) -> Result<(), Error> {
        let (session, pid) = (self.session, tracee.0);
        let former = tracee.other_thread().during(FOLLOWING)?;
        if former != tracee {
            self.forget(former);
        }
        let task = self.task(tracee);
        task.leave_space();
        (task.is_exiting, task.delivery) = (false, None);
        if task.stream.is_some() {
            session.writer.jit_names(pid);
        }
        if !session.is_tracing() {
            return Ok(());
        }
        if tracee.registers().during(FOLLOWING)?.cs != USER_CS {
            return Err(refusal(pid, "is a 32-bit program"));
        }
        if has_lost_privilege(pid) {
            return Err(refusal(pid, "gains privileges by its set-user-id or set-group-id bit"));
        }
        task.name = procfs::thread_name(pid).unwrap_or_default();
        session.writer.comm(pid, pid, &task.name, true, session.clock.now_ns());

        let created = Injector::borrow(tracee, &mut self.unhandled, |injector| {
            // The thread is still inside `exec`.
            injector.run_to_system_call()?;
            let registers = tracee.registers()?;
            let home = injector.create_space(session, cache_hint(registers.rip), History::new())?;
            Ok((home, registers))
        });
        let (home, registers) = created.during(SHARING)?;
        self.serve(tracee, home)?;
        let thread = Arc::clone(&self.task(tracee).served.as_ref().expect("just set").thread);
        lock(&thread.space.translator).refresh_mappings().during("read the program's mappings")?;
        if !std::mem::replace(&mut self.ending.has_started, true) {
            session.writer.install();
        }
        tracee.set_registers(&thread.enter(&registers)).during(FOLLOWING)
    }

    /// A thread has made a thread or a process.
    pub(super) fn cloned(&mut self, parent: Tracee, child: Tracee) -> Result<(), Error> {
        if self.tasks.contains_key(&child) {
            return Ok(());
        }
        let event = self.unclaimed.remove(&child).map_or_else(|| child.wait(), Ok);
        let by_job_control = match event {
            Ok(Event::Paused { by_job_control }) => by_job_control,
            // It was killed before it ran.
            Ok(event) => return self.handle(child, event).or(Ok(())),
            Err(_) => return Ok(()),
        };
        match self.adopt(parent, child, by_job_control) {
            Err(Error::System { .. }) if self.has_been_killed(child) => Ok(()),
            result => result,
        }
    }

    fn adopt(&mut self, parent: Tracee, child: Tracee, is_stopped: bool) -> Result<(), Error> {
        let Task { pid: parent_pid, ref served, ref name, .. } = *self.task(parent);
        let (thread, name) = (served.as_ref().map(|it| Arc::clone(&it.thread)), name.clone());
        let is_thread = std::fs::exists(format!("/proc/{parent_pid}/task/{}", child.0));
        let pid = if is_thread.is_ok_and(|exists| exists) { parent_pid } else { child.0 };
        self.tasks.insert(child, Task { pid, name, ..Task::default() });

        let live = child.registers().during(FOLLOWING)?;
        if let Some(thread) = thread.filter(|thread| !thread.is_native(&live)) {
            let mut registers = after_system_call(thread.block(), &live);
            registers.gs_base = 0;
            if self.session.is_tracing() {
                let home = self.find_home(&thread, child, parent_pid).during(SHARING)?;
                registers = self.serve(child, home)?.enter(&registers);
            }
            child
                .set_registers(&UserRegisters { orig_rax: u64::MAX, ..registers })
                .during(FOLLOWING)?;
        }
        if is_stopped {
            // It pauses at once, and says whether it is still meant to be stopped.
            child.interrupt().during(FOLLOWING)?;
        }
        self.resume(child, 0)
    }

    /// Records a child's birth, and finds it a space and an area.
    fn find_home(
        &mut self,
        parent: &Thread,
        child: Tracee,
        parent_pid: u32,
    ) -> io::Result<(Arc<Space>, Arc<ThreadArea>)> {
        let (session, space, pid) = (self.session, &parent.space, self.task(child).pid);
        let shares_memory =
            Call::of(parent.block()).clone_flags(space) & libc::CLONE_VM as u64 != 0;
        // Under the lock, the child inherits in the recording just what its history says.
        let translator = lock(&space.translator);
        session.writer.fork(pid, child.0, parent_pid, parent.tid, session.clock.now_ns());
        let history = (!shares_memory).then(|| translator.history().fork());
        drop(translator);
        if let Some(history) = history {
            return Injector::borrow(child, &mut self.unhandled, |injector| {
                injector.create_space(session, space.cache.start, history)
            });
        }
        let unused = lock(&space.areas).unused.pop();
        let area = match unused {
            Some(area) => area,
            None => Injector::borrow(child, &mut self.unhandled, |it| it.create_area(space))?,
        };
        Ok((Arc::clone(space), area))
    }

    fn serve(
        &mut self,
        tracee: Tracee,
        (space, area): (Arc<Space>, Arc<ThreadArea>),
    ) -> Result<&Thread, Error> {
        let session = self.session;
        let task = self.task(tracee);
        let mut stream = task.stream.take().unwrap_or_else(|| Stream::new(session, tracee.0));
        stream.packer.request_psb();
        let served = Served::start(session, space, area, (task.pid, tracee.0), stream)?;
        Ok(&task.served.insert(served).thread)
    }
}
