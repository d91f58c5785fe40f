//! Moments, as Debian's archives write them.

use std::fmt;

use serde::{Deserialize, Serialize};
use time::format_description::well_known::Iso8601;
use time::{Date, Month, Time, UtcDateTime};

/// Seconds since 1970. Displays as `20250809T102433Z`, the form of Debian's snapshot archive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// Takes RFC 2822, and the `asctime` order that some repositories write.
    pub(super) fn parse(text: &str) -> Option<Self> {
        const MONTHS: [&str; 12] = [
            "Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec",
        ];
        let words = || text.split_whitespace();
        let number = |lengths: &[usize]| {
            let mut fitting = words().filter(|word| lengths.contains(&word.len()));
            fitting.find_map(|word| word.parse::<u16>().ok())
        };
        let month = words().find_map(|word| MONTHS.iter().position(|name| *name == word))?;
        let month = Month::January.nth_next(month as u8);
        let date = Date::from_calendar_date(number(&[4])?.into(), month, number(&[1, 2])? as u8);
        let mut clock = words().find(|word| word.contains(':'))?.split(':');
        let mut part = || clock.next()?.parse().ok();
        let time = Time::from_hms(part()?, part()?, part()?);
        let zone = words().find(|word| word.starts_with(['+', '-']));
        let zone = i64::from(zone.map_or(Ok(0), str::parse::<i16>).ok()?);
        let local = UtcDateTime::new(date.ok()?, time.ok()?).unix_timestamp();
        let seconds = local - zone / 100 * 3600 - zone % 100 * 60;
        // No other moment could be written down and read back.
        Some(Self(seconds.clamp(0, UtcDateTime::MAX.unix_timestamp())))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at = UtcDateTime::from_unix_timestamp(self.0).unwrap_or(UtcDateTime::MAX);
        let (year, month, day) = (at.year(), u8::from(at.month()), at.day());
        let (hour, minute, second) = at.as_hms();
        write!(
            f,
            "{year}{month:02}{day:02}T{hour:02}{minute:02}{second:02}Z"
        )
    }
}

impl From<Timestamp> for String {
    fn from(moment: Timestamp) -> Self {
        moment.to_string()
    }
}

impl TryFrom<String> for Timestamp {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parsed = UtcDateTime::parse(&text, &Iso8601::DEFAULT);
        let parsed = parsed.map_err(|_| "expected a time such as 20250809T102433Z")?;
        Ok(Self(parsed.unix_timestamp()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_are_read_as_repositories_write_them() {
        for text in [
            "Sat, 09 Aug 2025 10:24:33 UTC",
            "Sat, 9 Aug 2025 08:54:33 -0130",
            "Sat Aug  9 10:24:33 2025",
        ] {
            let parsed = Timestamp::parse(text).unwrap();
            assert_eq!(parsed.to_string(), "20250809T102433Z");
            assert_eq!(Timestamp::try_from(parsed.to_string()), Ok(parsed));
        }
        assert_eq!(Timestamp::parse("Sat, 31 Feb 2025 10:24:33 UTC"), None);
    }
}
