//! Starting a thread or a process from inside someone else's program, without its noticing.

use std::ffi::{CString, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::thread::JoinHandle;
use std::{io, mem, ptr};

use crate::checked;

/// Runs `body` with every signal blocked but the two that faults raise.
fn without_signals<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: these calls only fill local signal sets and change this thread's mask.
    unsafe {
        let (mut blocked, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut blocked);
        libc::sigdelset(&mut blocked, libc::SIGSEGV);
        libc::sigdelset(&mut blocked, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, &mut before);
        let result = body();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        result
    }
}

/// Starts a thread that takes none of the program's signals.
pub fn thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    without_signals(|| std::thread::Builder::new().name(name.into()).spawn(body))
}

/// Asks that this thread, which runs in short bursts, get its core promptly when it wakes.
/// Linux honours it from 6.12 on. It gains no larger share of the core.
pub fn prefer_short_slices() {
    // SAFETY: the structure is plain data, and has the size that is given.
    unsafe {
        let mut attributes: libc::sched_attr = mem::zeroed();
        let size = size_of_val(&attributes) as u32;
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        if known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

struct Launch {
    arguments: Vec<*mut libc::c_char>,
    actions: libc::posix_spawn_file_actions_t,
    attributes: libc::posix_spawnattr_t,
}

extern "C" fn launch(launch: *mut c_void) -> c_int {
    // SAFETY: the parent, which owns the `Launch`, is suspended until this returns.
    unsafe {
        let launch = &*launch.cast::<Launch>();
        let (arguments, environment) = (launch.arguments.as_ptr(), [ptr::null_mut()]);
        libc::posix_spawn(
            ptr::null_mut(),
            *arguments,
            &launch.actions,
            &launch.attributes,
            arguments,
            environment.as_ptr(),
        )
    }
}

/// Starts `command` in a session of its own, with `input` as its standard input, no output and no
/// environment. It is not our child: no SIGCHLD arrives, and `wait` never finds it.
pub fn detached(command: &[CString], input: BorrowedFd<'_>) -> io::Result<()> {
    let arguments =
        command.iter().map(|word| word.as_ptr().cast_mut()).chain([ptr::null_mut()]).collect();
    let mut stack = vec![0u128; 8192];
    // SAFETY: the spawn structures are initialised before use and destroyed after. The go-between
    // shares our memory, runs on its own stack, and has ended when `clone` returns.
    let status = unsafe {
        let mut plan = Launch { arguments, actions: mem::zeroed(), attributes: mem::zeroed() };
        libc::posix_spawn_file_actions_init(&mut plan.actions);
        libc::posix_spawn_file_actions_adddup2(&mut plan.actions, input.as_raw_fd(), 0);
        for output in [1, 2] {
            libc::posix_spawn_file_actions_addopen(
                &mut plan.actions,
                output,
                c"/dev/null".as_ptr(),
                libc::O_WRONLY,
                0,
            );
        }
        let (mut none, mut all) = (mem::zeroed(), mem::zeroed());
        libc::sigemptyset(&mut none);
        libc::sigfillset(&mut all);
        libc::posix_spawnattr_init(&mut plan.attributes);
        libc::posix_spawnattr_setsigmask(&mut plan.attributes, &none);
        libc::posix_spawnattr_setsigdefault(&mut plan.attributes, &all);
        let flags = libc::POSIX_SPAWN_SETSID as c_int
            | libc::POSIX_SPAWN_SETSIGMASK
            | libc::POSIX_SPAWN_SETSIGDEF;
        libc::posix_spawnattr_setflags(&mut plan.attributes, flags as i16);

        let status = without_signals(|| {
            // With no exit signal among the flags, only `__WCLONE` sees the go-between.
            let (top, flags) =
                (stack.as_mut_ptr_range().end.cast(), libc::CLONE_VM | libc::CLONE_VFORK);
            let (child, mut status) =
                (checked(libc::clone(launch, top, flags, (&raw mut plan).cast()))?, 0);
            checked(libc::waitpid(child, &mut status, libc::__WCLONE)).map(|_| status)
        });
        libc::posix_spawn_file_actions_destroy(&mut plan.actions);
        libc::posix_spawnattr_destroy(&mut plan.attributes);
        status?
    };
    match libc::WEXITSTATUS(status) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// Closes what a process that was started by [`detached`] inherited beyond its standard streams.
///
/// # Safety
/// The process must not own any such descriptor yet.
pub unsafe fn close_inherited() {
    let names = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<c_int> =
        names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
        // SAFETY: the caller owns none of them.
        unsafe { libc::close(fd) };
    }
}

/// Has `exit` call a function.
pub fn at_exit(function: extern "C" fn()) {
    // SAFETY: libc also calls it, and forgets it, if its library is unloaded.
    unsafe { libc::atexit(function) };
}
