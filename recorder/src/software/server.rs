//! The recorder's thread for each thread of the program. It answers requests and packs the log.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::runtime::block::{Action, Block, MAX_SEGMENTS, bell, state};
use super::runtime::label;
use super::runtime::shared::{ThreadArea, futex_wait, futex_wake};
use super::session::{Session, refusal};
use super::space::Space;
use super::system_calls::Call;
use super::trace::{Stream, log};
use super::translator::{Kind, Translated, Way};
use super::{CATCH_UP_INTERVAL, lock};
use crate::Error;
use crate::error::During;
use crate::os::cpu::now_tsc;
use crate::os::ptrace;

/// Packets are written out in pieces of at least this size, by threads with a whole ring.
const LARGE_WRITE: usize = 256 << 10;
/// And by the others, of which there may be thousands.
const SMALL_WRITE: usize = 16 << 10;

/// Threads beyond this many get a short segment, to bound the memory that they take.
const CROWD: u32 = 256;

/// The legacy page whose calls the kernel emulates, returning to the program's own code.
const VSYSCALL_PAGE: u64 = 0xffff_ffff_ff60_0000;

/// A thread of the program, for as long as it stays in one address space.
pub struct Thread {
    pub session: Arc<Session>,
    pub space: Arc<Space>,
    pub area: Arc<ThreadArea>,
    pub tid: u32,
    /// Whoever holds this may answer the thread and take its log. `None` once it has left.
    stream: Mutex<Option<Stream>>,
}

/// A thread whose server runs.
pub struct Served {
    pub thread: Arc<Thread>,
    server: Option<JoinHandle<()>>,
}

impl Served {
    /// Moves a stopped thread into a zeroed area, and starts its server.
    pub fn start(
        session: &Arc<Session>,
        space: Arc<Space>,
        area: Arc<ThreadArea>,
        (pid, tid): (u32, u32),
        stream: Stream,
    ) -> Result<Self, Error> {
        let block = area.block();
        block.this.set(area.address);
        let is_crowded = session.add_thread() >= CROWD;
        block.segment_size.set(if is_crowded { log::TICK_INTERVAL } else { log::SEGMENT_SIZE });
        block.table.set(space.table.start);
        block.state.store(state::ENTERING, SeqCst);
        lock(&space.translator).add_thread(pid, tid, &area);
        let (session, stream) = (Arc::clone(session), Mutex::new(Some(stream)));
        let thread = Arc::new(Thread { session, space, area, tid, stream });
        thread.restart_segment();
        let server = std::thread::Builder::new().name("server".into()).stack_size(256 << 10);
        let shared = Arc::clone(&thread);
        let server = server.spawn(move || shared.serve()).during("start a thread")?;
        Ok(Served { thread, server: Some(server) })
    }

    /// Stops the server and frees the area, once the thread is done with it. Returns its stream.
    pub fn end(&mut self) -> Option<Stream> {
        let Thread { session, space, area, stream, .. } = &*self.thread;
        let server = self.server.take()?;
        let stream = lock(stream).take();
        area.block().bell.store(bell::RUNG, SeqCst);
        futex_wake(&area.block().bell);
        // A panic there has been reported.
        let _ = server.join();
        session.remove_thread();
        if self.thread.has_deep_ring() {
            session.return_deep_ring();
        }
        lock(&space.translator).remove_thread(area);
        if Arc::strong_count(space) > 1 && area.clear(&space.shared).is_ok() {
            lock(&space.areas).unused.push(Arc::clone(area));
        }
        stream
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.end();
    }
}

/// What a turn of the server came to.
enum Turn {
    Worked,
    Idle,
    /// A request has to wait for other threads.
    Blocked,
}

impl Thread {
    pub fn block(&self) -> &Block {
        self.area.block()
    }

