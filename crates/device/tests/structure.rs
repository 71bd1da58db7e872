//! The crate's files form layers, its types hide their state, and the engine does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The source of each module without its comments, by the module's path. `lib.rs` only exports.
fn modules() -> BTreeMap<String, String> {
    fn read(folder: &Path, path: &str, into: &mut BTreeMap<String, String>) {
        for file in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = file.file_stem().unwrap().to_str().unwrap();
            let path = if name == "mod" { path.into() } else { format!("{path}::{name}") };
            if file.is_dir() {
                read(&file, &path, into);
            } else if name != "lib" {
                let source = fs::read_to_string(&file).unwrap();
                let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
                into.insert(path, code.collect::<Vec<_>>().join("\n"));
            }
        }
    }
    let mut modules = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "crate", &mut modules);
    modules
}

/// The modules that each one names.
fn imports() -> BTreeMap<String, BTreeSet<String>> {
    let modules = modules();
    let named_in = |source: &str| {
        let mut paths = Vec::new();
        for (at, _) in source.match_indices("crate::") {
            let is_path = |it: char| it.is_alphanumeric() || "_:".contains(it);
            let (path, rest) = source[at..].split_at(source[at..].find(|it| !is_path(it)).unwrap());
            match rest.strip_prefix('{').and_then(|rest| rest.split_once('}')) {
                Some((list, _)) => {
                    paths.extend(list.split(',').map(|it| format!("{path}{}", it.trim())))
                }
                None => paths.push(path.into()),
            }
        }
        let module_of = |path: String| {
            let is_in = |module: &&String| format!("{path}::").starts_with(&format!("{module}::"));
            let module = modules.keys().rfind(is_in);
            module.unwrap_or_else(|| panic!("{path} goes through an export of lib.rs")).clone()
        };
        paths.into_iter().map(module_of).collect()
    };
    modules.iter().map(|(module, source)| (module.clone(), named_in(source))).collect()
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    for (module, source) in modules() {
        let product = source.split("#[cfg(test)]").next().unwrap();
        assert!(!product.contains("super::"), "{module} hides an import from this test");
    }
    let mut left = imports();
    assert!(left.len() > 50 && left["crate::shell::device"].contains("crate::engine::endpoint"));
    while let Some(leaf) = left.keys().find(|it| left[*it].iter().all(|it| !left.contains_key(it)))
    {
        left.remove(&leaf.clone());
    }
    assert!(left.is_empty(), "there is a circle among {:#?}", left.keys());
}

/// The items of a source that begin with `start`, each up to its closing brace.
fn items<'a>(source: &'a str, start: &'a str) -> impl Iterator<Item = &'a str> {
    source.match_indices(start).filter_map(|(at, _)| Some(source[at..].split_once("\n}")?.0))
}

/// What is only handed from one place to another, such as a spec, a report or a message, may show its fields. The
/// settings are such records too, although they are built in steps.
#[test]
fn no_type_with_changing_state_has_a_public_field() {
    let modules = modules();
    let mut records = 0;
    for (module, source) in modules.iter().filter(|it| !it.0.starts_with("crate::settings")) {
        for definition in
            items(source, " struct ").filter(|it| it.lines().next().unwrap().ends_with('{'))
        {
            if !definition.contains("\n    pub") {
                continue;
            }
            let name = definition.split([' ', '<']).nth(2).unwrap();
            let is_its_impl =
                |it: &&str| it.lines().nth(1).unwrap().split([' ', '<']).any(|it| it == name);
            let mut impls = modules.values().flat_map(|it| items(it, "\nimpl")).filter(is_its_impl);
            let changes = impls.any(|it| it.contains("&mut self"))
                || ["Atomic", "Cell<", "Lock<", "Mutex<"].iter().any(|it| definition.contains(it));
            assert!(!changes, "{module}::{name}");
            records += 1;
        }
    }
    assert!(records > 20);
}

#[test]
fn the_engine_knows_no_clock_thread_file_or_diagnostics() {
    let forbidden = [
        "Instant",
        "SystemTime",
        "Mutex",
        "std::thread",
        "std::fs",
        "rustix::",
        "report(",
        "crate::logging",
        "crate::diag",
        "crate::shell",
    ];
    let modules = modules();
    let engine = modules.iter().filter(|(module, _)| module.starts_with("crate::engine"));
    assert!(engine.clone().count() > 30);
    for (module, source) in engine {
        let source = source.replace("rustix::io::Errno", "");
        assert_eq!(forbidden.iter().find(|word| source.contains(*word)), None, "in {module}");
        // Only what several endpoints share is behind a lock.
        let may_lock = module.contains("::endpoints") || module.ends_with("objects::common");
        assert!(
            may_lock || !source.contains("Lock<") || module.ends_with("siblings"),
            "in {module}"
        );
    }
}
