//! Follows the program's threads through ptrace: their signals, and clone, exec and exit.

mod context;
mod inject;
mod respite;
mod signals;
mod start;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use self::inject::Injector;
use self::respite::Respites;
use self::signals::Delivery;
use super::runtime::label;
use super::server::Served;
use super::session::Session;
use super::system_calls::Call;
use super::trace::Stream;
use crate::Error;
use crate::error::During;
use crate::os::RaisedLimit;
use crate::os::launch::{Launch, shell_status};
use crate::os::ptrace::{self, Event, Tracee, UserRegisters, kill};
use crate::procfs;

/// How long processes that outlive the program are followed. A daemon must not keep ptprof.
const GRACE: Duration = Duration::from_secs(1);

const FOLLOWING: &str = "follow the program";

/// How the program ended.
#[derive(Default)]
pub struct Ending {
    /// As a shell reports it.
    pub status: i32,
    /// Some of it has run.
    pub has_started: bool,
}

/// A thread that is attached.
#[derive(Default)]
struct Task {
    pid: u32,
    /// `None` before the first `exec`, after the exit, and once tracing is over.
    served: Option<Served>,
    /// The stream of a thread that has left its address space.
    stream: Option<Stream>,
    /// As the recording has it.
    name: Vec<u8>,
    delivery: Option<Delivery>,
    is_exiting: bool,
}

impl Task {
    /// Takes the rest of the trace from the address space that the thread has left.
    fn leave_space(&mut self) {
        if let Some(mut served) = self.served.take() {
            if let Some(stream) = served.thread.stream().as_mut() {
                served.thread.finish_without_registers(stream);
            }
            self.stream = served.end();
        }
    }
}

struct Tracer<'a> {
    session: &'a Arc<Session>,
    launch: &'a Launch,
    tasks: FxHashMap<Tracee, Task>,
    /// Events that were reaped out of turn.
    unhandled: Vec<(Tracee, Event)>,
    /// New threads that paused before their parents told of them, with how.
    unclaimed: FxHashMap<Tracee, Event>,
    respites: Respites,
    /// When the program's own process ended.
    ended_at: Option<Instant>,
    is_letting_go: bool,
    ending: Ending,
}

/// Attaches the calling thread to a child.
pub fn attach(pid: u32) -> Result<(), Error> {
    Tracee(pid).seize().map_err(|cause| {
        Error::Refused(format!(
            "the software recorder needs ptrace, which is forbidden here ({cause}): leave any \
             debugger, allow it in the container (--cap-add SYS_PTRACE), or set \
             kernel.yama.ptrace_scope to 1"
        ))
    })
}

/// Follows an attached and released program to its end. A failure is left in the session.
pub fn run(session: &Arc<Session>, launch: &Launch) -> Ending {
    // Each process of the program takes four.
    let _limit = RaisedLimit::descriptors();
    let root = Task { pid: launch.pid(), ..Task::default() };
    let mut tracer = Tracer {
        session,
        launch,
        tasks: [(Tracee(launch.pid()), root)].into_iter().collect(),
        unhandled: Vec::new(),
        unclaimed: FxHashMap::default(),
        respites: Respites::default(),
        ended_at: None,
        is_letting_go: false,
        ending: Ending::default(),
    };
    let mut has_killed = false;
    while let Some((tracee, event)) = tracer.next_event() {
        match tracer.handle(tracee, event) {
            // It has been killed meanwhile, and its next event will say so.
            Err(Error::System { .. }) if tracer.has_been_killed(tracee) => {}
            Err(error) => session.fail(error),
            Ok(()) => {}
        }
        if session.has_failed() && !std::mem::replace(&mut has_killed, true) {
            tracer.tasks.keys().chain(tracer.unclaimed.keys()).for_each(|tracee| kill(tracee.0));
        }
    }
    tracer.ending
}

