//! Finds a member of a JSON map, which is most of what rules do.

use serde_json::{Map, Value};

/// In a larger map, the tree search is faster than a linear one.
const FEW: usize = 16;

/// The same as `map.get(key)`, which compares the bytes of each key that it passes. Most keys
/// differ in length, and so need no such comparison.
#[inline]
pub(crate) fn member<'v>(map: &'v Map<String, Value>, key: &str) -> Option<&'v Value> {
    if map.len() > FEW {
        return map.get(key);
    }
    map.iter()
        .find_map(|(name, value)| is_same(name, key).then_some(value))
}

/// `left == right`, without the call to `memcmp` that costs more than comparing a short name.
#[inline]
pub(crate) fn is_same(left: &str, right: &str) -> bool {
    fn ends<const N: usize>(text: &[u8]) -> Option<(&[u8; N], &[u8; N])> {
        text.first_chunk().zip(text.last_chunk())
    }
    let (left, right) = (left.as_bytes(), right.as_bytes());
    left.len() == right.len()
        && match left.len() {
            0..4 => left.iter().zip(right).all(|(a, b)| a == b),
            4..8 => ends::<4>(left) == ends(right),
            8..=16 => ends::<8>(left) == ends(right),
            _ => left == right,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_apart_keys_that_differ_in_any_one_byte() {
        for length in 0..20 {
            let key = "a".repeat(length);
            let mut map = Map::from_iter([(format!("{key}a"), Value::Null)]);
            for position in 0..length {
                let mut other = key.clone();
                other.replace_range(position..=position, "A");
                map.insert(other, Value::Null);
                assert_eq!(member(&map, &key), None, "{map:?}");
            }
            map.insert(key.clone(), true.into());
            assert_eq!(member(&map, &key), Some(&true.into()));
        }
    }
}
