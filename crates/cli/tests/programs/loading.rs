//! Getting the library into a program: beside other tools, by name, and where it cannot be done.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyverbs_rig::{Cmd, Hosts, Link, Result, Stage};

use crate::support::{ANYVERBS, assert_passed, source, start_ends};

/// Functions of libibverbs that touch no device and none of its objects, and so are left to it.
const STOCK: &str = "
    ibv_event_type_str ibv_node_type_str ibv_port_state_str ibv_wc_status_str
    ibv_rate_to_mbps ibv_rate_to_mult mbps_to_ibv_rate mult_to_ibv_rate
    ibv_copy_ah_attr_from_kern ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern
    ibv_copy_qp_attr_from_kern ibv_get_sysfs_path ibv_read_sysfs_file
    ibv_dofork_range ibv_dontfork_range ibv_register_driver";

cases! {
    "lookups":
        a_verb_found_by_name_is_the_devices
        other_lookups_are_answered_as_before
        loopback_gets_an_alias_once_the_device_is_open
        recent_verbs_work;
}

fn public_functions(library: &str) -> Result<BTreeSet<String>> {
    let table = Cmd::line("nm --dynamic --defined-only").arg(library.trim()).run()?.stdout;
    let symbols = table.lines().filter_map(|line| Some(line.split_once(" T ")?.1));
    let public = symbols.filter(|symbol| !symbol.contains("PRIVATE"));
    Ok(public.filter_map(|symbol| symbol.split('@').next()).map(String::from).collect())
}

#[test]
fn every_public_function_of_libibverbs_is_replaced_or_needs_no_device() -> Result<()> {
    let installed = Cmd::line("cc --print-file-name=libibverbs.so.1").run()?.stdout;
    let preloaded = Cmd::line("printenv LD_PRELOAD").under(ANYVERBS).run()?.stdout;
    let (theirs, ours) = (public_functions(&installed)?, public_functions(&preloaded)?);
    let left: BTreeSet<_> = theirs.difference(&ours).map(String::as_str).collect();
    assert_eq!(left, STOCK.split_whitespace().collect());
    Ok(())
}

/// Runs both ends of a transfer as `tool`'s last arguments.
fn transfers_under(hosts: &Hosts, tool: Cmd) -> Result<()> {
    let outputs = start_ends(hosts, tool.arg("datagrams"))?.finish()?;
    assert_passed(&outputs);
    assert!(!outputs.client.contains("anyverbs:"), "{outputs}");
    Ok(())
}

#[test]
fn a_program_works_under_gdb() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let gdb = Cmd::line("gdb -batch -return-child-result -ex run --args");
    transfers_under(&hosts, gdb.arg(hosts.stage.compile(source("transfer"))?))
}

#[test]
fn the_callers_preloaded_library_stays() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let preloading = |cmd: Cmd| cmd.env("LD_PRELOAD", "libjemalloc.so.2 libm.so.6");
    let maps = hosts.server.on_device(preloading(Cmd::line("cat /proc/self/maps"))).run()?;
    assert!(["libjemalloc", "libm.so", "libanyverbs"].iter().all(|it| maps.contains(it)), "{maps}");
    transfers_under(&hosts, preloading(Cmd::new(hosts.stage.compile(source("transfer"))?)))
}

#[test]
fn a_real_devices_files_are_hidden_until_the_library_is_left_out() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let card =
        r#"mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_7; exec "$@""#;
    let machine = Cmd::line("unshare --mount sh -ec").args([card, "sh"]);
    let list = "ls /sys/class/infiniband; env -u LD_PRELOAD ls /sys/class/infiniband";
    let output = hosts.server.on_device(Cmd::line("sh -c").arg(list)).within(machine).run()?;
    assert_eq!(output.stdout, "anyverbs0\nmlx5_7\n");
    Ok(())
}

/// A program that prints `ran`.
fn trivial(stage: &Stage, name: &str, flags: &str) -> Result<PathBuf> {
    let (source, program) = (stage.path().join("trivial.c"), stage.path().join(name));
    fs::write(&source, "int puts(const char *); int main(void) { return puts(\"ran\") < 0; }")?;
    Cmd::line(&format!("cc {flags} -o")).arg(&program).arg(source).run()?;
    Ok(program)
}

#[test]
fn a_program_that_cannot_be_preloaded_gets_a_warning_and_still_runs() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let stage = &hosts.stage;
    let with_mode = |name, mode| -> Result<PathBuf> {
        let program = trivial(stage, name, "")?;
        Cmd::new("chmod").arg(mode).arg(&program).run().map(|_| program)
    };
    let (fixed, script) = (trivial(stage, "one", "-static")?, stage.path().join("script"));
    fs::write(stage.path().join("text"), format!("#! {} -x\n", fixed.display()))?;
    Cmd::line("install -m 755").arg(stage.path().join("text")).arg(&script).run()?;
    for (program, cause) in [
        (fixed, Some("statically linked")),
        (script, Some("statically linked")),
        (trivial(stage, "two", "-static-pie")?, Some("statically linked")),
        (with_mode("three", "u+s")?, Some("is setuid")),
        (with_mode("four", "g+s")?, Some("is setgid")),
        (trivial(stage, "five", "")?, None),
    ] {
        let output = hosts.server.on_device(Cmd::new(&program)).run()?;
        assert_eq!(output.stdout, "ran\n");
        assert!(cause.map_or(output.stderr.is_empty(), |it| output.contains(it)), "{output}");
    }
    let musl = trivial(stage, "six", "-Wl,--dynamic-linker=/nonexistent/ld-musl-x86_64.so.1")?;
    let output = Cmd::new(musl).under(ANYVERBS).output()?;
    assert!(output.contains("linked with musl"), "{output}");
    Ok(())
}
