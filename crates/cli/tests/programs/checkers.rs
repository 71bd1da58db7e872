//! Sanitizers and valgrind find nothing in a correct program, and still find a program's own bugs.
//! Each program is the first of its fabric, and so also starts the daemon.

use anyverbs_rig::{Cmd, Hosts, Link, Output, Result};

use self::Checker::*;
use crate::support::{ANYVERBS, assert_passed, source, start_ends};

#[derive(Clone, Copy, Debug)]
enum Checker {
    Sanitizer(&'static str),
    Valgrind(&'static str),
}

const ADDRESS: Checker = Sanitizer("-fsanitize=address");
const THREAD: Checker = Sanitizer("-fsanitize=thread");
const MEMCHECK: Checker = Valgrind("--leak-check=full");
const HELGRIND: Checker = Valgrind("--tool=helgrind");
const DRD: Checker = Valgrind("--tool=drd");

on_both_links! {
    address_sanitizer_finds_nothing => finds_nothing(ADDRESS);
    thread_sanitizer_finds_nothing => finds_nothing(THREAD);
    memcheck_finds_nothing => finds_nothing(MEMCHECK);
    helgrind_finds_nothing => finds_nothing(HELGRIND);
    drd_finds_nothing => finds_nothing(DRD);
}

impl Checker {
    /// The program under this checker, to which the name of a case is to be added.
    fn command(self, hosts: &Hosts) -> Result<Cmd> {
        match self {
            Sanitizer(flags) => {
                let program = hosts.stage.path().join("sanitized");
                let cc = Cmd::line(&format!("cc -g -pthread {flags} -o")).arg(&program);
                cc.arg(source("checkers")).args(["-libverbs", "-lrdmacm"]).run()?;
                Ok(Cmd::new(program))
            }
            Valgrind(tool) => {
                let program = hosts.stage.compile(source("checkers"))?;
                Ok(Cmd::line("valgrind -q --error-exitcode=9").arg(tool).arg(program))
            }
        }
    }
}

#[track_caller]
fn assert_silent(output: &Output) {
    assert!(output.stdout == "passed\n" && output.stderr.is_empty(), "{output}");
}

fn finds_nothing(link: Link, checker: Checker) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    let program = checker.command(&hosts)?;
    let outputs = start_ends(&hosts, program.clone().arg("correct"))?.finish()?;
    assert_passed(&outputs);
    assert_silent(&outputs.server);
    assert_silent(&outputs.client);
    assert_silent(&hosts.server.on_device(program.arg("left_open")).run()?);
    Ok(())
}

/// Each of the cases fails, with a report that has this text.
fn reports(checker: Checker, bugs: &[(&str, &str)]) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let program = checker.command(&hosts)?;
    for (case, text) in bugs {
        let output = hosts.server.on_device(program.clone().arg(case)).output()?;
        assert!(!output.succeeded() && output.contains(text), "{checker:?} {case}: {output}");
    }
    Ok(())
}

#[test]
fn address_sanitizer_reports_the_programs_bugs() -> Result<()> {
    let bugs = [
        ("read_overflow", "heap-buffer-overflow"),
        ("inline_overflow", "heap-buffer-overflow"),
        ("use_after_destroy", "heap-use-after-free"),
        ("leak", "Direct leak"),
    ];
    reports(ADDRESS, &bugs)
}

#[test]
fn memcheck_reports_the_programs_bugs() -> Result<()> {
    let bugs = [
        ("read_overflow", "points to unaddressable byte"),
        ("inline_overflow", "Invalid read"),
        ("use_after_destroy", "Invalid read"),
        ("leak", "definitely lost"),
        ("unwritten_bytes", "depends on uninitialised value"),
    ];
    reports(MEMCHECK, &bugs)
}

#[test]
fn race_detectors_report_a_race_between_threads_that_call_verbs() -> Result<()> {
    reports(THREAD, &[("race", "data race")])?;
    reports(HELGRIND, &[("race", "Possible data race")])?;
    reports(DRD, &[("race", "Conflicting")])
}

#[test]
fn thread_sanitizer_sees_the_calls_that_our_hooks_pass_on() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let program = THREAD.command(&hosts)?.arg("ordered_by_a_pipe");
    assert_silent(&hosts.server.on_device(program).run()?);
    Ok(())
}

/// Clang links the runtime into the program by default, and exports its interface. The runtime's hooks
/// then run before ours.
#[test]
fn sanitizers_that_are_linked_into_the_program_find_nothing() -> Result<()> {
    finds_nothing(Link::SharedMemory, Sanitizer("-fsanitize=address -static-libasan"))?;
    finds_nothing(Link::SharedMemory, Sanitizer("-fsanitize=thread -static-libtsan -rdynamic"))
}

/// A script that is unaware of anyverbs replaces the options that `anyverbs run` has set.
#[test]
fn address_sanitizer_runs_with_the_callers_own_options() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let program = ADDRESS.command(&hosts)?.arg("left_open");
    let script = program.within(Cmd::line("env ASAN_OPTIONS=detect_leaks=1"));
    assert_silent(&hosts.server.on_device(script).run()?);
    Ok(())
}
