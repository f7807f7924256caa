//! The start of a recording: perf's header, the one attribute, and how to read the trace.

use std::ffi::OsString;

use ptprof_decoder::perf::layout::{self, attr_flag, feature, pt_config, pt_info, record, sample};
use ptprof_decoder::{Backend, Extension, FORMAT_VERSION};

use super::records::Record;
use crate::clock::TscClock;

/// What a reader must know about a recording.
#[derive(Clone, Debug)]
pub(crate) struct Header {
    pub backend: Backend,
    pub command: Vec<OsString>,
    pub pid: u32,
    /// As the user gave them.
    pub filters: String,
    /// In the kernel's syntax.
    pub address_filters: Vec<u8>,
    /// Of the `intel_pt` event.
    pub config: u64,
    /// `None` if the trace has no usable time.
    pub clock: Option<TscClock>,
    pub tsc_ctc_ratio: (u32, u32),
    pub max_nonturbo_ratio: u32,
    /// Family, model and stepping, which decide the errata.
    pub cpu: Option<(u32, u32, u32)>,
    /// Streams are CPUs, with switch records, and not threads.
    pub is_per_cpu: bool,
    pub is_snapshot: bool,
    pub traces_kernel: bool,
}

impl Header {
    /// One stream for each thread, without time.
    pub fn new(backend: Backend, command: &[OsString], pid: u32) -> Self {
        Header {
            backend,
            command: command.to_vec(),
            pid,
            filters: String::new(),
            address_filters: Vec::new(),
            config: pt_config::PT | pt_config::BRANCH,
            clock: None,
            tsc_ctc_ratio: (0, 0),
            max_nonturbo_ratio: 0,
            cpu: None,
            is_per_cpu: false,
            is_snapshot: false,
            traces_kernel: false,
        }
    }

    /// One stream for each thread, timed by TSC packets.
    pub fn software(command: &[OsString], pid: u32, clock: TscClock) -> Self {
        let untimed = Header::new(Backend::Software, command, pid);
        Header { config: untimed.config | pt_config::TSC, clock: Some(clock), ..untimed }
    }

    /// The fields that end each of the kernel's records.
    pub fn sample_type(&self) -> u64 {
        let when = |condition, bit| if condition { bit } else { 0 };
        // perf adds events of its own while it decodes, and then needs an id in each record.
        sample::IP
            | sample::IDENTIFIER
            | sample::TID
            | when(self.clock.is_some(), sample::TIME)
            | when(self.is_per_cpu, sample::CPU)
    }

    /// Everything before the records. All events share one attribute, as their records have
    /// one layout.
    pub(super) fn file_head(&self) -> Vec<u8> {
        const ATTR_SIZE: u64 = 128;
        const ENTRY_SIZE: u64 = ATTR_SIZE + 16;
        let id_offset = layout::FILE_HEADER_SIZE as u64;
        let attr_offset = id_offset + 8;
        let flags = attr_flag::EXCLUDE_HV
            | attr_flag::MMAP
            | attr_flag::MMAP2
            | attr_flag::COMM
            | attr_flag::COMM_EXEC
            | attr_flag::TASK
            | attr_flag::SAMPLE_ID_ALL
            | if self.traces_kernel { 0 } else { attr_flag::EXCLUDE_KERNEL }
            | if self.is_per_cpu { attr_flag::CONTEXT_SWITCH } else { 0 };
        let (sample_period, read_format) = (1, 0);
        let words: [&[u64]; 8] = [
            &[u64::from_le_bytes(layout::MAGIC), id_offset, ENTRY_SIZE],
            &[attr_offset, ENTRY_SIZE, attr_offset + ENTRY_SIZE, 0],
            // No event types, and no features: they would follow the data, so a killed recorder
            // could not write them.
            &[0; 6],
            &[super::EVENT_ID],
            &[ATTR_SIZE << 32 | PMU_TYPE, self.config, sample_period],
            &[self.sample_type(), read_format, flags],
            &[0; 10],
            &[id_offset, 8],
        ];
        words.concat().iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    pub(super) fn first_records(&self) -> Vec<u8> {
        let mut records = Vec::new();
        Extension::Info {
            format_version: FORMAT_VERSION,
            backend: self.backend,
            command: self.command.clone(),
            pid: self.pid,
            filters: self.filters.clone(),
        }
        .encode(&mut records);
        if let Some((family, model, stepping)) = self.cpu {
            let mut cpuid = format!("GenuineIntel,{family},{model},{stepping}").into_bytes();
            cpuid.resize(60, 0);
            let feature = Record::new(record::HEADER_FEATURE, 0).u64(feature::CPUID.into());
            records.extend(feature.u32(cpuid.len() as u32).bytes(&cpuid).finish());
        }
        records.extend(self.auxtrace_info());
        records
    }

    fn auxtrace_info(&self) -> Vec<u8> {
        let mut info = [0; pt_info::FILTER_LENGTH + 1];
        info[pt_info::PMU_TYPE] = PMU_TYPE;
        if let Some(TscClock(conversion)) = self.clock {
            info[pt_info::TIME_SHIFT] = conversion.shift.into();
            info[pt_info::TIME_MULT] = conversion.mult;
            info[pt_info::TIME_ZERO] = conversion.zero;
            info[pt_info::HAS_TIME_ZERO] = 1;
        }
        info[pt_info::TSC_MASK] = pt_config::TSC;
        info[pt_info::NORETCOMP_MASK] = pt_config::NORETCOMP;
        info[pt_info::SWITCH_KIND] = if self.is_per_cpu { 2 } else { 0 };
        info[pt_info::IS_SNAPSHOT] = self.is_snapshot.into();
        info[pt_info::IS_PER_CPU] = self.is_per_cpu.into();
        info[pt_info::MTC_MASK] = pt_config::MTC;
        info[pt_info::MTC_PERIOD_MASK] = pt_config::MTC_PERIOD;
        info[pt_info::TSC_CTC_NUMERATOR] = self.tsc_ctc_ratio.0.into();
        info[pt_info::TSC_CTC_DENOMINATOR] = self.tsc_ctc_ratio.1.into();
        info[pt_info::CYC_MASK] = pt_config::CYC;
        info[pt_info::MAX_NONTURBO_RATIO] = self.max_nonturbo_ratio.into();
        info[pt_info::FILTER_LENGTH] = self.address_filters.len() as u64;
        let start = Record::new(record::AUXTRACE_INFO, 0).u32(pt_info::KIND).u32(0);
        let mut record = info.into_iter().fold(start, Record::u64);
        if !self.address_filters.is_empty() {
            record = record.string(&self.address_filters);
        }
        record.finish()
    }
}

/// The kernel numbers its PMUs as they register. A file only has to agree with itself.
const PMU_TYPE: u64 = 8;
