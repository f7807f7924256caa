//! An open recording: its threads, its code and its streams of trace.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use rustc_hash::FxHashMap;

use crate::bytes::Bytes;
use crate::code::{CodeImages, Locator, Mapping, Object, Relocations, Space, SpaceId};
use crate::config::TraceConfig;
use crate::error::{Defect, Error};
use crate::limits;
use crate::perf::Backend;
use crate::perf::index::Index;
use crate::perf::layout::MAGIC;
use crate::schedule::{self, Scheduler, Slice};
use crate::stream::{self, Buffer, Stream};
use crate::tasks::Tasks;

/// Which implementation of the flow rules [`crate::decode`] uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Decoder {
    /// This crate's.
    #[default]
    Own,
    /// Intel's reference decoder, which is far slower.
    #[cfg(feature = "libipt")]
    Libipt,
}

/// How to read a recording.
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    /// A folder that stands for the root of the machine that recorded.
    pub symfs: Option<PathBuf>,
    /// What decodes the flow.
    pub decoder: Decoder,
}

/// What was recorded, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Info {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The first process.
    pub pid: u32,
    /// What recorded it.
    pub backend: Backend,
    /// The version of ptprof's own records; 0 in a file of perf's.
    pub format_version: u32,
    /// The filters that limited tracing; empty if there were none.
    pub filters: String,
    /// Why the recording does not cover the whole run.
    pub incomplete: Option<String>,
    /// The program's status as a shell reports it, if the recorder saw it end.
    pub exit_status: Option<i32>,
}

/// An index into [`Recording::threads`], in order of first appearance. A reused tid is a new
/// thread; exec keeps the thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ThreadId(pub u32);

/// A thread that was traced, or that was created while recording.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Thread {
    /// Its process.
    pub pid: u32,
    /// Its own id.
    pub tid: u32,
    /// The last name that it had.
    pub name: String,
    /// The thread that created it, which has a lower id.
    pub parent: Option<ThreadId>,
}

/// A recording by ptprof or perf. The trace stays in the file, which is mapped.
pub struct Recording {
    file: Arc<Bytes>,
    info: Info,
    config: TraceConfig,
    threads: Vec<Thread>,
    code: CodeImages,
    mappings: OnceLock<Vec<Mapping>>,
    jit_names: FxHashMap<u32, Vec<u8>>,
    streams: Vec<Stream>,
    decoder: Decoder,
}

/// What is known about where a recording came from.
#[derive(Default)]
struct Origin {
    recorded_at: Option<SystemTime>,
    folder: Option<PathBuf>,
    kcore: Option<PathBuf>,
}

impl Recording {
    /// Opens a file, the folder that `perf record --kcore` makes, or with `-` standard input.
    pub fn open(path: &Path, options: &OpenOptions) -> Result<Recording, Error> {
        let opened = read(path).and_then(|(bytes, origin)| Self::new(bytes, origin, options));
        opened.map_err(|defect| Error { path: path.into(), defect })
    }

    /// Reads a recording that is in memory.
    pub fn from_bytes(bytes: Vec<u8>, options: &OpenOptions) -> Result<Recording, Error> {
        Self::new(Bytes::Owned(bytes), Origin::default(), options)
            .map_err(|defect| Error { path: "recording".into(), defect })
    }

    fn new(bytes: Bytes, origin: Origin, options: &OpenOptions) -> Result<Recording, Defect> {
        let file = Arc::new(bytes);
        let index = Index::read(&file)?;
        let tasks = Tasks::replay(&index)?;
        let kernel_says = |name: &str, recorded: &[u8]| {
            let value = std::fs::read(Path::new("/proc/sys/kernel").join(name));
            value.is_ok_and(|value| value.trim_ascii_end() == recorded)
        };
        let locator = Locator {
            recording: file.clone(),
            recorded_at: origin.recorded_at,
            folder: origin.folder,
            kcore: origin.kcore,
            symfs: options.symfs.clone(),
            build_id_cache: std::env::home_dir().map(|home| home.join(".debug")),
            is_same_kernel: kernel_says("osrelease", &index.features.os_release)
                && kernel_says("hostname", &index.features.hostname),
        };
        let mut code = CodeImages::build(&index, &tasks, locator)?;
        let filters = Vec::from_iter(index.trace_info.filters());
        limits::FILTERS.check(filters.len())?;
        let filters = code.resolve(&filters);
        let config = TraceConfig { filters, ..index.config.clone() };

        let scheduler = Scheduler { file: &file, config: &config, tasks: &tasks, code: &code };
        let (mut streams, mut switches) = (Vec::new(), 0);
        for (mut stream, notes) in stream::assemble(&file, &index) {
            switches += scheduler.assign(&mut stream, &notes);
            limits::RECORDS.check(switches)?;
            stream.release(&file);
            streams.push(stream);
        }
        let threads = keep_threads(&tasks, &mut streams);
        let info = describe(&index, &tasks, &threads);
        let mut jit_names = index.jit_names;
        jit_names.extend(std::mem::take(&mut code.jit_names));
        Ok(Recording {
            file,
            info,
            config,
            threads,
            code,
            mappings: OnceLock::new(),
            jit_names,
            streams,
            decoder: options.decoder,
        })
    }

    /// What was recorded, and how.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// The settings of the trace.
    pub fn config(&self) -> &TraceConfig {
        &self.config
    }

