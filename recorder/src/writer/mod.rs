//! The perf.data writer of both recorders and of `import`.
//!
//! Running out of room is not an error here: the writer takes no more trace, the program runs
//! on, and the file says that it is incomplete. A failed write acts the same until
//! [`Writer::finish`] reports it.

mod file;
mod header;
mod objects;
mod records;
mod sink;

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use ptprof_decoder::packet::PSB;
use ptprof_decoder::perf::layout::{AUXTRACE_HEADER_SIZE, aux_flag, record};
use ptprof_decoder::{Backend, Extension, NamesKind};
use rustc_hash::FxHashMap;

use self::file::RecordingFile;
pub(crate) use self::header::Header;
pub(crate) use self::objects::{Content, Object, Objects, open_mapped};
use self::records::Record;
use self::sink::{BATCH_SIZE, Gauge, Sink};
use crate::error::Error;
use crate::jit::{self, Jitdump};
use crate::options::{Outcome, Output};
use crate::procfs::Mapping;

/// The id of the one event that a recording describes, which ends each kernel record.
pub(crate) const EVENT_ID: u64 = 1;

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
    sink: Mutex<Sink>,
    gauge: Arc<Gauge>,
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
        let sink = Sink::new(file, output.max_size);
        Ok(Writer {
            output: output.clone(),
            backend: header.backend,
            has_time: header.clock.is_some(),
            has_cpu: header.is_per_cpu,
            objects: Mutex::default(),
            jitdumps: Mutex::default(),
            started: SystemTime::now(),
            gauge: Arc::clone(&sink.gauge),
            sink: Mutex::new(sink),
        })
    }

    /// Takes the place of the previous recording, unless what is pending cannot be written.
    pub fn install(&self) {
        let mut sink = lock(&self.sink);
        sink.flush();
        sink.install();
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

    /// Whether readers will find the bytes of a mapping that has just been written.
    pub fn has_object(&self, mapping: &Mapping) -> bool {
        lock(&self.objects).has(&mapping.path)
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
        let mut sink = lock(&self.sink);
        // Pieces cost under a thousandth more than their bytes.
        if self.room() != Room::Left || (is_embedded && !sink.reserve(size + size / 1000 + 8192)) {
            return;
        }
        sink.push(&describe(build_id.clone(), is_embedded));
        if !is_embedded {
            return;
        }
        let mut buffer = vec![0; BATCH_SIZE.min(size as usize)];
        let copied = (0..size).step_by(BATCH_SIZE).try_for_each(|offset| {
            let bytes = &mut buffer[..BATCH_SIZE.min((size - offset) as usize)];
            content.read_at(bytes, offset)?;
            sink.push(&encode(&Extension::ObjectBytes { bytes }));
            io::Result::Ok(())
        });
        // A file that was rewritten meanwhile is not the code that ran.
        if copied.is_err() || content.size_and_identity() != (size, identity) {
            sink.push(&describe(None, false));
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
        lock(&self.sink).flush();
    }

    /// Notes that packets are missing at this position of a CPU's stream.
    pub fn loss(&self, pid: u32, cpu: u32, position: u64, time_ns: u64) {
        let aux = Record::new(record::AUX, 0).u64(position).u64(0).u64(aux_flag::TRUNCATED);
        self.records(&aux.u32(pid).u32(pid).u64(time_ns).u64(cpu.into()).u64(EVENT_ID).finish());
    }

    /// Writes records that are encoded already.
    pub fn records(&self, records: &[u8]) {
        lock(&self.sink).push(records);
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
        const OVERHEAD: u64 = AUXTRACE_HEADER_SIZE as u64 + 8;
        let mut sink = lock(&self.sink);
        if self.room() != Room::Left {
            return self.room();
        }
        let mut packets = packets;
        if !sink.reserve(packets.len() as u64 + OVERHEAD) {
            // A PSB is the only packet boundary that shows without parsing.
            let fitting = &packets[..packets.len().min(sink.room().saturating_sub(OVERHEAD) as _)];
            packets = &fitting[..memchr::memmem::rfind(fitting, &PSB).unwrap_or(0)];
        }
        if !packets.is_empty() {
            let padded = packets.len().next_multiple_of(8);
            let record = Record::new(record::AUXTRACE, 0)
                .u64(padded as u64)
                .u64(sink.advance(stream, packets.len() as u64))
                .u64(reference_tsc)
                .u32(stream)
                .u32(tid)
                .u32(cpu.unwrap_or(u32::MAX))
                .u32(0);
            sink.flush_with(&record.finish(), packets, &[0; 8][..padded - packets.len()]);
        }
        self.room()
    }

    /// Whether the recording takes more trace. Never waits for the disk.
    pub fn room(&self) -> Room {
        self.gauge.exhausted.get().cloned().map_or(Room::Left, Room::Exhausted)
    }

    /// Bytes written so far. Never waits for the disk.
    pub fn size(&self) -> u64 {
        self.gauge.size.load(Relaxed)
    }

    /// Ends the file. If it ran out of room, that is its reason to be incomplete.
    pub fn finish(self, exit_status: i32, incomplete: Option<String>) -> Result<Outcome, Error> {
        let mut sink = self.sink.into_inner().expect("a panic ends the recording");
        sink.flush();
        let incomplete = self.gauge.exhausted.get().cloned().or(incomplete);
        let end = encode(&Extension::End { exit_status, incomplete: incomplete.clone() });
        let size =
            sink.close(&end).map_err(|cause| Error::Output { path: self.output.path, cause })?;
        Ok(Outcome { status: exit_status, backend: self.backend, size, incomplete })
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
