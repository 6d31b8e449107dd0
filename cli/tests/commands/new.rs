//! `outrigger new`. `cargo xtask package` builds and runs what it writes.

use crate::{fails, listing, outrigger, succeeds};
use std::fs;
use std::path::Path;

fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap()
}

#[test]
fn a_project_is_named_after_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    succeeds(&mut outrigger(folder.path(), "new a/My-Ring/ --git git@example.com:me/outrigger"));
    let project = &folder.path().join("a/My-Ring");
    let manifest = read(project, "Cargo.toml");
    for line in [
        "name = \"My-Ring\"",
        "name = \"my_ring\"",
        "outrigger = { git = \"ssh://git@example.com/me/outrigger\" }",
    ] {
        assert!(manifest.lines().any(|it| it == line), "{manifest}");
    }
    assert!(read(project, "src/main.rs").contains("use my_ring::shift;"));

    let empty = &folder.path().join("empty");
    fs::create_dir_all(empty.join(".git")).unwrap();
    succeeds(&mut outrigger(empty, "new ."));
    assert!(read(empty, "Cargo.toml").contains("name = \"empty\""));
}

#[test]
fn a_path_stays_text_and_becomes_absolute() {
    let folder = tempfile::tempdir().unwrap();
    let top = folder.path().canonicalize().unwrap();
    let odd = "a \"b\" #{host}";
    for part in ["host", "device", "build"] {
        fs::create_dir_all(top.join(odd).join(part)).unwrap();
        fs::write(top.join(odd).join(part).join("Cargo.toml"), "").unwrap();
    }
    succeeds(outrigger(&top, "new one --path").arg(odd));
    let line = format!(r#"outrigger = {{ path = "{}/a \"b\" #{{host}}/host" }}"#, top.display());
    assert!(read(&top, "one/Cargo.toml").contains(&line), "{line}");
    succeeds(outrigger(&top, "new two --git").arg(odd));
    assert!(read(&top, "two/Cargo.toml").contains("/a%20%22b%22%20%23%7Bhost%7D\" }"));
}

#[test]
fn mistakes_are_named_and_nothing_is_written() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("mine")).unwrap();
    fs::write(folder.path().join("mine/build.rs"), "mine").unwrap();
    for (args, cause) in [
        ("mine", "not empty"),
        ("mine/build.rs/inner", "Not a directory"),
        ("3d", "start with a letter"),
        ("a.b", "cannot name a package"),
        ("loop", "uses that word"),
        ("outrigger-device", "uses that word"),
        ("fine --path missing", "cannot find \"missing\""),
        ("fine --path mine", "not the top of a checkout"),
        ("fine --git missing", "neither a git URL nor a folder"),
    ] {
        fails(&mut outrigger(folder.path(), &format!("new {args}")), cause);
    }
    assert_eq!(listing(folder.path()), ["mine"]);
    assert_eq!(read(folder.path(), "mine/build.rs"), "mine");
}
