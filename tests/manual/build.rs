//! Makes each page the documentation of a module, so that a new page is tested without being listed.
//!
//! A Rust block with a `main` is run. Any other is a fragment, which is compiled as the body of a
//! function that has a `comm`, and whatever `given/PAGE.rs.in` declares. A block that starts with
//! `// src/NAME.rs` is a module of the library `ring`, which the page's next program uses.

use std::path::{Path, PathBuf};
use std::{env, fs};

const PRELUDE: &str = "#[allow(unused)] use outrigger::*;
fn main() {}
fn fragment(comm: Communicator) -> std::result::Result<(), Box<dyn std::error::Error>> {
fn given<T>() -> T { unreachable!() }";

fn main() {
    let (root, out) = (Path::new("../.."), PathBuf::from(env::var_os("OUT_DIR").unwrap()));
    // A package of this crate has no pages beside it.
    let files = root.join("docs").read_dir().into_iter().flatten().map(|it| it.unwrap().path());
    let pages = files.chain([root.join("README.md")]);
    let mut modules = String::new();
    for page in pages.filter(|page| page.exists() && page.extension().is_some_and(|it| it == "md"))
    {
        let stem = page.file_stem().unwrap().to_string_lossy();
        let given = fs::read_to_string(format!("given/{stem}.rs.in")).unwrap_or_default();
        let tests = out.join(page.file_name().unwrap());
        fs::write(&tests, doctests(&fs::read_to_string(&page).unwrap(), &given)).unwrap();
        let name = stem.to_lowercase().replace(|it: char| !it.is_ascii_alphanumeric(), "_");
        modules += &format!("#[doc = include_str!({tests:?})]\nmod r#{name} {{}}\n");
    }
    fs::write(out.join("pages.rs"), modules).unwrap();
    for input in ["../../README.md", "../../docs", "given"] {
        println!("cargo:rerun-if-changed={input}");
    }
}

fn doctests(page: &str, given: &str) -> String {
    let blocks = page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    let mut modules = String::new();
    let test = |(info, code): (&str, &str)| {
        let module = code.strip_prefix("// src/").and_then(|rest| rest.split_once(".rs\n"));
        match (code.contains("fn main("), module) {
            (true, _) => {
                let mode = if info.contains("no_run") { "no_run" } else { "" };
                format!("```{mode}\nmod ring {{{}}}\n{code}```\n\n", std::mem::take(&mut modules))
            }
            (false, Some((name, code))) => {
                modules += &format!("pub mod {name} {{\n{code}}}\n");
                String::new()
            }
            _ => format!("```no_run\n{PRELUDE}\n{given}{{\n{code}}}\nOk(()) }}\n```\n\n"),
        }
    };
    blocks.filter(|(info, _)| info.starts_with("rust")).map(test).collect()
}
