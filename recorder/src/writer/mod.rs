//! The perf.data writer of both recorders and of `import`.
//!
//! Running out of room is not an error here: the writer takes no more trace, the program runs
//! on, and the file says that it is incomplete. A failed write acts the same until
//! [`Writer::finish`] reports it.

mod file;
mod header;
mod objects;
mod records;

use std::io;
use std::sync::{Mutex, MutexGuard};
use std::time::SystemTime;

use ptprof_decoder::perf::layout::{aux_flag, record};
use ptprof_decoder::{Backend, Extension, NamesKind};
use rustc_hash::FxHashMap;

use self::file::RecordingFile;
pub(crate) use self::header::Header;
pub(crate) use self::objects::{Content, Object, Objects, open_mapped};
use self::records::Record;
use crate::error::Error;
use crate::jit::{self, Jitdump};
use crate::options::{Outcome, Output};
use crate::procfs::Mapping;

/// perf's stand-in for the kernel where a record needs a process.
pub(crate) const KERNEL_PID: u32 = u32::MAX;

/// The id of the one event that a recording describes, which ends each kernel record.
pub(crate) const EVENT_ID: u64 = 1;

/// Small records are gathered up to this size, and objects copied in pieces of it.
const BATCH_SIZE: usize = 1 << 20;
/// Kept free below the size limit for the last record.
const END_RESERVE: u64 = 1024;
/// The disk's free space is looked up again after this many bytes, as others write there too.
const DISK_CHECK_INTERVAL: u64 = 16 << 20;

/// Whether the recording takes more trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Left,
    /// With the reason. Tracing should stop.
    Exhausted(String),
}

/// Writes one recording, from any number of threads.
pub(crate) struct Writer {
    output: Output,
    backend: Backend,
    has_time: bool,
    has_cpu: bool,
    objects: Mutex<Objects>,
    /// By process.
    jitdumps: Mutex<FxHashMap<u32, Jitdump>>,
    started: SystemTime,
    state: Mutex<State>,
}

struct State {
    file: RecordingFile,
    max_size: u64,
    /// Whole records that are not yet in the file.
    pending: Vec<u8>,
    /// Bytes of trace so far, by stream.
    positions: FxHashMap<u32, u64>,
    /// The file may grow to this size before the disk is checked again.
    disk_allowance: u64,
    exhausted: Option<String>,
    failure: Option<io::Error>,
}

impl Writer {
    /// Starts a recording. The previous one stays in place until [`Writer::install`].
    pub fn create(output: &Output, header: Header) -> Result<Self, Error> {
        let create = || {
            let mut file = RecordingFile::create(&output.path, &header.file_head())?;
            file.append(&[&header.first_records()])?;
            Ok(file)
        };
        let file = create().map_err(|cause| Error::Output { path: output.path.clone(), cause })?;
        Ok(Writer {
            output: output.clone(),
            backend: header.backend,
            has_time: header.clock.is_some(),
            has_cpu: header.is_per_cpu,
            objects: Mutex::default(),
            jitdumps: Mutex::default(),
            started: SystemTime::now(),
            state: Mutex::new(State {
                file,
                max_size: output.max_size.saturating_sub(END_RESERVE),
                pending: Vec::new(),
                positions: FxHashMap::default(),
                disk_allowance: 0,
                exhausted: None,
                failure: None,
            }),
        })
    }

    /// Takes the place of the previous recording. The first trace does so too.
    pub fn install(&self) {
        lock(&self.state).install();
    }

    pub fn comm(&self, pid: u32, tid: u32, name: &[u8], is_exec: bool, time_ns: u64) {
        self.side_band(records::comm(pid, tid, name, is_exec), pid, tid, time_ns);
    }

    pub fn fork(&self, pid: u32, tid: u32, parent_pid: u32, parent_tid: u32, time_ns: u64) {
        let fork = records::task(record::FORK, (pid, tid), (parent_pid, parent_tid), time_ns);
        self.side_band(fork, parent_pid, parent_tid, time_ns);
    }

    pub fn exit(&self, pid: u32, tid: u32, time_ns: u64) {
        let exit = records::task(record::EXIT, (pid, tid), (pid, pid), time_ns);
        self.side_band(exit, pid, tid, time_ns);
    }

