//! The forms that a perf.data file takes.

use ptprof_decoder::perf::layout::{DATA_SIZE_OFFSET, aux_flag, record};
use ptprof_decoder::{Backend, Extension, OpenOptions, Recording};

use crate::support::{PID, PerfFile, Program, Settings, Trace, flows_for_any_cut};

fn program() -> Program {
    Program::parse("a: nop; b: nop; c: nop; d: nop; e: nop; f: nop")
}

fn trace(text: &str) -> Vec<u8> {
    Trace::parse(text, &program())
}

fn file() -> PerfFile {
    PerfFile::running(&program(), &Settings::default())
}

fn open(bytes: Vec<u8>) -> Result<Recording, String> {
    Recording::from_bytes(bytes, &OpenOptions::default()).map_err(|error| error.to_string())
}

fn text(recording: &Recording) -> String {
    flows_for_any_cut(recording)[0].text(&program())
}

fn own_info(format_version: u32) -> Extension<'static> {
    let (command, filters) = (vec!["first".into()], String::new());
    Extension::Info { format_version, backend: Backend::Software, command, pid: PID, filters }
}

#[test]
fn pipe_format_reads_like_a_file() {
    let recording = open(file().thread_trace(0, &trace("on:a stop:c")).piped_bytes()).unwrap();
    assert_eq!((text(&recording).as_str(), &recording.info().incomplete), ("a b", &None));
}

#[test]
fn compressed_records_may_straddle_their_containers() {
    let mut names = PerfFile::new(&Settings::default());
    names.records.clear();
    for index in 0..10_000 {
        names.name(&format!("name {index}"), false);
    }
    let mut file = file();
    for piece in zstd::encode_all(&names.records[..], 1).unwrap().chunks(999) {
        file.record(record::COMPRESSED, 0, piece);
    }
    let recording = file.thread_trace(0, &trace("on:a stop:b")).open();
    assert_eq!(
        (recording.threads()[0].name.as_str(), &recording.info().incomplete),
        ("name 9999", &None)
    );
}

#[test]
fn data_that_expands_without_bound_is_refused() {
    let round = [&record::FINISHED_ROUND.to_le_bytes()[..], &[0, 0, 8, 0]].concat();
    let bomb = zstd::encode_all(&round.repeat(4 << 20)[..], 1).unwrap();
    let message = open(file().record(record::COMPRESSED, 0, &bomb).bytes()).err().unwrap();
    assert!(message.contains("limit"), "{message}");
}

#[test]
fn a_full_buffer_cuts_a_packet_and_loses_all_up_to_the_next_psb() {
    let (before, after) = (trace("on:a stop:b hex:7d01"), trace("hex:0505 on:e stop:f"));
    let mut file = file();
    file.aux(0, before.len(), aux_flag::TRUNCATED)
        .thread_trace(0, &before)
        .thread_trace(before.len(), &after);
    assert_eq!(text(&file.open()), "a #full e");
    file.aux(before.len(), after.len(), aux_flag::TRUNCATED);
    assert_eq!(text(&file.open()), "a #full e #full");
}

#[test]
fn a_jump_in_the_offsets_is_a_loss() {
    let recording = file()
        .thread_trace(0, &trace("on:a stop:b"))
        .thread_trace(999, &trace("on:e stop:f"))
        .open();
    assert_eq!(text(&recording), "a #lost e");
}

#[test]
fn overlapping_snapshots_count_once() {
    let ring = trace("on:a on:b on:c on:d on:e stop:f");
    let period = trace("on:a").len();
    let snapshots = |ranges: [std::ops::Range<usize>; 2]| {
        let mut file =
            PerfFile::running(&program(), &Settings { is_snapshot: true, ..Settings::default() });
        for range in ranges {
            file.thread_trace(0, &ring[range]);
        }
        text(&file.open())
    };
    assert_eq!(snapshots([0..3 * period, period + 5..ring.len()]), "a b c d e");
    assert_eq!(snapshots([5..3 * period, 5..ring.len()]), "#snapshot b c d e");
    assert_eq!(snapshots([0..2 * period, 3 * period - 5..ring.len()]), "a #snapshot d e");
}

#[test]
fn a_killed_recorder_leaves_everything_up_to_that_point() {
    let mut bytes =
        file().thread_trace(0, &trace("on:a stop:c pge:c stop:f hex:0000000000000000")).bytes();
    bytes[DATA_SIZE_OFFSET..][..8].fill(0);
    let recording = open(bytes.clone()).unwrap();
    assert_eq!(text(&recording), "a b c d e");
    assert_eq!(recording.info().incomplete.as_deref(), Some("the recorder was killed"));
    bytes.truncate(bytes.len() - 16);
    assert_eq!(text(&open(bytes).unwrap()), "a b #lost");
}

#[test]
fn our_own_file_is_complete_only_with_its_end() {
    let mut file = file();
    file.extension(own_info(1));
    assert!(file.open().info().incomplete.is_some());
    file.extension(Extension::End { exit_status: 3, incomplete: None });
    assert_eq!((&file.open().info().incomplete, file.open().info().exit_status), (&None, Some(3)));
}

#[test]
fn what_cannot_be_read_gets_one_line_with_a_remedy() {
    let mut no_trace = file();
    no_trace.records.clear();
    for (bytes, words) in [
        (b"\x7fELF".to_vec(), "ptprof import"),
        (Vec::new(), "not a recording"),
        (file().bytes()[..50].to_vec(), "damaged header"),
        (no_trace.bytes(), "intel_pt//u"),
        (file().extension(own_info(2)).bytes(), "upgrade ptprof"),
    ] {
        let message = open(bytes).err().unwrap();
        assert!(message.contains(words) && !message.contains('\n'), "{message}");
    }
    let endless = Recording::open("/dev/zero".as_ref(), &OpenOptions::default());
    assert!(endless.err().unwrap().to_string().contains("not a recording"));
}
