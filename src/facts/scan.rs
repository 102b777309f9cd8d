//! The result of a search through several sources, of which some may be unreadable.

use serde::{Deserialize, Serialize};

use crate::error::Result;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scan<T> {
    pub found: Vec<T>,
    /// An error message for each source that could not be read.
    pub unread: Vec<String>,
}

impl<T: Ord> Scan<T> {
    /// Sorts what the sources hold, and drops repeats.
    pub fn of(sources: impl IntoIterator<Item = Result<Vec<T>>>) -> Self {
        let mut scan = Self { found: Vec::new(), unread: Vec::new() };
        for source in sources {
            match source {
                Ok(found) => scan.found.extend(found),
                Err(error) => scan.unread.push(error.cause),
            }
        }
        scan.found.sort();
        scan.found.dedup();
        scan
    }
}
