//! Version ranges such as `>=1.2.0 <2.0.0 || 3.x`: spaces mean and, `||` means or.

use std::cmp::Ordering;

use semver::Version;

use super::{Function, refusal};

pub(super) const FUNCTIONS: &[Function] = &[Function::new("semver_compare", 2, |call| {
    // Kyverno reads a version that it cannot parse as 0.0.0.
    let version = Version::parse(call.string(0)?).unwrap_or(Version::new(0, 0, 0));
    let holds = satisfies(&version, call.string(1)?);
    Ok(holds
        .ok_or_else(|| refusal("argument 2 is not a version range, such as >=1.2.0 <2.0.0"))?
        .into())
})];

fn satisfies(version: &Version, range: &str) -> Option<bool> {
    let mut any = false;
    for alternative in range.split("||") {
        let mut rest = Some(alternative.trim()).filter(|terms| !terms.is_empty())?;
        let mut all = true;
        while !rest.is_empty() {
            let (operator, tail) = rest.split_at(rest.find(|first: char| first.is_ascii_digit())?);
            let (bound, tail) = tail.split_once(' ').unwrap_or((tail, ""));
            let order = compare(version, bound)?;
            all &= match operator.trim() {
                "" | "=" | "==" => order.is_eq(),
                "!" | "!=" => order.is_ne(),
                ">" => order.is_gt(),
                ">=" => order.is_ge(),
                "<" => order.is_lt(),
                "<=" => order.is_le(),
                _ => return None,
            };
            rest = tail;
        }
        any |= all;
    }
    Some(any)
}

/// A version is equal to a bound such as `1.2.x` when it lies within it.
fn compare(version: &Version, bound: &str) -> Option<Ordering> {
    if let Ok(bound) = Version::parse(bound) {
        return Some(version.cmp_precedence(&bound));
    }
    let at = |major, minor| Version::new(major, minor, 0);
    let (major, rest) = bound.split_once('.')?;
    let major: u64 = major.parse().ok()?;
    let (first, next) = match rest {
        "x" | "x.x" => (at(major, 0), at(major.checked_add(1)?, 0)),
        _ => {
            let minor: u64 = rest.strip_suffix(".x")?.parse().ok()?;
            (at(major, minor), at(major, minor.checked_add(1)?))
        }
    };
    Some(match version.cmp_precedence(&next) {
        Ordering::Less => version.cmp_precedence(&first).min(Ordering::Equal),
        _ => Ordering::Greater,
    })
}
