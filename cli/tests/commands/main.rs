//! Runs the `outrigger` program as a user does.

mod demo;

use std::path::Path;
use std::process::{Command, Output, Stdio};

/// The program, in `folder`, on the CPU back end.
fn outrigger(folder: &Path, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_outrigger"));
    command.current_dir(folder).args(args.split_whitespace()).stdin(Stdio::null());
    command.env("OUTRIGGER_BACKEND", "cpu");
    command
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Returns what the command printed on standard output.
#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {status}\n{}{}", text(&stdout), text(&stderr));
    text(&stdout)
}

/// The command must end with one line of error that has `cause` in it.
#[track_caller]
fn fails(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let stderr = text(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{command:?}: {stderr}");
    // A slow machine may show progress first.
    let lines: Vec<_> = stderr.lines().filter(|line| !line.ends_with("B/s")).collect();
    let named = matches!(lines[..], [line] if line.starts_with("error: ") && line.contains(cause));
    assert!(named, "{command:?} should name {cause:?}: {stderr}");
}

/// The names in `folder`, hidden ones too, in order.
fn listing(folder: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<std::fs::DirEntry>| entry.unwrap().file_name();
    let mut names: Vec<_> =
        folder.read_dir().unwrap().map(|entry| name(entry).into_string().unwrap()).collect();
    names.sort();
    names
}

/// The writing end of a pipe whose reader has gone.
fn closed_pipe() -> Stdio {
    std::io::pipe().unwrap().1.into()
}
