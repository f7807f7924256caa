//! Where code is found, and which version of it.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use ptprof_decoder::{
    Extension, MissingCode, ObjectKind, OpenOptions, Recording, Unavailable, Validity,
};

use crate::support::{
    BASE, PID, PerfFile, Program, Random, Settings, Trace, elf, flows_for_any_cut,
};

const ADDRESS: u64 = 0x40_1000;

/// A process with a trace of no flow, so that it has a turn.
fn process(has_time: bool) -> PerfFile {
    let mut file = PerfFile::new(&Settings { has_time, ..Settings::default() });
    file.name("first", false)
        .thread_trace(0, Trace::default().psb().raw(&[0x02, 0x23]).bytes.as_slice());
    file
}

/// The first byte at `address` in the process of a stream.
fn byte_in(
    recording: &Recording,
    stream: usize,
    address: u64,
    time_ns: u64,
) -> Result<u8, MissingCode> {
    let space = recording.space(recording.streams()[stream].turns[0].space);
    space.code_at(address, time_ns).0.map(|code| code.bytes[0])
}

fn byte(recording: &Recording, address: u64, time_ns: u64) -> Result<u8, MissingCode> {
    byte_in(recording, 0, address, time_ns)
}

fn write(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_file_with_another_build_id_is_never_used() {
    let folder = tempfile::tempdir().unwrap();
    let (path, symfs) = (folder.path().join("prog \u{e9}"), folder.path().join("root"));
    let bytes = process(true).map(&path, BASE, 0x100).build_id(&path, [0xab; 20]).bytes();
    let options = OpenOptions { symfs: Some(symfs.clone()), ..OpenOptions::default() };
    let found = || byte(&Recording::from_bytes(bytes.clone(), &options).unwrap(), BASE, 0);
    let missing = |reason| Err(MissingCode::Object { path: path.clone(), reason });

    assert_eq!(found(), missing(Unavailable::NotFound));
    write(&path, &elf(&[1], ADDRESS, [0xcd; 20]));
    assert_eq!(found(), missing(Unavailable::BuildIdDiffers));
    let cached = symfs.join(format!(".debug/.build-id/ab/{}/elf", "ab".repeat(19)));
    let copy = symfs.join(path.strip_prefix("/").unwrap());
    for (place, content) in [(&cached, 2), (&copy, 3), (&path, 4)] {
        write(place, &elf(&[content], ADDRESS, [0xab; 20]));
        assert_eq!(found(), Ok(content));
    }
}

#[test]
fn without_a_build_id_a_file_younger_than_the_recording_is_not_used() {
    let folder = tempfile::tempdir().unwrap();
    let (path, recording) = (folder.path().join("prog"), folder.path().join("perf.data"));
    write(&path, &elf(&[1], ADDRESS, [0; 20]));
    write(&recording, &process(true).map(&path, BASE, 0x100).bytes());
    let found = || byte(&Recording::open(&recording, &OpenOptions::default()).unwrap(), BASE, 0);
    assert_eq!(found(), Ok(1));
    fs::File::open(&path)
        .unwrap()
        .set_modified(SystemTime::now() + Duration::from_secs(60))
        .unwrap();
    assert_eq!(found(), Err(MissingCode::Object { path, reason: Unavailable::Modified }));
}

#[test]
fn a_fifo_or_a_device_that_a_recording_names_is_not_opened() {
    let folder = tempfile::tempdir().unwrap();
    let [fifo, jitdump] = ["fifo", "jit-100.dump"].map(|name| folder.path().join(name));
    let mkfifo = std::process::Command::new("mkfifo").args([&fifo, &jitdump]).status();
    assert!(mkfifo.unwrap().success());
    for path in [fifo, "/dev/urandom".into()] {
        let recording = process(true).map(&path, BASE, 0).map(&jitdump, 2 * BASE, 0).open();
        let missing = MissingCode::Object { path, reason: Unavailable::NotFound };
        assert_eq!((byte(&recording, BASE, 0), recording.jit_names(PID)), (Err(missing), None));
    }
}

#[test]
fn the_path_in_a_filter_may_hold_spaces_and_commas() {
    let path = "/a b,stop here/program";
    let filters = format!("filter 0x0/0x2@{path},stop 0x4/0x1@{path} filter 0x8000/0x10");
    let mut file = PerfFile::new(&Settings { filters, ..Settings::default() });
    let recording = file.embed(path, &[0x90; 8]).map(path, BASE, 0).open();
    let found = recording.config().filters.iter();
    let found = found.map(|filter| (filter.object.is_some(), filter.range.clone(), filter.stops));
    let expected = [(true, 0..2, false), (true, 4..5, true), (false, 0x8000..0x8010, false)];
    assert_eq!(Vec::from_iter(found), expected);
}

#[test]
fn kernel_code_comes_from_the_kcore_folder() {
    const KERNEL: u64 = 0xffff_ffff_8100_0000;
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join("data"), &process(true).bytes());
    let open = || Recording::open(folder.path(), &OpenOptions::default()).unwrap();
    assert_eq!(byte(&open(), KERNEL + 1, 0), Err(MissingCode::Kernel));
    write(&folder.path().join("kcore_dir/kcore"), &elf(&[1, 2], KERNEL, [0; 20]));
    assert_eq!(
        (byte(&open(), KERNEL + 1, 0), open().objects()[0].kind),
        (Ok(2), ObjectKind::Kernel)
    );
}

