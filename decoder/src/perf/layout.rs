//! Constants of the perf.data container, shared by the reader and the recorder's writer.
//!
//! All integers are little-endian. A file is a header, the attributes, the data (a run of
//! records) and one `(offset, size)` pair for each feature bit that is set.

/// The first eight bytes of a perf.data file.
pub const MAGIC: [u8; 8] = *b"PERFILE2";
/// Magic, this size, the size of an attribute entry, three `(offset, size)` pairs (attributes,
/// data, event types) and 256 feature bits.
pub const FILE_HEADER_SIZE: usize = 104;
/// In pipe format only the magic and this size precede the records.
pub const PIPE_HEADER_SIZE: usize = 16;
/// Where the file header keeps the size of the data. It is 0 if perf was killed.
pub const DATA_SIZE_OFFSET: usize = 48;
/// Where the file header keeps its feature bits.
pub const FEATURE_BITS_OFFSET: usize = 72;
/// `u32` type, `u16` misc, `u16` size.
pub const RECORD_HEADER_SIZE: usize = 8;
/// The largest multiple of 8 that a record's size field holds.
pub const MAX_RECORD_SIZE: usize = 65_528;
/// The size of an AUXTRACE record without the trace that follows it.
pub const AUXTRACE_HEADER_SIZE: usize = 48;

/// The process that the kernel's own code is recorded under.
pub const KERNEL_PID: u32 = u32::MAX;
/// The path that it is recorded under.
pub const KERNEL_PATH: &str = "[kernel.kallsyms]";
/// The path of the vdso.
pub const VDSO: &str = "[vdso]";

/// Record types.
pub mod record {
    /// A mapping, in the form that predates [`MMAP2`]. perf still uses it for the kernel.
    pub const MMAP: u32 = 1;
    /// The kernel dropped side-band records.
    pub const LOST: u32 = 2;
    /// A thread was named, or called exec.
    pub const COMM: u32 = 3;
    /// A thread ended.
    pub const EXIT: u32 = 4;
    /// A thread or process began.
    pub const FORK: u32 = 7;
    /// A mapping, with its protection and the identity of its file.
    pub const MMAP2: u32 = 10;
    /// New bytes in the AUX ring, and whether any were lost after them.
    pub const AUX: u32 = 11;
    /// Tracing started for a thread.
    pub const ITRACE_START: u32 = 12;
    /// A traced thread was switched in or out.
    pub const SWITCH: u32 = 14;
    /// Any thread was switched in or out.
    pub const SWITCH_CPU_WIDE: u32 = 15;
    /// The kernel changed its own code.
    pub const TEXT_POKE: u32 = 20;
    /// An attribute and its ids, in pipe format.
    pub const HEADER_ATTR: u32 = 64;
    /// An obsolete type that perf skips. It holds [`crate::perf::Extension`].
    pub const EXTENSION: u32 = 65;
    /// Tracepoint formats, in pipe format. The data follows the record.
    pub const HEADER_TRACING_DATA: u32 = 66;
    /// The build id of a file, in pipe format.
    pub const HEADER_BUILD_ID: u32 = 67;
    /// Every ring has been drained once.
    pub const FINISHED_ROUND: u32 = 68;
    /// How the trace was configured; see [`super::pt_info`].
    pub const AUXTRACE_INFO: u32 = 70;
    /// Trace bytes, which follow the record and are not counted in its size.
    pub const AUXTRACE: u32 = 71;
    /// A feature section, in pipe format.
    pub const HEADER_FEATURE: u32 = 80;
    /// A piece of the zstd stream of `perf record -z`.
    pub const COMPRESSED: u32 = 81;
    /// The same, after a `u64` length.
    pub const COMPRESSED2: u32 = 83;
}

/// Bits of a record's `misc` field.
pub mod misc {
    /// The record is about the kernel.
    pub const KERNEL: u16 = 1;
    /// The record is about user space.
    pub const USER: u16 = 2;
    /// COMM: the name changed because of exec.
    pub const COMM_EXEC: u16 = 1 << 13;
    /// FORK: perf made the record up for a task that already ran.
    pub const FORK_SYNTHETIC: u16 = 1 << 13;
    /// MMAP: the mapping is not executable.
    pub const MMAP_DATA: u16 = 1 << 13;
    /// SWITCH: out, not in.
    pub const SWITCH_OUT: u16 = 1 << 13;
    /// MMAP2: a build id stands in place of the device and inode.
    pub const MMAP_BUILD_ID: u16 = 1 << 14;
    /// Build id entry: the length of the id is given.
    pub const BUILD_ID_SIZE: u16 = 1 << 15;
}

