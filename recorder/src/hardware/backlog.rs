//! The queue between the thread that drains the rings and the one that writes, so that a slow
//! disk never keeps a ring waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::thread::Scope;

use crate::writer::Writer;

type Job = Box<dyn FnOnce(&Writer) + Send>;

/// Jobs that wait for the writer, which does them in order until this is dropped.
pub(super) struct Backlog {
    jobs: Sender<(u64, Job)>,
    size: Arc<AtomicU64>,
}

impl Backlog {
    pub fn spawn<'scope>(scope: &'scope Scope<'scope, '_>, writer: &'scope Writer) -> Self {
        let (jobs, queue) = mpsc::channel::<(u64, Job)>();
        let size = Arc::new(AtomicU64::new(0));
        let backlog = Backlog { jobs, size: Arc::clone(&size) };
        scope.spawn(move || {
            for (bytes, job) in queue {
                job(writer);
                size.fetch_sub(bytes, Relaxed);
            }
        });
        backlog
    }

    /// `bytes` is the memory that the job holds.
    pub fn push(&self, bytes: usize, job: impl FnOnce(&Writer) + Send + 'static) {
        self.size.fetch_add(bytes as u64, Relaxed);
        self.jobs
            .send((bytes as u64, Box::new(job)))
            .expect("the writer's thread has not panicked");
    }

    pub fn push_records(&self, records: Vec<u8>) {
        if !records.is_empty() {
            self.push(records.len(), move |writer| writer.records(&records));
        }
    }

    /// Bytes that wait.
    pub fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }
}
