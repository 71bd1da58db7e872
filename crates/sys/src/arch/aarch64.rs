//! The routines and conventions of aarch64. They need no more than Armv8.0.
//!
//! This processor orders plain accesses only at a barrier: `dmb ishld` puts earlier loads before all
//! later accesses, and `dmb ishst` earlier stores before later stores. Only an aligned store is sure to be
//! seen whole.

use std::ffi::c_long;

use super::Lanes;

std::arch::global_asm!(
    r#"
    .macro anyverbs_entry name
    .globl \name
    .hidden \name
    .type \name, %function
    \name:
    .endm

    .pushsection .text
    .p2align 6
    // x3 holds the last bytes, of which there are x2. Before them come x4 others.
    anyverbs_entry anyverbs_guarded_copy
        dmb ishld
        dmb ishst
        subs x4, x2, 8
        b.lo 7f
        ldr x3, [x1, x4]
        mov x2, 8
        b.eq 6f
        dmb ishld
        add x5, x0, x4
        add x6, x1, x4
        cmp x4, 16
        b.lo 3f
        cmp x4, 64
        b.ls 2f
    1:  ldp q0, q1, [x1]
        ldp q2, q3, [x1, 32]
        add x1, x1, 64
        stp q0, q1, [x0]
        stp q2, q3, [x0, 32]
        add x0, x0, 64
        sub x4, x4, 64
        cmp x4, 64
        b.hi 1b
    2:  subs x4, x4, 16
        b.ls 21f
        ldr q0, [x1], 16
        str q0, [x0], 16
        b 2b
    21: ldur q0, [x6, -16]
        stur q0, [x5, -16]
        b 5f
    3:  tbz x4, 3, 4f
        ldr x7, [x1]
        ldur x8, [x6, -8]
        str x7, [x0]
        stur x8, [x5, -8]
        b 5f
    4:  ldrb w7, [x1], 1
        strb w7, [x0], 1
        cmp x0, x5
        b.lo 4b
    5:  mov x0, x5
        dmb ishst
    // The last eight bytes go last and in one store, for programs that watch them.
    6:  tst x0, 7
        b.ne 8f
        str x3, [x0]
        mov w0, 1
        ret
    7:  cbz x2, 9f
        cmp x2, 4
        b.ne 71f
        ldr w3, [x1]
        b 8f
    71: mov x3, 0
        mov x4, x2
    72: sub x4, x4, 1
        ldrb w7, [x1, x4]
        orr x3, x7, x3, lsl 8
        dmb ishld
        cbnz x4, 72b
    // Fewer, or unaligned ones, go in ascending order, in stores that are aligned.
    8:  tbnz x0, 0, 82f
        cmp x2, 2
        b.lo 82f
        tbnz x0, 1, 81f
        cmp x2, 4
        b.lo 81f
        str w3, [x0], 4
        lsr x3, x3, 32
        sub x2, x2, 4
        b 83f
    81: strh w3, [x0], 2
        lsr x3, x3, 16
        sub x2, x2, 2
        b 83f
    82: strb w3, [x0], 1
        lsr x3, x3, 8
        sub x2, x2, 1
    83: cbz x2, 9f
        dmb ishst
        b 8b
    9:  mov w0, 1
        ret

    // Each 16 bytes are the key of one AES round on their lane. Eight lanes hide a round's latency.
    .arch_extension aes
    anyverbs_entry anyverbs_guarded_digest
        dmb ishld
        add x2, x1, x2
        .irp lane, 0, 1, 2, 3, 4, 5, 6, 7
        ldr q\lane, [x0, 16 * \lane]
        .endr
    2:
        .irp lane, 0, 1, 2, 3, 4, 5, 6, 7
        ldr q16, [x1, 16 * \lane]
        aese v\lane\().16b, v16.16b
        aesmc v\lane\().16b, v\lane\().16b
        .endr
        add x1, x1, 128
        cmp x1, x2
        b.lo 2b
        .irp lane, 0, 1, 2, 3, 4, 5, 6, 7
        str q\lane, [x0, 16 * \lane]
        .endr
        mov w0, 1
        ret

    // A releasing store and a barrier after it order an atomic against all other accesses.
    anyverbs_entry anyverbs_guarded_fetch_add
    1:  ldxr x3, [x0]
        add x4, x3, x1
        stlxr w5, x4, [x0]
        cbnz w5, 1b
        dmb ish
        str x3, [x2]
        mov w0, 1
        ret

    // A word that differs is stored back, so that order and faults do not depend on its value.
    anyverbs_entry anyverbs_guarded_compare_swap
    1:  ldxr x4, [x0]
        cmp x4, x1
        csel x5, x2, x4, eq
        stlxr w6, x5, [x0]
        cbnz w6, 1b
        dmb ish
        str x4, [x3]
        mov w0, 1
        ret

    anyverbs_entry anyverbs_guarded_fault
        mov w0, 0
        ret
    .popsection
    .purgem anyverbs_entry
    "#
);