/// Bits of an attribute's `sample_type`.
pub mod sample {
    /// Instruction pointer.
    pub const IP: u64 = 1;
    /// Process and thread.
    pub const TID: u64 = 1 << 1;
    /// perf time.
    pub const TIME: u64 = 1 << 2;
    /// Event id.
    pub const ID: u64 = 1 << 6;
    /// CPU number.
    pub const CPU: u64 = 1 << 7;
    /// Id of the inherited event.
    pub const STREAM_ID: u64 = 1 << 9;
    /// Event id, at a fixed place.
    pub const IDENTIFIER: u64 = 1 << 16;
}

/// Bits of the flag word at offset 40 of an attribute.
pub mod attr_flag {
    /// The kernel is not traced.
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    /// The hypervisor is not traced.
    pub const EXCLUDE_HV: u64 = 1 << 6;
    /// Executable mappings are reported.
    pub const MMAP: u64 = 1 << 8;
    /// Names are reported.
    pub const COMM: u64 = 1 << 9;
    /// FORK and EXIT are reported.
    pub const TASK: u64 = 1 << 13;
    /// Every kernel record ends with a sample id.
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    /// Mappings are reported as MMAP2.
    pub const MMAP2: u64 = 1 << 23;
    /// COMM records tell exec from renaming.
    pub const COMM_EXEC: u64 = 1 << 24;
    /// Context switches are reported.
    pub const CONTEXT_SWITCH: u64 = 1 << 26;
}

/// Bits of an AUX record's flags.
pub mod aux_flag {
    /// The ring filled, and what followed was lost.
    pub const TRUNCATED: u64 = 1;
    /// The data has holes.
    pub const PARTIAL: u64 = 4;
}

/// Numbers of the feature bits.
pub mod feature {
    /// The build id of each mapped file.
    pub const BUILD_ID: u32 = 2;
    /// The machine's name.
    pub const HOSTNAME: u32 = 3;
    /// The kernel's release.
    pub const OSRELEASE: u32 = 4;
    /// A string such as `GenuineIntel,6,94,3`.
    pub const CPUID: u32 = 9;
    /// perf's own command line.
    pub const CMDLINE: u32 = 11;
}

/// Bits of the `intel_pt` event's `config`.
pub mod pt_config {
    /// Makes `BRANCH` count.
    pub const PT: u64 = 1;
    /// CYC packets.
    pub const CYC: u64 = 1 << 1;
    /// MTC packets.
    pub const MTC: u64 = 1 << 9;
    /// TSC packets.
    pub const TSC: u64 = 1 << 10;
    /// Returns are never compressed.
    pub const NORETCOMP: u64 = 1 << 11;
    /// Branch packets.
    pub const BRANCH: u64 = 1 << 13;
    /// The MTC period.
    pub const MTC_PERIOD: u64 = 0xf << 14;
    /// No TNT packets.
    pub const NOTNT: u64 = 1 << 55;
}

/// Indexes into the `u64` array that follows the kind and a spare `u32` in AUXTRACE_INFO.
pub mod pt_info {
    /// The kind that stands for Intel PT.
    pub const KIND: u32 = 1;
    /// The `type` of the trace's attribute.
    pub const PMU_TYPE: usize = 0;
    /// `ns = zero + (tsc * mult >> shift)`.
    pub const TIME_SHIFT: usize = 1;
    /// See [`TIME_SHIFT`].
    pub const TIME_MULT: usize = 2;
    /// See [`TIME_SHIFT`].
    pub const TIME_ZERO: usize = 3;
    /// Whether the three constants are valid.
    pub const HAS_TIME_ZERO: usize = 4;
    /// Where `config` keeps `tsc`.
    pub const TSC_MASK: usize = 5;
    /// Where `config` keeps `noretcomp`.
    pub const NORETCOMP_MASK: usize = 6;
    /// 0 no switch records, 1 a tracepoint, 2 SWITCH, 3 SWITCH_CPU_WIDE.
    pub const SWITCH_KIND: usize = 7;
    /// Whether the trace is a series of snapshots.
    pub const IS_SNAPSHOT: usize = 8;
    /// Whether each buffer is a CPU's, not a thread's.
    pub const IS_PER_CPU: usize = 9;
    /// Where `config` keeps `mtc`.
    pub const MTC_MASK: usize = 10;
    /// Where `config` keeps `mtc_period`.
    pub const MTC_PERIOD_MASK: usize = 11;
    /// Numerator of TSC ticks for each crystal tick.
    pub const TSC_CTC_NUMERATOR: usize = 12;
    /// Its denominator.
    pub const TSC_CTC_DENOMINATOR: usize = 13;
    /// Where `config` keeps `cyc`.
    pub const CYC_MASK: usize = 14;
    /// The core:bus ratio at which a cycle is one TSC tick.
    pub const MAX_NONTURBO_RATIO: usize = 15;
    /// The length of the address filter string, which follows, padded with NULs to 8.
    pub const FILTER_LENGTH: usize = 16;
}
