//! Makes a stopped thread run system calls for the recorder, to map the shared memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use ptprof_decoder::perf::layout::VDSO;

use crate::os::PAGE_SIZE;
use crate::os::ptrace::{Event, Tracee, UserRegisters, killed};
use crate::procfs::{self, Mapping};
use crate::software::lock;
use crate::software::runtime::shared::{AREA_SIZE, CACHE_SIZE, CodeMemory, TABLE_SIZE, ThreadArea};
use crate::software::runtime::{self, label};
use crate::software::session::Session;
use crate::software::space::{Areas, Space};
use crate::software::system_calls;
use crate::software::translator::{History, Translator};

/// The lookup table must lie below 2 GiB. Linkers put nothing this low.
const TABLE_HINT: u64 = 0x11_0000;

/// A thread that is being borrowed.
pub struct Injector<'a> {
    tracee: Tracee,
    /// Gets the event of a thread that dies meanwhile.
    unhandled: &'a mut Vec<(Tracee, Event)>,
    /// Job control has tried to stop the thread.
    was_stopped: bool,
}

impl<'a> Injector<'a> {
    /// Runs `work` with signals blocked. The caller sets the registers afterwards.
    pub fn borrow<T>(
        tracee: Tracee,
        unhandled: &'a mut Vec<(Tracee, Event)>,
        work: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        let mask = tracee.swap_signal_mask(u64::MAX)?;
        let mut injector = Injector { tracee, unhandled, was_stopped: false };
        let result = work(&mut injector)?;
        tracee.swap_signal_mask(mask)?;
        if injector.was_stopped {
            tracee.interrupt()?;
        }
        Ok(result)
    }

    /// Runs the thread until it next enters or leaves a system call.
    pub fn run_to_system_call(&mut self) -> io::Result<()> {
        self.run(Tracee::resume_to_system_call, Event::SystemCall)
    }

    fn run(&mut self, resume: fn(Tracee, i32) -> io::Result<()>, until: Event) -> io::Result<()> {
        let mut signal = 0;
        loop {
            resume(self.tracee, std::mem::take(&mut signal))?;
            match self.tracee.wait()? {
                event if event == until => return Ok(()),
                Event::Signal(libc::SIGSTOP) => signal = libc::SIGSTOP,
                Event::Signal(_) => {
                    return Err(io::Error::other("it faulted, perhaps by a seccomp filter"));
                }
                Event::Paused { .. } => self.was_stopped = true,
                event => {
                    self.unhandled.push((self.tracee, event));
                    return Err(killed());
                }
            }
        }
    }

    /// Runs one instruction without the check of alignment.
    pub fn step_unaligned(&mut self) -> io::Result<()> {
        const ALIGNMENT_CHECK: u64 = 1 << 18;
        let tracee = self.tracee;
        let set_check = |bit| {
            let old = tracee.registers()?;
            tracee.set_registers(&UserRegisters {
                eflags: old.eflags & !ALIGNMENT_CHECK | bit,
                ..old
            })
        };
        // The step's SIGTRAP would reset the program's handler if it were blocked.
        tracee.swap_signal_mask(!(1 << (libc::SIGTRAP - 1)))?;
        set_check(0)?;
        self.run(Tracee::step, Event::Signal(libc::SIGTRAP))?;
        set_check(ALIGNMENT_CHECK)
    }

    /// Makes a call with the `syscall` instruction at `site`.
    fn call(&mut self, site: u64, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let old = self.tracee.registers()?;
        let [rdi, rsi, rdx, r10, r8, r9] =
            std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
        let (rip, rax, orig_rax) = (site, number as u64, u64::MAX);
        let new = UserRegisters { rip, rax, orig_rax, rdi, rsi, rdx, r10, r8, r9, ..old };
        self.tracee.set_registers(&new)?;
        self.run_to_system_call()?;
        self.run_to_system_call()?;
        match self.tracee.registers()?.rax as i64 {
            error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            result => Ok(result as u64),
        }
    }

