//! Draws the progress lines at the bottom of a terminal.
//!
//! indicatif composes the lines, but this module draws them. indicatif pads each line to the full width, which leaves
//! stale rows when the window gets narrower, and it truncates a long line without an ellipsis.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use console::{Term, measure_text_width, truncate_str};
use indicatif::{ProgressDrawTarget, TermLike};

/// The terminal width reported to indicatif. It is large so that indicatif truncates nothing.
const REPORTED_WIDTH: u16 = 1000;
/// Columns left free for the `^C` that the terminal echoes, which would otherwise wrap the line.
const MARGIN: usize = 3;

pub fn target() -> ProgressDrawTarget {
    let usual = ProgressDrawTarget::stderr();
    if usual.is_hidden() { usual } else { ProgressDrawTarget::term_like_with_hz(Box::new(Footer::default()), 20) }
}

#[derive(Debug, Default)]
struct Frames {
    shown: Vec<String>,
    next: Vec<String>,
}

impl Frames {
    /// Returns the output that erases the shown lines and draws the next ones. If the terminal got narrower, the shown
    /// lines have wrapped, so their rows are counted at the current width.
    fn advance(&mut self, width: usize) -> String {
        let erase = match self.shown.iter().map(|line| measure_text_width(line).div_ceil(width.max(1))).sum() {
            0 => String::new(),
            rows => format!("\r{}", vec!["\x1b[2K"; rows].join("\x1b[A")),
        };
        let cut = |line: String| truncate_str(&line, width.saturating_sub(MARGIN).max(1), "…").into_owned();
        self.shown = self.next.drain(..).map(cut).collect();
        erase + &self.shown.join("\n")
    }
}

#[derive(Debug, Default)]
struct Footer(Mutex<Frames>);

impl Footer {
    fn frames(&self) -> MutexGuard<'_, Frames> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl TermLike for Footer {
    fn width(&self) -> u16 {
        REPORTED_WIDTH
    }

    fn height(&self) -> u16 {
        Term::stderr().size().0
    }

    /// Collects a line for the next frame. indicatif writes each line in one call, and its padding in another.
    fn write_str(&self, text: &str) -> io::Result<()> {
        if !text.trim().is_empty() {
            self.frames().next.push(text.trim_end().to_owned());
        }
        Ok(())
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.write_str(text)
    }

    /// Ignores a failed write, as to a closed terminal, because indicatif would panic on it.
    fn flush(&self) -> io::Result<()> {
        let terminal = Term::stderr();
        terminal.write_str(&self.frames().advance(terminal.size().1.into())).or(Ok(()))
    }

    fn clear_line(&self) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_up(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_down(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_right(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_left(&self, _: usize) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
#[test]
fn a_long_line_is_truncated_and_wrapped_rows_are_erased() {
    let mut frames = Frames { shown: vec![], next: vec!["drain: waiting for a pod".into(), "1/2".into()] };
    assert_eq!(frames.advance(20), "drain: waiting f…\n1/2");
    assert_eq!(frames.advance(10), "\r\x1b[2K\x1b[A\x1b[2K\x1b[A\x1b[2K");
    assert_eq!(frames.advance(0), "");
}
