//! Builds perf.data and ELF files.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ptprof_decoder::perf::layout::{self, attr_flag, feature, misc, pt_config, record, sample};
use ptprof_decoder::{Decoder, Extension, FileIdentity, OpenOptions, Recording};

use super::{BASE, Program};

/// The first process, and its first thread.
pub const PID: u32 = 100;
const PMU_TYPE: u64 = 8;

#[derive(Clone, Default)]
pub struct Settings {
    /// TSC packets are on, and a tick is a nanosecond.
    pub has_time: bool,
    pub is_snapshot: bool,
    pub traces_kernel: bool,
    /// Of family 6.
    pub model: Option<u32>,
    pub filters: String,
}

/// Appends records, stamped with the thread, time and CPU that were last set.
pub struct PerfFile {
    attribute: Vec<u8>,
    pub records: Vec<u8>,
    task: (u32, u32),
    time_ns: u64,
    cpu: u32,
}

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn padded(text: &[u8]) -> Vec<u8> {
    let mut bytes = text.to_vec();
    bytes.resize((text.len() + 1).next_multiple_of(8), 0);
    bytes
}

impl PerfFile {
    pub fn new(settings: &Settings) -> Self {
        let tsc = if settings.has_time { pt_config::TSC } else { 0 };
        let sample_type = sample::TID | sample::TIME | sample::CPU;
        let kernel = if settings.traces_kernel { 0 } else { attr_flag::EXCLUDE_KERNEL };
        let flags = attr_flag::SAMPLE_ID_ALL | kernel;
        let attribute = words(&[pair(PMU_TYPE as u32, 64), tsc, 1, sample_type, 0, flags, 0, 0]);
        let mut file =
            PerfFile { attribute, records: Vec::new(), task: (PID, PID), time_ns: 0, cpu: 0 };

        let (is_snapshot, filters) = (settings.is_snapshot.into(), settings.filters.as_bytes());
        let mut info =
            words(&[1, PMU_TYPE, 0, 1, 0, 1, pt_config::TSC, pt_config::NORETCOMP, 0, is_snapshot]);
        info.extend(
            words(&[0, 0, 0, 0, 0, 0, 0, filters.len() as u64]).into_iter().chain(padded(filters)),
        );
        file.record(record::AUXTRACE_INFO, 0, &info);
        if let Some(model) = settings.model {
            let cpuid = format!("GenuineIntel,6,{model},0");
            let length = (cpuid.len() as u32).to_le_bytes();
            let section =
                [&words(&[feature::CPUID.into()]), &length[..], cpuid.as_bytes()].concat();
            file.record(record::HEADER_FEATURE, 0, &padded(&section));
        }
        file
    }

    /// A process that has `program` mapped at `BASE`, as the embedded file `/program`.
    pub fn running(program: &Program, settings: &Settings) -> Self {
        let mut file = PerfFile::new(settings);
        file.name("first", false).embed("/program", &program.code()).map("/program", BASE, 0);
        file
    }

    pub fn record(&mut self, kind: u32, flags: u16, payload: &[u8]) -> &mut Self {
        let header = pair(kind, u32::from(flags) | (8 + payload.len() as u32) << 16);
        self.records.extend(header.to_le_bytes().iter().chain(payload));
        self
    }

    fn event(&mut self, kind: u32, flags: u16, body: &[u8]) -> &mut Self {
        let id = words(&[self.ids(), self.time_ns, self.cpu.into()]);
        self.record(kind, flags, &[body, &id].concat())
    }

    fn ids(&self) -> u64 {
        pair(self.task.0, self.task.1)
    }

    pub fn at(&mut self, time_ns: u64) -> &mut Self {
        self.time_ns = time_ns;
        self
    }

    pub fn on_cpu(&mut self, cpu: u32) -> &mut Self {
        self.cpu = cpu;
        self
    }

    pub fn task(&mut self, pid: u32, tid: u32) -> &mut Self {
        self.task = (pid, tid);
        self
    }

    pub fn name(&mut self, name: &str, is_exec: bool) -> &mut Self {
        let body = [words(&[self.ids()]), padded(name.as_bytes())].concat();
        self.event(record::COMM, if is_exec { misc::COMM_EXEC } else { 0 }, &body)
    }

    pub fn fork(&mut self, pid: u32, tid: u32) -> &mut Self {
        self.event(
            record::FORK,
            0,
            &words(&[pair(pid, self.task.0), pair(tid, self.task.1), self.time_ns]),
        )
    }

    pub fn exit(&mut self) -> &mut Self {
        self.event(
            record::EXIT,
            0,
            &words(&[pair(self.task.0, 1), pair(self.task.1, 1), self.time_ns]),
        )
    }

