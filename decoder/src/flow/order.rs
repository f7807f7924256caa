//! Lets workers take turns in the order of their batches.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

/// State that passes from each batch to the next. See [`Batch::in_order`](super::Batch::in_order).
#[derive(Default)]
pub struct InOrder<T> {
    turn: Mutex<(usize, T)>,
    has_advanced: Condvar,
}

impl<T> InOrder<T> {
    /// The state before the first batch.
    pub fn new(state: T) -> Self {
        Self { turn: Mutex::new((0, state)), has_advanced: Condvar::new() }
    }

    /// The state after the last batch.
    pub fn into_inner(self) -> T {
        self.turn.into_inner().unwrap_or_else(PoisonError::into_inner).1
    }

    /// Whether this batch could enter at once.
    pub(super) fn is_turn_of(&self, index: usize) -> bool {
        self.turn.try_lock().is_ok_and(|turn| turn.0 == index)
    }

    pub(super) fn enter<R>(
        &self,
        index: usize,
        has_failed: &AtomicBool,
        work: impl FnOnce(&mut T) -> R,
    ) -> R {
        const FAILED: &str = "another worker panicked";
        let mut turn = self.turn.lock().expect(FAILED);
        while turn.0 != index {
            assert!(!has_failed.load(Relaxed), "{FAILED}");
            turn =
                self.has_advanced.wait_timeout(turn, Duration::from_millis(100)).expect(FAILED).0;
        }
        let result = work(&mut turn.1);
        turn.0 += 1;
        self.has_advanced.notify_all();
        result
    }
}

/// Tells the other workers of a panic, or they would wait for this one's turn for ever.
pub(super) struct Alarm<'a>(pub &'a AtomicBool);

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        self.0.fetch_or(std::thread::panicking(), Relaxed);
    }
}
