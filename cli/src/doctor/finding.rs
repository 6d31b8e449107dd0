//! The outcome of one check.

use crate::console::{Colour, paint};
use serde_json::{Value, json};
use std::{fmt, io};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Ok,
    /// Something cannot be used here, or not at full speed. The rest works without it.
    Missing,
    /// Something that should work does not.
    Failed,
}

pub struct Finding {
    pub status: Status,
    summary: String,
    remedy: Option<String>,
    facts: Value,
}

impl Finding {
    pub fn ok(summary: impl Into<String>) -> Self {
        Self { status: Status::Ok, summary: summary.into(), remedy: None, facts: json!({}) }
    }

    pub fn missing(summary: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { status: Status::Missing, remedy: Some(remedy.into()), ..Self::ok(summary) }
    }

    pub fn failed(summary: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { status: Status::Failed, ..Self::missing(summary, remedy) }
    }

    /// Adds what the summary says, for programs.
    pub fn with(self, facts: Value) -> Self {
        Self { facts, ..self }
    }

    pub fn to_json(&self) -> Value {
        let Self { status, summary, remedy, facts } = self;
        json!({ "status": status.to_string(), "summary": summary, "remedy": remedy, "facts": facts })
    }

    pub fn to_text(&self, check: &str) -> String {
        let colour = match self.status {
            Status::Ok => Colour::Green,
            Status::Missing => Colour::Yellow,
            Status::Failed => Colour::Red,
        };
        let status = paint(&format!("{:7}", self.status), colour, &io::stdout());
        let remedy = self.remedy.iter().map(|remedy| format!("\nTo mend: {remedy}"));
        let text = self.summary.clone() + &remedy.collect::<String>();
        format!("{status} {check:15} {}", text.replace('\n', &format!("\n{:24}", "")))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Missing => "missing",
            Self::Failed => "failed",
        })
    }
}