    /// Writes a mapping that the process has now, after its object if that is new.
    pub fn mapping(&self, pid: u32, tid: u32, mapping: &Mapping, time_ns: u64) {
        if let Some(jitdump) = Jitdump::open(tid, mapping, None) {
            return self.follow_jitdump(pid, jitdump);
        }
        let mut objects = lock(&self.objects);
        if let Some(object) = objects.find(tid, mapping, None) {
            self.object(&object);
        }
        self.bare_mapping(pid, tid, mapping, time_ns);
    }

    /// Writes a mapping whose object has been written.
    pub fn bare_mapping(&self, pid: u32, tid: u32, mapping: &Mapping, time_ns: u64) {
        self.side_band(records::mmap2(pid, tid, mapping), pid, tid, time_ns);
    }

    /// Describes the later mappings of the object's path, and copies it unless told not to.
    pub fn object(&self, object: &Object) {
        let Object { path, content } = object;
        let build_id = content.build_id();
        let (size, identity) = content.size_and_identity();
        let is_embedded = match content {
            Content::File(_) => self.output.embed || build_id.is_none(),
            Content::Image(_) => true,
            Content::Unavailable => false,
        };
        let describe = |build_id, is_embedded| {
            encode(&Extension::Object { path: path.clone(), build_id, size, identity, is_embedded })
        };
        let mut state = lock(&self.state);
        // Pieces cost under a thousandth more than their bytes.
        if state.exhausted.is_some() || (is_embedded && !state.reserve(size + size / 1000 + 8192)) {
            return;
        }
        state.push(&describe(build_id.clone(), is_embedded));
        if !is_embedded {
            return;
        }
        let mut buffer = vec![0; BATCH_SIZE.min(size as usize)];
        let copied = (0..size).step_by(BATCH_SIZE).try_for_each(|offset| {
            let bytes = &mut buffer[..BATCH_SIZE.min((size - offset) as usize)];
            content.read_at(bytes, offset)?;
            state.push(&encode(&Extension::ObjectBytes { bytes }));
            io::Result::Ok(())
        });
        // A file that was rewritten meanwhile is not the code that ran.
        if copied.is_err() || content.size_and_identity() != (size, identity) {
            state.push(&describe(None, false));
        }
    }

    /// From `time_ns` on, these bytes are at `address`, over whatever is mapped.
    pub fn code(&self, pid: u32, address: u64, time_ns: u64, bytes: &[u8]) {
        self.records(&encode(&Extension::Code { pid, address, time_ns, bytes }));
    }

    /// Copies what the process logs there, at each [`Writer::catch_up`] and at its end.
    pub fn follow_jitdump(&self, pid: u32, jitdump: Jitdump) {
        lock(&self.jitdumps).entry(pid).or_insert(jitdump);
    }

    /// Copies what a process that has ended, or calls exec, has published of its generated code.
    pub fn jit_names(&self, pid: u32) {
        let jitdump = lock(&self.jitdumps).remove(&pid);
        if let Some(mut jitdump) = jitdump {
            self.records(&jitdump.read(pid, true));
        } else if let Some(bytes) = &jit::perf_map(pid, self.started) {
            self.records(&encode(&Extension::Names { pid, kind: NamesKind::PerfMap, bytes }));
        }
    }

    /// Brings the file up to date, in case the recorder is killed.
    pub fn catch_up(&self) {
        for (&pid, jitdump) in lock(&self.jitdumps).iter_mut() {
            self.records(&jitdump.read(pid, false));
        }
        lock(&self.state).flush(&[], &[]);
    }

    /// Notes that packets are missing at this position of a CPU's stream.
    pub fn loss(&self, pid: u32, cpu: u32, position: u64, time_ns: u64) {
        let aux = Record::new(record::AUX, 0).u64(position).u64(0).u64(aux_flag::TRUNCATED);
        self.records(&aux.u32(pid).u32(pid).u64(time_ns).u64(cpu.into()).u64(EVENT_ID).finish());
    }

    /// Writes records that are encoded already.
    pub fn records(&self, records: &[u8]) {
        lock(&self.state).push(records);
    }

    fn side_band(&self, record: Record, pid: u32, tid: u32, time_ns: u64) {
        let record = record.u32(pid).u32(tid);
        let record = if self.has_time { record.u64(time_ns) } else { record };
        let record = if self.has_cpu { record.u64(0) } else { record };
        self.records(&record.u64(EVENT_ID).finish());
    }

