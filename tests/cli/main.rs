//! End-to-end tests of the `ptprof` command, one module for each topic. They share a binary to
//! save link time.

mod frames;
mod import;
mod manual;
mod phrases;
mod record;
mod support;
mod tables;
mod views;