/// Whether other cores see a core's stores in the order in which it made them.
pub const ORDERS_STORES: bool = false;
/// Whether a call stores its return address just below the caller's stack pointer.
pub const PUSHES_RETURN_ADDRESS: bool = false;

/// Whether [`copy`] has a way to fill cache lines that is fast wherever they are. It has none here.
pub fn has_fast_strings() -> bool {
    false
}

unsafe extern "C" {
    /// Copies, with the last eight bytes last and, if they are aligned, in one store. Returns false after
    /// a fault. The ranges must not overlap.
    #[link_name = "anyverbs_guarded_copy"]
    pub fn copy(to: *mut u8, from: *const u8, length: usize) -> bool;
    /// Mixes bytes into `lanes`. It takes the AES extension, and one or more whole blocks of the lanes' size.
    #[link_name = "anyverbs_guarded_digest"]
    pub fn digest(lanes: &mut Lanes, from: *const u8, length: usize) -> bool;
    #[link_name = "anyverbs_guarded_fetch_add"]
    pub fn fetch_add(at: *mut u64, add: u64, old: &mut u64) -> bool;
    #[link_name = "anyverbs_guarded_compare_swap"]
    pub fn compare_swap(at: *mut u64, compare: u64, swap: u64, old: &mut u64) -> bool;
    fn anyverbs_guarded_fault();
}

/// A copy that is interrupted must not store any byte again, and no instruction here copies so.
pub const RESTARTABLE: Option<super::Restartable> = None;

/// Whether the processor can run [`digest`].
#[inline(always)]
pub fn has_digest() -> bool {
    std::arch::is_aarch64_feature_detected!("aes")
}

/// If the thread faulted in a guarded routine, makes that routine fail and returns true.
pub fn recover(context: &mut libc::ucontext_t) -> bool {
    let (start, exit) = (copy as *const () as u64, anyverbs_guarded_fault as *const () as u64);
    let counter = &mut context.uc_mcontext.pc;
    let guarded = (start..exit).contains(counter);
    if guarded {
        *counter = exit;
    }
    guarded
}

std::arch::global_asm!(
    r#"
    .pushsection .text
    .p2align 2
    .globl anyverbs_abandonable_call, anyverbs_abandonable_return
    .hidden anyverbs_abandonable_call, anyverbs_abandonable_return
    anyverbs_abandonable_call:
    .cfi_startproc
        sub sp, sp, 160
        .cfi_def_cfa_offset 160
    .irp number, 8, 9, 10, 11, 12, 13, 14, 15
        str d\number, [sp, 8 * (\number - 8)]
        .cfi_rel_offset d\number, 8 * (\number - 8)
    .endr
    .irp number, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30
        str x\number, [sp, 8 * (\number - 11)]
        .cfi_rel_offset x\number, 8 * (\number - 11)
    .endr
        add x29, sp, 144
        mov x3, sp
        str x3, [x2]
        blr x1
    anyverbs_abandonable_return:
    .irp number, 8, 9, 10, 11, 12, 13, 14, 15
        ldr d\number, [sp, 8 * (\number - 8)]
        .cfi_restore d\number
    .endr
    .irp number, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30
        ldr x\number, [sp, 8 * (\number - 11)]
        .cfi_restore x\number
    .endr
        add sp, sp, 160
        .cfi_def_cfa_offset 0
        ret
    .cfi_endproc
    .popsection
    "#
);

unsafe extern "C" {
    /// Stores the stack pointer that [`abandon`] needs in `stack`, and calls `function` with `argument`.
    #[link_name = "anyverbs_abandonable_call"]
    pub fn abandonable_call(
        argument: *mut libc::c_void,
        function: unsafe extern "C" fn(*mut libc::c_void),
        stack: *mut usize,
    );
    fn anyverbs_abandonable_return();
}

/// Makes the thread return from its [`abandonable_call`] once this signal has been handled.
pub fn abandon(context: &mut libc::ucontext_t, stack: usize) {
    context.uc_mcontext.sp = stack as u64;
    context.uc_mcontext.pc = anyverbs_abandonable_return as *const () as u64;
}

/// An even number that no other live thread has: the address of this one's control block.
#[inline(always)]
pub fn thread() -> usize {
    let address;
    // SAFETY: it only reads the thread pointer.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) address, options(nostack, pure, nomem, preserves_flags))
    };
    address
}

/// Makes a client request of valgrind's. Without valgrind it does nothing, and returns 0.
#[inline]
pub fn client_request<const N: usize>(request: [usize; N]) -> usize {
    let (mut words, mut answer) = ([0; 6], 0);
    words[..N].copy_from_slice(&request);
    // SAFETY: the rotations add up to two whole turns, and the last instruction changes nothing.
    unsafe {
        std::arch::asm!(
            "ror x12, x12, 3", "ror x12, x12, 13", "ror x12, x12, 51", "ror x12, x12, 61",
            "orr x10, x10, x10",
            in("x4") &raw const words, inout("x3") answer, options(nostack),
        )
    };
    answer
}