fn jitdump(has_tsc_times: bool, loads: &[(u64, &str, &[u8])]) -> Vec<u8> {
    let words =
        |values: &[u64]| Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    let mut file = words(&[0x1_4a69_5444, 40, 0, 0, has_tsc_times.into()]);
    for &(time, name, code) in loads {
        let size = (56 + name.len() + 1 + code.len()) as u64;
        file.extend(words(&[size << 32, time, PID.into(), BASE, BASE, code.len() as u64, time]));
        file.extend([name.as_bytes(), &[0], code].concat());
    }
    file
}

#[test]
fn a_jitdump_beside_the_recording_gives_code_and_names() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("perf.data");
    let mut file = process(true);
    file.map("/gone/jit-100.dump", ADDRESS, 0)
        .map("//anon", BASE, 0)
        .at(300)
        .map("//anon", BASE, 0);
    write(&path, &file.bytes());
    let open = |dump: Vec<u8>| {
        write(&folder.path().join("jit-100.dump"), &dump);
        Recording::open(&path, &OpenOptions::default()).unwrap()
    };
    let loads = [(100, "old one", &[1, 1][..]), (200, "new", &[2])];

    let recording = open(jitdump(true, &loads));
    assert_eq!([0, 199, 200, 400].map(|time| byte(&recording, BASE, time).unwrap()), [1, 1, 2, 2]);
    assert_eq!(byte(&recording, BASE + 2, 0), Err(MissingCode::Generated));
    assert_eq!(
        recording.jit_names(PID).unwrap(),
        format!("{BASE:x} 2 old one\n{BASE:x} 1 new\n").as_bytes()
    );

    let other_clock = open(jitdump(false, &loads));
    assert_eq!(
        (byte(&other_clock, BASE, 0), byte(&other_clock, BASE + 1, 0)),
        (Err(MissingCode::Ambiguous), Ok(1))
    );
}

#[test]
fn a_patch_is_a_layer_at_the_addresses_of_its_file() {
    let mut file = process(true);
    file.embed("/prog", &elf(&[1, 2, 3], ADDRESS, [0; 20])).map("/prog", BASE, 0x100);
    file.at(10).code(BASE, &[1, 2]).at(20).map("/prog", BASE, 0x100);
    let space_of = |recording: &Recording| recording.streams()[0].turns[0].space;
    let unchanged = file.open();
    assert!(!unchanged.space(space_of(&unchanged)).has_versions());

    let recording = file.at(100).code(BASE + 1, &[9]).at(200).code(BASE + 1, &[2]).open();
    let at = |time| recording.space(space_of(&recording)).code_at(BASE + 1, time);
    let (original, (patched, validity)) = (at(0).0.unwrap().at, at(150));
    let patched = patched.unwrap();
    assert_eq!((patched.bytes, patched.at.address), (&[9][..], ADDRESS + 1));
    assert_eq!(validity, Validity { from_ns: 100, until_ns: 200 });
    assert_eq!(
        recording.objects()[patched.at.object.0 as usize].kind,
        ObjectKind::Patched { of: original.object }
    );
    assert_eq!(at(200).0.unwrap().at, original);
    assert!(recording.mappings().iter().all(|mapping| mapping.bias == BASE - ADDRESS));
}

