//! The oldest glibc and kernel that anyverbs supports.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyverbs_rig::{Cmd, Hosts, Link, Result, conda};

use crate::support::{ANYVERBS, assert_passed, case, source, start_ends};

on_both_links! {
    programs_work_without_what_linux_has_gained_since_4_18 => older_kernel();
}

fn sysroot(version: &str) -> Result<PathBuf> {
    let prefix = conda::environment(&[&format!("sysroot_linux-64={version}")])?;
    Ok(prefix.join("x86_64-conda-linux-gnu/sysroot"))
}

/// Builds a program that runs on this release of glibc, with conda-forge's rdma-core.
fn compile(hosts: &Hosts, version: &str, name: &str, options: &str) -> Result<PathBuf> {
    let (root, rdma) = (sysroot(version)?, conda::environment(&["rdma-core=65"])?);
    let (root, rdma, program) = (root.display(), rdma.display(), hosts.stage.path().join(name));
    // An RPATH, unlike a RUNPATH, also serves the libraries that the program loads.
    let cc = format!(
        "cc -O1 -pthread --sysroot={root} -B{root}/usr/lib64 -L{root}/lib64 -I{rdma}/include
         -L{rdma}/lib -Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2
         -Wl,--disable-new-dtags,-rpath,{root}/lib64:{rdma}/lib -Wl,--allow-shlib-undefined"
    );
    let libraries = format!("{options} -libverbs -lrdmacm -ldl -o");
    Cmd::line(&cc).arg(source(name)).args(libraries.split_whitespace()).arg(&program).run()?;
    Ok(program)
}

fn works_on_glibc(version: &str) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let build = |name| compile(&hosts, version, name, "").map(Cmd::new);
    for option in ["-DOLD", "-DNEW"] {
        let versions = Cmd::new(compile(&hosts, version, "versions", option)?);
        let plain = versions.run()?;
        assert_eq!(plain.stderr.trim(), version);
        assert_eq!(versions.under(ANYVERBS).run()?.stdout, plain.stdout);
    }

    let sysfs = build("sysfs")?;
    for name in [
        "a_path_can_be_spelt_in_any_way",
        "every_call_gives_the_same_status",
        "listings_have_our_files_beside_the_real_ones",
        "walks_are_those_of_libc",
    ] {
        assert_eq!(hosts.server.on_device(sysfs.clone().arg(name)).run()?.stdout, "passed\n");
    }
    let library = crate::pinning::library_with_data(&hosts)?;
    for (program, name) in [
        (build("transfer")?, "rc_messages"),
        (build("connections")?, "rejections"),
        // The hooks know how each release's `free` gives pages back.
        (build("pinning")?.env("LIBRARY", library), "every_release"),
    ] {
        assert_passed(&start_ends(&hosts, program.arg(name))?.finish()?);
    }
    Ok(())
}

#[test]
fn programs_work_on_glibc_2_28() -> Result<()> {
    works_on_glibc("2.28")
}

#[test]
fn programs_work_on_glibc_2_34() -> Result<()> {
    works_on_glibc("2.34")
}

/// The command must be buildable on a system with glibc 2.28.
#[test]
fn the_command_needs_no_function_that_glibc_2_28_lacks() -> Result<()> {
    let names = |nm: Cmd, kinds: &str| -> Result<BTreeSet<String>> {
        let table = nm.run()?.stdout;
        let rows = table.lines().map(|line| line.rsplit(' ').take(2).collect::<Vec<_>>());
        let wanted = rows.filter(|row| row.len() == 2 && kinds.contains(row[1]));
        Ok(wanted.filter_map(|row| row[0].split('@').next().map(String::from)).collect())
    };
    let root = sysroot("2.28")?;
    let shared = ["libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "ld-2.28.so"];
    let nm = Cmd::line("nm --dynamic").args(shared.map(|it| root.join("lib64").join(it)));
    let mut offered = names(nm, "TWiBDV")?;
    offered.extend(names(Cmd::new("nm").arg(root.join("usr/lib64/libc_nonshared.a")), "TW")?);
    let needed = names(Cmd::line("nm --dynamic").arg(ANYVERBS), "U")?;
    let missing =
        Vec::from_iter(needed.difference(&offered).filter(|it| !it.starts_with("_Unwind")));
    assert!(needed.contains("malloc") && missing.is_empty(), "{missing:?}");
    Ok(())
}

#[test]
fn the_doctor_knows_which_glibc_and_kernel_will_do() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let doctor = || hosts.server.tool("doctor");
    let output = doctor().arg(compile(&hosts, "2.28", "versions", "")?).run()?;
    assert!(output.contains("can be preloaded") && output.contains("ok      kernel"), "{output}");
    let output = doctor().arg(compile(&hosts, "2.17", "versions", "-std=gnu11")?).output()?;
    assert!(output.code() == Some(1) && output.contains("needs glibc 2.28"), "{output}");

    let output = doctor().within(Cmd::line("setarch --uname-2.6")).output()?;
    assert!(output.code() == Some(1) && output.contains("needs Linux 4.18"), "{output}");
    let output = doctor().within(Cmd::new(hosts.stage.compile(source("older_kernel"))?)).run()?;
    assert!(output.contains("advice  kernel") && output.contains("UDP_GRO is missing"), "{output}");
    Ok(())
}

fn older_kernel(link: Link) -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, link)?;
    let filter = Cmd::new(hosts.stage.compile(source("older_kernel"))?);
    for (program, name) in [
        ("transfer", "rc_messages"),
        ("transfer", "watched_writes"),
        ("connections", "rejections"),
        ("pinning", "releases_that_copy"),
        ("pending_acks", "polled_sends"),
        ("rds_pair", "rdma"),
    ] {
        let case = case(&hosts.stage, program, name)?.within(filter.clone());
        assert_passed(&start_ends(&hosts, case)?.finish()?);
    }
    Ok(())
}