    /// Appends whole packets to a stream. `reference_tsc` is a TSC value from about their end.
    pub fn trace(
        &self,
        stream: u32,
        tid: u32,
        cpu: Option<u32>,
        reference_tsc: u64,
        packets: &[u8],
    ) -> Room {
        const OVERHEAD: u64 = 56;
        let mut state = lock(&self.state);
        if state.exhausted.is_none() && !packets.is_empty() {
            let packets = if state.reserve(packets.len() as u64 + OVERHEAD) {
                packets
            } else {
                // A PSB is the only packet boundary that shows without parsing.
                let fitting =
                    &packets[..packets.len().min(state.room().saturating_sub(OVERHEAD) as _)];
                &fitting[..memchr::memmem::rfind(fitting, &[0x02, 0x82].repeat(8)).unwrap_or(0)]
            };
            if !packets.is_empty() {
                let padded = packets.len().next_multiple_of(8);
                let position = state.positions.entry(stream).or_default();
                let record = Record::new(record::AUXTRACE, 0)
                    .u64(padded as u64)
                    .u64(*position)
                    .u64(reference_tsc)
                    .u32(stream)
                    .u32(tid)
                    .u32(cpu.unwrap_or(u32::MAX))
                    .u32(0);
                *position += packets.len() as u64;
                state.pending.extend(record.finish());
                state.flush(packets, &[0; 8][..padded - packets.len()]);
            }
            state.install();
        }
        state.exhausted.clone().map_or(Room::Left, Room::Exhausted)
    }

    /// Whether the recording takes more trace.
    pub fn room(&self) -> Room {
        lock(&self.state).exhausted.clone().map_or(Room::Left, Room::Exhausted)
    }

    pub fn size(&self) -> u64 {
        lock(&self.state).size()
    }

    /// Ends the file. If it ran out of room, that is its reason to be incomplete.
    pub fn finish(self, exit_status: i32, incomplete: Option<String>) -> Result<Outcome, Error> {
        let mut state = self.state.into_inner().expect("a panic ends the recording");
        state.flush(&[], &[]);
        let incomplete = state.exhausted.clone().or(incomplete);
        let end = encode(&Extension::End { exit_status, incomplete: incomplete.clone() });
        let ended = state.file.append(&[&end]);
        // A failed recording without any trace is not worth the previous one.
        if state.failure.is_none() && ended.is_ok() {
            state.install();
        }
        let size = state.file.size();
        let result = state.failure.map_or(ended, Err).and(state.file.close());
        result.map_err(|cause| Error::Output { path: self.output.path, cause })?;
        Ok(Outcome { status: exit_status, backend: self.backend, size, incomplete })
    }
}

impl State {
    fn size(&self) -> u64 {
        self.file.size() + self.pending.len() as u64
    }

    fn room(&self) -> u64 {
        self.max_size.min(self.disk_allowance).saturating_sub(self.size())
    }

    /// Whether `size` more bytes fit. If not, tracing is over.
    fn reserve(&mut self, size: u64) -> bool {
        let end = self.size().saturating_add(size);
        if end > self.disk_allowance {
            let room = self.file.size().saturating_add(self.file.room_on_disk());
            self.disk_allowance = room.min(end.saturating_add(DISK_CHECK_INTERVAL));
        }
        let reason = match end {
            end if end > self.max_size => "the recording reached --max-size",
            end if end > self.disk_allowance => "the disk is nearly full",
            _ => return true,
        };
        self.exhausted.get_or_insert_with(|| reason.to_owned());
        false
    }

    fn push(&mut self, records: &[u8]) {
        if !records.is_empty() && self.failure.is_none() && self.reserve(records.len() as u64) {
            self.pending.extend_from_slice(records);
            if self.pending.len() >= BATCH_SIZE {
                self.flush(&[], &[]);
            }
        }
    }

    fn flush(&mut self, payload: &[u8], padding: &[u8]) {
        if self.failure.is_none() {
            let result = self.file.append(&[&self.pending, payload, padding]);
            self.note(result);
        }
        self.pending.clear();
    }

    fn install(&mut self) {
        if self.failure.is_none() {
            let result = self.file.install();
            self.note(result);
        }
    }

    fn note(&mut self, result: io::Result<()>) {
        if let Err(error) = result {
            self.exhausted = Some(format!("writing failed: {error}"));
            self.failure = Some(error);
        }
    }
}

/// The records of one extension.
fn encode(extension: &Extension) -> Vec<u8> {
    let mut records = Vec::new();
    extension.encode(&mut records);
    records
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the recording")
}