    /// Gives a process that has one thread a code cache, near `hint` if it can, and an area.
    pub fn create_space(
        &mut self,
        session: &Arc<Session>,
        hint: u64,
        history: History,
    ) -> io::Result<(Arc<Space>, Arc<ThreadArea>)> {
        use libc::{MAP_32BIT, MAP_FIXED, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE};
        let pid = self.tracee.0;
        let open =
            |name: &str| File::options().read(true).write(true).open(format!("/proc/{pid}/{name}"));
        let memory = Arc::new(open("mem")?);
        let site = find_system_call(pid, &memory)?;

        // The name lies on the stack for the moment.
        let (name, mut covered) = (self.tracee.registers()?.rsp - 8, [0; 8]);
        memory.read_exact_at(&mut covered, name)?;
        memory.write_all_at(b"ptprof\0\0", name)?;
        let fd = self.call(site, libc::SYS_memfd_create, &[name, libc::MFD_CLOEXEC.into()])?;
        memory.write_all_at(&covered, name)?;
        let shared = open(&format!("fd/{fd}"))?;

        let cache_size = u64::from(CACHE_SIZE);
        let mut map = |address, size, protection: i32, flags: i32, offset| {
            let (protection, flags) = (protection as u64, (MAP_SHARED | flags) as u64);
            self.call(site, libc::SYS_mmap, &[address, size, protection, flags, fd, offset])
        };
        let table = map(TABLE_HINT, TABLE_SIZE, PROT_READ, MAP_32BIT, 0)?;
        let cache = map(hint, cache_size + AREA_SIZE, PROT_READ | PROT_EXEC, 0, TABLE_SIZE)?;
        let (area, offset) = (cache + cache_size, TABLE_SIZE + cache_size);
        map(area, AREA_SIZE, PROT_READ | PROT_WRITE, MAP_FIXED, offset)?;
        self.call(site, libc::SYS_close, &[fd])?;
        for (address, size, advice) in [
            (table, TABLE_SIZE, libc::MADV_DONTFORK),
            (cache, cache_size + AREA_SIZE, libc::MADV_DONTFORK),
            (cache, cache_size + AREA_SIZE, libc::MADV_DONTDUMP),
        ] {
            self.call(site, libc::SYS_madvise, &[address, size, advice as u64])?;
        }

        let mut code = CodeMemory::new(&shared, table, cache)?;
        code.write(0, &runtime::image(system_calls::watched()));
        let first_area = Arc::new(ThreadArea::new(&shared, area)?);
        let translator = Translator::new(session, pid, Arc::clone(&memory), code, history)?;
        let space = Space {
            has_versions: translator.has_versions(),
            translator: Mutex::new(translator),
            cache: cache..cache + cache_size,
            table: table..table + TABLE_SIZE,
            memory,
            shared,
            areas: Mutex::new(Areas { unused: Vec::new(), last_address: area }),
        };
        Ok((Arc::new(space), first_area))
    }

    /// Maps one more area into a space.
    ///
    /// A descriptor would be visible to the program's other threads. But `mremap` of no bytes
    /// maps the same file again, from the given page on and for any length.
    pub fn create_area(&mut self, space: &Space) -> io::Result<Arc<ThreadArea>> {
        let mut areas = lock(&space.areas);
        let last_page = areas.last_address + AREA_SIZE - PAGE_SIZE;
        let arguments = [last_page, 0, PAGE_SIZE + AREA_SIZE, libc::MREMAP_MAYMOVE as u64];
        let site = space.cache_address(label::system_call());
        let address = self.call(site, libc::SYS_mremap, &arguments)? + PAGE_SIZE;
        let area = ThreadArea::new(&space.shared, address)?;
        areas.last_address = address;
        Ok(Arc::new(area))
    }
}

/// Two bytes of the program that can run as `syscall`. Writing them would spoil a page.
fn find_system_call(pid: u32, memory: &File) -> io::Result<u64> {
    let mut mappings = procfs::mappings(pid)?;
    mappings.retain(Mapping::is_executable);
    mappings.sort_by_key(|mapping| mapping.path.as_os_str() != VDSO);
    let mut page = [0; PAGE_SIZE as usize];
    let mut pages = mappings.iter().flat_map(|mapping| mapping.range().step_by(PAGE_SIZE as usize));
    let site = pages.find_map(|address| {
        memory.read_exact_at(&mut page, address).ok()?;
        Some(address + memchr::memmem::find(&page, &[0x0f, 0x05])? as u64)
    });
    site.ok_or_else(|| io::Error::other("it has no system call instruction"))
}
