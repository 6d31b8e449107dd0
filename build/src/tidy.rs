//! Turns rustc's assembly into the PTX we ship: markers applied, comments gone, calls checked.
//!
//! Rust cannot put a directive on a kernel, so `#[kernel]` leaves a comment in its body.

use crate::error::Error;
use crate::symbols;

/// Followed by N; becomes `.maxntid N, 1, 1` on the kernel that holds it.
const MAX_THREADS: &str = "outrigger.maxntid";
/// Stays in the PTX: the host rewrites it at load, on GPUs that have the instruction.
const LAUNCH_DEPENDENTS: &str = "outrigger.launch_dependents";
/// The only functions that the driver supplies when it loads a module.
const SYSTEM_CALLS: [&str; 4] = ["vprintf", "malloc", "free", "__assertfail"];

/// The kernel that is being read.
struct Entry<'a> {
    name: &'a str,
    /// Where in the output its opening brace is, once that has been seen.
    body: Option<usize>,
    max_threads: Option<u32>,
}

pub(crate) fn tidy(assembly: &str) -> Result<String, Error> {
    let mut out = String::with_capacity(assembly.len());
    let mut entry: Option<Entry> = None;
    let mut depth = 0;
    for line in assembly.lines() {
        let (code, comment) = split_comment(line);
        if depth == 0 {
            check_defined(code)?;
            if let Some(name) = declared_name(code, ".entry") {
                entry = Some(Entry { name, body: None, max_threads: None });
            }
            if let Some(entry) = entry.as_mut().filter(|_| code.starts_with('{')) {
                entry.body = Some(out.len());
            }
        }
        push_code(&mut out, code, depth > isize::from(code == "}"));
        depth += code.matches('{').count() as isize - code.matches('}').count() as isize;

        if comment == LAUNCH_DEPENDENTS {
            out.push_str(&format!("\t// {LAUNCH_DEPENDENTS}\n"));
        } else if let Some(count) = comment.strip_prefix(MAX_THREADS) {
            limit_threads(entry.as_mut(), count.trim())?;
        }
        if let Some(Entry { body: Some(body), max_threads: Some(count), .. }) =
            entry.take_if(|entry| depth == 0 && (entry.body.is_some() || code.ends_with(';')))
        {
            out.insert_str(body, &format!(".maxntid {count}, 1, 1\n"));
        }
    }
    Ok(out)
}

/// A line's code and its comment, both trimmed.
fn split_comment(line: &str) -> (&str, &str) {
    let outside_string =
        |&(at, _): &(usize, &str)| line[..at].matches('"').count().is_multiple_of(2);
    match line.match_indices("//").find(outside_string) {
        Some((at, _)) => (line[..at].trim(), line[at + 2..].trim()),
        None => (line.trim(), ""),
    }
}

fn push_code(out: &mut String, code: &str, in_body: bool) {
    if code.is_empty() {
        return;
    }
    if in_body && !code.ends_with(':') {
        out.push('\t');
    }
    for word in code.split_whitespace() {
        out.push_str(word);
        out.push(' ');
    }
    out.pop();
    out.push('\n');
}

/// The name after `.entry` or `.func`, past a return value in brackets.
fn declared_name<'a>(code: &'a str, directive: &str) -> Option<&'a str> {
    let mut rest = code.split_once(directive)?.1.trim_start();
    if rest.starts_with('(') {
        rest = rest.split_once(')')?.1.trim_start();
    }
    rest.split(|c| !symbols::is_identifier(c)).next()
}

fn limit_threads(entry: Option<&mut Entry>, count: &str) -> Result<(), Error> {
    let invalid = |reason| Err(Error::InvalidPtx(reason));
    let Some(entry) = entry else {
        return invalid(format!("`{MAX_THREADS}` is outside a kernel; inline its function"));
    };
    let name = entry.name;
    let Ok(count @ 1..=1024) = count.parse() else {
        return invalid(format!(
            "kernel `{name}` asks for `{count}` threads; a block has 1 to 1024"
        ));
    };
    match entry.max_threads.replace(count) {
        Some(other) if other != count => {
            invalid(format!("kernel `{name}` limits its threads to both {other} and {count}"))
        }
        _ => Ok(()),
    }
}

/// Nothing links PTX, so a missing function would otherwise show only when a GPU loads it.
fn check_defined(code: &str) -> Result<(), Error> {
    match declared_name(code, ".func").filter(|_| code.starts_with(".extern")) {
        Some(name) if !SYSTEM_CALLS.contains(&name) => Err(Error::InvalidPtx(format!(
            "a kernel calls `{name}`, which does not exist on the GPU{}",
            match name {
                "memcmp" | "bcmp" => "; compare slices with `a.iter().eq(b)` in place of `a == b`",
                _ => "",
            }
        ))),
        _ => Ok(()),
    }
}
