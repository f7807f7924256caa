//! Follows the traced threads and their mappings, and puts what it learns into the recording.

use std::time::{Duration, SystemTime};

use ptprof_decoder::jitdump::is_jitdump;
use rustc_hash::{FxHashMap, FxHashSet};

use super::backlog::Backlog;
use super::changed_code::ChangedCode;
use super::side_band::{self, Fact, KernelRecord};
use super::tracer::Tracer;
use crate::clock::TscClock;
use crate::jit::Jitdump;
use crate::procfs::{self, Mapping};
use crate::writer::Objects;

/// The reader of the change rings.
pub(super) struct Changes {
    clock: TscClock,
    /// The live threads of each process.
    processes: FxHashMap<u32, FxHashSet<u32>>,
    objects: Objects,
    code: ChangedCode,
    /// Records that are too new to be put in order yet.
    recent: Vec<u8>,
    /// Whether the kernel dropped records.
    pub has_lost_records: bool,
    /// A process that the kernel stopped tracing, because it executed a set-user-ID program.
    pub escaped: Option<u32>,
}

impl Changes {
    pub fn new(clock: TscClock) -> Self {
        Changes {
            clock,
            processes: FxHashMap::default(),
            objects: Objects::default(),
            code: ChangedCode::default(),
            recent: Vec::new(),
            has_lost_records: false,
            escaped: None,
        }
    }

    pub fn threads(&self) -> impl Iterator<Item = u32> {
        self.processes.values().flatten().copied()
    }

    /// Whether [`Changes::drain`] should be called again at once.
    pub fn is_busy(&self) -> bool {
        !self.recent.is_empty() || self.code.is_busy()
    }

    /// Records the threads and mappings of a process that was running before it was traced.
    pub fn describe(&mut self, pid: u32, backlog: &Backlog) -> std::io::Result<()> {
        let time_ns = self.clock.now_ns();
        let mut mappings = (pid, Vec::new());
        for tid in procfs::threads(pid)? {
            let Some(name) = procfs::thread_name(tid) else { continue };
            backlog.push(0, move |writer| writer.comm(pid, tid, &name, false, time_ns));
            self.processes.entry(pid).or_default().insert(tid);
            // A first thread that has ended has no mappings.
            if mappings.1.is_empty() {
                mappings = (tid, procfs::mappings(tid)?);
            }
        }
        let (tid, mut mappings) = mappings;
        mappings.sort_by_key(|mapping| !is_jitdump(&mapping.path));
        for mapping in mappings.into_iter().filter(Mapping::is_executable) {
            self.map(pid, tid, mapping, time_ns, None, backlog);
        }
        Ok(())
    }

    /// Handles every record from before this call.
    pub fn drain(&mut self, tracer: &Tracer, backlog: &Backlog) {
        // Whatever caused a record from before now is in a ring by now, on whichever CPU.
        let (now_ns, now) = (self.clock.now_ns(), SystemTime::now());
        let mut bytes = std::mem::take(&mut self.recent);
        tracer.cpus.iter().for_each(|cpu| cpu.changes.drain_into(&mut bytes));
        let mut records = Vec::from_iter(side_band::records(&bytes));
        records.sort_by_key(|record| record.time_ns());
        for record in records {
            match now_ns.checked_sub(record.time_ns()) {
                Some(age) => self.handle(record, now - Duration::from_nanos(age), backlog),
                None => self.recent.extend_from_slice(record.0),
            }
        }
        self.code.advance(now_ns);
        backlog.push_records(std::mem::take(&mut self.code.records));
    }

    fn handle(&mut self, record: KernelRecord, happened: SystemTime, backlog: &Backlog) {
        match record.fact() {
            Fact::Map { pid, tid, mapping } => {
                return self.map(pid, tid, mapping, record.time_ns(), Some(happened), backlog);
            }
            Fact::Exec { pid } => {
                self.end(pid, true, backlog);
                self.processes.insert(pid, FxHashSet::from_iter([pid]));
            }
            Fact::Fork { pid, tid, parent_pid } => {
                self.processes.entry(pid).or_default().insert(tid);
                if pid != parent_pid {
                    self.code.fork(pid, parent_pid, record.time_ns());
                }
            }
            Fact::Exit { pid, tid } => {
                let threads = self.processes.entry(pid).or_default();
                threads.remove(&tid);
                if threads.is_empty() {
                    self.end(pid, false, backlog);
                    if procfs::Stat::of(tid).is_some_and(|stat| !stat.is_exiting) {
                        self.escaped = Some(pid);
                    }
                }
            }
            Fact::Lost => self.has_lost_records = true,
            _ => {}
        }
        let mut encoded = Vec::new();
        record.encode(&mut encoded);
        backlog.push_records(encoded);
    }

    fn map(
        &mut self,
        pid: u32,
        tid: u32,
        mapping: Mapping,
        time_ns: u64,
        mapped_at: Option<SystemTime>,
        backlog: &Backlog,
    ) {
        if let Some(jitdump) = Jitdump::open(tid, &mapping, Some(self.clock)) {
            self.code.note_jitdump(pid);
            return backlog.push(0, move |writer| writer.follow_jitdump(pid, jitdump));
        }

        // The file is opened now, and copied when the writer gets to it.
        let object = self.objects.find(tid, &mapping, mapped_at);
        self.code.map(pid, tid, &mapping, time_ns);
        backlog.push(size_of::<Mapping>(), move |writer| {
            object.inspect(|object| writer.object(object));
            writer.bare_mapping(pid, tid, &mapping, time_ns);
        });
    }

    fn end(&mut self, pid: u32, is_exec: bool, backlog: &Backlog) {
        self.code.end(pid, is_exec);
        self.processes.remove(&pid);
        backlog.push(0, move |writer| writer.jit_names(pid));
    }

    /// Records what is still open when tracing ends.
    pub fn finish(&mut self, tracer: &Tracer, backlog: &Backlog) {
        // The second round checks the copies of the first.
        self.drain(tracer, backlog);
        self.drain(tracer, backlog);
        self.code.end_all();
        backlog.push_records(std::mem::take(&mut self.code.records));
        for &pid in self.processes.keys() {
            backlog.push(0, move |writer| writer.jit_names(pid));
        }
    }
}
