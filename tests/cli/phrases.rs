//! The decoder's fastest path against its plain one.

use crate::support::Scratch;

/// Under `--within` every step is taken by itself.
#[test]
fn phrases_give_the_same_profile_as_single_steps() {
    let scratch = Scratch::new();
    let flags = ["-O2", "-nostdlib", "-static", "-fno-stack-protector"];
    let program = scratch.compile("repetitive.c", &flags);
    scratch.ptprof(&["record", "--backend", "software", &program]).success();
    let report = |options: &[&str]| {
        scratch.ptprof(&[&["report", "--callgrind", "-o", "-"], options].concat()).success().stdout
    };

    let plain =
        report(&["--jobs", "1", "--within", "_start"]).replace("desc: Within: _start\n", "");
    assert!(plain.contains("tree'2") && plain.contains("calls=150000 "), "{plain}");
    for jobs in ["1", "3"] {
        assert_eq!(report(&["--jobs", jobs]), plain, "with {jobs} jobs");
    }
}
