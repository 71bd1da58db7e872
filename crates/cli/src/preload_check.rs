//! Whether the loader will put the preload library into a command.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use elf::abi::PT_INTERP;
use elf::endian::AnyEndian;
use elf::{ElfBytes, ElfStream};
use rustix::fs::StatVfsMountFlags;
use rustix::{process, thread};

use crate::library;

/// The kernel follows this many scripts to their interpreters, and reads this many bytes of each.
const MAX_SCRIPT_DEPTH: usize = 5;
const MAX_SHEBANG_LEN: u64 = 256;

/// Why a program will run without the device.
#[derive(Debug, thiserror::Error)]
#[error("{program:?} will not see the device, because {cause}")]
pub struct Obstacle {
    /// The command, or the interpreter of a script.
    program: PathBuf,
    cause: Cause,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
enum Cause {
    #[error(
        "it is statically linked, and so loads no library; link it dynamically (dynamic programs that it starts do see the device)"
    )]
    Static,
    #[error(
        "it {0}, and the loader ignores LD_PRELOAD for such programs; put it before `anyverbs run`, or run a plain copy"
    )]
    Privileged(&'static str),
    #[error("it is built for another architecture than anyverbs; use an anyverbs built for it")]
    Architecture,
    #[error("it is linked with musl, and the preload library needs glibc; build it with glibc")]
    Musl,
    #[error("its glibc is too old to load the preload library, which needs glibc 2.28 or later")]
    OldGlibc,
}

/// What keeps the library out of `command`, which is looked up in PATH. A file that cannot be found
/// or read shows no obstacle.
pub fn obstacle(command: &OsStr) -> Option<Obstacle> {
    let program = executed(command)?;
    let cause = privilege(&program).map(Cause::Privileged).or_else(|| linkage(&program))?;
    Some(Obstacle { program, cause })
}

/// Asks the command's own loader whether it could load the library. That runs none of the command's
/// code, but is too slow to do at every start, where the loader reports the missing version anyway.
pub fn old_glibc(command: &OsStr) -> Option<Obstacle> {
    let program = executed(command)?;
    let file = open(&program)?;
    let loader = loader(&file, &ElfStream::open_stream(&file).ok()?)?;
    let mut list = Command::new(loader);
    let output =
        list.arg("--list").arg(&program).env("LD_PRELOAD", library::unpack().ok()?).output();
    let is_ours = |line: &str| line.contains("version `GLIBC_") && line.contains("anyverbs");
    let is_old = String::from_utf8_lossy(&output.ok()?.stderr).lines().any(is_ours);
    is_old.then_some(Obstacle { program, cause: Cause::OldGlibc })
}

/// The file that the kernel runs for a command.
fn executed(command: &OsStr) -> Option<PathBuf> {
    let scripts = std::iter::successors(which::which(command).ok(), |script| interpreter(script));
    scripts.take(MAX_SCRIPT_DEPTH + 1).last()
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut line = Vec::new();
    BufReader::new(open(script)?.take(MAX_SHEBANG_LEN)).read_until(b'\n', &mut line).ok()?;
    let path =
        line.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    Some(OsStr::from_bytes(path).into())
}

/// Opens regular files only: opening a FIFO would block until it has a writer.
fn open(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

/// What would make the kernel start the program in secure-execution mode.
fn privilege(program: &Path) -> Option<&'static str> {
    let file = program.metadata().ok()?;
    if rustix::fs::statvfs(program).ok()?.f_flag.contains(StatVfsMountFlags::NOSUID) {
        return None;
    }
    let has = |bits| file.mode() & bits == bits && thread::no_new_privs() != Ok(true);
    let capable = || rustix::fs::getxattr(program, "security.capability", &mut [0; 0]).is_ok();
    if has(libc::S_ISUID) && file.uid() != process::getuid().as_raw() {
        Some("is setuid")
    } else if has(libc::S_ISGID | libc::S_IXGRP) && file.gid() != process::getgid().as_raw() {
        Some("is setgid")
    } else {
        (!process::getuid().is_root() && capable()).then_some("has file capabilities")
    }
}

fn linkage(program: &Path) -> Option<Cause> {
    let file = open(program)?;
    let theirs = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
    let ours = ElfBytes::<AnyEndian>::minimal_parse(library::BYTES).ok()?.ehdr;
    if (theirs.ehdr.class, theirs.ehdr.e_machine) != (ours.class, ours.e_machine) {
        return Some(Cause::Architecture);
    }
    let Some(loader) = loader(&file, &theirs) else {
        // The dynamic loader has no PT_INTERP either, and can be run as a command.
        return (!is_named(&program.canonicalize().ok()?, "ld-")).then_some(Cause::Static);
    };
    is_named(&loader, "ld-musl").then_some(Cause::Musl)
}

fn loader(file: &File, elf: &ElfStream<AnyEndian, &File>) -> Option<PathBuf> {
    let segment = elf.segments().iter().find(|segment| segment.p_type == PT_INTERP)?;
    let mut path = vec![0; segment.p_filesz.min(libc::PATH_MAX as u64) as usize];
    file.read_exact_at(&mut path, segment.p_offset).ok()?;
    Some(OsStr::from_bytes(path.split(|&byte| byte == 0).next()?).into())
}

fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(start.as_bytes()))
}
