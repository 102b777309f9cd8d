//! The answer of a guard, which decides whether a risky action may go ahead.

/// A guard that could not read its facts has not passed. Callers match on `Passed`, and refuse otherwise.
#[must_use]
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Passed,
    /// What is wrong.
    Failed(String),
    /// What could not be read, and why.
    Unknown(String),
}

impl Verdict {
    /// Fails if there is any fault, and describes them together.
    pub fn of_faults(faults: Vec<String>, describe: impl FnOnce(Vec<String>) -> String) -> Self {
        if faults.is_empty() { Self::Passed } else { Self::Failed(describe(faults)) }
    }
}
