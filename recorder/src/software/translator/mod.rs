//! Translates the code of one address space on demand, and keeps the recording told of it.
//!
//! # Code that changes
//!
//! The decoder picks a version of code by time. So each change goes in this order:
//! 1. Old translations are unlinked, and every thread is told to leave them at its next tick.
//! 2. The time is read, and the new code is recorded with it.
//! 3. Every thread is made to tick at its next check.
//! 4. The new translation, which starts with a check, is published.

mod assembler;
mod cache;
mod classify;
mod emit;
mod fragment;
mod history;
pub mod marks;
mod source;

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use iced_x86::{Instruction, InstructionInfoFactory};

use self::cache::Cache;
pub use self::cache::Way;
pub use self::classify::{Kind, USES_GS};
use self::fragment::{Fragment, MAX_LENGTH, Window};
pub use self::history::History;
use self::history::Novelty;
use self::marks::Mark;
use self::source::Source;
use super::runtime::block::{Block, state};
use super::runtime::label;
use super::runtime::shared::{CodeMemory, ThreadArea};
use super::session::Session;
use crate::os::PAGE_SIZE;

/// A miss costs as much as several translations, so each brings up to this many more.
const AHEAD: usize = 56;
/// This many of them come before the answer. The rest overlap with the thread's waking up.
const AHEAD_AT_ONCE: usize = 24;
const AHEAD_BETWEEN_REQUESTS: usize = 8;
/// Generated code is less likely to be run as it is now.
const AHEAD_IN_SAVED_CODE: usize = 4;

/// The answer to a thread that needs a translation.
pub enum Translated {
    /// The address at which to go on.
    At(u64),
    /// The processor would fault on fetching the instruction.
    Unexecutable,
    /// The cache has to be cleared first.
    Full,
}

/// A thread that runs in the address space.
struct Resident {
    pid: u32,
    tid: u32,
    area: Arc<ThreadArea>,
}

/// The translator of one address space.
pub struct Translator {
    session: Arc<Session>,
    source: Source,
    history: History,
    cache: Cache,
    cache_address: u64,
    residents: Vec<Resident>,
    /// Set once the decoder may have to choose between versions of code.
    has_versions: Arc<AtomicBool>,
    /// Threads are being stopped so that the cache can be cleared.
    is_clearing: bool,

    fragment: Fragment,
    info: InstructionInfoFactory,
    queue: VecDeque<(u64, Way)>,
    /// How many more of the queue to translate.
    ahead: usize,
    /// Code that the recording needs before the next translations are published.
    unsaved: Vec<(u64, Vec<u8>)>,
}

impl Translator {
    /// `memory` is the program's `/proc/PID/mem`.
    pub fn new(
        session: &Arc<Session>,
        pid: u32,
        memory: Arc<File>,
        code: CodeMemory,
        history: History,
    ) -> io::Result<Self> {
        Ok(Translator {
            session: Arc::clone(session),
            source: Source::open(pid, memory)?,
            history,
            cache_address: code.address,
            cache: Cache::new(code),
            residents: Vec::new(),
            has_versions: Arc::default(),
            is_clearing: false,
            fragment: Fragment::default(),
            info: InstructionInfoFactory::new(),
            queue: VecDeque::new(),
            ahead: 0,
            unsaved: Vec::new(),
        })
    }

    pub fn has_versions(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.has_versions)
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn mark_at(&self, offset: u32) -> Option<Mark> {
        self.cache.mark_at(offset)
    }

    pub fn add_thread(&mut self, pid: u32, tid: u32, area: &Arc<ThreadArea>) {
        let must_park = self.is_clearing || !self.session.is_tracing();
        area.block().must_park.store(must_park.into(), SeqCst);
        self.residents.push(Resident { pid, tid, area: Arc::clone(area) });
    }

    pub fn remove_thread(&mut self, area: &Arc<ThreadArea>) {
        self.residents.retain(|resident| !Arc::ptr_eq(&resident.area, area));
    }

    fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.residents.iter().map(|resident| resident.area.block())
    }

    /// A pid and a tid of each process here. There are several after `vfork`.
    fn processes(&self) -> Vec<(u32, u32)> {
        let mut processes: Vec<(u32, u32)> = Vec::new();
        for resident in &self.residents {
            if processes.iter().all(|&(pid, _)| pid != resident.pid) {
                processes.push((resident.pid, resident.tid));
            }
        }
        processes
    }

    /// Whether threads may enter the cache. If it is waiting to be cleared, this tries that.
    pub fn is_open(&mut self) -> bool {
        if self.is_clearing && self.blocks().all(|it| it.state.load(SeqCst) != state::RUNNING) {
            self.cache.clear();
            self.is_clearing = false;
            self.blocks().for_each(|block| block.must_park.store(0, SeqCst));
        }
        !self.is_clearing
    }

    /// Makes sure that a thread can go to `address`.
    pub fn translate(&mut self, address: u64, way: Way) -> io::Result<Translated> {
        if !self.cache.has(address, way) {
            if !self.cache.has_room() {
                self.is_clearing = true;
                self.blocks().for_each(Block::park);
                return Ok(Translated::Full);
            }
            if !self.fetch(address)? {
                return Ok(Translated::Unexecutable);
            }
            self.queue.clear();
            self.add_fragment(way);
            let is_saved = self.fragment.window.must_save;
            self.ahead = if is_saved { AHEAD_IN_SAVED_CODE } else { AHEAD };
            self.translate_some_ahead(AHEAD_AT_ONCE);
        }
        let offset = self.cache.entry(address).filter(|_| way == Way::Direct);
        Ok(Translated::At(self.cache_address + u64::from(offset.unwrap_or_else(label::look_up))))
    }

    /// Translates a little of what may run after the last miss. Returns whether more is left.
    pub fn translate_ahead(&mut self) -> bool {
        self.translate_some_ahead(AHEAD_BETWEEN_REQUESTS);
        self.ahead > 0
    }

    fn translate_some_ahead(&mut self, count: usize) {
        let mut budget = count.min(self.ahead);
        self.ahead -= budget;
        while budget > 0
            && self.cache.has_room()
            && let Some((address, way)) = self.queue.pop_front()
        {
            if !self.cache.has(address, way) && self.decode(address) {
                self.add_fragment(way);
                budget -= 1;
            }
        }
        if budget > 0 {
            self.ahead = 0;
        }
        self.publish();
    }

    /// The instruction at `address` and how it is translated.
    pub fn instruction_at(&mut self, address: u64) -> io::Result<Option<(Instruction, Kind)>> {
        self.fetch(address)?;
        Ok(self.fragment.steps.first().map(|step| (step.instruction, step.kind)))
    }

    /// Decodes the fragment at `address` as it is now. Returns whether there is one.
    fn fetch(&mut self, address: u64) -> io::Result<bool> {
        self.source.forget_volatile_pages();
        if self.decode(address) {
            return Ok(true);
        }
        self.refresh_mappings()?;
        Ok(self.decode(address))
    }

    /// Decodes the fragment at `address` from memory that is known to be executable.
    fn decode(&mut self, address: u64) -> bool {
        let window = &mut self.fragment.window;
        *window = Window { address, bytes: std::mem::take(&mut window.bytes), ..Window::default() };
        window.bytes.clear();
        self.fragment.steps.clear();
        // Most fragments end on their first page, so the next is not read without need.
        let mut next = Some(address);
        while let Some(at) = next
            && self.extend_window(at)
        {
            let is_cut = self.fragment.decode(|address| self.cache.entry(address).is_some());
            let length = self.fragment.window.bytes.len();
            next = address.checked_add(length as u64).filter(|_| is_cut && length < MAX_LENGTH);
        }
        !self.fragment.steps.is_empty()
    }

    /// Appends the bytes from `address` towards the end of its page.
    fn extend_window(&mut self, address: u64) -> bool {
        let start = address & !(PAGE_SIZE - 1);
        let (Some(page), Some(announced)) =
            (self.source.page(start), self.history.announced(start))
        else {
            return false;
        };
        let window = &mut self.fragment.window;
        let bytes = &page.bytes[(address - start) as usize..];
        window.bytes.extend_from_slice(&bytes[..bytes.len().min(MAX_LENGTH - window.bytes.len())]);
        window.is_volatile |= page.is_volatile;
        window.must_save |=
            !(page.is_pristine && announced.has_object) || self.history.has_saved(start);
        window.is_versioned |= window.must_save || announced.is_reused;
        true
    }

    /// Translates the decoded fragment, and queues those that may run after it.
    fn add_fragment(&mut self, way: Way) {
        let range = self.fragment.range();
        if self.fragment.window.must_save {
            let bytes = self.fragment.bytes(range.clone()).to_vec();
            let novelty = self.history.save(range.start, &bytes);
            if novelty == Novelty::Changed {
                // Even one that compares its bytes: they could change back unrecorded.
                self.publish();
                self.invalidate(range.clone());
            }
            if novelty != Novelty::Known {
                self.unsaved.push((range.start, bytes));
            }
        }
        self.fragment.plan(&mut self.info);
        let exits = self.cache.add(&self.fragment, way, &mut self.info);
        self.queue.extend(exits.iter().map(|exit| (exit.target, Way::Direct)));
        let last = self.fragment.steps.last().map(|step| step.kind);
        if matches!(last, Some(Kind::Call | Kind::IndirectCall | Kind::SystemCall)) {
            self.queue.push_back((range.end, Way::IndirectAhead));
        }
    }

    fn publish(&mut self) {
        if !self.unsaved.is_empty() {
            self.has_versions.store(true, SeqCst);
            let now = self.session.clock.now_ns();
            for (pid, _) in self.processes() {
                for (address, bytes) in &self.unsaved {
                    self.session.writer.code(pid, *address, now, bytes);
                }
            }
            self.unsaved.clear();
            self.blocks().for_each(Block::force_tick);
        }
        self.cache.publish();
    }

    /// Drops the translations of a range whose code has changed, or may have.
    pub fn invalidate(&mut self, range: Range<u64>) {
        if self.cache.invalidate(range) {
            self.blocks().for_each(Block::disturb);
        }
    }

    /// A system call may have changed the bytes or the protection of whole pages.
    pub fn memory_changed(&mut self, range: Range<u64>) {
        self.source.forget(range.clone());
        self.invalidate(range);
    }

    /// A system call has removed or replaced what was mapped.
    pub fn memory_unmapped(&mut self, range: Range<u64>) {
        self.history.unmap(range.clone());
        self.memory_changed(range);
    }

    /// The program can now write to any of its code without a system call that is watched.
    pub fn distrust_all_code(&mut self) {
        if self.source.make_all_volatile() {
            self.memory_changed(0..u64::MAX);
        }
    }

    /// Whether the recording has a mapping for `address`.
    pub fn is_announced(&self, address: u64) -> bool {
        self.history.announced(address).is_some()
    }

    /// Finds out what is executable, and records the mappings that are new.
    pub fn refresh_mappings(&mut self) -> io::Result<()> {
        for mapping in self.source.refresh(self.cache_address)? {
            for (part, is_reused) in self.history.unannounced(&mapping) {
                if is_reused {
                    self.has_versions.store(true, SeqCst);
                    self.source.forget_pages(part.range());
                    self.invalidate(part.range());
                }
                let now = self.session.clock.now_ns();
                for (pid, tid) in self.processes() {
                    self.session.writer.mapping(pid, tid, &part, now);
                }
                self.history.announce(&part, self.session.writer.has_object(&part), is_reused);
                self.blocks().for_each(Block::force_tick);
            }
        }
        Ok(())
    }
}
