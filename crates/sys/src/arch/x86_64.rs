//! The routines and conventions of x86-64.

use std::ffi::c_long;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use super::{Lanes, Restartable};

std::arch::global_asm!(
    r#"
    .macro anyverbs_entry name
    .globl \name
    .hidden \name
    .type \name, @function
    \name:
    .endm

    .pushsection .text
    .p2align 6
    anyverbs_entry anyverbs_guarded_copy
        cmp rdx, 8
        jb 6f
        lea r9, [rdi + rdx - 8]
        mov r8, [rsi + rdx - 8]
        ja 2f
    // The last eight bytes go last and in one store, for programs that watch them.
    1:  mov [r9], r8
        mov eax, 1
        ret
    2:  sub rdx, 8
        cmp rdx, 16
        ja 3f
        mov rax, [rsi]
        mov [rdi], rax
        cmp rdx, 8
        jbe 1b
        mov rax, [rsi + rdx - 8]
        mov [rdi + rdx - 8], rax
        jmp 1b
    3:  cmp rdx, 512
        ja 5f
        sub rdx, 16
        xor ecx, ecx
    4:  movups xmm0, [rsi + rcx]
        movups [rdi + rcx], xmm0
        add rcx, 16
        cmp rcx, rdx
        jb 4b
        movups xmm0, [rsi + rdx]
        movups [rdi + rdx], xmm0
        jmp 1b
    // Where `rep movsb` is fast, so is `rep movsq`; elsewhere `rep movsq` is far faster.
    5:  mov rax, [rsi + rdx - 8]
        lea rcx, [rdx - 1]
        shr rcx, 3
        rep movsq
        mov [r9 - 8], rax
        jmp 1b
    6:  cmp rdx, 4
        jne 7f
        mov eax, [rsi]
        mov [rdi], eax
        jmp 9f
    7:  xor ecx, ecx
    8:  cmp rcx, rdx
        jae 9f
        movzx eax, byte ptr [rsi + rcx]
        mov [rdi + rcx], al
        inc rcx
        jmp 8b
    9:  mov eax, 1
        ret

    // For more than 136 bytes. The stores are aligned, but for the first 32 bytes and the last 72.
    .p2align 6
    anyverbs_entry anyverbs_guarded_copy_wide
        lea r9, [rdi + rdx - 8]
        mov r8, [rsi + rdx - 8]
        vmovups ymm0, [rsi]
        vmovups [rdi], ymm0
        sub rsi, rdi
        add rdi, 32
        and rdi, -32
        lea rcx, [r9 - 64]
    2:  prefetcht0 [rsi + rdi + 1024]
        prefetchw [rdi + 1024]
        vmovups ymm0, [rsi + rdi]
        vmovups ymm1, [rsi + rdi + 32]
        vmovaps [rdi], ymm0
        vmovaps [rdi + 32], ymm1
        add rdi, 64
        cmp rdi, rcx
        jb 2b
        vmovups ymm0, [rsi + rcx]
        vmovups ymm1, [rsi + rcx + 32]
        vmovups [rcx], ymm0
        vmovups [rcx + 32], ymm1
        vzeroupper
        mov [r9], r8
        mov eax, 1
        ret

    // Each 16 bytes are the key of one AES round on their lane. Eight lanes hide a round's latency.
    .p2align 6
    anyverbs_entry anyverbs_guarded_digest
        add rdx, rsi
        .irp lane, 0, 1, 2, 3, 4, 5, 6, 7
        movups xmm\lane, [rdi + 16 * \lane]
        .endr
    2:
        .irp lane, 0, 1, 2, 3, 4, 5, 6, 7
        movups xmm8, [rsi + 16 * \lane]
        aesenc xmm\lane, xmm8
        .endr
        add rsi, 128
        cmp rsi, rdx
        jb 2b
        .irp lane, 0, 1, 2, 3, 4, 5, 6, 7
        movups [rdi + 16 * \lane], xmm\lane
        .endr
        mov eax, 1
        ret

    anyverbs_entry anyverbs_guarded_fetch_add
        lock xadd [rdi], rsi
        mov [rdx], rsi
        mov eax, 1
        ret

    anyverbs_entry anyverbs_guarded_compare_swap
        mov rax, rsi
        lock cmpxchg [rdi], rdx
        mov [rcx], rax
        mov eax, 1
        ret

    // See `restartable`. The last of the instructions commits, and Linux sends a thread that it
    // interrupts before then to the label that follows the signature. `rep` goes on where it was.
    .macro anyverbs_restartable name, instructions:vararg
    anyverbs_entry \name
        mov r11d, {restarts}
        jmp 2f
        .byte 0x0f, 0xb9, 0x3d
        .long {signature}
    2:  dec r11d
        jz anyverbs_guarded_fault
        lea r10, [rip + 5f]
        mov [r8], r10
    3:  cmp qword ptr [r9], 0
        je anyverbs_guarded_fault
        .irp instruction, \instructions
        \instruction
        .endr
    4:  .pushsection .data.rel.ro
        .p2align 5
    5:  .quad 0, 3b, 4b - 3b, 2b
        .popsection
    .endm

    .macro anyverbs_succeed
        mov eax, 1
        ret
    .endm

    anyverbs_restartable anyverbs_restartable_words, "rep movsq"
        anyverbs_succeed
    anyverbs_restartable anyverbs_restartable_bytes, "rep movsb"
        anyverbs_succeed
    anyverbs_restartable anyverbs_restartable_word, "mov rax, [rsi]", "mov [rdi], rax"
        anyverbs_succeed
    anyverbs_restartable anyverbs_restartable_half_word, "mov eax, [rsi]", "mov [rdi], eax"
        anyverbs_succeed
    anyverbs_restartable anyverbs_restartable_fetch_add, "lock xadd [rdi], rdx"
        mov [rsi], rdx
        anyverbs_succeed
    anyverbs_restartable anyverbs_restartable_compare_swap, "mov rax, rcx", "lock cmpxchg [rdi], rdx"
        mov [rsi], rax
        anyverbs_succeed
    .purgem anyverbs_restartable
    .purgem anyverbs_succeed

    anyverbs_entry anyverbs_guarded_fault
        xor eax, eax
        ret
    .popsection
    .purgem anyverbs_entry
    "#,
    // A debugger that steps through a sequence restarts it for ever.
    restarts = const 4096,
    // glibc's `RSEQ_SIG`. With the three bytes before it, it is an undefined instruction.
    signature = const 0x5305_3053,
);

