//! Damaged recordings give an error or a flow: never a panic or a hang.

use ptprof_decoder::{DecodeOptions, OpenOptions, Recording};

use crate::random::{Seed, random_execution};
use crate::support::{BASE, PID, Random, decode_flows, elf};

fn damage(bytes: &mut Vec<u8>, random: &mut Random) {
    let at = random.below(bytes.len());
    match random.below(8) {
        0 => bytes.truncate(at.max(1)),
        1 | 2 => bytes[at] ^= 1 << random.below(8),
        3 | 4 => bytes[at] = random.word() as u8,
        5 => bytes[at & !7..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
        6 => bytes[at & !7..].iter_mut().take(8).for_each(|byte| *byte = 0),
        _ => {
            let (from, length) = (random.below(bytes.len()), random.below(40));
            let length = length.min(bytes.len() - at.max(from));
            bytes.copy_within(from..from + length, at);
        }
    }
}

#[test]
fn damaged_recordings_are_refused_or_decoded() {
    let (mut refused, mut with_gaps) = (0, 0);
    for seed in (0..600).map(Seed) {
        let random = &mut Random::new(seed.0);
        let mut file = random_execution(seed.0 % 50, false).file;
        file.at(500).fork(PID, PID + 1).fork(PID + 2, PID + 2).code(BASE + 9, &[0x90, 0xc3]);
        file.embed("/new", &elf(&[0x90, 0xc3], 0x1000, [1; 20]))
            .at(9000)
            .name("new", true)
            .map("/new", BASE, 0x100);
        let mut bytes = if random.one_in(2) { file.bytes() } else { file.piped_bytes() };
        for _ in 0..1 << random.below(6) {
            damage(&mut bytes, random);
        }
        match Recording::from_bytes(bytes, &OpenOptions::default()) {
            Ok(recording) => {
                recording.mappings();
                let options = DecodeOptions {
                    slice_bytes: random.below(300) as u64,
                    ticks: random.one_in(2),
                    ..Default::default()
                };
                with_gaps += usize::from(
                    decode_flows(&recording, &options, 1).iter().any(|flow| flow.gaps() > 0),
                );
            }
            Err(error) => {
                assert!(!error.to_string().contains('\n'));
                refused += 1;
            }
        }
    }
    assert!(refused > 10 && with_gaps > 100, "{refused} refused, {with_gaps} with gaps");
}
