//! Version constraints as Helm reads a chart's `kubeVersion`, which is the syntax of Go's Masterminds/semver.
//!
//! Cargo's and npm's ranges differ from it, in what a bare version means and in `!=`, commas and hyphen ranges.

use std::cmp::Ordering::{Equal, Greater, Less};

use super::Version;

/// Each spelling of each operator, with the longer ones first.
const OPERATORS: [(&str, Operator); 12] = [
    (">=", Operator::AtLeast),
    ("=>", Operator::AtLeast),
    ("<=", Operator::AtMost),
    ("=<", Operator::AtMost),
    ("!=", Operator::Not),
    ("~>", Operator::Tilde),
    (">", Operator::Above),
    ("<", Operator::Below),
    ("~", Operator::Tilde),
    ("^", Operator::Caret),
    ("=", Operator::Is),
    ("", Operator::Is),
];

/// Alternatives, in one of which every comparison must hold.
pub struct Constraint(Vec<Vec<(Operator, Bound)>>);

#[derive(Clone, Copy)]
enum Operator {
    Is,
    Not,
    Above,
    Below,
    AtLeast,
    AtMost,
    Tilde,
    Caret,
}

struct Bound {
    /// Major, minor and patch, with 0 for those that are missing or wildcards.
    numbers: [u64; 3],
    /// How many of the numbers were given.
    given: usize,
    is_pre_release: bool,
}

impl Constraint {
    pub fn parse(text: &str) -> Option<Self> {
        text.split("||").map(comparisons).collect::<Option<_>>().map(Self)
    }

    /// A pre-release or a vendor's build of Kubernetes is judged as its release.
    pub fn allows(&self, version: &Version) -> bool {
        self.0.iter().any(|all| all.iter().all(|(operator, bound)| bound.admits(*operator, version.numbers().into())))
    }
}

/// Parses comparisons that spaces or commas separate. `A - B` stands for `>=A <=B`.
fn comparisons(text: &str) -> Option<Vec<(Operator, Bound)>> {
    let (mut rest, mut all) = (text.trim_start(), Vec::new());
    loop {
        let (spelling, operator) = OPERATORS.into_iter().find(|(spelling, _)| rest.starts_with(spelling))?;
        let (bound, after) = Bound::parse(&rest[spelling.len()..])?;
        rest = after;
        match after.strip_prefix('-').filter(|upper| spelling.is_empty() && upper.starts_with(char::is_whitespace)) {
            Some(upper) => {
                let (upper, after) = Bound::parse(upper)?;
                all.extend([(Operator::AtLeast, bound), (Operator::AtMost, upper)]);
                rest = after;
            }
            None => all.push((operator, bound)),
        }
        if rest.is_empty() {
            return Some(all);
        }
        rest = rest.strip_prefix(',').unwrap_or(rest).trim_start();
    }
}

impl Bound {
    /// Parses the next word, such as `v1.30.x-0`. Also returns the text after it, without leading spaces.
    fn parse(text: &str) -> Option<(Self, &str)> {
        let text = text.trim_start();
        let (word, rest) = text.split_at(text.find(|c: char| c.is_whitespace() || c == ',').unwrap_or(text.len()));
        let (word, _) = without_suffix(word.strip_prefix('v').unwrap_or(word), '+')?;
        let (word, is_pre_release) = without_suffix(word, '-')?;
        let mut bound = Self { numbers: [0; 3], given: 0, is_pre_release };
        for (index, part) in word.split('.').enumerate() {
            let slot = bound.numbers.get_mut(index)?;
            let number = if ["x", "X", "*"].contains(&part) { None } else { Some(part.parse().ok()?) };
            if let Some(number) = number.filter(|_| bound.given == index) {
                (*slot, bound.given) = (number, index + 1);
            }
        }
        Some((bound, rest.trim_start()))
    }

    fn admits(&self, operator: Operator, version: [u64; 3]) -> bool {
        let by_first = |count: usize| version[..count].cmp(&self.numbers[..count]);
        let exactly = by_first(3).then(if self.is_pre_release { Greater } else { Equal });
        // `1.30` stands for all of 1.30 here, while a lone `*` stands for 0.0.0.
        let as_given = if matches!(self.given, 1 | 2) { by_first(self.given) } else { exactly };
        match operator {
            Operator::Is if self.given == 3 => exactly == Equal,
            Operator::Tilde if self.given == 3 && self.numbers == [0; 3] => true,
            Operator::Is | Operator::Tilde => exactly != Less && by_first(self.given.min(2)) == Equal,
            Operator::Not => as_given != Equal || self.given == 2 && self.is_pre_release,
            Operator::Above => as_given == Greater,
            Operator::AtMost => as_given != Greater,
            Operator::Below => exactly == Less,
            Operator::AtLeast => exactly != Less,
            Operator::Caret => exactly != Less && by_first(1) == Equal,
        }
    }
}

/// Cuts off a pre-release or build suffix, and says whether there was one. Returns `None` if it is malformed.
fn without_suffix(word: &str, mark: char) -> Option<(&str, bool)> {
    let Some((before, suffix)) = word.split_once(mark) else { return Some((word, false)) };
    let is_identifier = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    suffix.split('.').all(is_identifier).then_some((before, true))
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORDED: &str = include_str!("../../testdata/kube-version-constraints.tsv");

    fn recorded() -> impl Iterator<Item = (&'static str, &'static str)> {
        RECORDED.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_once('\t').unwrap())
    }

    fn verdicts(text: &str) -> String {
        let verdict = |version: &str| match Constraint::parse(text) {
            Some(constraint) if constraint.allows(&version.parse().unwrap()) => 'y',
            Some(_) => 'n',
            None => '?',
        };
        ["1.33.4", "1.34.0", "1.34.3", "1.35.0", "2.0.0"].into_iter().map(verdict).collect()
    }

    #[test]
    fn constraints_are_judged_as_helms_library_judges_them() {
        let differing: Vec<_> = recorded().filter(|(expected, text)| verdicts(text) != *expected).collect();
        assert!(recorded().count() > 100 && differing.is_empty(), "{differing:#?}");
    }

    #[test]
    fn fuzz_an_alternative_allows_what_either_side_does_and_a_comma_what_both_do() {
        let samples: Vec<_> = recorded().map(|(_, text)| text).collect();
        crate::fuzz::texts(&samples, |text| {
            let (alone, other) = (verdicts(text), verdicts("~1.34"));
            if alone.contains('?') {
                return assert_eq!(verdicts(&format!("{text} || ~1.34")), alone);
            }
            let combined =
                |pick: fn(char, char) -> char| alone.chars().zip(other.chars()).map(move |(a, b)| pick(a, b));
            assert!(verdicts(&format!("{text} || ~1.34")).chars().eq(combined(char::max)));
            assert!(text.contains("||") || verdicts(&format!("{text}, ~1.34")).chars().eq(combined(char::min)));
        });
    }
}