/// Whether other cores see a core's stores in the order in which it made them.
pub const ORDERS_STORES: bool = true;
/// Whether a call stores its return address just below the caller's stack pointer.
pub const PUSHES_RETURN_ADDRESS: bool = true;

unsafe extern "C" {
    #[link_name = "anyverbs_guarded_copy"]
    fn copy_narrow(to: *mut u8, from: *const u8, length: usize) -> bool;
    #[link_name = "anyverbs_guarded_copy_wide"]
    fn copy_wide(to: *mut u8, from: *const u8, length: usize) -> bool;
    /// Mixes bytes into `lanes`. It takes AES-NI, and one or more whole blocks of the lanes' size.
    #[link_name = "anyverbs_guarded_digest"]
    pub fn digest(lanes: &mut Lanes, from: *const u8, length: usize) -> bool;
    #[link_name = "anyverbs_guarded_fetch_add"]
    pub fn fetch_add(at: *mut u64, add: u64, old: &mut u64) -> bool;
    #[link_name = "anyverbs_guarded_compare_swap"]
    pub fn compare_swap(at: *mut u64, compare: u64, swap: u64, old: &mut u64) -> bool;
    fn anyverbs_guarded_fault();
}

/// The restartable routines.
pub const RESTARTABLE: Option<Restartable> = {
    macro_rules! routine {
        ($name:ident) => {{
            unsafe extern "C" {
                fn $name(
                    _: *mut u8,
                    _: *mut u8,
                    _: u64,
                    _: u64,
                    _: *mut u64,
                    _: &AtomicU64,
                ) -> bool;
            }
            $name
        }};
    }
    Some(Restartable {
        words: routine!(anyverbs_restartable_words),
        bytes: routine!(anyverbs_restartable_bytes),
        word: routine!(anyverbs_restartable_word),
        half_word: routine!(anyverbs_restartable_half_word),
        fetch_add: routine!(anyverbs_restartable_fetch_add),
        compare_swap: routine!(anyverbs_restartable_compare_swap),
    })
};

