//! Functions of strings.

use rand::RngExt;

use super::{Arguments, CallResult, Function, Takes, number, refusal};
use crate::expr::jmespath::Data;
use crate::expr::{glob, re2};
use crate::k8s::image::Image;

/// How often `*` and `+` repeat at most in `random`.
const RANDOM_REPEATS: u32 = 10;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new("compare", 2, |call| {
        number((call.string(0)?.cmp(call.string(1)?) as i8).into())
    }),
    Function::new("ends_with", 2, |call| {
        Ok(call.string(0)?.ends_with(call.string(1)?).into())
    }),
    Function::new("equal_fold", 2, equal_fold),
    Function::new("image_normalize", 1, image_normalize),
    Function::new("join", 2, join),
    Function::new("path_canonicalize", 1, |call| {
        call.output(canonical_path(call.string(0)?))
    }),
    Function::new("pattern_match", 2, pattern_match),
    Function::new("random", 1, random),
    Function::new("regex_match", 2, |call| {
        Ok(call.regex()?.is_match(&call.text(1)?).into())
    })
    .taking(Takes::Regex),
    Function::new("regex_replace_all", 3, |call| regex_replace(call, true)).taking(Takes::Regex),
    Function::new("regex_replace_all_literal", 3, |call| {
        regex_replace(call, false)
    })
    .taking(Takes::Regex),
    Function::new("replace", 4, |call| replace(call, call.number(3)?)),
    Function::new("replace_all", 3, |call| replace(call, -1.0)),
    Function::new("split", 2, split),
    Function::new("starts_with", 2, |call| {
        Ok(call.string(0)?.starts_with(call.string(1)?).into())
    }),
    Function::new("to_boolean", 1, to_boolean),
    Function::new("to_lower", 1, |call| {
        call.output(call.string(0)?.chars().map(lower).collect::<String>())
    }),
    Function::new("to_string", 1, |call| {
        Ok(call.any(0).to_text(call.budget)?.into())
    }),
    Function::new("to_upper", 1, |call| {
        call.output(call.string(0)?.chars().map(upper).collect::<String>())
    }),
    Function::new("trim", 2, trim),
    Function::new("trim_prefix", 2, trim_prefix),
    Function::new("truncate", 2, |call| {
        call.output(
            call.string(0)?
                .chars()
                .take(call.number(1)? as usize)
                .collect::<String>(),
        )
    }),
];

/// Go maps one character to one, so `ß` has no capital.
fn upper(character: char) -> char {
    let mut mapped = character.to_uppercase();
    mapped
        .next()
        .filter(|_| mapped.len() == 0)
        .unwrap_or(character)
}

fn lower(character: char) -> char {
    character.to_lowercase().next().unwrap_or(character)
}

fn equal_fold<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let folded = |index| {
        call.string(index)
            .map(|text| text.chars().map(upper).map(lower))
    };
    Ok(folded(0)?.eq(folded(1)?).into())
}

fn image_normalize<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let image =
        Image::parse(call.string(0)?).map_err(|_| call.mismatch(0, "an image reference"))?;
    call.output(image.reference())
}

fn join<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let separator = call.string(0)?;
    let mut joined = String::new();
    for (index, item) in call.list(1)?.iter().enumerate() {
        let text = item
            .as_str()
            .ok_or_else(|| refusal("it joins only strings"))?;
        call.budget
            .append(&mut joined, if index == 0 { "" } else { separator })?;
        call.budget.append(&mut joined, text)?;
    }
    Ok(joined.into())
}

fn canonical_path(path: &str) -> String {
    let root = if path.starts_with('/') { "/" } else { "" };
    let mut kept = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." if kept.last().is_some_and(|last| *last != "..") => drop(kept.pop()),
            ".." if !root.is_empty() => {}
            _ => kept.push(segment),
        }
    }
    if kept.is_empty() && root.is_empty() && !path.is_empty() {
        return ".".to_owned();
    }
    format!("{root}{}", kept.join("/"))
}

fn pattern_match<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let (pattern, text) = (call.string(0)?, call.text(1)?);
    if pattern.contains('?') {
        call.budget
            .spend_bytes(pattern.len().saturating_mul(text.len()))?;
    }
    Ok(glob::matches(pattern, &text).into())
}

fn random<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let pattern = call.string(0)?;
    if pattern.is_empty() {
        return Err(refusal("the regular expression is empty"));
    }
    // Compiling it as a matcher bounds the counts in it, and with them the output.
    re2::compile_within(pattern, call.budget)?;
    let pattern = re2::translate(pattern);
    let unanchored = pattern.strip_prefix('^').unwrap_or(&pattern);
    let unanchored = unanchored
        .strip_suffix('$')
        .filter(|rest| !rest.ends_with('\\'))
        .unwrap_or(unanchored);
    let generator = rand_regex::Regex::compile(unanchored, RANDOM_REPEATS)
        .ok()
        .filter(rand_regex::Regex::is_utf8)
        .ok_or_else(|| refusal("no text can be generated from this regular expression"))?;
    call.budget.spend_text(generator.capacity())?;
    Ok(rand::rng().sample::<String, _>(&generator).into())
}

fn regex_replace<'a>(call: &Arguments<'_, 'a>, expand: bool) -> CallResult<'a> {
    let (regex, text, replacement) = (call.regex()?, call.text(1)?, call.text(2)?);
    let references = if expand {
        replacement.matches('$').count()
    } else {
        0
    };
    let (mut out, mut expanded, mut done) = (String::new(), String::new(), 0);
    for groups in regex.captures_iter(&text) {
        let found = groups.get_match();
        call.budget.spend_items(8 + references)?;
        call.budget
            .append(&mut out, text.get(done..found.start()).unwrap_or_default())?;
        done = found.end();
        if references == 0 {
            call.budget.append(&mut out, &replacement)?;
            continue;
        }
        call.budget.spend_bytes(
            references
                .saturating_mul(found.len())
                .saturating_add(replacement.len()),
        )?;
        expanded.clear();
        groups.expand(&replacement, &mut expanded);
        call.budget.append(&mut out, &expanded)?;
    }
    call.budget
        .append(&mut out, text.get(done..).unwrap_or_default())?;
    Ok(out.into())
}

/// A negative `count` replaces every occurrence.
fn replace<'a>(call: &Arguments<'_, 'a>, count: f64) -> CallResult<'a> {
    let (text, old, new) = (call.string(0)?, call.string(1)?, call.string(2)?);
    let count = usize::try_from(count as i64).unwrap_or(usize::MAX);
    let count = text.matches(old).take(count).count();
    call.budget.spend_items(count)?;
    call.budget.spend_text(
        (text.len() - count * old.len()).saturating_add(count.saturating_mul(new.len())),
    )?;
    Ok(text.replacen(old, new, count).into())
}

fn split<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let (text, separator) = (call.string(0)?, call.string(1)?);
    text.split(separator)
        .filter(|piece| !(piece.is_empty() && separator.is_empty()))
        .map(|piece| call.output(piece))
        .collect()
}

fn to_boolean<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let flag = call.string(0)?.to_ascii_lowercase().parse::<bool>();
    flag.map(Data::from)
        .map_err(|_| refusal("the string is neither true nor false"))
}

fn trim<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let mut set: Vec<char> = call.string(1)?.chars().collect();
    set.sort_unstable();
    call.output(
        call.string(0)?
            .trim_matches(|character| set.binary_search(&character).is_ok()),
    )
}

fn trim_prefix<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let text = call.string(0)?;
    call.output(text.strip_prefix(call.string(1)?).unwrap_or(text))
}
