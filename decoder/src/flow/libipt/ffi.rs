//! libipt's instruction decoder behind a safe interface.
//!
//! The `libipt` crate will not do: it drops the address that comes with an error, and at the end
//! of a slice only that tells where the last branch went.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::zeroed;
use std::ptr::{self, NonNull};

use libipt_sys as sys;

use crate::{Space, TraceConfig};

/// Where libipt reads code: an address space, at a time.
pub(super) type Memory<'r> = Cell<(Space<'r>, u64)>;

#[derive(Clone, Copy)]
pub(super) struct Instruction {
    pub address: u64,
    pub bitness: Option<u8>,
    pub class: Class,
    raw: [u8; 15],
    size: u8,
}

impl Instruction {
    pub fn bytes(&self) -> &[u8] {
        &self.raw[..usize::from(self.size)]
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Plain,
    Conditional,
    Unconditional,
}

pub(super) enum Item {
    Instruction(Instruction),
    /// Tracing went on. The time may have moved, and with it the version of the code.
    Enabled,
    /// The last instruction turned tracing off.
    Disabled {
        target: Option<u64>,
    },
    /// An interrupt struck before the instruction at `at`. Without a target it is not traced.
    Interrupted {
        at: u64,
        target: Option<u64>,
    },
    Overflow,
    PtWrite(u64),
    /// An MNT packet.
    Marker,
    /// The trace is used up. If tracing is on, the thread stands at this instruction.
    End(Option<Instruction>),
    /// Decoding failed, at this instruction if tracing is on, and needs a PSB to go on.
    Error(Option<Instruction>),
}

pub(super) struct InstructionDecoder<'a, 'r> {
    decoder: NonNull<sys::pt_insn_decoder>,
    status: c_int,
    /// libipt keeps pointers to both.
    _borrows: (&'a [u8], &'a Memory<'r>),
}

impl<'a, 'r> InstructionDecoder<'a, 'r> {
    pub fn new(trace: &'a [u8], config: &TraceConfig, memory: &'a Memory<'r>) -> Self {
        // SAFETY: all zeros is the configuration that libipt's own initialiser makes. It only
        // reads the trace, and both that and `memory` outlive the decoder.
        unsafe {
            let mut settings: sys::pt_config = zeroed();
            settings.size = size_of::<sys::pt_config>();
            settings.begin = trace.as_ptr_range().start.cast_mut();
            settings.end = trace.as_ptr_range().end.cast_mut();
            if let Some(cpu) = config.cpu {
                settings.cpu.vendor = sys::pt_cpu_vendor_pcv_intel;
                (settings.cpu.family, settings.cpu.model) = (cpu.family as u16, cpu.model as u8);
                sys::pt_cpu_errata(&mut settings.errata, &settings.cpu);
            }
            // Every Core processor has it, also those that are newer than libipt's table.
            settings.errata.set_bdm70(1);
            (settings.cpuid_0x15_ebx, settings.cpuid_0x15_eax) = config.tsc_ctc_ratio;
            settings.mtc_freq = config.mtc_period.unwrap_or(0);
            settings.nom_freq = config.max_nonturbo_ratio;
            let decoder =
                NonNull::new(sys::pt_insn_alloc_decoder(&settings)).expect("out of memory");
            let image = sys::pt_insn_get_image(decoder.as_ptr());
            sys::pt_image_set_callback(
                image,
                Some(read_memory),
                ptr::from_ref(memory).cast_mut().cast(),
            );
            Self { decoder, status: 0, _borrows: (trace, memory) }
        }
    }

    /// Goes to the next PSB, and gives its offset.
    pub fn synchronise(&mut self) -> Option<usize> {
        let mut previous = None;
        loop {
            let mut offset = 0;
            // SAFETY: the decoder is alive, and `offset` is a valid place to write to.
            let has_offset = unsafe {
                self.status = sys::pt_insn_sync_forward(self.decoder.as_ptr());
                sys::pt_insn_get_sync_offset(self.decoder.as_ptr(), &mut offset) >= 0
            };
            if self.status >= 0 {
                return Some(offset as usize);
            }
            if !has_offset || previous.replace(offset) == Some(offset) {
                return None;
            }
        }
    }

