//! Fits the warnings of one reply into the API server's budget, which is what clients are built for.
//!
//! The server sends warnings whole while they total 4,096 characters. Beyond that it cuts each to
//! 256, and drops those for which there is still no room.

use std::collections::HashSet;

use crate::k8s::support::one_line;

const TOTAL_CHARS: usize = 4096;
const CUT_CHARS: usize = 256;
/// Node refuses a reply with over 16 KiB of headers, and a character can take four bytes.
const TOTAL_BYTES: usize = 12 << 10;
/// What surrounds the text in a header line.
const FRAME_BYTES: usize = "warning: 299 - \"\"\r\n".len();
/// Python refuses a reply with over 100 headers.
const MAX_LINES: usize = 80;
const ELLIPSIS: &str = "...";
const LEFT_OUT: &str = "kubegate left out further warnings, for lack of room: ";

/// Whether the server has had to drop any warning that came after these.
pub(crate) fn are_full(present: &[String]) -> bool {
    let chars = present.iter().map(|text| text.chars().count());
    chars.sum::<usize>() >= TOTAL_CHARS
}

/// The warnings for a reply that has `present` and is to gain `ours`.
pub(crate) fn merge(present: &[String], ours: &[String]) -> Vec<String> {
    // The server drops a warning that has a line break.
    let ours = distinct(ours.iter().map(|text| one_line(text, TOTAL_CHARS)));
    let (mut all, mut left_out, mut has_copies) = (Vec::new(), 0_usize, false);
    for text in present {
        let count = text.strip_prefix(LEFT_OUT).and_then(|it| it.parse().ok());
        if let Some(count) = count {
            left_out = left_out.saturating_add(count);
        } else if ours.iter().any(|whole| is_copy(text, whole)) {
            has_copies = true;
        } else {
            all.push(text.clone());
        }
    }
    // The first of ours may be the only notice that the write was not judged, or would be denied.
    let essential = all.len();
    all.extend(ours);
    let whole = all.len();
    let mut kept = fit(all, essential, left_out > 0);
    let dropped = whole.saturating_sub(kept.len());
    // Copies come from our webhook, which left out some of the same warnings.
    let left_out = match has_copies {
        true => left_out.max(dropped),
        false => left_out.saturating_add(dropped),
    };
    kept.extend((left_out > 0).then(|| format!("{LEFT_OUT}{left_out}")));
    kept
}

/// Keeps the one at `essential`, and as many as fit from the start.
fn fit(all: Vec<String>, essential: usize, has_summary: bool) -> Vec<String> {
    let summary = format!("{LEFT_OUT}{}", usize::MAX);
    let fits = |texts: &[String], has_summary: bool| {
        let mut used = Usage::default();
        (texts.iter().chain(has_summary.then_some(&summary))).all(|text| used.add(text))
    };
    if fits(&all, has_summary) {
        return all;
    }
    let all = Vec::from_iter(all.into_iter().map(cut));
    let essential = all.get(essential).cloned();
    let count = all.len();
    let mut all = distinct(all);
    if fits(&all, has_summary || all.len() < count) {
        return all;
    }
    let mut used = Usage::default();
    for reserved in essential.iter().chain([&summary]) {
        used.add(reserved);
    }
    all.retain(|text| Some(text) == essential.as_ref() || used.add(text));
    all
}

#[derive(Default)]
struct Usage {
    chars: usize,
    bytes: usize,
    lines: usize,
}

impl Usage {
    /// Whether all that was added so far fits.
    fn add(&mut self, text: &str) -> bool {
        self.chars += text.chars().count();
        self.bytes += FRAME_BYTES + text.len() + text.matches(['"', '\\']).count();
        self.lines += 1;
        self.chars <= TOTAL_CHARS && self.bytes <= TOTAL_BYTES && self.lines <= MAX_LINES
    }
}

fn cut(text: String) -> String {
    match text.chars().nth(CUT_CHARS) {
        Some(_) => String::from_iter(text.chars().take(CUT_CHARS - ELLIPSIS.len())) + ELLIPSIS,
        None => text,
    }
}

/// Whether `text` is `whole`, as it is or as the server or our webhook cuts it.
fn is_copy(text: &str, whole: &str) -> bool {
    text == whole
        || whole.starts_with(text.strip_suffix(ELLIPSIS).unwrap_or(text))
            && text.chars().count() >= CUT_CHARS
}

fn distinct(texts: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut seen = HashSet::new();
    let is_new = |text: &String| !text.is_empty() && seen.insert(text.clone());
    texts.into_iter().filter(is_new).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(count: usize, chars: usize, filler: &str) -> Vec<String> {
        Vec::from_iter((0..count).map(|n| format!("{n:03}{}", filler.repeat(chars - 3))))
    }

    fn left_out(merged: &[String]) -> usize {
        let count = merged.last().unwrap().strip_prefix(LEFT_OUT);
        count.map_or(0, |count| count.parse().unwrap())
    }

    #[test]
    fn warnings_are_whole_up_to_the_total_and_cut_beyond_it() {
        let (theirs, ours) = (numbered(1, 96, "t"), numbered(2, 2000, "é"));
        assert_eq!(merge(&theirs, &ours), [theirs, ours.clone()].concat());

        let merged = merge(&numbered(1, 97, "t"), &ours);
        let lengths = Vec::from_iter(merged.iter().map(|text| text.chars().count()));
        assert_eq!(lengths, [97, 256, 256]);
    }

    #[test]
    fn no_limit_is_passed_and_what_is_left_out_is_counted() {
        for (count, chars, filler) in [(45, 500, "x"), (300, 5, "x"), (16, 250, "🚫")] {
            let merged = merge(&[], &numbered(count, chars, filler));
            let text = merged.concat();
            assert!(text.chars().count() <= 4096 && text.len() < 12_500 && merged.len() <= 80);
            assert!(merged.len() > 12, "{merged:?}");
            assert_eq!(merged.len() - 1 + left_out(&merged), count);
        }
    }

    #[test]
    fn a_copy_from_the_webhook_is_neither_shown_nor_counted_twice() {
        let ours = numbered(45, 500, "x");
        let from_webhook = merge(&[], &ours);
        assert_eq!(merge(&from_webhook, &ours), from_webhook);

        let [cut_by_server, another] = [256, 20].map(|chars| numbered(1, chars, "x"));
        let present = [cut_by_server, another.clone()].concat();
        assert_eq!(merge(&present, &ours[..1]), [&another, &ours[..1]].concat());
    }

    #[test]
    fn a_later_notice_finds_room_in_a_full_reply() {
        let notice = "n".repeat(250);
        let full = merge(&[], &numbered(45, 500, "x"));
        let merged = merge(&full, std::slice::from_ref(&notice));
        assert!(merged.contains(&notice));
        assert_eq!(merged.len() - 1 + left_out(&merged), 46);
    }
}
