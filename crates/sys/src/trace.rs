//! Backtraces that are quick to capture, because symbols are resolved only when one is displayed.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::mem::MaybeUninit;

const DEPTH: usize = 32;

/// Return addresses, innermost first. `Display` gives a line for each call outside anyverbs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Backtrace(Box<[usize]>);

impl Backtrace {
    /// Captures the calling thread's backtrace.
    #[inline(never)]
    pub fn capture() -> Self {
        let mut frames = [std::ptr::null_mut(); DEPTH];
        // SAFETY: the array has the length that is given.
        let count = unsafe { libc::backtrace(frames.as_mut_ptr(), DEPTH as _) };
        Self(frames.iter().take(count.max(0) as usize).map(|frame| frame.addr()).collect())
    }
}

/// The file that holds an address, and the address within it.
fn module(address: usize) -> Option<(String, usize)> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: any address may be asked about. The name is the loader's, and is copied at once.
    unsafe {
        libc::dladdr(address as *const c_void, info.as_mut_ptr());
        let info = info.assume_init();
        let name = CStr::from_ptr(info.dli_fname.as_ref()?).to_string_lossy().into_owned();
        Some((name, address - info.dli_fbase.addr()))
    }
}

/// The functions at a return address, inlined ones first, each with its source location.
fn calls(address: usize) -> Vec<(String, String)> {
    let binary = module(address).map(|(file, offset)| format!("({file}+{:#x})", offset - 1));
    let binary = binary.unwrap_or_else(|| format!("({address:#x})"));
    let mut calls = Vec::new();
    backtrace::resolve(address as *mut c_void, |symbol| {
        let source = symbol.filename().zip(symbol.lineno());
        let location = source.map(|(file, line)| format!("at {}:{line}", file.display()));
        let name = symbol.name().map_or("?".into(), |name| format!("{name:#}"));
        calls.push((name, location.unwrap_or_else(|| binary.clone())));
    });
    if calls.is_empty() { vec![("?".into(), binary)] } else { calls }
}

impl fmt::Display for Backtrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The preload library is known by its file, and the crates in a Rust program by name.
        let file = |address| module(address).map(|(file, _)| file);
        let library = file(Self::capture as *const () as usize).filter(|own| {
            // SAFETY: this only reads what the kernel has told the process.
            Some(own) != file(unsafe { libc::getauxval(libc::AT_ENTRY) } as usize).as_ref()
        });
        let frames = self.0.iter().skip_while(|&&at| library.is_some() && file(at) == library);
        let calls: Vec<_> = frames.flat_map(|&address| calls(address)).collect();
        let ours = |name: &str| name.trim_start_matches('<').starts_with("anyverbs_device::");
        let first = calls.iter().rposition(|(name, _)| ours(name)).map_or(0, |last| last + 1);
        for (depth, (name, location)) in calls[first..].iter().enumerate() {
            if name.starts_with("__libc_start") {
                break;
            }
            write!(f, "\n    #{depth} {name} {location}")?;
        }
        Ok(())
    }
}