    pub fn switch_in(&mut self) -> &mut Self {
        self.event(record::SWITCH, 0, &[])
    }

    pub fn switch_out(&mut self) -> &mut Self {
        self.event(record::SWITCH, misc::SWITCH_OUT, &[])
    }

    pub fn lost(&mut self) -> &mut Self {
        self.event(record::LOST, 0, &words(&[0, 5]))
    }

    pub fn aux(&mut self, offset: usize, size: usize, flags: u64) -> &mut Self {
        self.event(record::AUX, 0, &words(&[offset as u64, size as u64, flags]))
    }

    /// Maps 64 KiB.
    pub fn map(&mut self, path: impl AsRef<Path>, address: u64, offset: u64) -> &mut Self {
        let fixed = words(&[self.ids(), address, 0x10000, offset, 0, 0, 0, pair(5, 2)]);
        self.event(
            record::MMAP2,
            misc::USER,
            &[fixed, padded(path.as_ref().as_os_str().as_bytes())].concat(),
        )
    }

    pub fn build_id(&mut self, path: &Path, id: [u8; 20]) -> &mut Self {
        let entry = [&[0xff; 4][..], &id, &[0; 4], path.as_os_str().as_bytes()].concat();
        self.record(record::HEADER_BUILD_ID, 0, &padded(&entry))
    }

    pub fn extension(&mut self, extension: Extension) -> &mut Self {
        extension.encode(&mut self.records);
        self
    }

    pub fn embed(&mut self, path: &str, bytes: &[u8]) -> &mut Self {
        let identity = FileIdentity { inode: self.records.len() as u64, ..Default::default() };
        let (path, size) = (path.into(), bytes.len() as u64);
        self.extension(Extension::Object {
            path,
            build_id: None,
            size,
            identity,
            is_embedded: true,
        })
        .extension(Extension::ObjectBytes { bytes })
    }

    pub fn code(&mut self, address: u64, bytes: &[u8]) -> &mut Self {
        self.extension(Extension::Code { pid: self.task.0, address, time_ns: self.time_ns, bytes })
    }

    fn auxtrace(&mut self, ring: u32, cpu: u32, offset: usize, trace: &[u8]) -> &mut Self {
        let size = trace.len().next_multiple_of(8);
        let header = words(&[size as u64, offset as u64, 1, pair(ring, self.task.1), cpu.into()]);
        self.record(record::AUXTRACE, 0, &header);
        self.records.extend(trace.iter().chain(&[0; 7]).take(size));
        self
    }

    pub fn thread_trace(&mut self, offset: usize, trace: &[u8]) -> &mut Self {
        self.auxtrace(self.task.1, u32::MAX, offset, trace)
    }

    pub fn cpu_trace(&mut self, offset: usize, trace: &[u8]) -> &mut Self {
        self.auxtrace(self.cpu, self.cpu, offset, trace)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let (attributes, entry_size) =
            (layout::FILE_HEADER_SIZE as u64, self.attribute.len() as u64 + 16);
        let data = (attributes + entry_size, self.records.len() as u64);
        let header =
            [attributes, entry_size, attributes, entry_size, data.0, data.1, 0, 0, 0, 0, 0, 0];
        [&layout::MAGIC[..], &words(&header), &self.attribute, &[0; 16], &self.records].concat()
    }

    pub fn piped_bytes(&self) -> Vec<u8> {
        let header = words(&[16, pair(record::HEADER_ATTR, (8 + 64) << 16)]);
        [&layout::MAGIC[..], &header, &self.attribute, &self.records].concat()
    }

    pub fn open(&self) -> Recording {
        self.open_with(Decoder::Own)
    }

    pub fn open_with(&self, decoder: Decoder) -> Recording {
        Recording::from_bytes(self.bytes(), &OpenOptions { symfs: None, decoder }).unwrap()
    }
}

/// An ELF file with `code` at offset 0x100, which is also its entry point, at `address`.
pub fn elf(code: &[u8], address: u64, build_id: [u8; 20]) -> Vec<u8> {
    let size = code.len() as u64;
    let header =
        [0x0001_0102_464c_457f, 0, pair(0x3e_0003, 1), address, 64, 0, pair(0, 0x38_0040), 2];
    let load = [pair(1, 5), 0x100, address, address, size, size, 1];
    let note = [pair(4, 4), 176, 0, 0, 36, 36, 4];
    let mut file = words(&[&header[..], &load, &note, &[pair(4, 20), pair(3, 0x55_4e47)]].concat());
    file.extend(build_id);
    file.resize(0x100, 0);
    file.extend(code);
    file
}
