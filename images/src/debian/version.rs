//! Versions, ordered as deb-version(7) says: `[epoch:]upstream[-revision]`.

use std::cmp::Ordering;

/// Any text has a place in the order, and different texts can be equal: `1.0` and `0:1.00-0`.
#[derive(Clone, Copy, Debug)]
pub struct Version<'a>(pub &'a str);

impl<'a> Version<'a> {
    fn parts(self) -> [&'a str; 3] {
        let (epoch, rest) = self.0.split_once(':').unwrap_or(("", self.0));
        let (upstream, revision) = rest.rsplit_once('-').unwrap_or((rest, ""));
        [epoch, upstream, revision]
    }
}

impl Ord for Version<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        let mut pairs = self.parts().into_iter().zip(other.parts());
        let difference = pairs.find_map(|(a, b)| Some(compare(a, b)).filter(|o| o.is_ne()));
        difference.unwrap_or(Ordering::Equal)
    }
}

impl PartialOrd for Version<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Version<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Version<'_> {}

fn compare(mut a: &str, mut b: &str) -> Ordering {
    while !a.is_empty() || !b.is_empty() {
        let order = weights(take_run(&mut a, false)).cmp(weights(take_run(&mut b, false)));
        let order =
            order.then(magnitude(take_run(&mut a, true)).cmp(&magnitude(take_run(&mut b, true))));
        if order.is_ne() {
            return order;
        }
    }
    Ordering::Equal
}

fn take_run<'a>(text: &mut &'a str, of_digits: bool) -> &'a str {
    let end = text.find(|c: char| c.is_ascii_digit() != of_digits);
    let (run, rest) = text.split_at(end.unwrap_or(text.len()));
    *text = rest;
    run
}

/// A tilde sorts before the end, the end before letters, and letters before all else.
fn weights(run: &str) -> impl Iterator<Item = i32> {
    let weight = |byte: u8| match byte {
        b'~' => -1,
        _ if byte.is_ascii_alphabetic() => i32::from(byte),
        _ => i32::from(byte) + 256,
    };
    run.bytes().map(weight).chain([0])
}

/// Orders numbers of any length.
fn magnitude(digits: &str) -> (usize, &str) {
    let digits = digits.trim_start_matches('0');
    (digits.len(), digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_versions_ascend() {
        let ascending = "1.0~~ 1.0~rc1 1.0 1.0-1 1.0a 1.0+ 4.1-2~bpo1 4.1-2 4.9 4.10 9.0 \
                         99999999999999999999998 99999999999999999999999 1:0.5";
        let versions: Vec<_> = ascending.split_whitespace().map(Version).collect();
        assert!(versions.is_sorted_by(|a, b| a < b));
        assert_eq!(Version("1.0"), Version("0:1.00-0"));
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn random_versions_are_ordered_as_dpkg_orders_them() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut version = || {
            let pieces = ["0", "1", "10", "9", ".", "~", "+", "a", "Z", "-1", "-0~"];
            let mut text = ["1", "0:1", "1:1", "01"][random.usize(..4)].to_owned();
            text.extend((0..random.usize(..5)).map(|_| pieces[random.usize(..pieces.len())]));
            text
        };
        let mut texts: Vec<_> = (0..300).map(|_| version()).collect();
        texts.sort_by(|a, b| Version(a).cmp(&Version(b)));
        for pair in texts.windows(2) {
            let is_same = Version(&pair[0]) == Version(&pair[1]);
            let operator = if is_same { "eq" } else { "lt" };
            let mut dpkg = std::process::Command::new("dpkg");
            dpkg.args(["--compare-versions", &pair[0], operator, &pair[1]]);
            assert!(dpkg.status().unwrap().success(), "{dpkg:?}");
        }
    }
}
