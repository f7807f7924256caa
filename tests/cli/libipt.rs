//! Intel's decoder as the oracle for recordings of the software backend.

use crate::support::Scratch;

#[test]
fn libipt_gives_the_same_instructions_and_the_same_report() {
    let scratch = Scratch::new();
    for source in ["counted_calls.c", "threads_fork_exec.c"] {
        let program = scratch.compile(source, &[]);
        scratch.ptprof(&["record", "--backend", "software", &program]).success();
        for command in [&["trace", "--instructions"][..], &["report", "--callgrind", "-o", "-"]] {
            let output = |decoder| {
                let arguments = [command, &["--strict", "--decoder", decoder]].concat();
                scratch.ptprof(&arguments).success().stdout
            };
            let (ours, intels) = (output("ptprof"), output("libipt"));
            assert!(ours.lines().count() > 10_000);
            let difference = ours.lines().zip(intels.lines()).find(|(a, b)| a != b);
            assert!(ours == intels, "{source}, {command:?}: {difference:?}");
        }
    }
}
