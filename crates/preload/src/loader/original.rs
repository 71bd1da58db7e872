//! The loader's own `dlsym` and `dlvsym`, which cannot be asked for by name once they are hooked.
//!
//! Sanitizers and allocators look symbols up before they are ready to be called themselves. So
//! this reads the loader's tables, and calls nothing.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libc::Elf64_Sym;

use super::Lookup;

const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6FFF_FEF5;

/// The public start of `struct link_map`, in `<link.h>`.
#[repr(C)]
struct Loaded {
    base: usize,
    _name: *const c_char,
    /// Tags with their values, up to a tag of 0.
    dynamic: *const [usize; 2],
    next: Option<&'static Loaded>,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct Debug {
    _version: c_int,
    first: Option<&'static Loaded>,
}

unsafe extern "C" {
    static _r_debug: Debug;
    /// This library's own dynamic section.
    static _DYNAMIC: [usize; 2];
}

/// The first definition of `name` after this library's. `found` remembers it.
pub fn lookup(found: &AtomicUsize, name: &CStr) -> Lookup {
    if found.load(Relaxed) == 0 {
        // SAFETY: the search ends at libc at the latest, and what is loaded before it stays.
        let address = unsafe {
            std::iter::successors(_r_debug.first, |object| object.next)
                .skip_while(|object| object.dynamic != &raw const _DYNAMIC)
                .skip(1)
                .find_map(|object| object.find(name))
        };
        found.store(address.unwrap_or(0), Relaxed);
    }
    // SAFETY: both functions can be called as this type.
    unsafe { std::mem::transmute::<usize, Option<Lookup>>(found.load(Relaxed)) }.unwrap_or(nothing)
}

extern "C" fn nothing(
    _: *mut libc::c_void,
    _: *const c_char,
    _: *const c_char,
) -> *mut libc::c_void {
    ptr::null_mut()
}

/// # Safety
/// `text` must be a C string, and `start` may have a zero only at its end.
pub unsafe fn starts_with(text: *const c_char, start: &[u8]) -> bool {
    // SAFETY: no byte is read past the first that differs. Volatile reads cannot become `memcmp`.
    start
        .iter()
        .enumerate()
        .all(|(at, &byte)| unsafe { text.add(at).read_volatile() } as u8 == byte)
}

impl Loaded {
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        // SAFETY: no entry is read past the last.
        let entries = (0..).map(|index| unsafe { *self.dynamic.add(index) });
        let [_, at] = entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag)?;
        // The loader turns offsets into addresses only where the section is writable.
        Some(ptr::with_exposed_provenance(if at < self.base { self.base + at } else { at }))
    }

    /// The address of a symbol that this object defines, by its GNU hash table.
    fn find(&self, name: &CStr) -> Option<usize> {
        let (strings, symbols) =
            (self.table::<c_char>(DT_STRTAB)?, self.table::<Elf64_Sym>(DT_SYMTAB)?);
        let table = self.table::<u32>(DT_GNU_HASH)?;
        let hash = name
            .to_bytes()
            .iter()
            .fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        // SAFETY: the loader has used these tables in the same way.
        unsafe {
            let [count, first_hashed, filter_words] = *table.cast::<[u32; 3]>();
            let buckets = table.add(4).cast::<usize>().add(filter_words as usize).cast::<u32>();
            let chains = buckets.add(count as usize);
            let start = *buckets.add(hash.checked_rem(count)? as usize);
            let goes_on = |index: &u32| *chains.add((index - first_hashed) as usize) & 1 == 0;
            std::iter::successors(Some(start).filter(|&start| start != 0), |index| {
                goes_on(index).then_some(index + 1)
            })
            .map(|index| &*symbols.add(index as usize))
            .find(|symbol| {
                let own_name = strings.add(symbol.st_name as usize);
                symbol.st_shndx != 0 && starts_with(own_name, name.to_bytes_with_nul())
            })
            .map(|symbol| self.base + symbol.st_value as usize)
        }
    }
}