    /// Keeps the server away.
    pub fn stream(&self) -> MutexGuard<'_, Option<Stream>> {
        lock(&self.stream)
    }

    fn serve(&self) {
        let outcome = std::panic::catch_unwind(AssertUnwindSafe(|| self.take_turns()));
        let bug =
            || Err(Error::Refused("the software recorder has a bug: please report it".into()));
        if let Err(error) = outcome.unwrap_or_else(|_| bug()) {
            // While there is a stream the tracer has not reaped the thread, so its id is good.
            if self.stream().is_some() {
                self.session.fail(error);
                ptrace::kill(self.tid);
            }
        }
    }

    fn take_turns(&self) -> Result<(), Error> {
        let bell = &self.block().bell;
        let mut has_missed = false;
        let mut next_catch_up = Instant::now() + CATCH_UP_INTERVAL;
        loop {
            bell.store(bell::AWAKE, SeqCst);
            let now = Instant::now();
            let turn = match self.stream().as_mut() {
                Some(stream) if now >= next_catch_up => {
                    next_catch_up = now + CATCH_UP_INTERVAL;
                    self.catch_up(stream);
                    Turn::Worked
                }
                Some(stream) => self.take_turn(stream, &mut has_missed)?,
                None => return Ok(()),
            };
            match turn {
                Turn::Worked => {}
                Turn::Blocked => std::thread::sleep(Duration::from_micros(200)),
                // Spinning first would cost far more on a busy machine than it saves.
                Turn::Idle => {
                    if bell.compare_exchange(bell::AWAKE, bell::SLEEPING, SeqCst, SeqCst).is_ok() {
                        futex_wait(bell, bell::SLEEPING, next_catch_up - now);
                    }
                }
            }
        }
    }

    /// `has_missed` says that there may be more to translate ahead of the thread.
    fn take_turn(&self, stream: &mut Stream, has_missed: &mut bool) -> Result<Turn, Error> {
        let block = self.block();
        if block.state.load(SeqCst) == state::WAITING {
            if !self.answer(stream)? {
                return Ok(Turn::Blocked);
            }
            futex_wake(&block.state);
            *has_missed = true;
        } else if *has_missed {
            *has_missed = lock(&self.space.translator).translate_ahead();
        } else if !self.pack_segment(stream) {
            return Ok(Turn::Idle);
        }
        Ok(Turn::Worked)
    }

    /// Returns whether the request has been answered.
    fn answer(&self, stream: &mut Stream) -> Result<bool, Error> {
        let block = self.block();
        let Some(action) = Action::from_request(block.request.load(SeqCst)) else {
            return Err(refusal(self.tid, super::system_calls::REPLACES_OUR_MEMORY));
        };
        match action {
            _ if !self.session.is_tracing() && action as u32 <= Action::Park as u32 => {
                block.resume.set(self.space.cache_address(label::go_native()));
                block.state.store(state::NATIVE, SeqCst);
                return Ok(true);
            }
            Action::BeforeSystemCall => {
                if !Call::of(block).approve(&self.space, self.tid)? {
                    block.number.set(u64::MAX);
                }
            }
            Action::AfterSystemCall => {
                Call::of(block).report(block.rax.get(), &self.space, self.tid)?;
            }
            _ => return self.send_into_cache(action, stream),
        }
        block.state.store(state::RUNNING, SeqCst);
        Ok(true)
    }

    fn send_into_cache(&self, action: Action, stream: &mut Stream) -> Result<bool, Error> {
        const READING: &str = "read the program's code";
        let block = self.block();
        let address = block.address.get();
        let mut translator = lock(&self.space.translator);
        if !translator.is_open() {
            return Ok(false);
        }
        let mut resume = self.space.cache_address(label::look_up());
        match action {
            Action::MissingEntry | Action::MissingPad | Action::Stale => {
                if address & !0xfff == VSYSCALL_PAGE {
                    return Err(refusal(self.tid, "calls the legacy vsyscall page"));
                }
                if action == Action::Stale {
                    translator.invalidate(address..address + 1);
                }
                let way = if action == Action::MissingPad { Way::Indirect } else { Way::Direct };
                resume = match translator.translate(address, way).during(READING)? {
                    Translated::At(translation) => translation,
                    // The thread goes there, and so gets the very fault that it would natively.
                    Translated::Unexecutable => address,
                    Translated::Full => return Ok(false),
                };
            }
            Action::Unsupported | Action::Aborted => {
                match translator.instruction_at(address).during(READING)? {
                    Some((_, Kind::Unsupported(deed))) => return Err(refusal(self.tid, deed)),
                    Some((xbegin, Kind::Transaction)) => {
                        self.pack_up_to(Some(block.log.get()), stream);
                        stream.packer.interrupt(xbegin.next_ip(), now_tsc());
                        stream.packer.resume(xbegin.near_branch_target(), now_tsc());
                        block.address.set(xbegin.near_branch_target());
                        block.rax.set(0);
                    }
                    // It has changed since.
                    _ => translator.invalidate(address..address + 1),
                }
            }
            _ => {}
        }
        block.resume.set(resume);
        // Under the translator's lock, so that the cache is not cleared under the thread.
        block.state.store(state::RUNNING, SeqCst);
        Ok(true)
    }

    fn has_deep_ring(&self) -> bool {
        self.block().ring_mask.load(SeqCst) != 0
    }

    /// Packs the segments that the thread has handed over by now.
    fn pack_segments(&self, stream: &mut Stream) {
        for _ in 0..MAX_SEGMENTS {
            if !self.pack_segment(stream) {
                break;
            }
        }
    }

    /// Packs the oldest segment that the thread has handed over, if there is one.
    fn pack_segment(&self, stream: &mut Stream) -> bool {
        let block = self.block();
        let drained = block.drained.load(SeqCst);
        if block.filled.load(SeqCst) == drained {
            return false;
        }
        let index = drained & block.ring_mask.load(SeqCst);
        self.pack(
            self.area.segment(drained),
            block.ends[(index % MAX_SEGMENTS) as usize].get(),
            stream,
        );
        // With one segment the thread is now between segments, so its ring can change.
        let has_grown = !self.has_deep_ring() && self.session.take_deep_ring();
        if has_grown {
            block.segment_size.set(log::SEGMENT_SIZE);
            block.ring_mask.store(MAX_SEGMENTS - 1, SeqCst);
        }
        let drained = drained.wrapping_add(1);
        block.drained.store(drained, SeqCst);
        // A thread that found its ring full sleeps until half of it is free.
        let backlog = block.filled.load(SeqCst).wrapping_sub(drained);
        if has_grown || backlog == block.ring_mask.load(SeqCst) / 2 {
            futex_wake(&block.drained);
        }
        self.write_out(stream);
        if !self.session.is_tracing() {
            block.park();
        }
        true
    }

    /// Writes all that is final of the log, so that a killed recorder loses little. A thread that
    /// waits for input may never fill its segment.
    fn catch_up(&self, stream: &mut Stream) {
        self.pack_segments(stream);
        let block = self.block();
        // In this order, since the thread clears the first before it raises the second.
        let (settled, filled) = (block.settled.get(), block.filled.load(SeqCst));
        let start = self.area.segment(filled);
        if filled == block.drained.load(SeqCst) && settled > start {
            self.pack(start, settled, stream);
            stream.packed_early = settled - start;
        }
        stream.packer.write_outcomes();
        stream.flush_above(1);
    }

    fn write_out(&self, stream: &mut Stream) {
        if self.has_deep_ring() {
            stream.flush_above(LARGE_WRITE);
        } else {
            stream.flush_above(SMALL_WRITE);
            stream.packer.shrink();
        }
    }

    /// Packs the oldest segment, which begins at `start`.
    fn pack(&self, start: u64, end: u64, stream: &mut Stream) {
        let start = start.wrapping_add(std::mem::take(&mut stream.packed_early));
        if let Some(log) = self.area.log(start, end) {
            stream.packer.pack(log, self.space.has_versions.load(SeqCst));
        }
    }

    /// Packs all the log of a thread that is not running: what it has handed over, and its
    /// current segment up to `end`. That segment starts again.
    pub fn pack_up_to(&self, end: Option<u64>, stream: &mut Stream) {
        let filled = self.block().filled.load(SeqCst);
        self.pack_segments(stream);
        if let Some(end) = end {
            self.pack(self.area.segment(filled), end, stream);
        }
        self.write_out(stream);
        stream.packed_early = 0;
        self.restart_segment();
        // The thread may have been stopped between ringing the bell and waking the server.
        let block = self.block();
        if block.bell.load(SeqCst) == bell::RUNG {
            futex_wake(&block.bell);
        }
    }

    fn restart_segment(&self) {
        let block = self.block();
        let start = self.area.segment(block.filled.load(SeqCst));
        block.log.set(start);
        block.settled.set(0);
        block.segment_end.set(start.wrapping_add(block.segment_size.get()));
        block.limit.set(start + log::TICK_INTERVAL);
        block.negative_limit.set((start + log::TICK_INTERVAL).wrapping_neg());
    }
}
