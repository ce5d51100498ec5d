//! Lists the dashboard's files, so that they are embedded in the binary.

use std::path::Path;
use std::{env, fs, io};

const FILES: [&str; 5] = ["index.html", "icon.svg", "style.css", "print.css", "main.js"];
const FOLDERS: [&str; 4] = ["lib", "components", "views", "vendor"];

fn main() -> io::Result<()> {
    let mut names = Vec::from(FILES.map(String::from));
    for folder in FOLDERS {
        println!("cargo::rerun-if-changed=dashboard/{folder}");
        for file in fs::read_dir(Path::new("dashboard").join(folder))? {
            let name = file?.file_name().to_string_lossy().into_owned();
            names.extend((!name.starts_with('.')).then(|| format!("{folder}/{name}")));
        }
    }
    names.sort();
    let entry = |name: &String| {
        format!(r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/dashboard/", {name:?}))),"#)
    };
    let out = env::var_os("OUT_DIR").ok_or_else(|| io::Error::other("cargo sets OUT_DIR"))?;
    fs::write(
        Path::new(&out).join("dashboard.rs"),
        format!("&[{}]", String::from_iter(names.iter().map(entry))),
    )
}
