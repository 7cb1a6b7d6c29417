//! The leaves of a pattern, parsed once: `>=1Gi`, `!*:latest`, `1-10 | 20`.

use crate::expr::glob::Glob;
use crate::k8s::duration;
use crate::k8s::quantity::Quantity;

/// What a pattern asks of one scalar.
pub(crate) enum Scalar {
    Null,
    Bool(bool),
    Number(serde_json::Number),
    Text {
        source: String,
        /// The value must satisfy every term of one alternative.
        alternatives: Box<[Box<[ScalarTerm]>]>,
    },
}

pub(crate) enum ScalarTerm {
    Compare(Relation, Operand),
    Within(Operand, Operand),
    Outside(Operand, Operand),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Relation {
    Equal,
    NotEqual,
    Greater,
    GreaterOrEqual,
    Less,
    LessOrEqual,
}

impl Relation {
    pub(crate) fn holds(self, ordering: std::cmp::Ordering) -> bool {
        match self {
            Self::Equal => ordering.is_eq(),
            Self::NotEqual => ordering.is_ne(),
            Self::Greater => ordering.is_gt(),
            Self::GreaterOrEqual => ordering.is_ge(),
            Self::Less => ordering.is_lt(),
            Self::LessOrEqual => ordering.is_le(),
        }
    }
}

/// A term's text in each form that it parses as, in the order in which they are tried.
pub(crate) struct Operand {
    pub(crate) nanoseconds: Option<i64>,
    pub(crate) quantity: Option<Quantity>,
    pub(crate) glob: Glob,
}

impl Operand {
    fn parse(text: &str) -> Self {
        Self {
            nanoseconds: duration::parse(text),
            quantity: Quantity::parse(text),
            glob: Glob::new(text),
        }
    }
}

impl Scalar {
    pub(crate) fn text(source: &str) -> Self {
        let terms = |alternative: &str| alternative.split('&').map(ScalarTerm::parse).collect();
        Self::Text {
            source: source.to_owned(),
            alternatives: source.split('|').map(terms).collect(),
        }
    }
}

impl ScalarTerm {
    fn parse(text: &str) -> Self {
        const PREFIXES: [(&str, Relation); 5] = [
            (">=", Relation::GreaterOrEqual),
            ("<=", Relation::LessOrEqual),
            (">", Relation::Greater),
            ("<", Relation::Less),
            ("!", Relation::NotEqual),
        ];
        let text = text.trim();
        let prefixed = PREFIXES
            .iter()
            .filter(|_| text.len() > 1)
            .find_map(|(prefix, relation)| {
                let rest = text.strip_prefix(prefix)?;
                Some(Self::Compare(*relation, Operand::parse(rest.trim())))
            });
        prefixed
            .or_else(|| bounds(text, "!-").map(|(low, high)| Self::Outside(low, high)))
            .or_else(|| Self::range(text))
            .unwrap_or_else(|| Self::Compare(Relation::Equal, Operand::parse(text)))
    }

    /// `text` as an inclusive range such as `1-10`.
    pub(crate) fn range(text: &str) -> Option<Self> {
        bounds(text, "-").map(|(low, high)| Self::Within(low, high))
    }
}

fn bounds(text: &str, separator: &str) -> Option<(Operand, Operand)> {
    // The first character may be the lower bound's sign.
    let position = text.get(1..)?.find(separator)? + 1;
    let (low, rest) = text.split_at_checked(position)?;
    let high = rest.strip_prefix(separator)?;
    (is_bound(low) && is_bound(high)).then(|| (Operand::parse(low), Operand::parse(high)))
}

fn is_bound(text: &str) -> bool {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let decimal = unsigned.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    (decimal.splitn(2, '.'))
        .all(|part| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit()))
}