    /// What decodes the flow.
    pub fn decoder(&self) -> Decoder {
        self.decoder
    }

    /// The threads, by [`ThreadId`].
    pub fn threads(&self) -> &[Thread] {
        &self.threads
    }

    /// The objects, by [`crate::ObjectId`].
    pub fn objects(&self) -> &[Object] {
        &self.code.objects
    }

    /// Where the objects lay, by process and object. The first call opens every mapped file.
    pub fn mappings(&self) -> &[Mapping] {
        self.mappings.get_or_init(|| self.code.mappings())
    }

    /// The code of an address space.
    pub fn space(&self, id: SpaceId) -> Space<'_> {
        self.code.space(id)
    }

    /// The ways into [`SpaceId::SHARED`]. The first call may open every mapped file.
    pub(crate) fn relocations(&self) -> &Relocations {
        let turns = self.streams.iter().flat_map(|stream| &stream.turns);
        self.code.relocations(turns.map(|turn| turn.space))
    }

    /// The names of a process's generated code, as the text of a perf map.
    pub fn jit_names(&self, pid: u32) -> Option<&[u8]> {
        self.jit_names.get(&pid).map(Vec::as_slice)
    }

    /// The streams of trace.
    pub fn streams(&self) -> &[Stream] {
        &self.streams
    }

    /// The trace in one of the streams' buffers.
    pub fn bytes(&self, buffer: &Buffer) -> &[u8] {
        buffer.bytes(&self.file)
    }

    /// Drops the mapped pages of trace that has been decoded, so that resident memory stays flat.
    pub fn release(&self, stream: usize, range: Range<u64>) {
        for buffer in self.streams[stream].buffers_in(&range) {
            self.file.release(buffer.file_range(&range));
        }
    }

    /// Tiles every stream with slices that each lie in one turn. Long turns are cut at PSBs about
    /// every `target_bytes`, or with 0 at every PSB. The slices are sorted by time, such that those
    /// of one stream, and those of one thread, are in order.
    pub fn slices(&self, target_bytes: u64) -> Vec<Slice> {
        schedule::slices(&self.file, &self.config, &self.streams, target_bytes)
    }
}

fn read(path: &Path) -> Result<(Bytes, Origin), Defect> {
    if path == Path::new("-") {
        return Ok((spool(io::stdin().lock())?, Origin::default()));
    }
    let is_folder = path.is_dir();
    let path = std::path::absolute(if is_folder { path.join("data") } else { path.into() })?;
    if is_folder && !path.is_file() {
        return Err(Defect::NotPerfData);
    }
    let file = File::open(&path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Ok((spool(file)?, Origin::default()));
    }
    let folder = path.parent().map(Path::to_path_buf);
    let kcore =
        folder.as_ref().filter(|_| path.ends_with("data")).map(|dir| dir.join("kcore_dir/kcore"));
    let origin = Origin {
        recorded_at: metadata.modified().ok(),
        folder,
        kcore: kcore.filter(|path| path.is_file()),
    };
    Ok((Bytes::map(&file)?, origin))
}

/// Copies a pipe to a temporary file: the trace is read out of order, and may not fit in memory.
fn spool(mut pipe: impl Read) -> Result<Bytes, Defect> {
    let mut magic = [0; MAGIC.len()];
    if pipe.read_exact(&mut magic).is_err() || magic != MAGIC {
        return Err(Defect::NotPerfData);
    }
    let mut file = tempfile::tempfile().map_err(Defect::Spool)?;
    io::copy(&mut magic.chain(pipe), &mut file).map_err(Defect::Spool)?;
    Ok(Bytes::map(&file)?)
}

/// Leaves out the machine's other tasks, and gives the turns their final thread ids.
fn keep_threads(tasks: &Tasks, streams: &mut [Stream]) -> Vec<Thread> {
    let mut is_kept: Vec<bool> = tasks.tasks.iter().map(|task| task.is_new).collect();
    for turn in streams.iter().flat_map(|stream| &stream.turns) {
        is_kept[turn.thread.0 as usize] = true;
    }
    let (mut threads, mut ids) = (Vec::new(), Vec::<Option<ThreadId>>::new());
    for (task, is_kept) in tasks.tasks.iter().zip(is_kept) {
        ids.push(is_kept.then_some(ThreadId(threads.len() as u32)));
        if is_kept {
            let parent = task.parent.and_then(|parent| ids[parent]);
            threads.push(Thread { pid: task.pid, tid: task.tid, name: task.name.clone(), parent });
        }
    }
    for turn in streams.iter_mut().flat_map(|stream| &mut stream.turns) {
        turn.thread = ids[turn.thread.0 as usize].expect("a thread with a turn is kept");
    }
    threads
}

/// Completes the description, for a file of perf's from what perf stores.
fn describe(index: &Index, tasks: &Tasks, threads: &[Thread]) -> Info {
    let mut info = index.info.clone();
    if info.backend == Backend::Perf {
        let launched = tasks.tasks.iter().find(|task| task.is_new).map(|task| task.pid);
        info.pid = launched.or(threads.first().map(|thread| thread.pid)).unwrap_or(0);
        info.command = index.features.command.clone();
        info.filters = String::from_utf8_lossy(&index.trace_info.filter_text).into();
    }
    if tasks.has_lost_records {
        info.incomplete.get_or_insert("the kernel dropped records of mappings or switches".into());
    }
    info
}