/// The address of a C function, or 0 if the process started without it.
macro_rules! weak_symbol {
    ($name:literal) => {{
        let address: usize;
        // SAFETY: it reads this object's global offset table.
        unsafe {
            std::arch::asm!(
                concat!(".weak ", $name),
                concat!("adrp {0}, :got:", $name),
                concat!("ldr {0}, [{0}, :got_lo12:", $name, "]"),
                out(reg) address, options(nostack, pure, readonly, preserves_flags),
            )
        };
        address
    }};
}
pub(crate) use weak_symbol;

/// Starts to fetch a cache line that will be read soon.
#[inline(always)]
pub(crate) fn prefetch<T>(at: *const T) {
    // SAFETY: a prefetch has no effect but on the cache.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) at, options(nostack, readonly, preserves_flags))
    }
}

/// Starts to take over a cache line that will be written soon.
#[inline(always)]
pub(crate) fn prefetch_for_writing<T>(at: *const T) {
    // SAFETY: a prefetch has no effect but on the cache.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) at, options(nostack, readonly, preserves_flags))
    }
}

/// Copies bytes that this core will not use again. Plain stores do: the cores detect a stream by themselves.
pub fn stream(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

/// The stores of [`stream`] need no barrier of their own.
pub fn end_stream() {}

/// The end of the addresses that Linux gives out unasked. That depends on how the kernel was configured,
/// which puts the first thread's stack, with the program's name, just below it.
pub fn usual_address_end() -> usize {
    // SAFETY: any entry of the auxiliary vector may be asked for.
    (unsafe { libc::getauxval(libc::AT_EXECFN) } as usize).next_power_of_two()
}

/// Returns the kernel's result, which is minus the errno for a failure.
///
/// # Safety
/// That of the system call.
pub unsafe fn syscall(number: c_long, [a, b, c, d]: [usize; 4]) -> isize {
    let result;
    // SAFETY: the caller's promise.
    unsafe {
        std::arch::asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d,
            options(nostack),
        );
    }
    result
}

/// Runs `body` in a child that sends no signal when it ends, on the free part of this thread's
/// stack. Returns as [`syscall`] does, once the child has ended or called `exec`.
///
/// # Safety
/// `body` must leave all memory but its own stack as it is.
pub unsafe fn vfork<T>(body: unsafe extern "C" fn(&T) -> !, args: &T) -> isize {
    let result;
    // SAFETY: the child never leaves this block, and this thread is suspended while it runs.
    unsafe {
        std::arch::asm!(
            "svc 0",
            "cbnz x0, 2f",
            "mov x0, x9",
            "blr x10",
            "2:",
            in("x8") libc::SYS_clone,
            inlateout("x0") (libc::CLONE_VM | libc::CLONE_VFORK) as usize => result,
            in("x1") 0usize, in("x2") 0usize, in("x3") 0usize, in("x4") 0usize,
            in("x9") args, in("x10") body,
        );
    }
    result
}

// Jumps go through x16, from which a function with branch target identification may be entered.

/// The body of a naked function of up to three arguments. It calls `$choose` with them and
/// its own return address, and then jumps to the address that this returns: the function there sees the true caller as its own.
#[macro_export]
macro_rules! jump_to_choice_of {
    ($choose:path) => {
        ::std::arch::naked_asm!(
            ".cfi_startproc",
            "stp x29, x30, [sp, -48]!",
            ".cfi_def_cfa_offset 48",
            ".cfi_offset x29, -48",
            ".cfi_offset x30, -40",
            "mov x29, sp",
            "stp x0, x1, [sp, 16]",
            "str x2, [sp, 32]",
            "mov x3, x30",
            "bl {}",
            "mov x16, x0",
            "ldr x2, [sp, 32]",
            "ldp x0, x1, [sp, 16]",
            "ldp x29, x30, [sp], 48",
            ".cfi_def_cfa_offset 0",
            ".cfi_restore x29",
            ".cfi_restore x30",
            "br x16",
            ".cfi_endproc",
            sym $choose,
        )
    };
}

/// The body of a naked function of up to five arguments. It jumps to `$body`, whose sixth argument
/// is the return address.
#[macro_export]
macro_rules! with_caller {
    ($body:path) => {
        ::std::arch::naked_asm!(".cfi_startproc", "mov x5, x30", "b {}", ".cfi_endproc", sym $body)
    };
}

/// As `with_caller`, for a function of six arguments: the return address is `$body`'s seventh.
#[macro_export]
macro_rules! with_caller_as_seventh {
    ($body:path) => {
        ::std::arch::naked_asm!(".cfi_startproc", "mov x6, x30", "b {}", ".cfi_endproc", sym $body)
    };
}

/// The body of a naked function that jumps to the address which the static `$target` holds. The load
/// acquires, so the function there sees what was stored before its address.
#[macro_export]
macro_rules! jump_through {
    ($target:path) => {
        ::std::arch::naked_asm!(
            ".cfi_startproc",
            "adrp x16, {0}",
            "add x16, x16, :lo12:{0}",
            "ldar x16, [x16]",
            "br x16",
            ".cfi_endproc",
            sym $target,
        )
    };
}