/// Whether the processor can run [`digest`].
#[inline(always)]
pub fn has_digest() -> bool {
    std::arch::is_x86_feature_detected!("aes")
}

/// Whether `rep movsq` fills cache lines that another core has last read faster than vector stores do. On Zen 5 it
/// is three times as fast where the cores share no cache. On Zen 3 vector stores are up to half again as fast.
#[inline]
pub fn has_fast_strings() -> bool {
    const UNKNOWN: u8 = 2;
    // Nobody waits for another's answer, since a signal handler may ask too.
    static IS_FAST: AtomicU8 = AtomicU8::new(UNKNOWN);
    if IS_FAST.load(Relaxed) == UNKNOWN {
        IS_FAST.store(is_zen_5_or_later().into(), Relaxed);
    }
    IS_FAST.load(Relaxed) == 1
}

#[cold]
fn is_zen_5_or_later() -> bool {
    #[allow(unused_unsafe, reason = "`__cpuid` is unsafe in the oldest Rust that is supported")]
    // SAFETY: every x86-64 processor has these two leaves.
    let [vendor, version] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
    let family = (version.eax >> 8 & 0xF) + (version.eax >> 20 & 0xFF);
    vendor.ebx.to_le_bytes() == *b"Auth" && family >= 0x1A
}

/// Copies, with the last eight bytes last and in one store, or returns false after a fault.
///
/// # Safety
/// The ranges must not overlap, and the program must allow the accesses where they do not fault.
#[inline(always)]
pub unsafe fn copy(to: *mut u8, from: *const u8, length: usize) -> bool {
    // SAFETY: the caller's promise, and the wide routine's conditions are checked.
    unsafe {
        if length > 512
            && std::arch::is_x86_feature_detected!("avx")
            && !(to.addr().is_multiple_of(64) && has_fast_strings())
        {
            copy_wide(to, from, length)
        } else {
            copy_narrow(to, from, length)
        }
    }
}

/// If the thread faulted in a guarded routine, makes that routine fail and returns true.
pub fn recover(context: &mut libc::ucontext_t) -> bool {
    let (start, exit) =
        (copy_narrow as *const () as i64, anyverbs_guarded_fault as *const () as i64);
    let counter = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
    let guarded = (start..exit).contains(counter);
    if guarded {
        *counter = exit;
    }
    guarded
}

std::arch::global_asm!(
    r#"
    .pushsection .text
    .globl anyverbs_abandonable_call, anyverbs_abandonable_return
    .hidden anyverbs_abandonable_call, anyverbs_abandonable_return
    anyverbs_abandonable_call:
    .cfi_startproc
    .irp register, rbx, rbp, r12, r13, r14, r15
        push \register
        .cfi_adjust_cfa_offset 8
        .cfi_rel_offset \register, 0
    .endr
        push rax
        .cfi_adjust_cfa_offset 8
        mov [rdx], rsp
        call rsi
    anyverbs_abandonable_return:
    .irp register, rax, r15, r14, r13, r12, rbp, rbx
        pop \register
        .cfi_adjust_cfa_offset -8
    .endr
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
    let registers = &mut context.uc_mcontext.gregs;
    registers[libc::REG_RSP as usize] = stack as i64;
    registers[libc::REG_RIP as usize] = anyverbs_abandonable_return as *const () as i64;
}

/// An even number that no other live thread has: the address of this one's control block.
#[inline(always)]
pub fn thread() -> usize {
    let address;
    // SAFETY: the ABI keeps the block's own address in its first word.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) address, options(nostack, pure, readonly, preserves_flags))
    };
    address
}

