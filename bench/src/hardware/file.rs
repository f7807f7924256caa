//! Writes the simulated streams as a per-CPU recording, with the original's objects and mappings.

use std::fs::{self, File};
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::Result;
use ptprof_decoder::perf::layout::{self, attr_flag, misc, pt_config, pt_info, record, sample};
use ptprof_decoder::{Backend, Extension};

use super::processor::{
    CORE_BUS_RATIO, MTC_PERIOD, Processor, TICKS_PER_CRYSTAL_TICK, TICKS_PER_NS,
};

const TIME_SHIFT: u64 = 28;
const TIME_MULT: u64 = (1 << TIME_SHIFT) / TICKS_PER_NS;
/// The fields of a sample id, in the recordings that are read and written here.
const ID_FIELDS: u64 = sample::TID | sample::TIME | sample::CPU | sample::IDENTIFIER;

#[derive(Clone, Copy)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
}

pub struct Switch {
    pub task: Task,
    pub cpu: usize,
    pub tsc: u64,
    pub is_out: bool,
}

fn word(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(bytes[offset..][..8].try_into().expect("the slice has 8 bytes"))
}

fn set_word(bytes: &mut [u8], offset: usize, value: u64) {
    bytes[offset..][..8].copy_from_slice(&value.to_le_bytes());
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// A record of `start`, then `words`.
fn encode(kind: u32, misc: u16, start: &[u8], words: &[u64]) -> Vec<u8> {
    let size = layout::RECORD_HEADER_SIZE + start.len() + 8 * words.len();
    let header = pair(kind, u32::from(misc) | (size as u32) << 16).to_le_bytes();
    let words = words.iter().flat_map(|word| word.to_le_bytes());
    header.into_iter().chain(start.iter().copied()).chain(words).collect()
}

pub fn write(
    original: &Path,
    has_cycles: bool,
    switches: &[Switch],
    processors: &[Processor],
    output: &Path,
) -> Result<()> {
    let original = fs::read(original)?;
    let (attr, data) = (word(&original, 24) as usize, word(&original, 40) as usize);
    let [config, sample_type, flags] = [attr + 8, attr + 24, attr + 40];
    let mut head = original[..data].to_vec();
    let timing = pt_config::MTC | MTC_PERIOD << 14 | if has_cycles { pt_config::CYC } else { 0 };
    set_word(&mut head, config, word(&original, config) | timing);
    set_word(&mut head, sample_type, sample::IP | sample::TID | sample::TIME | sample::CPU);
    set_word(&mut head, flags, word(&original, flags) | attr_flag::CONTEXT_SWITCH);

    let mut out = BufWriter::new(File::create(output)?);
    out.write_all(&head)?;
    let id_size = 8 * (word(&original, sample_type) & ID_FIELDS).count_ones() as usize;
    let end = copy_side_band(&original[data..], id_size, &mut out)?;
    write_switches(switches, &mut out)?;
    for (cpu, processor) in processors.iter().enumerate() {
        write_stream(processor, cpu as u32, switches[0].task, &mut out)?;
    }
    out.write_all(end)?;

    let size = out.stream_position()? - data as u64;
    out.seek(SeekFrom::Start(layout::DATA_SIZE_OFFSET as u64))?;
    out.write_all(&size.to_le_bytes())?;
    Ok(out.flush()?)
}

/// Copies objects, threads and mappings, all dated before the trace. Gives the closing record.
fn copy_side_band<'a>(
    mut data: &'a [u8],
    id_size: usize,
    out: &mut impl Write,
) -> Result<&'a [u8]> {
    for time_ns in 1.. {
        let header = word(data, 0);
        let (kind, misc) = (header as u32, (header >> 32) as u16);
        let (whole, rest) = data.split_at((header >> 48) as usize);
        let body = &whole[layout::RECORD_HEADER_SIZE..];
        data = &rest[if kind == record::AUXTRACE { word(body, 0) as usize } else { 0 }..];
        match kind {
            record::EXTENSION => match Extension::parse(body) {
                Ok(Some(Extension::End { .. })) => return Ok(whole),
                Ok(Some(Extension::Info { format_version, command, pid, filters, .. })) => {
                    let (backend, mut info) = (Backend::Hardware, Vec::new());
                    Extension::Info { format_version, backend, command, pid, filters }
                        .encode(&mut info);
                    out.write_all(&info)?;
                }
                _ => out.write_all(whole)?,
            },
            record::AUXTRACE_INFO => out.write_all(&encode(kind, misc, &trace_info(body), &[]))?,
            record::COMM | record::FORK | record::MMAP2 => {
                let (fields, id) = body.split_at(body.len() - id_size);
                let mut fields = fields.to_vec();
                if kind == record::FORK {
                    set_word(&mut fields, 16, time_ns);
                }
                out.write_all(&encode(kind, misc, &fields, &[word(id, 0), time_ns, 0]))?;
            }
            _ => {}
        }
    }
    unreachable!("a file has fewer records than there are nanoseconds")
}

fn trace_info(original: &[u8]) -> Vec<u8> {
    let mut info = original.to_vec();
    for (index, value) in [
        (pt_info::TIME_SHIFT, TIME_SHIFT),
        (pt_info::TIME_MULT, TIME_MULT),
        (pt_info::TIME_ZERO, 0),
        (pt_info::SWITCH_KIND, 2),
        (pt_info::IS_PER_CPU, 1),
        (pt_info::TSC_CTC_NUMERATOR, TICKS_PER_CRYSTAL_TICK),
        (pt_info::TSC_CTC_DENOMINATOR, 1),
        (pt_info::MAX_NONTURBO_RATIO, CORE_BUS_RATIO.into()),
    ] {
        set_word(&mut info, 8 + 8 * index, value);
    }
    info
}

fn write_switches(switches: &[Switch], out: &mut impl Write) -> Result<()> {
    for switch in switches {
        let task = pair(switch.task.pid, switch.task.tid);
        let id = [task, (switch.tsc * TIME_MULT) >> TIME_SHIFT, switch.cpu as u64];
        let misc = if switch.is_out { misc::SWITCH_OUT } else { 0 };
        out.write_all(&encode(record::SWITCH, misc, &[], &id))?;
    }
    Ok(())
}

fn write_stream(processor: &Processor, cpu: u32, task: Task, out: &mut impl Write) -> Result<()> {
    let mut start = 0;
    let drains = processor.drains.iter().copied().chain([(processor.bytes.len(), processor.now)]);
    for (end, tsc) in drains.filter(|&(end, _)| end > 0) {
        let padded = (end - start).next_multiple_of(8);
        let fields = [padded as u64, start as u64, tsc, pair(cpu, task.tid), cpu.into()];
        out.write_all(&encode(record::AUXTRACE, 0, &[], &fields))?;
        out.write_all(&processor.bytes[start..end])?;
        out.write_all(&[0; 8][..padded - (end - start)])?;
        start = end;
    }
    Ok(())
}
