//! A recording that reaches a limit is read, and one that passes it is refused.

use ptprof_decoder::limits::{self, Limit};
use ptprof_decoder::perf::layout::record;
use ptprof_decoder::{Extension, OpenOptions, Recording};

use crate::support::{BASE, PID, PerfFile, Settings};

/// `file_with` makes a recording that has so many of what is limited.
#[track_caller]
fn holds(limit: Limit, file_with: impl Fn(usize) -> PerfFile) {
    file_with(limit.most).open();
    refuses(limit, &file_with(limit.most + 1));
}

#[track_caller]
fn refuses(limit: Limit, file: &PerfFile) {
    let error = Recording::from_bytes(file.bytes(), &OpenOptions::default()).err().unwrap();
    let words = format!("more than {} {}, which is the limit", limit.most, limit.what);
    assert!(error.to_string().contains(&words), "{error}");
}

fn repeated(count: usize, add: impl Fn(&mut PerfFile, usize) -> &mut PerfFile) -> PerfFile {
    let mut file = PerfFile::new(&Settings { has_time: true, ..Settings::default() });
    (0..count).fold(&mut file, add);
    file
}

/// The attribute of a further event, and its ids.
fn attribute(ids: usize) -> Vec<u8> {
    let mut payload = vec![0; 64 + 8 * ids];
    payload[4] = 64;
    payload
}

#[test]
fn address_filters() {
    holds(limits::FILTERS, |count| {
        let filters = vec!["filter 0x0/0x1@/program"; count].join(",");
        PerfFile::new(&Settings { filters, ..Settings::default() })
    });
}

#[test]
fn events() {
    holds(limits::ATTRIBUTES, |count| {
        repeated(count - 1, |file, _| file.record(record::HEADER_ATTR, 0, &attribute(0)))
    });
}

#[test]
fn event_ids() {
    const EACH: usize = 4096;
    holds(limits::EVENT_IDS, |count| {
        repeated(count.div_ceil(EACH), |file, _| {
            file.record(record::HEADER_ATTR, 0, &attribute(EACH))
        })
    });
}

#[test]
fn objects() {
    holds(limits::OBJECTS, |count| repeated(count, |file, _| file.embed("/program", &[])));
}

#[test]
fn overlays_whose_work_grows_with_their_square() {
    // Each of the last records spans all that the first ones laid down.
    let count = limits::CODE_RANGES.most.isqrt() + 1;
    let mut file =
        repeated(count, |file, index| file.name("", false).code(BASE + 2 * index as u64, &[0x90]));
    for _ in 0..count {
        let length = 2 * count as u64;
        file.extension(Extension::UnknownCode { pid: PID, address: BASE, length, time_ns: 1 });
    }
    refuses(limits::CODE_RANGES, &file);
}
