//! Parses `--deadline`.

use jiff::civil::Time;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};

use crate::kubeadm::go_duration;

const FORMS: &str = "give a duration such as 3h, a time with its zone such as 04:00Z, 04:00+02:00 or \
    '04:00 Europe/Berlin', or a date and time such as 2027-01-09T04:00Z";

/// A time of day that was this recent means a window that has closed, and not tomorrow's.
const JUST_MISSED: SignedDuration = SignedDuration::from_hours(6);

/// A duration counts from `now`. A time of day is its next occurrence, unless it was just missed.
pub fn parse(text: &str, now: Timestamp) -> Result<Timestamp, &'static str> {
    let after_duration = || now.checked_add(go_duration(text).filter(|span| !span.is_negative())?).ok();
    text.parse().ok().or_else(after_duration).or_else(|| next_time_of_day(text.trim(), now)).ok_or(FORMS)
}

fn next_time_of_day(text: &str, now: Timestamp) -> Option<Timestamp> {
    let (time, zone) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != ':')?);
    // Without the colon, the `5min` of a mistyped duration could be read as an hour and a zone.
    let hour_digits = time.find(':')?;
    let time: Time = format!("{}{time}", if hour_digits == 1 { "0" } else { "" }).parse().ok()?;
    let zone = match zone.trim().trim_matches(['[', ']']) {
        "Z" | "z" | "UTC" => TimeZone::UTC,
        offset if offset.starts_with(['+', '-']) => DateTimeParser::new().parse_time_zone(offset).ok()?,
        name => TimeZone::get(name).ok()?,
    };
    let today = zone.to_datetime(now).date();
    let on = |days: i8| zone.to_timestamp(today.checked_add(days.days()).ok()?.to_datetime(time)).ok();
    [-1, 0, 1].into_iter().filter_map(on).find(|moment| now.duration_since(*moment) < JUST_MISSED)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Result<String, &'static str> {
        parse(text, "2027-03-27T22:00:00Z".parse().unwrap()).map(|moment| moment.to_string())
    }

    #[test]
    fn a_time_of_day_is_its_next_occurrence_in_its_zone_unless_it_was_just_missed() {
        for (text, expected) in [
            ("1h30m", "2027-03-27T23:30:00Z"),
            ("23:15Z", "2027-03-27T23:15:00Z"),
            ("21:30Z", "2027-03-27T21:30:00Z"),
            ("23:00+03:00", "2027-03-27T20:00:00Z"),
            ("15:00Z", "2027-03-28T15:00:00Z"),
            ("4:00 UTC", "2027-03-28T04:00:00Z"),
            ("04:00+02:00", "2027-03-28T02:00:00Z"),
            ("18:00 -05:00", "2027-03-27T23:00:00Z"),
            ("2027-01-09T04:00+01:00", "2027-01-09T03:00:00Z"),
        ] {
            assert_eq!(at(text).as_deref(), Ok(expected), "{text}");
        }
        // Summer time begins in that night. A host without tzdata refuses the name.
        let berlin = TimeZone::get("Europe/Berlin").map(|_| "2027-03-28T02:00:00Z".to_owned());
        assert_eq!(at("04:00 Europe/Berlin").ok(), berlin.ok());
    }

    #[test]
    fn a_time_without_its_zone_is_refused() {
        for text in ["04:00", "", "4", "25:00Z", "04:00 Mars/Base", "-1h", "2027-01-09T04:00", "5UTC", "4:0é"] {
            assert_eq!(at(text), Err(FORMS), "{text}");
        }
    }
}
