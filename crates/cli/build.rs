//! Builds the preload library, for the command to embed: `cargo install` delivers only executables.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("../..");
    // The outer build holds the lock on its own folder.
    let folder = out.ancestors().nth(4).expect("OUT_DIR lies in a target folder").join("preload");
    let profile = variable("PROFILE");

    let built = Command::new(variable("CARGO"))
        .args(["build", "--package", "anyverbs-preload", "--target"])
        .arg(&target)
        // Valgrind reports errors in Rust that is not optimised at all.
        .arg(if profile == "release" { "--release" } else { "--config=profile.dev.opt-level=1" })
        .arg("--target-dir")
        .arg(&folder)
        .current_dir(&workspace)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    assert!(built.expect("cargo runs").success(), "the preload library did not build");

    let library = folder.join(target).join(profile).join("libanyverbs_preload.so");
    let bytes = fs::read(&library).expect("the library was built");
    let mut hasher = DefaultHasher::new();
    hasher.write(&bytes);
    fs::write(out.join("preload.so"), bytes).expect("OUT_DIR is writable");
    println!("cargo::rustc-env=PRELOAD_HASH={:016x}", hasher.finish());

    let rule = fs::read_to_string(library.with_extension("d")).expect("cargo lists the sources");
    let sources = rule.split_once(": ").expect("the list is a make rule").1.replace("\\ ", "\0");
    let manifests = ["Cargo.toml", "Cargo.lock"].map(|name| workspace.join(name));
    for source in sources
        .split_whitespace()
        .map(|path| PathBuf::from(path.replace('\0', " ")))
        .chain(manifests)
    {
        println!("cargo::rerun-if-changed={}", source.display());
    }
}
