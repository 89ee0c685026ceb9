//! Scripts for the POSIX shell of a host. They never go on a command line, where others could read
//! their variables.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use base64::Engine;

use super::task::{Task, Variable};

/// Runs the [`encoded`](Script::encoded) script that is in `gradlo_script`.
pub const RUN_ENCODED: &str = r#"eval "$(printf %s "$gradlo_script" | base64 -d)""#;

/// Defines `gradlo_sweep`.
pub const SWEEP: &str = include_str!("sweep.sh");

#[derive(Clone, Default)]
pub struct Script(pub Vec<u8>);

impl Script {
    /// Adds the launcher's own code.
    pub fn code(mut self, code: impl AsRef<str>) -> Self {
        self.0.extend(code.as_ref().bytes());
        self
    }

    /// Adds any text as one word, which stays text.
    pub fn word(mut self, text: impl AsRef<OsStr>) -> Self {
        let text = text.as_ref().as_bytes();
        // sbatch refuses a script in which a line feed follows a carriage return.
        for part in
            text.split_inclusive(|byte| *byte == b'\r').chain(text.is_empty().then_some(text))
        {
            self.0.extend(&*shlex::bytes::try_quote(part).expect("arguments hold no NUL"));
        }
        self
    }

    pub fn then(mut self, other: &Self) -> Self {
        self.0.extend(&other.0);
        self
    }

    pub fn export<'a>(self, variables: impl IntoIterator<Item = &'a Variable>) -> Self {
        variables.into_iter().fold(self, |script, Variable { name, value, .. }| {
            script.code(format!("export {name}=")).word(value).code("\n")
        })
    }

    /// Ends the line of a program with the task's arguments.
    pub fn arguments(self, task: &Task) -> Self {
        task.arguments
            .iter()
            .fold(self, |script, argument| script.code(" ").word(argument))
            .code("\n")
    }

    /// As one line of plain letters.
    pub fn encoded(&self) -> String {
        base64::engine::general_purpose::STANDARD.encode(&self.0)
    }
}
