//! The comments are explained in mark.h.

use std::hint::black_box;
use std::panic;

#[inline(never)]
#[unsafe(no_mangle)]
fn mark() {
    black_box(());
}

struct Cleanup;

impl Drop for Cleanup {
    #[inline(always)]
    fn drop(&mut self) {
        mark();
    }
}

// stack: 10 main ... catcher ... descend ...
// stack: 10 main ... catcher ... descend*2 ...
// stack: 10 main ... catcher ... descend*3 ...
// calls: 30 descend
#[inline(never)]
#[unsafe(no_mangle)]
fn descend(levels: u32) {
    let _cleanup = Cleanup;
    match black_box(levels) {
        1 => panic::resume_unwind(Box::new(())),
        _ => descend(levels - 1),
    }
}

// stack: 10 main ... catcher
#[inline(never)]
#[unsafe(no_mangle)]
fn catcher() {
    assert!(panic::catch_unwind(|| descend(3)).is_err());
    mark();
    black_box(());
}

fn main() {
    (0..10).for_each(|_| catcher());
}
