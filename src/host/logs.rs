//! Picks the lines of a log that say why a process ended.

use crate::redact::OutputMasker;

const SHOWN_LINES: usize = 8;
const MAX_LINE_CHARS: usize = 600;

/// Whether a Go program prints this line as it gives up. A usage text or a stack trace may follow it.
fn is_fatal(line: &str) -> bool {
    ["Error:", "panic:", "fatal error:", "flag provided", "F0", "F1"].iter().any(|start| line.starts_with(start))
}

/// Returns the last lines, or those from the fatal error on if it is further up.
pub fn last_lines<'a>(log: impl IntoIterator<Item = &'a str>) -> String {
    // At a higher verbosity a component lists every flag as it starts.
    let log = log.into_iter().filter(|line| !line.contains("] FLAG: --"));
    // The log is masked before it is cut, or a part of a secret could stay.
    let mut masker = OutputMasker::default();
    let log: Vec<_> = log.map(|line| masker.line(line)).collect();
    let start = log.iter().rposition(|line| is_fatal(line)).unwrap_or(usize::MAX);
    let shown = log[start.min(log.len().saturating_sub(SHOWN_LINES))..].iter().take(SHOWN_LINES);
    shown.map(|line| format!("  {}", console::truncate_str(line, MAX_LINE_CHARS, "…"))).collect::<Vec<_>>().join("\n")
}

/// Explains the kubelet's last start, from its unit's journal: a fatal error, or else its errors, or else its last lines.
pub fn kubelet_errors(journal: &str) -> String {
    let all: Vec<_> = journal.lines().collect();
    let is_start = |line: &&str| ["Starting kubelet", "Started kubelet"].iter().any(|start| line.starts_with(start));
    let starts = || all.rsplit(is_start).filter(|lines| !lines.is_empty());
    // systemd may have started the kubelet again since it crashed, so the start before counts too.
    if let Some(lines) = starts().take(2).find(|lines| lines.iter().any(|line| is_fatal(line))) {
        return last_lines(lines.iter().copied());
    }
    let lines = starts().next().unwrap_or_default().iter().copied();
    let errors: Vec<_> = lines.clone().filter(|line| line.starts_with('E')).collect();
    if errors.is_empty() { last_lines(lines) } else { last_lines(errors) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_those_of_the_last_start_that_logged() {
        let log =
            "E1225 old noise\nStarting kubelet.service...\nI1225 hello\nE1225 unknown flag\nStarted kubelet.service.";
        assert_eq!(kubelet_errors(log), "  E1225 unknown flag");
    }

    #[test]
    fn a_secret_that_begins_above_the_shown_lines_is_masked() {
        let log = format!("password: |\n{}Error: bad config", "  s3cret\n".repeat(20));
        let shown = last_lines(log.lines());
        assert!(!shown.contains("s3cret") && shown.ends_with("Error: bad config"), "{shown}");
    }

    #[test]
    fn a_panic_is_shown_by_its_first_line_and_not_by_the_end_of_its_stack() {
        let stack = "k8s.io/kubernetes/cmd/kubelet/app.run()\n".repeat(500);
        let crash = format!("Started kubelet.service.\nE1225 noise\npanic: NodeSwap is locked to true\n{stack}");
        for journal in [crash.clone(), crash + "Started kubelet.service.\nFlag --v has been deprecated\n"] {
            assert!(kubelet_errors(&journal).starts_with("  panic: NodeSwap is locked to true\n"));
        }
    }
}
