//! End-to-end tests of the `ptprof` command, one module for each topic. They share a binary to
//! save link time.

mod callgrind;
mod callgrind_file;
mod damage;
mod frames;
mod import;
mod known_flow;
#[cfg(feature = "libipt")]
mod libipt;
mod manual;
mod outputs;
mod perf_script;
mod phrases;
mod reading;
mod record;
mod sharing;
mod software;
mod support;
mod tables;
mod views;
