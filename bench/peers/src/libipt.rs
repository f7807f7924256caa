//! libipt's block decoder, only walking. One loop drives both the system's library and the one
//! that the `libipt` crate bundles, as all of version 2 has one ABI.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::zeroed;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;

use anyhow::{Context, Result, bail, ensure};
use libipt_sys::{
    pt_asid, pt_block, pt_block_decoder, pt_config, pt_error_code_pte_eos, pt_event, pt_image,
    pt_image_section_cache, pt_status_flag_pts_event_pending, pt_version,
};

use crate::Trace;

const END_OF_STREAM: c_int = -(pt_error_code_pte_eos as c_int);
const EVENT_PENDING: c_int = pt_status_flag_pts_event_pending as c_int;

type Cache = *mut pt_image_section_cache;
type Decoder = *mut pt_block_decoder;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of one copy of the library.
        pub struct Libipt {
            $($name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        impl Libipt {
            pub fn bundled() -> Self {
                Libipt { $($name: libipt_sys::$name,)* }
            }

            pub fn system() -> Result<Self> {
                // SAFETY: libipt has no initialisers, it is never unloaded, and `bundled` makes
                // the compiler check these signatures.
                unsafe {
                    let library = libloading::Library::new("libipt.so.2");
                    let library = Box::leak(Box::new(library.context("install libipt-dev")?));
                    Ok(Libipt { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                }
            }
        }
    };
}

functions! {
    pt_library_version() -> pt_version;
    pt_errstr(libipt_sys::pt_error_code) -> *const c_char;
    pt_iscache_alloc(*const c_char) -> Cache;
    pt_iscache_set_limit(Cache, u64) -> c_int;
    pt_iscache_add_file(Cache, *const c_char, u64, u64, u64) -> c_int;
    pt_image_add_cached(*mut pt_image, Cache, c_int, *const pt_asid) -> c_int;
    pt_blk_alloc_decoder(*const pt_config) -> Decoder;
    pt_blk_free_decoder(Decoder);
    pt_blk_get_image(Decoder) -> *mut pt_image;
    pt_blk_get_offset(*const pt_block_decoder, *mut u64) -> c_int;
    pt_blk_sync_forward(Decoder) -> c_int;
    pt_blk_event(Decoder, *mut pt_event, usize) -> c_int;
    pt_blk_next(Decoder, *mut pt_block, usize) -> c_int;
}

impl Libipt {
    pub fn version(&self) -> String {
        // SAFETY: the function has no preconditions.
        let version = unsafe { (self.pt_library_version)() };
        format!("{}.{}.{}", version.major, version.minor, version.patch)
    }

    /// Walks every stream. Any decode error is an error here.
    pub fn count_instructions(&self, trace: &Trace) -> Result<u64> {
        // SAFETY: each pointer is to a live value or comes from the library, which checks for null.
        unsafe {
            let cache = (self.pt_iscache_alloc)(null());
            // By default a section loses its block cache whenever the flow leaves it.
            self.check((self.pt_iscache_set_limit)(cache, 1 << 40))?;
            let mut sections = Vec::new();
            for code in &trace.code {
                let path = CString::new(code.path.as_os_str().as_bytes())?;
                let size = code.bytes.len() as u64;
                let id = (self.pt_iscache_add_file)(cache, path.as_ptr(), 0, size, code.address);
                sections.push(self.check(id)?);
            }
            trace.streams.iter().map(|stream| self.walk(stream, cache, &sections)).sum()
        }
    }

    fn walk(&self, stream: &[u8], cache: Cache, sections: &[c_int]) -> Result<u64> {
        // SAFETY: zero is the default of these C structures, the library only reads the stream,
        // and the decoder is freed before the stream is.
        unsafe {
            let range = stream.as_ptr_range();
            let (begin, end) = (range.start.cast_mut(), range.end.cast_mut());
            let config = pt_config { size: size_of::<pt_config>(), begin, end, ..zeroed() };
            let decoder = (self.pt_blk_alloc_decoder)(&config);
            ensure!(!decoder.is_null(), "libipt refuses the configuration");
            let image = (self.pt_blk_get_image)(decoder);
            for &section in sections {
                self.check((self.pt_image_add_cached)(image, cache, section, null()))?;
            }

            let (mut block, mut event, mut instructions): (pt_block, pt_event, _) =
                (zeroed(), zeroed(), 0);
            let mut status = (self.pt_blk_sync_forward)(decoder);
            while status >= 0 {
                if status & EVENT_PENDING != 0 {
                    status = (self.pt_blk_event)(decoder, &mut event, size_of::<pt_event>());
                } else {
                    block.ninsn = 0;
                    status = (self.pt_blk_next)(decoder, &mut block, size_of::<pt_block>());
                    instructions += u64::from(block.ninsn);
                }
            }
            let mut offset = 0;
            (self.pt_blk_get_offset)(decoder, &mut offset);
            (self.pt_blk_free_decoder)(decoder);
            if status != END_OF_STREAM {
                self.check(status).with_context(|| format!("at {offset:#x}, {:#x}", block.ip))?;
            }
            Ok(instructions)
        }
    }

    fn check(&self, status: c_int) -> Result<c_int> {
        if status < 0 {
            // SAFETY: the library returns a static string for any code.
            let message = unsafe { CStr::from_ptr((self.pt_errstr)(status.unsigned_abs())) };
            bail!("libipt: {}", message.to_string_lossy());
        }
        Ok(status)
    }
}
