//! The `ptprof` command.

fn main() {}
