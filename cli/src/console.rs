//! Printing that survives a closed pipe, where `println!` would panic.

use anyhow::Context;
use std::fmt;
use std::io::{self, IsTerminal, Write};

/// `println!` that returns an `anyhow::Result`. If the reader has gone, the error is [`Closed`],
/// which ends the program quietly.
macro_rules! say {
    ($($format:tt)*) => { $crate::console::line(format_args!($($format)*)) };
}

/// `eprintln!` that never fails.
macro_rules! note {
    ($($format:tt)*) => { $crate::console::aside(format_args!($($format)*)) };
}

/// Nobody reads standard output any more.
#[derive(Debug)]
pub struct Closed;

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for Closed {}

pub fn line(text: fmt::Arguments<'_>) -> anyhow::Result<()> {
    match io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// [`line`] for a command whose work still matters when nobody reads its messages.
pub fn remark(text: &str) -> anyhow::Result<()> {
    line(format_args!("{text}")).or_else(|error| error.downcast::<Closed>().map(drop))
}

pub fn aside(text: fmt::Arguments<'_>) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Prints the error and its causes on one line. Only a fault's report runs to more.
pub fn error(error: &anyhow::Error) {
    note!("{} {error:#}", paint("error:", Colour::Red, &io::stderr()));
}

#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
}

/// `text` in colour if `stream` is a terminal that takes it, and `NO_COLOR` is not set.
pub fn paint(text: &str, colour: Colour, stream: &impl IsTerminal) -> String {
    let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    if refused || !stream.is_terminal() {
        return text.to_owned();
    }
    format!("\x1b[1;{}m{text}\x1b[0m", colour as u8)
}
