//! Tests for any machine with Intel PT, `perf` and a static C library. The kernel lets only one
//! kind of tracer run at a time, so:
//!
//! ```text
//! cargo test --test hardware -- --ignored --test-threads 1 --skip privileged
//! sudo -E cargo test --test hardware -- --ignored --test-threads 1 privileged
//! ```
//!
//! The programs are small, because CI runs these tests under an emulator.

mod checks;
mod frames;
mod losses;
mod perf_files;
mod privileged;
mod programs;
mod recorder;
#[allow(dead_code, reason = "shared with the tests of the command line")]
#[path = "../cli/support.rs"]
mod support;
mod time;
