//! Replays the side-band in order of time: which threads there were, which program each process
//! ran, and who had each CPU.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::error::Defect;
use crate::limits;
use crate::perf::Backend;
use crate::perf::index::Index;
use crate::perf::layout::KERNEL_PID;
use crate::perf::sideband::{Event, EventKind, Map};

/// The image that holds the kernel's code.
pub(crate) const KERNEL_IMAGE: usize = 0;

/// A thread of the machine, which may never have been traced.
pub(crate) struct Task {
    pub pid: u32,
    pub tid: u32,
    pub name: String,
    pub parent: Option<usize>,
    /// The side-band describes it, and does not just mention it in a CPU-wide switch.
    pub is_followed: bool,
    /// It was created, or called exec, while recording.
    pub is_new: bool,
    has_fork: bool,
    exited_ns: Option<u64>,
    last_cpu: Option<u32>,
}

/// A process from its fork or exec to its next exec.
pub(crate) struct Image {
    pub pid: u32,
    pub start_ns: u64,
    /// The image that it was forked from, which has a lower index.
    pub parent: Option<usize>,
    has_maps: bool,
}

/// From here on, a CPU or a thread id stands for this task in this image.
#[derive(Clone, Copy)]
pub(crate) struct Switch {
    /// When the task before was last heard of. Trace from then on cannot be that task's.
    pub earliest_ns: u64,
    pub time_ns: u64,
    pub follows_exit: bool,
    /// Tracing is known to restart here, which sends a TSC.
    pub restarts: bool,
    pub task: usize,
    pub image: usize,
}

#[derive(Default)]
pub(crate) struct CpuHistory {
    pub switches: Vec<Switch>,
    /// Spans of time whose records the kernel dropped.
    pub blackouts: Vec<Range<u64>>,
    /// When its task left it, and whether by exiting.
    vacated: Option<(u64, bool)>,
    last_record_ns: u64,
}

pub(crate) struct Mapped<'i> {
    pub image: usize,
    pub time_ns: u64,
    /// The index of its event.
    pub sequence: usize,
    pub map: &'i Map,
}

#[derive(Default)]
struct Process {
    /// Those of every process that had this pid; the last is the current one.
    images: Vec<usize>,
    /// Its threads; those that have exited are dropped at each exec.
    tasks: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Tasks<'i> {
    /// Whether the trace and the side-band have times that can be compared.
    pub is_timed: bool,
    /// Whether a later change of code replaces an earlier one. An import has no times, but all its
    /// code is in place before the trace begins.
    pub is_ordered: bool,
    pub has_lost_records: bool,
    pub tasks: Vec<Task>,
    pub images: Vec<Image>,
    pub maps: Vec<Mapped<'i>>,
    pub cpus: FxHashMap<u32, CpuHistory>,
    /// The owners of each thread id, and their images.
    pub tids: FxHashMap<u32, Vec<Switch>>,
    processes: FxHashMap<u32, Process>,
    /// Every CPU's idle task has thread id 0.
    idle_tasks: FxHashMap<Option<u32>, usize>,
}