#[test]
fn without_times_code_that_changed_is_a_gap() {
    let mut file = process(false);
    file.embed("/a", &[1; 8]).map("/a", BASE, 0).embed("/b", &[2; 8]).map("/b", BASE + 4, 0);
    let recording = file.open();
    assert_eq!(
        [0, 4, 8].map(|offset| byte(&recording, BASE + offset, 0)),
        [Ok(1), Err(MissingCode::Ambiguous), Ok(2)]
    );
}

#[test]
fn a_child_keeps_the_code_of_the_moment_of_its_fork() {
    let mut file = process(true);
    file.at(10).code(BASE, &[1]).at(20).fork(200, 200).fork(300, 300).at(30).code(BASE, &[2, 2]);
    file.task(200, 200)
        .thread_trace(0, &[0])
        .task(300, 300)
        .thread_trace(0, &[0])
        .at(40)
        .code(BASE + 1, &[3]);
    let recording = file.open();
    assert_eq!(
        [0, 1, 2].map(|stream| byte_in(&recording, stream, BASE, 50)),
        [Ok(2), Ok(1), Ok(1)]
    );
    // What the parent generated after the fork was never the child's first content.
    assert_eq!(byte_in(&recording, 2, BASE + 1, 25), Ok(3));
}

#[test]
fn the_flow_runs_each_version_in_its_time() {
    let old = Program::parse("a: nop; b: nop; c: syscall");
    let mut file = PerfFile::running(&old, &Settings { has_time: true, ..Settings::default() });
    file.at(100).code(BASE, &[0x66, 0x90]).at(200).code(BASE, &[0x90, 0x90]);
    file.extension(Extension::UnknownCode { pid: PID, address: BASE + 1, length: 1, time_ns: 300 });
    let trace = "psb tsc:1 psbend pge:a pgd tsc:100 pge:a pgd tsc:200 pge:a pgd tsc:300 pge:a pgd";
    let flows = flows_for_any_cut(&file.thread_trace(0, &Trace::parse(trace, &old)).open());
    assert_eq!(flows[0].text(&old), "a b c a c a b c a #no-code");
}

#[test]
fn random_overlays_agree_with_a_plain_model() {
    const SIZE: usize = 40;
    for seed in 0..200 {
        let random = &mut Random::new(seed);
        // For each address, each write and its time.
        let mut model: Vec<Vec<(u64, u8)>> = vec![Vec::new(); SIZE];
        let mut writes = Vec::new();
        for time in 1..30 {
            let start = random.below(SIZE);
            let bytes: Vec<u8> =
                (0..=random.below((SIZE - start).min(9))).map(|_| random.below(3) as u8).collect();
            model[start..]
                .iter_mut()
                .zip(&bytes)
                .for_each(|(history, &byte)| history.push((time, byte)));
            writes.insert(random.below(writes.len() + 1), (time, start, bytes));
        }
        let mut file = process(true);
        for (time, start, bytes) in &writes {
            file.at(*time).code(BASE + *start as u64, bytes);
        }
        let recording = file.open();
        let space = recording.space(recording.streams()[0].turns[0].space);
        let expected = |offset: usize, time| {
            let history = &model[offset];
            history.iter().rfind(|write| write.0 <= time).or(history.first()).map(|write| write.1)
        };
        for (offset, time) in (0..SIZE).flat_map(|offset| (0..31).map(move |time| (offset, time))) {
            let (code, validity) = space.code_at(BASE + offset as u64, time);
            assert!(validity.contains(time));
            assert_eq!(code.is_ok(), expected(offset, time).is_some());
            let Ok(code) = code else { continue };
            let layer = recording.objects()[code.at.object.0 as usize].code_at(code.at.address);
            assert!(layer.unwrap().starts_with(code.bytes));
            for time in [validity.from_ns, time, validity.until_ns - 1] {
                let all = (offset..)
                    .zip(code.bytes)
                    .all(|(offset, &byte)| expected(offset, time) == Some(byte));
                assert!(all, "seed {seed}, offset {offset}, time {time}");
            }
        }
    }
}