/// Makes a client request of valgrind's. Without valgrind it does nothing, and returns 0.
#[inline]
pub fn client_request<const N: usize>(request: [usize; N]) -> usize {
    let (mut words, mut answer) = ([0; 6], 0);
    words[..N].copy_from_slice(&request);
    // SAFETY: the rotations add up to two whole turns, and the exchange changes nothing.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &raw const words, inout("rdx") answer, options(nostack),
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
                concat!("mov {}, [rip + ", $name, "@GOTPCREL]"),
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
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: a prefetch has no effect but on the cache, and SSE is part of x86-64.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
}

/// Starts to take over a cache line that will be written soon.
#[inline(always)]
pub(crate) fn prefetch_for_writing<T>(at: *const T) {
    // SAFETY: a prefetch has no effect but on the cache, and processors that lack this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) at, options(nostack, readonly, preserves_flags))
    }
}

/// Copies with non-temporal stores. [`end_stream`] must follow before anything else touches `to`.
pub fn stream(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
    assert!(to.as_ptr().cast::<__m128i>().is_aligned());
    // A cache line in each round: with one store in each, the loop's place in the code decides its speed.
    let ((lines, rest), (sources, source_rest)) =
        (to.as_chunks_mut::<64>(), from.as_chunks::<64>());
    for (line, source) in lines.iter_mut().zip(sources) {
        let (to, from) = (line.as_mut_ptr().cast::<__m128i>(), source.as_ptr().cast::<__m128i>());
        for block in 0..4 {
            // SAFETY: both are four blocks long, the target is aligned, and SSE2 is part of x86-64.
            unsafe { _mm_stream_si128(to.add(block), _mm_loadu_si128(from.add(block))) };
        }
    }
    rest.copy_from_slice(source_rest);
}

/// Orders the stores of [`stream`] before all later ones.
pub fn end_stream() {
    // SAFETY: SSE is part of x86-64.
    unsafe { std::arch::x86_64::_mm_sfence() }
}

/// The end of the addresses that Linux gives out unasked. Five levels of page tables reach further.
#[inline(always)]
pub fn usual_address_end() -> usize {
    (1 << 47) - 4096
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
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            out("rcx") _, out("r11") _,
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
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call r13",
            "2:",
            inlateout("rax") libc::SYS_clone => result,
            in("rdi") (libc::CLONE_VM | libc::CLONE_VFORK) as usize,
            in("rsi") 0usize, in("rdx") 0usize, in("r10") 0usize, in("r8") 0usize,
            in("r12") args, in("r13") body,
            out("rcx") _, out("r11") _,
        );
    }
    result
}

/// The body of a naked function of up to three arguments. It calls `$choose` with them and
/// its own return address, and then jumps to the address that this returns: the function there sees the true caller as its own.
#[macro_export]
macro_rules! jump_to_choice_of {
    ($choose:path) => {
        ::std::arch::naked_asm!(
            ".cfi_startproc",
            ".irp register, rdi, rsi, rdx",
            "push \\register",
            ".cfi_adjust_cfa_offset 8",
            ".endr",
            "mov rcx, [rsp + 24]",
            "call {}",
            ".irp register, rdx, rsi, rdi",
            "pop \\register",
            ".cfi_adjust_cfa_offset -8",
            ".endr",
            "jmp rax",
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
        ::std::arch::naked_asm!(".cfi_startproc", "mov r9, [rsp]", "jmp {}", ".cfi_endproc", sym $body)
    };
}

/// As `with_caller`, for a function of six arguments: the return address is `$body`'s seventh.
#[macro_export]
macro_rules! with_caller_as_seventh {
    ($body:path) => {
        ::std::arch::naked_asm!(
            ".cfi_startproc",
            "push qword ptr [rsp]",
            ".cfi_adjust_cfa_offset 8",
            "call {}",
            "add rsp, 8",
            ".cfi_adjust_cfa_offset -8",
            "ret",
            ".cfi_endproc",
            sym $body,
        )
    };
}

/// The body of a naked function that jumps to the address which the static `$target` holds.
#[macro_export]
macro_rules! jump_through {
    ($target:path) => {
        ::std::arch::naked_asm!(".cfi_startproc", "jmp [rip + {}]", ".cfi_endproc", sym $target)
    };
}
