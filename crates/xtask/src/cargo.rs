//! Calls back into cargo.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The root of the workspace.
pub const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// The cargo that started this task, at the root of the workspace.
pub fn command() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(WORKSPACE);
    cargo
}

/// The folder that cargo builds in.
pub fn target_folder() -> Result<PathBuf> {
    let output = command().args(["metadata", "--no-deps", "--format-version=1"]).output()?;
    let metadata: Value =
        serde_json::from_slice(&output.stdout).context("cargo metadata failed")?;
    metadata["target_directory"].as_str().map(PathBuf::from).context("cargo names no target folder")
}

/// Builds the release binary.
pub fn build_anyverbs() -> Result<PathBuf> {
    build("anyverbs", &["--package", "anyverbs-cli"])
}

/// Builds a program or a library for release.
pub fn build(name: &str, selection: &[&str]) -> Result<PathBuf> {
    build_with(name, &[&["--release"], selection].concat())
}

/// The path comes from cargo, since the target folder can be moved.
pub fn build_with(name: &str, selection: &[&str]) -> Result<PathBuf> {
    let output = command()
        .arg("build")
        .args(selection)
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit())
        .output()
        .context("cannot start cargo")?;
    ensure!(output.status.success(), "the build failed");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .map_while(Result::ok)
        .filter(|message| message["target"]["name"] == name)
        .find_map(|message| {
            let is_library = message["target"]["kind"][0] == "cdylib";
            let path = if is_library { &message["filenames"][0] } else { &message["executable"] };
            path.as_str().map(PathBuf::from)
        })
        .with_context(|| format!("cargo built nothing called {name}"))
}
