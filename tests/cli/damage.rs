//! Damaged recordings give a result or one line, within a cap on memory and time.
//! `PROPTEST_CASES` asks for a longer search.

use std::fs;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::callgrind_file::CallgrindFile;
use crate::outputs::OUTPUTS;
use crate::support::{PTPROF, Run, Scratch, stored_recordings};

#[derive(Clone, Debug)]
enum Damage {
    FlipBit(u8),
    /// Sizes, offsets and counts go wrong at their extremes.
    Field {
        value: u64,
        size: usize,
    },
    Erase(usize),
    Remove(usize),
    Repeat(usize),
}

fn damage() -> impl Strategy<Value = Damage> {
    let value = prop_oneof![0..20_u64, Just(u64::MAX), (0..64).prop_map(|bit| 1_u64 << bit)];
    let size = prop::sample::select(&[2, 4, 8][..]);
    prop_oneof![
        4 => (0..8_u8).prop_map(Damage::FlipBit),
        8 => (value, size).prop_map(|(value, size)| Damage::Field { value, size }),
        2 => (1..200_usize).prop_map(Damage::Erase),
        1 => (1..200_usize).prop_map(Damage::Remove),
        1 => (1..200_usize).prop_map(Damage::Repeat),
    ]
}

impl Damage {
    fn apply(&self, bytes: &mut Vec<u8>, place: Index) {
        // Most of a small recording is zeros that pad its ELF file.
        let busy: Vec<_> = (0..bytes.len() - 8).filter(|&at| bytes[at..at + 8] != [0; 8]).collect();
        let at = *place.get(&busy);
        let stretch = |length: usize| at..bytes.len().min(at + length);
        match *self {
            Damage::FlipBit(bit) => bytes[at] ^= 1 << bit,
            Damage::Field { value, size } => {
                bytes[at - at % size..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
            }
            Damage::Erase(length) => {
                let stretch = stretch(length);
                bytes[stretch].fill(0);
            }
            Damage::Remove(length) => drop(bytes.drain(stretch(length))),
            Damage::Repeat(length) => drop(bytes.splice(at..at, bytes[stretch(length)].to_vec())),
        }
    }
}

/// Runs a command on `ptprof.data`, with 1 GiB of memory and 20 seconds.
fn read_capped(scratch: &Scratch, command: &str) -> Run {
    let script = format!("ulimit -d 1048576; exec timeout 20 \"$0\" {command} --jobs 2");
    let run = scratch.run("sh", &["-c", &script, PTPROF]);
    let errors = run.stderr.lines().filter(|line| !line.starts_with("ptprof: warning: ")).count();
    let is_clean = run.status == Some(0) || run.status == Some(1) && errors == 1;
    assert!(is_clean, "{command}: status {:?}\n{}", run.status, run.stderr);
    run
}

#[test]
fn damage_never_causes_a_panic_a_hang_or_a_big_allocation() {
    let recordings: Vec<_> =
        stored_recordings().iter().map(|path| fs::read(path).unwrap()).collect();
    let outputs = OUTPUTS.iter().map(|output| format!("{output} -o '{output}'"));
    let others = ["trace --packets", "annotate recurse", "diff ptprof.data ptprof.data"];
    let commands: Vec<_> = outputs.chain(others.map(String::from)).collect();
    let scratch = Scratch::new();

    let config =
        Config { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Config::default() };
    let cases =
        (any::<Index>(), prop::collection::vec((damage(), any::<Index>()), 1..4), any::<Index>());
    let result = TestRunner::new(config).run(&cases, |(recording, damages, command)| {
        let mut bytes = recording.get(&recordings).clone();
        damages.iter().for_each(|(damage, place)| damage.apply(&mut bytes, *place));
        fs::write(scratch.path("ptprof.data"), bytes).unwrap();
        read_capped(&scratch, "report --callgrind -o -");
        read_capped(&scratch, command.get(&commands).as_str());
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn a_recording_that_is_cut_short_never_passes_for_whole() {
    let scratch = Scratch::new();
    for recording in stored_recordings() {
        let bytes = fs::read(&recording).unwrap();
        let total = |length: usize| {
            fs::write(scratch.path("ptprof.data"), &bytes[..length]).unwrap();
            let run = read_capped(&scratch, "report --callgrind -o profile");
            let total = || CallgrindFile::read(&scratch.path("profile")).totals[0];
            ((run.status == Some(0)).then(total), run.stderr)
        };
        let whole = total(bytes.len()).0.unwrap();
        // The headers are at the start, and the trace at the end.
        let ends = (0..700).chain(bytes.len() - 700..bytes.len());
        for length in ends.step_by(19) {
            if let (Some(total), messages) = total(length) {
                let is_marked = total <= whole && messages.contains("incomplete");
                assert!(is_marked, "{length} bytes of {recording:?} give {total}: {messages}");
            }
        }
    }
}
