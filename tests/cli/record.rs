//! `ptprof record`, on whichever backend this machine has: statuses, signals and the file.

use crate::support::Scratch;

#[test]
fn a_recording_cannot_go_to_standard_output() {
    Scratch::new().ptprof(&["record", "-o", "-", "true"]).fails(125, "give -o a file");
}
