//! Programs that have nothing to do with RDMA behave as they do without `anyverbs run`.

use std::fs;
use std::path::Path;

use anyverbs_rig::{Cmd, Hosts, Link, Result, Stage};

use crate::support::ANYVERBS;

const PYTHON: &str = r#"
import concurrent.futures as futures, ctypes, hashlib, os, signal, socket, sqlite3, subprocess

def child(number):
    return subprocess.run(["sh", "-c", f"echo {number}; exit 3"], capture_output=True, text=True).stdout

with futures.ThreadPoolExecutor(8) as pool:
    print(hashlib.sha256("".join(pool.map(child, range(64))).encode()).hexdigest())
with futures.ProcessPoolExecutor(3) as pool:
    print(sum(pool.map(abs, range(-100, 0))))
print(subprocess.run(["sh", "-c", "kill -SEGV $$"]).returncode, signal.getsignal(signal.SIGSEGV))
print(ctypes.CDLL("libc.so.6").abs(-4), sqlite3.connect(":memory:").execute("select 6 * 7").fetchall())
print(socket.if_nameindex(), sorted(os.listdir("/proc/self/fd")))
"#;

/// With an argument, this program opens the device first, whose fault handler then runs before Go's.
const GO: &str = r#"package main

// #cgo LDFLAGS: -libverbs
// #include <infiniband/verbs.h>
import "C"
import ("fmt"; "os"; "os/exec"; "runtime")

func fault(results chan bool) {
	defer func() { _, isFault := recover().(runtime.Error); results <- isFault }()
	var nowhere *int
	runtime.GC()
	*nowhere = 1
}

func main() {
	if len(os.Args) > 1 && C.ibv_open_device(*C.ibv_get_device_list(nil)) == nil { os.Exit(1) }
	results, recovered := make(chan bool), 0
	for i := 0; i < 50; i++ { go fault(results) }
	for i := 0; i < 50; i++ { if <-results { recovered++ } }
	text, err := exec.Command("echo", "child").Output()
	fmt.Println(recovered, string(text), err)
}
"#;

/// Checks that `cmd` prints the same with and without `anyverbs run`, and returns its output.
fn alike(hosts: &Hosts, cmd: Cmd) -> Result<String> {
    let plain = hosts.server.plain(cmd.clone()).as_nobody().run()?;
    let preloaded = hosts.server.on_device(cmd).run()?;
    assert_eq!((&preloaded.stdout, &preloaded.stderr), (&plain.stdout, &plain.stderr));
    Ok(plain.stdout)
}

#[test]
fn python_with_threads_and_subprocesses_and_with_jemalloc() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let python = Cmd::line("/usr/bin/python3 -c").arg(PYTHON);
    for python in [python.clone(), python.env("LD_PRELOAD", "libjemalloc.so.2")] {
        assert!(alike(&hosts, python)?.contains("\n5050\n-11 0\n4 [(42,)]\n"));
    }
    Ok(())
}

#[test]
fn gos_runtime_also_with_the_device_open() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let [source, program, cache] =
        ["main.go", "main", "cache"].map(|it| hosts.stage.path().join(it));
    fs::write(&source, GO)?;
    Cmd::line("go build -o")
        .args([&program, &source])
        .env("GOCACHE", cache)
        .under(ANYVERBS)
        .run()?;
    let printed = alike(&hosts, Cmd::new(&program))?;
    assert_eq!(printed, "50 child\n <nil>\n");
    assert_eq!(hosts.server.on_device(Cmd::new(&program).arg("open")).run()?.stdout, printed);
    Ok(())
}

/// The compiler loads a procedural macro with `dlopen` and `dlsym`.
#[test]
fn a_cargo_build_makes_the_same_program() -> Result<()> {
    let stage = Stage::new()?;
    for (name, text) in [
        ("Cargo.toml", "[package]\nname = 'one'\nedition = '2024'\n[lib]\nproc-macro = true"),
        ("build.rs", r#"fn main() { println!("cargo::rustc-env=WORD=built") }"#),
        (
            "src/lib.rs",
            "use proc_macro::*; #[proc_macro] pub fn same(all: TokenStream) -> TokenStream { all }",
        ),
        ("src/main.rs", r#"fn main() { one::same!(print!(env!("WORD"))) }"#),
    ] {
        fs::create_dir_all(stage.path().join("src"))?;
        fs::write(stage.path().join(name), text)?;
    }
    let (cargo, target) = (Path::new(env!("CARGO")), stage.path().join("target"));
    let run = Cmd::new(cargo).args(["run", "--quiet", "--offline", "--manifest-path"]);
    let run = run.arg(stage.path().join("Cargo.toml")).env("RUSTC", cargo.with_file_name("rustc"));
    let build = |run: Cmd| -> Result<Vec<u8>> {
        let output = run.env("CARGO_TARGET_DIR", &target).env("CARGO_INCREMENTAL", "0").run()?;
        assert_eq!((&*output.stdout, &*output.stderr), ("built", ""));
        let program = fs::read(target.join("debug/one"))?;
        fs::remove_dir_all(&target)?;
        Ok(program)
    };
    assert!(build(run.clone())? == build(run.under(ANYVERBS))?, "the programs differ");
    Ok(())
}
