//! Kubernetes quantities, such as `250m` and `1.5Gi`.

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// Powers of 1000, from nano up.
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const NANO: u128 = 1_000_000_000;

/// The amount in billionths, and whether it was written with a binary suffix.
pub fn parse(text: &str) -> Option<(u128, bool)> {
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let power = |names: &[&str]| names.iter().position(|name| *name == suffix).map(|index| index as u32);
    let unit = match power(&BINARY) {
        Some(index) => 1024_u128.pow(index + 1) * NANO,
        None => 1000_u128.pow(power(&DECIMAL)?),
    };
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    Some((digits.checked_mul(unit)?.div_ceil(scale), suffix.ends_with('i')))
}

/// The amount in thousandths, rounded up, as CPU is counted.
pub fn millis(text: &str) -> Option<u64> {
    parse(text)?.0.div_ceil(NANO / 1000).try_into().ok()
}

/// Returns Kubernetes' canonical form of a quantity, which uses the largest unit that gives a whole number.
pub fn canonical(text: &str) -> Option<String> {
    let (amount, binary) = parse(text)?;
    if amount == 0 {
        return Some("0".into());
    }
    let units: Vec<(u128, &str)> = if binary && amount.is_multiple_of(NANO) && amount >= 1024 * NANO {
        (0..).map(|power| 1024_u128.pow(power) * NANO).take(7).zip([""].into_iter().chain(BINARY)).collect()
    } else {
        (0..).map(|power| 1000_u128.pow(power)).take(10).zip(DECIMAL).collect()
    };
    let (unit, suffix) = units.into_iter().rfind(|(unit, _)| amount.is_multiple_of(*unit))?;
    Some(format!("{}{suffix}", amount / unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn canonical_form_matches_kubernetes() {
        for (given, expected) in
            [("0.5", "500m"), ("1000m", "1"), ("1024Mi", "1Gi"), ("1.5Gi", "1536Mi"), ("2000", "2k")]
        {
            assert_eq!(canonical(given).as_deref(), Some(expected));
        }
        for text in ["", "Mi", "1.2.3", "1x", &"9".repeat(60)] {
            assert_eq!(canonical(text), None);
        }
    }
}