    /// The low 56 bits of the TSC, as libipt estimates it.
    pub fn tsc(&self) -> Option<u64> {
        let (mut tsc, unwanted) = (0, ptr::null_mut());
        // SAFETY: the decoder is alive, and the last two arguments may be null.
        let status =
            unsafe { sys::pt_insn_time(self.decoder.as_ptr(), &mut tsc, unwanted, unwanted) };
        (status >= 0).then_some(tsc & u64::MAX >> 8)
    }

    pub fn next(&mut self) -> Item {
        while self.status >= 0 && self.status & sys::pt_status_flag_pts_event_pending as c_int != 0
        {
            if let Some(item) = self.next_event() {
                return item;
            }
        }
        let is_over = |status: c_int| status == -(sys::pt_error_code_pte_eos as c_int);
        if self.status < 0 {
            return if is_over(self.status) { Item::End(None) } else { Item::Error(None) };
        }
        let has_no_trace = self.status & sys::pt_status_flag_pts_eos as c_int != 0;
        // SAFETY: the decoder is alive, all zeros is a valid instruction, and its size is given.
        let raw = unsafe {
            let mut raw: sys::pt_insn = zeroed();
            self.status = sys::pt_insn_next(self.decoder.as_ptr(), &mut raw, size_of_val(&raw));
            raw
        };
        let instruction = Instruction {
            address: raw.ip,
            bitness: match raw.mode {
                sys::pt_exec_mode_ptem_16bit => Some(16),
                sys::pt_exec_mode_ptem_32bit => Some(32),
                sys::pt_exec_mode_ptem_64bit => Some(64),
                _ => None,
            },
            class: match raw.iclass {
                sys::pt_insn_class_ptic_other | sys::pt_insn_class_ptic_ptwrite => Class::Plain,
                sys::pt_insn_class_ptic_cond_jump => Class::Conditional,
                _ => Class::Unconditional,
            },
            raw: raw.raw,
            size: raw.size,
        };
        let reached = Some(instruction).filter(|_| raw.ip != 0);
        match self.status {
            status if has_no_trace || is_over(status) => Item::End(reached),
            ..0 => Item::Error(reached),
            _ => Item::Instruction(instruction),
        }
    }

    fn next_event(&mut self) -> Option<Item> {
        // SAFETY: the decoder is alive, all zeros is a valid event, and its size is given. Only
        // the member of the union that the event's type names is read.
        unsafe {
            let mut event: sys::pt_event = zeroed();
            self.status =
                sys::pt_insn_event(self.decoder.as_ptr(), &mut event, size_of_val(&event));
            let (data, known) = (&event.variant, |ip| (event.ip_suppressed() == 0).then_some(ip));
            Some(match event.type_ {
                _ if self.status < 0 => return None,
                sys::pt_event_type_ptev_enabled => Item::Enabled,
                sys::pt_event_type_ptev_disabled => {
                    Item::Disabled { target: known(data.disabled.ip) }
                }
                sys::pt_event_type_ptev_async_disabled => {
                    Item::Interrupted { at: data.async_disabled.at, target: None }
                }
                sys::pt_event_type_ptev_async_branch => Item::Interrupted {
                    at: data.async_branch.from,
                    target: known(data.async_branch.to),
                },
                sys::pt_event_type_ptev_overflow => Item::Overflow,
                sys::pt_event_type_ptev_ptwrite => Item::PtWrite(data.ptwrite.payload),
                sys::pt_event_type_ptev_mnt if data.mnt.payload == super::MARKER => Item::Marker,
                _ => return None,
            })
        }
    }
}

impl Drop for InstructionDecoder<'_, '_> {
    fn drop(&mut self) {
        // SAFETY: libipt allocated the decoder, and nothing uses it after this.
        unsafe { sys::pt_insn_free_decoder(self.decoder.as_ptr()) }
    }
}

unsafe extern "C" fn read_memory(
    buffer: *mut u8,
    size: usize,
    _: *const sys::pt_asid,
    address: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the context is the `Memory` that the decoder borrows.
    let (space, time_ns) = unsafe { &*context.cast::<Memory<'_>>() }.get();
    let mut filled = 0;
    while filled < size
        && let Ok(code) = space.code_at(address.wrapping_add(filled as u64), time_ns).0
    {
        let count = code.bytes.len().min(size - filled);
        // SAFETY: libipt's buffer has `size` bytes, and is not the recording's memory.
        unsafe { ptr::copy_nonoverlapping(code.bytes.as_ptr(), buffer.add(filled), count) };
        filled += count;
    }
    if filled == 0 { -(sys::pt_error_code_pte_nomap as c_int) } else { filled as c_int }
}
