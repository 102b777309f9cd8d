//! Dependencies point one way: down the table in docs/architecture.md.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => path.extension().is_some_and(|ending| ending == "rs").then(|| path.to_owned()).into_iter().collect(),
    }
}

/// The top-level modules after each `crate::`.
fn used_by(source: &str) -> Vec<&str> {
    let paths = source.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split('}').next().unwrap().split(',').map(str::trim).collect(),
        None => vec![rest],
    });
    paths
        .map(|path| path.split(|c: char| !c.is_alphanumeric()).next().unwrap())
        .filter(|name| !name.is_empty())
        .collect()
}

#[test]
fn a_module_uses_only_those_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manual = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let rows = manual
        .split("## Layers")
        .nth(1)
        .unwrap()
        .split("\n## ")
        .next()
        .unwrap()
        .lines()
        .filter(|line| line.starts_with("| `"));
    let modules = rows.enumerate().flat_map(|(depth, row)| {
        row.split('|').nth(1).unwrap().split(',').map(move |name| (name.trim_matches([' ', '`', '/']), depth))
    });
    let depths: BTreeMap<_, _> = modules.collect();

    let mut upward = Vec::new();
    for file in [sources(&root.join("src")), sources(&root.join("phases"))].concat() {
        let inside = file.strip_prefix(root.join("src")).or(file.strip_prefix(root)).unwrap();
        let module = inside.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        let source = fs::read_to_string(&file).unwrap();
        let is_allowed = |used: &&str| ["lib", "main", used].contains(&module) || depths[used] > depths[module];
        upward.extend(
            used_by(&source)
                .into_iter()
                .filter(|used| !is_allowed(used))
                .map(|used| format!("{} uses {used}", inside.display())),
        );
    }
    assert_eq!(upward, [""; 0]);
}