impl<'i> Tasks<'i> {
    pub fn replay(index: &'i Index) -> Result<Tasks<'i>, Defect> {
        let is_timed = index.config.has_time && !index.lacks_event_times;
        let is_ordered = is_timed || index.info.backend == Backend::Imported;
        let mut tasks = Tasks { is_timed, is_ordered, ..Tasks::default() };
        tasks.start_image(KERNEL_PID, 0, None);
        let mut order: Vec<u32> = (0..index.events.len() as u32).collect();
        if !index.lacks_event_times {
            order.sort_by_key(|&sequence| index.events[sequence as usize].time_ns);
        }
        for sequence in order {
            tasks.apply(&index.events[sequence as usize], sequence as usize);
            limits::THREADS.check(tasks.tasks.len().max(tasks.images.len()))?;
        }
        // A trace that nothing else speaks of still needs an owner.
        for piece in &index.trace {
            let cpu = piece.cpu.and_then(|cpu| tasks.cpus.get(&cpu));
            if cpu.is_none_or(|cpu| cpu.switches.is_empty()) && !tasks.tids.contains_key(&piece.tid)
            {
                let pid = if index.info.pid == 0 { piece.tid } else { index.info.pid };
                tasks.create(pid, piece.tid, 0);
            }
        }
        Ok(tasks)
    }

    /// The image that had `pid` at that time, or else the first that ever did.
    pub fn image_at(&self, pid: u32, time_ns: u64) -> Option<usize> {
        let images = &self.processes.get(&pid)?.images;
        let started = images.partition_point(|&image| self.images[image].start_ns <= time_ns);
        images.get(started.saturating_sub(1)).copied()
    }

    fn apply(&mut self, event: &'i Event, sequence: usize) {
        let &Event { time_ns, cpu, pid, tid, ref kind } = event;
        match kind {
            EventKind::Map(map) => {
                if pid != KERNEL_PID {
                    self.find_or_create(event);
                }
                let image = self.current_image(pid);
                self.images[image].has_maps = true;
                self.maps.push(Mapped { image, time_ns, sequence, map });
            }
            EventKind::Fork { parent_pid, parent_tid, is_synthetic } => {
                self.fork(event, *parent_pid, *parent_tid, *is_synthetic);
            }
            EventKind::Name { name, is_exec } => {
                let task = if *is_exec { self.exec(event) } else { self.find_or_create(event) };
                self.tasks[task].name = name.to_string();
                self.tasks[task].is_followed = true;
            }
            EventKind::Exit => {
                if let Some(task) = self.find(pid, tid) {
                    self.tasks[task].exited_ns = Some(time_ns);
                    self.vacate(event, true);
                }
            }
            EventKind::SwitchOut => self.vacate(event, false),
            EventKind::SwitchIn | EventKind::TraceStart => self.switch_in(event),
            EventKind::Lost => {
                self.has_lost_records = true;
                if let Some(history) = cpu.map(|cpu| self.cpus.entry(cpu).or_default()) {
                    history.blackouts.push(history.last_record_ns..time_ns);
                    history.vacated = None;
                    // The record names the task that runs now.
                    self.switch_in(event);
                }
            }
        }
        if let Some(cpu) = cpu {
            self.cpus.entry(cpu).or_default().last_record_ns = time_ns;
        }
    }

    fn find(&self, pid: u32, tid: u32) -> Option<usize> {
        Some(self.tids.get(&tid)?.last()?.task).filter(|&task| self.tasks[task].pid == pid)
    }

    fn find_or_create(&mut self, &Event { pid, tid, time_ns, .. }: &Event) -> usize {
        self.find(pid, tid).unwrap_or_else(|| self.create(pid, tid, time_ns))
    }

    fn create(&mut self, pid: u32, tid: u32, time_ns: u64) -> usize {
        let task = self.tasks.len();
        self.tasks.push(Task {
            pid,
            tid,
            name: String::new(),
            parent: None,
            is_followed: false,
            is_new: false,
            has_fork: false,
            exited_ns: None,
            last_cpu: None,
        });
        self.assign_tid(tid, task, time_ns);
        self.processes.entry(pid).or_default().tasks.push(task);
        task
    }

    /// Notes that `tid` now stands for `task`, in the current image of its process.
    fn assign_tid(&mut self, tid: u32, task: usize, time_ns: u64) {
        let image = self.current_image(self.tasks[task].pid);
        let owners = self.tids.entry(tid).or_default();
        let exited_ns = owners.last().and_then(|last| self.tasks[last.task].exited_ns);
        let earliest_ns = exited_ns.unwrap_or(time_ns);
        owners.push(Switch {
            earliest_ns,
            time_ns,
            follows_exit: exited_ns.is_some(),
            restarts: true,
            task,
            image,
        });
    }

    fn current_image(&mut self, pid: u32) -> usize {
        let known = self.processes.get(&pid).and_then(|process| process.images.last().copied());
        known.unwrap_or_else(|| self.start_image(pid, 0, None))
    }

    fn start_image(&mut self, pid: u32, start_ns: u64, parent: Option<usize>) -> usize {
        self.processes.entry(pid).or_default().images.push(self.images.len());
        self.images.push(Image { pid, start_ns, parent, has_maps: false });
        self.images.len() - 1
    }

    fn fork(&mut self, event: &Event, parent_pid: u32, parent_tid: u32, is_synthetic: bool) {
        let &Event { time_ns, pid, tid, .. } = event;
        let parent = self.find(parent_pid, parent_tid);
        // Another record may have introduced the task just before.
        let is_same = |task: &Task| task.exited_ns.is_none() && (is_synthetic || !task.has_fork);
        let task = self.find(pid, tid).filter(|&task| is_same(&self.tasks[task]));
        let task = task.unwrap_or_else(|| {
            if pid != parent_pid && !is_synthetic {
                let inherited = self.current_image(parent_pid);
                self.start_image(pid, time_ns, Some(inherited));
                self.processes.entry(pid).or_default().tasks.clear();
            }
            self.create(pid, tid, time_ns)
        });
        let inherited_name = parent.map(|parent| self.tasks[parent].name.clone());
        let child = &mut self.tasks[task];
        if child.name.is_empty() {
            child.name = inherited_name.unwrap_or_default();
        }
        child.parent = parent.filter(|&parent| parent < task);
        (child.has_fork, child.is_followed) = (true, true);
        child.is_new |= !is_synthetic;
    }

    /// Gives the task that made the call.
    fn exec(&mut self, event: &Event) -> usize {
        let &Event { time_ns, pid, tid, .. } = event;
        let mut task = self.find_or_create(event);
        let alive = &mut self.processes.entry(pid).or_default().tasks;
        alive.retain(|&task| self.tasks[task].exited_ns.is_none());
        // Any thread may call exec. The others end, and it takes over the id of the first.
        if self.tasks[task].exited_ns.is_some() {
            task = alive.last().copied().unwrap_or(task);
        }
        *alive = vec![task];
        // Tracing starts just before the first exec, in an image of which nothing is known. And
        // without times, the only image that fits all the trace is the union of them all.
        let current = self.current_image(pid);
        let image = &self.images[current];
        if self.is_timed && (image.has_maps || image.parent.is_some()) {
            self.start_image(pid, time_ns, None);
        }
        self.tasks[task].is_new = true;
        self.assign_tid(tid, task, time_ns);
        if self.tasks[task].tid != tid {
            self.assign_tid(self.tasks[task].tid, task, time_ns);
        }
        self.switch_in(event);
        task
    }

    fn vacate(&mut self, event: &Event, is_exit: bool) {
        let Some(history) = event.cpu.and_then(|cpu| self.cpus.get_mut(&cpu)) else { return };
        history.vacated = Some((event.time_ns, is_exit));
    }

    fn switch_in(&mut self, event: &Event) {
        let &Event { time_ns, pid, tid, .. } = event;
        // A task that has exited has no ids left.
        let Some(cpu) = event.cpu.filter(|_| tid != u32::MAX && pid != KERNEL_PID) else { return };
        let task = match self.idle_tasks.get(&event.cpu) {
            _ if tid != 0 => self.find_or_create(event),
            Some(&idle) => idle,
            None => {
                let idle = self.create(pid, tid, time_ns);
                self.tasks[idle].name = format!("swapper/{cpu}");
                self.idle_tasks.insert(event.cpu, idle);
                idle
            }
        };
        let image = self.current_image(pid);
        let has_migrated = self.tasks[task].last_cpu.replace(cpu) != Some(cpu);
        let history = self.cpus.entry(cpu).or_default();
        let (earliest_ns, follows_exit) = history.vacated.take().unwrap_or((time_ns, false));
        let is_same =
            history.switches.last().is_some_and(|last| (last.task, last.image) == (task, image));
        if has_migrated || !is_same {
            let restarts = matches!(event.kind, EventKind::TraceStart);
            history.switches.push(Switch {
                earliest_ns,
                time_ns,
                follows_exit,
                restarts,
                task,
                image,
            });
        }
    }
}
