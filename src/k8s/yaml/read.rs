//! Builds values from parser events, within limits on depth and alias expansion.

use std::collections::HashMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{
    ErrorKind, Event, Marker, Options, Parser, ScalarStyle, ScanError, StrInput, Tag,
};

use super::YamlError;
use super::repair::Repair;
use super::scalar::{self, Plain};

/// The same as for JSON.
const MAX_DEPTH: usize = 128;
/// The memory that anchors and aliases may copy in one text.
const MAX_COPIED_BYTES: usize = 32 << 20;
/// What a map's first entry allocates, roughly.
const MAP_BYTES: usize = 640;

/// Every document that is not empty, with the line on which its content starts.
pub(super) fn documents(text: &str) -> Result<Vec<(usize, Value)>, YamlError> {
    let mut options = Options::default();
    options.set_emit_comments(false);
    options.block_scalar_eof_without_line_feed = true;
    let mut builder = ValueBuilder {
        events: Parser::new_from_str_with_options(text, options),
        at: Marker::new(0, 1, 0),
        anchors: HashMap::new(),
        copied: 0,
    };
    let mut documents = Vec::new();
    loop {
        match builder.next()? {
            Event::StreamEnd { .. } => return Ok(documents),
            event if event.is_node() => {
                let line = builder.at.line();
                let value = builder.node(event, 0)?;
                if !value.is_null() {
                    documents.push((line, value));
                }
            }
            _ => builder.anchors.clear(),
        }
    }
}

struct ValueBuilder<'t> {
    events: Parser<'t, StrInput<'t>>,
    /// Where the latest event starts.
    at: Marker,
    anchors: HashMap<usize, Value>,
    copied: usize,
}

impl<'t> ValueBuilder<'t> {
    fn next(&mut self) -> Result<Event<'t>, YamlError> {
        match self.events.next() {
            Some(Ok((event, span))) => {
                self.at = span.start;
                Ok(event)
            }
            Some(Err(error)) => Err(syntax_error(&error)),
            None => Err(error_at(self.at, "the text ends too early")),
        }
    }

    fn node(&mut self, event: Event<'t>, depth: usize) -> Result<Value, YamlError> {
        if depth >= MAX_DEPTH {
            return Err(error_at(self.at, too_deep()));
        }
        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar {
                value, style, tag, ..
            } => {
                let plain = matches!(style, ScalarStyle::Plain { .. });
                let implicit = matches!(style, ScalarStyle::Plain { implicit: true, .. });
                typed(if implicit { "" } else { &value }, plain, tag.as_deref())
                    .map_err(|cause| error_at(self.at, cause))?
            }
            Event::SequenceStart { .. } => self.sequence(depth)?,
            Event::MappingStart { .. } => self.mapping(depth)?,
            Event::Alias { anchor_id, .. } => match self.anchors.get(&anchor_id) {
                Some(value) => copy(value, depth, &mut self.copied, self.at)?,
                None => return Err(error_at(self.at, "an alias is inside its own anchor")),
            },
            _ => return Err(error_at(self.at, "expected a value")),
        };
        if let Some(anchor) = anchor {
            let kept = copy(&value, depth, &mut self.copied, self.at)?;
            self.anchors.insert(anchor, kept);
        }
        Ok(value)
    }

    fn sequence(&mut self, depth: usize) -> Result<Value, YamlError> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd { .. } => return Ok(items.into()),
                event => items.push(self.node(event, depth + 1)?),
            }
        }
    }

    /// Entries apply in written order, merges among them, and the last one of a key wins.
    fn mapping(&mut self, depth: usize) -> Result<Value, YamlError> {
        let mut entries = Map::new();
        loop {
            let event = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                return Ok(entries.into());
            }
            let at = self.at;
            let merges = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let key = match self.node(event, depth + 1)? {
                Value::String(key) => key,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                Value::Object(_) => {
                    let cause = "a map cannot be a key; quote a value that starts with {{";
                    return Err(error_at(at, cause));
                }
                _ => return Err(error_at(at, "a key must be a string, number or boolean")),
            };
            let event = self.next()?;
            let value = self.node(event, depth + 1)?;
            if !merges {
                entries.insert(key, value);
                continue;
            }
            let sources = match value {
                Value::Array(sources) => sources,
                source => vec![source],
            };
            for source in sources.into_iter().rev() {
                match source {
                    Value::Object(source) => entries.extend(source),
                    _ => return Err(error_at(at, "<< needs a map or a list of maps")),
                }
            }
        }
    }
}

fn typed(text: &str, plain: bool, tag: Option<&Tag>) -> Result<Value, String> {
    let resolved = || match scalar::resolve(text) {
        Plain::Text => Ok(text.into()),
        Plain::Other(value) => Ok(value),
        Plain::NotFinite => Err("JSON has no infinity or NaN; quote the value".to_owned()),
    };
    let Some(tag) = tag else {
        return if plain { resolved() } else { Ok(text.into()) };
    };
    let name = tag
        .suffix_in_namespace("tag:yaml.org,2002:")
        .unwrap_or_default();
    let fits: fn(&Value) -> bool = match &*name {
        "null" => Value::is_null,
        "bool" => Value::is_boolean,
        "int" => |value| value.is_i64() || value.is_u64(),
        "float" => Value::is_number,
        "binary" => {
            let bytes = STANDARD.decode(text.replace(['\r', '\n'], ""));
            let bytes = bytes.map_err(|_| "a !!binary value must be base64")?;
            return Ok(String::from_utf8_lossy(&bytes).into());
        }
        _ => return Ok(text.into()),
    };
    Some(resolved()?)
        .filter(fits)
        .ok_or_else(|| format!("the value is not a !!{name}"))
}

fn copy(value: &Value, depth: usize, copied: &mut usize, at: Marker) -> Result<Value, YamlError> {
    weigh(value, depth, copied).map_err(|cause| error_at(at, cause))?;
    Ok(value.clone())
}

fn weigh(value: &Value, depth: usize, copied: &mut usize) -> Result<(), String> {
    *copied += size_of::<Value>() + value.as_str().map_or(0, str::len);
    if depth >= MAX_DEPTH {
        return Err(too_deep());
    }
    if *copied > MAX_COPIED_BYTES {
        let limit = MAX_COPIED_BYTES >> 20;
        return Err(format!(
            "aliases expand to more than the limit of {limit} MiB"
        ));
    }
    match value {
        Value::Array(items) => items
            .iter()
            .try_for_each(|item| weigh(item, depth + 1, copied)),
        Value::Object(entries) => {
            *copied += MAP_BYTES;
            entries.iter().try_for_each(|(key, item)| {
                *copied += key.len();
                weigh(item, depth + 1, copied)
            })
        }
        _ => Ok(()),
    }
}

fn too_deep() -> String {
    format!("nested deeper than the limit of {MAX_DEPTH} levels")
}

fn syntax_error(error: &ScanError) -> YamlError {
    let cause = match error.kind() {
        // The parser's own wording quotes the character.
        ErrorKind::UnexpectedCharacter { .. } => {
            "this character cannot start a value; quote the value".to_owned()
        }
        _ => error.info(),
    };
    YamlError {
        repair: Repair::of(error),
        ..error_at(*error.marker(), cause)
    }
}

fn error_at(at: Marker, cause: impl Into<String>) -> YamlError {
    YamlError {
        line: at.line(),
        column: at.col() + 1,
        cause: cause.into(),
        repair: None,
    }
}
