//! Checks the layering of the source: a folder imports only from lower layers, and imports between files form no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex::Regex;

/// Each crate's folders, lowest layer first. Folders joined by `|` share a layer and may not import each other.
const LAYERS: [(&str, &str); 4] = [
    ("dataflow", "model format store counts operators plan runtime"),
    ("engine", "env format wal|lsm archive|shared_log shard|query cluster billing service"),
    ("connectors", "formats|http kafka|client source|sink"),
    ("serve", "http routes server"),
];

/// The modules whose only allowed import from the workspace's other crates is the dataflow's `model`.
const MODEL_ONLY: [&str; 3] = ["batch", "fraud", "connectors::formats"];

/// Restricted dependencies, each with the only crates that may use it.
const CONFINED: [(&str, &str); 4] = [
    ("timely", "dataflow"),
    ("differential_dataflow", "dataflow"),
    ("warp", "serve"),
    ("clicktally_batch", "app experiments"),
];

/// The code of each module, by a path such as `engine::lsm::merge`, without comments, strings and tests.
struct Modules(BTreeMap<String, String>);

impl Modules {
    fn read() -> Self {
        let (root, mut modules) = (Path::new(env!("CARGO_MANIFEST_DIR")), BTreeMap::new());
        let noise = Regex::new(r##"//.*|'\\?"'|(?s:r#".*?"#)|(?s:"(?:[^"\\]|\\.)*")"##).unwrap();
        for name in
            ["app", "batch", "connectors", "dataflow", "engine", "experiments", "fraud", "serve", "cli"]
        {
            let source = root.join(if name == "cli" { "" } else { name }).join("src");
            let files = walkdir::WalkDir::new(&source).into_iter().map(|entry| entry.unwrap().into_path());
            for file in files.filter(|file| file.is_file() && !file.ends_with("tests.rs")) {
                let path = file.strip_prefix(&source).unwrap().with_extension("");
                let parts = path.iter().map(|part| part.to_str().unwrap());
                let parts =
                    [name].into_iter().chain(parts.filter(|part| !["mod", "lib", "main"].contains(part)));
                let text = std::fs::read_to_string(&file).unwrap();
                let code = noise.replace_all(text.split("#[cfg(test)]\nmod tests {").next().unwrap(), "");
                modules.insert(Vec::from_iter(parts).join("::"), code.into_owned());
            }
        }
        Self(modules)
    }

    /// Returns the module that defines what `path` names inside `module`, following re-exports.
    fn resolve(&self, module: &str, path: &str) -> Option<String> {
        let (first, rest) = path.split_once("::").unwrap_or((path, ""));
        let child = format!("{module}::{first}");
        let next = match first {
            "crate" => module.split("::").next()?,
            "super" => module.rsplit_once("::")?.0,
            "self" => module,
            _ if self.0.contains_key(&child) && !rest.is_empty() => &child,
            _ => first.strip_prefix("clicktally_")?,
        };
        Some(self.resolve(next, rest).unwrap_or_else(|| {
            let name = rest.split("::").next().unwrap_or_default();
            let exported =
                uses(&self.0[next], true).into_iter().find(|path| path.rsplit("::").next() == Some(name));
            let child = Some(format!("{next}::{name}")).filter(|child| self.0.contains_key(child));
            exported.and_then(|path| self.resolve(next, &path)).or(child).unwrap_or(next.to_owned())
        }))
    }

    /// Returns the other modules that a module imports from, or names in a path.
    fn imports(&self, module: &str) -> BTreeSet<String> {
        let body = Regex::new(r"\buse [^;]*;").unwrap().replace_all(&self.0[module], "");
        let inline = Regex::new(r"\w+(::\w+)+").unwrap();
        let paths =
            inline.find_iter(&body).map(|it| it.as_str().to_owned()).chain(uses(&self.0[module], false));
        paths.filter_map(|path| self.resolve(module, &path)).filter(|other| other != module).collect()
    }

    /// Returns a message for each forbidden import, each misplaced dependency and each module in a cycle.
    fn faults(&self) -> Vec<String> {
        let mut graph = BTreeMap::from_iter(self.0.keys().map(|module| (module, self.imports(module))));
        let mut faults = Vec::new();
        for (module, imports) in &graph {
            let forbidden = imports.iter().filter(|other| !may_import(module, other));
            faults.extend(forbidden.map(|other| format!("{module} imports {other}")));
            for (name, users) in CONFINED {
                if self.0[*module].contains(&format!("{name}::")) && !users.contains(folder(module).0) {
                    faults.push(format!("{module} names {name}"));
                }
            }
        }
        // Take away every module that imports none of those left, or that none of them imports. Only circles stay.
        while let Some(&end) = graph.keys().find(|&&module| {
            !graph[module].iter().any(|other| graph.contains_key(other))
                || !graph.values().any(|all| all.contains(module))
        }) {
            graph.remove(end);
        }
        faults.extend(graph.keys().map(|module| format!("{module} is in a circle")));
        faults
    }
}

/// Returns the paths in a module's re-exports, or in its other `use` declarations.
fn uses(code: &str, are_exports: bool) -> Vec<String> {
    static USE: std::sync::LazyLock<Regex> =
        std::sync::LazyLock::new(|| Regex::new(r"(pub(?:\(\w+\))? )?\buse ([^;]*);").unwrap());
    let mut paths = Vec::new();
    for found in USE.captures_iter(code).filter(|found| found.get(1).is_some() == are_exports) {
        let mut prefixes = vec![String::new()];
        for piece in found[2].split_inclusive(['{', '}', ',']).map(str::trim) {
            let name = piece.trim_end_matches(['{', '}', ',']).split(" as ").next().unwrap().trim();
            let path = format!("{}{name}", prefixes.last().unwrap());
            match piece.chars().last() {
                Some('{') => prefixes.push(path),
                end => {
                    paths.extend((!name.is_empty()).then_some(path));
                    prefixes.pop_if(|_| end == Some('}'));
                }
            }
        }
    }
    paths
}

/// Returns a module's crate and its top folder in that crate, which is empty for the crate's root.
fn folder(module: &str) -> (&str, &str) {
    let mut parts = module.split("::");
    (parts.next().unwrap(), parts.next().unwrap_or(""))
}

fn may_import(module: &str, other: &str) -> bool {
    let (ours, theirs) = (folder(module), folder(other));
    if ours.0 != theirs.0 {
        return theirs == ("dataflow", "model") || !MODEL_ONLY.iter().any(|it| module.starts_with(it));
    }
    let Some((_, layers)) = LAYERS.iter().find(|(name, _)| *name == ours.0) else { return true };
    let layer = |folder| layers.split(' ').position(|layer| layer.split('|').any(|it| it == folder));
    ours == theirs || layer(theirs.1).zip(layer(ours.1)).is_some_and(|(theirs, ours)| theirs < ours)
}

#[test]
fn folders_keep_to_their_layers_and_no_files_form_a_circle() {
    assert_eq!(Modules::read().faults(), [""; 0]);
}

#[test]
fn an_import_from_above_a_circle_and_a_confined_crate_are_found() {
    let mut modules = Modules::read();
    for (module, code) in [
        ("dataflow::model::money", "use crate::{Event, runtime::Dataflow};"),
        ("batch", "fn f(_: clicktally_dataflow::Counts) {}"),
        ("engine::wal", "use crate::lsm::Disk; use warp::Filter;"),
    ] {
        *modules.0.get_mut(module).unwrap() += code;
    }
    let faults = modules.faults();
    for fault in [
        "dataflow::model::money imports dataflow::runtime::workers",
        "dataflow::model::money is in a circle",
        "batch imports dataflow::counts::sum",
        "engine::wal imports engine::lsm::disk",
        "engine::wal names warp",
    ] {
        assert!(faults.iter().any(|it| it == fault), "{fault} is not in {faults:?}");
    }
}
