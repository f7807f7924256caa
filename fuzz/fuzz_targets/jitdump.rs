//! The code and names in a jitdump.

#![no_main]

use ptprof_decoder::jitdump;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut names = Vec::new();
    let count = jitdump::loads(bytes).inspect(|load| load.write_name(&mut names)).count();
    assert_eq!(names.iter().filter(|&&byte| byte == b'\n').count(), count);
});