impl Tracer<'_> {
    /// `None` when there is nothing left to follow.
    fn next_event(&mut self) -> Option<(Tracee, Event)> {
        loop {
            if let Some(event) = self.unhandled.pop() {
                return Some(event);
            }
            if self.ended_at.is_none() && self.respites.is_empty() {
                return ptrace::next_event(true).ok()?;
            }
            self.respites.interrupt_overdue();
            if self.ended_at.is_some_and(|time| time.elapsed() > GRACE)
                && !std::mem::replace(&mut self.is_letting_go, true)
            {
                // One that cannot be interrupted is ending.
                self.tasks.keys().for_each(|tracee| drop(tracee.interrupt()));
            }
            match ptrace::next_event(false).ok()? {
                Some(event) => return Some(event),
                // A process's first thread lingers as long as any other, attached or not.
                None if self.is_letting_go && self.tasks.values().all(|task| task.is_exiting) => {
                    return None;
                }
                None => std::thread::sleep(Duration::from_micros(100)),
            }
        }
    }

    fn has_been_killed(&self, tracee: Tracee) -> bool {
        self.unhandled.iter().any(|&(other, _)| other == tracee) || tracee.has_left_stop()
    }

    fn handle(&mut self, tracee: Tracee, event: Event) -> Result<(), Error> {
        if self.respites.absorbs(tracee, event).during(FOLLOWING)? {
            return Ok(());
        }
        if let Event::Ended(status) = event {
            self.ended(tracee, status);
            return Ok(());
        }
        if self.session.has_failed() && event != Event::Exiting {
            kill(tracee.0);
            return Ok(());
        }
        let Some(task) = self.tasks.get_mut(&tracee) else {
            if event == Event::Exiting {
                return tracee.resume(0).during(FOLLOWING);
            }
            self.unclaimed.insert(tracee, event);
            return Ok(());
        };
        match event {
            Event::Signal(signal) => {
                let Some(served) = &task.served else {
                    return self.resume(tracee, signal);
                };
                if signal == libc::SIGBUS
                    && signals::is_our_alignment_fault(tracee, &served.thread).during(FOLLOWING)?
                {
                    Injector::borrow(tracee, &mut self.unhandled, Injector::step_unaligned)
                        .during(FOLLOWING)?;
                    return self.resume(tracee, 0);
                }
                if self.respites.grant(tracee, &served.thread, signal).during(FOLLOWING)? {
                    return Ok(());
                }
                task.delivery = Some(Delivery::begin(tracee, &served.thread, signal)?);
                return Ok(());
            }
            Event::Paused { by_job_control } => return self.paused(tracee, by_job_control),
            Event::Cloned => self.cloned(tracee, tracee.other_thread().during(FOLLOWING)?)?,
            Event::Executed => self.executed(tracee)?,
            Event::Exiting => {
                let result = self.exiting(tracee);
                return tracee.resume(0).during(FOLLOWING).and(result);
            }
            Event::SystemCall | Event::Ended(_) => {}
        }
        self.resume(tracee, 0)
    }

    fn resume(&self, tracee: Tracee, signal: i32) -> Result<(), Error> {
        // Any stop uses up an earlier interrupt.
        if self.is_letting_go {
            tracee.interrupt().during(FOLLOWING)?;
        }
        tracee.resume(signal).during(FOLLOWING)
    }

    fn task(&mut self, tracee: Tracee) -> &mut Task {
        self.tasks.get_mut(&tracee).expect("only known threads are handled")
    }

    fn paused(&mut self, tracee: Tracee, by_job_control: bool) -> Result<(), Error> {
        let task = self.task(tracee);
        if let (Some(delivery), Some(served)) = (task.delivery, &task.served) {
            delivery.finish(tracee, &served.thread)?;
        }
        task.delivery = None;
        if task.pid == self.launch.pid() {
            self.session.set_program_stopped(by_job_control);
        }
        if self.is_letting_go {
            return self.let_go(tracee);
        }
        if by_job_control { tracee.listen() } else { tracee.resume(0) }.during(FOLLOWING)
    }

    /// Detaches from a paused thread, which goes on natively.
    fn let_go(&mut self, tracee: Tracee) -> Result<(), Error> {
        if let Some(Served { thread, .. }) = &self.task(tracee).served {
            let mut live = tracee.registers().during(FOLLOWING)?;
            signals::hide_interruption(thread, &mut live);
            let program = UserRegisters { gs_base: 0, ..thread.interrupt(&live)? };
            tracee.set_registers(&program).during(FOLLOWING)?;
            thread.session.mark_incomplete("processes that outlived the program ran on untraced");
        }
        tracee.detach(0).during(FOLLOWING)?;
        self.forget(tracee);
        Ok(())
    }

    /// The last moment at which a thread's registers tell how far it got.
    fn exiting(&mut self, tracee: Tracee) -> Result<(), Error> {
        let session = self.session;
        let task = self.task(tracee);
        task.is_exiting = true;
        if task.pid == tracee.0 {
            tracee.spare_at_exit().during(FOLLOWING)?;
        }
        let Some(served) = &task.served else { return Ok(()) };
        let name = procfs::thread_name(tracee.0).unwrap_or_default();
        if name != task.name && !name.is_empty() {
            session.writer.comm(task.pid, tracee.0, &name, false, session.clock.now_ns());
        }
        let mut live = tracee.registers().during(FOLLOWING)?;
        // It may have been killed between the kernel's building a frame and the pause after that.
        if let Some(delivery) = task.delivery.take() {
            live = delivery.registers;
        }
        let thread = Arc::clone(&served.thread);
        // A thread that is killed as it makes a child does not tell of it.
        if live.rip == thread.space.cache_address(label::returned())
            && Call::of(thread.block()).is_clone()
            && let Ok(child @ 1..) = i32::try_from(live.rax)
        {
            self.cloned(tracee, Tracee(child as u32))?;
        }
        if thread.is_told_by(&live) {
            thread.interrupt(&live)?;
        }
        drop(thread);
        self.task(tracee).leave_space();
        Ok(())
    }

    fn ended(&mut self, tracee: Tracee, status: i32) {
        self.unclaimed.remove(&tracee);
        self.forget(tracee);
        if tracee.0 == self.launch.pid() && self.ended_at.is_none() {
            self.launch.shield.forget_program();
            self.session.set_program_stopped(false);
            self.ending.status = shell_status(status);
            self.ended_at = Some(Instant::now());
        }
    }

    /// Completes what the recording has of a thread.
    fn forget(&mut self, tracee: Tracee) {
        let Some(mut task) = self.tasks.remove(&tracee) else { return };
        task.leave_space();
        if task.stream.take().is_some() {
            let Session { writer, clock, .. } = &**self.session;
            if task.pid == tracee.0 {
                writer.jit_names(task.pid);
            }
            writer.exit(task.pid, tracee.0, clock.now_ns());
        }
    }
}
