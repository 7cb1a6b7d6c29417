//! The YAML templates of a GeneratingPolicy, with `(( expression ))` in their scalars.

use serde_json::Value;

use super::{MAX_SOURCE_BYTES, MIN_SOURCE_BYTES, Program};
use crate::expr::cel::{Expression, Type};
use crate::k8s::support::excerpt;
use crate::k8s::yaml;
use crate::policy::reader::{Node, PolicyReader};

/// For all the templates of a policy, once their aliases are expanded.
const MAX_BYTES: usize = 4 << 20;

/// It is parsed before anything is evaluated, so no value can add to its structure.
pub(crate) enum CelTemplate {
    Scalar(Value),
    /// A placeholder that stands alone, and may give any type.
    Expression(Expression),
    /// Text and placeholders, which must give scalars.
    Joined(Vec<Self>),
    List(Vec<Self>),
    Map(Vec<(String, Self)>),
}

impl CelTemplate {
    pub(super) fn expressions(&self) -> Vec<&Expression> {
        match self {
            Self::Scalar(_) => Vec::new(),
            Self::Expression(expression) => vec![expression],
            Self::Joined(all) | Self::List(all) => all.iter().flat_map(Self::expressions).collect(),
            Self::Map(fields) => fields.iter().flat_map(|(_, it)| it.expressions()).collect(),
        }
    }

    pub(super) fn field(&self, key: &str) -> Option<&Self> {
        let Self::Map(fields) = self else { return None };
        (fields.iter()).find_map(|(name, field)| (name == key).then_some(field))
    }

    pub(super) fn literal(&self, key: &str) -> Option<&str> {
        match self.field(key)? {
            Self::Scalar(value) => value.as_str(),
            _ => None,
        }
    }
}

/// Compiles the templates of one policy.
pub(super) struct TemplateReader<'p> {
    program: &'p Program,
    interpolates: bool,
    bytes: usize,
    cel_bytes: usize,
}

impl<'p> TemplateReader<'p> {
    pub(super) fn new(program: &'p Program) -> Self {
        Self {
            program,
            interpolates: false,
            bytes: 0,
            cel_bytes: 0,
        }
    }

    /// A list of the template's documents.
    pub(super) fn read(&mut self, reader: &mut PolicyReader, node: &Node) -> Option<CelTemplate> {
        reader.fields(node, &["value", "interpolate"]);
        let modes = [("none", false), ("cel", true)];
        self.interpolates = reader.choice(node, "interpolate", &modes) == Some(true);
        let (text, field) = (reader.required_text(node, "value")?, node.path_to("value"));
        reader.parsed(&field, self.spend(0))?;
        let mut documents = Vec::new();
        for (line, document) in reader.parsed(&field, yaml::parse_all(text))? {
            let compiled = self.compile(document).and_then(check_object);
            let located = |cause| format!("in the document at line {line}: {cause}");
            documents.push(reader.parsed(&field, compiled.map_err(located))?);
        }
        if documents.is_empty() {
            reader.broken(&field, "the template holds no object");
        }
        let template = CelTemplate::List(documents);
        for expression in template.expressions() {
            reader.check_cel_posts(&field, expression.tree());
        }
        Some(template)
    }

    fn spend(&mut self, bytes: usize) -> Result<(), String> {
        self.bytes += size_of::<Value>() + bytes;
        if self.bytes <= MAX_BYTES && self.cel_bytes <= MAX_SOURCE_BYTES {
            return Ok(());
        }
        let (all, cel) = (MAX_BYTES >> 20, MAX_SOURCE_BYTES >> 10);
        Err(format!(
            "the policy's templates pass the limit of {all} MiB, or of {cel} KiB of CEL; split it"
        ))
    }

    fn compile(&mut self, value: Value) -> Result<CelTemplate, String> {
        self.spend(value.as_str().map_or(0, str::len))?;
        match value {
            Value::String(text) if self.interpolates => self.scalar(&text),
            Value::Array(items) => {
                let items = items.into_iter().map(|item| self.compile(item));
                items.collect::<Result<_, _>>().map(CelTemplate::List)
            }
            Value::Object(fields) => {
                let field = |(key, field): (String, _)| Ok((self.key(key)?, self.compile(field)?));
                let fields = fields.into_iter().map(field);
                fields.collect::<Result<_, _>>().map(CelTemplate::Map)
            }
            scalar => Ok(CelTemplate::Scalar(scalar)),
        }
    }

    fn key(&mut self, key: String) -> Result<String, String> {
        let shown = excerpt(&key, 60);
        match self.compile(key.into())? {
            CelTemplate::Scalar(Value::String(key)) => Ok(key),
            _ => Err(format!(
                "the key `{shown}` has a placeholder; let one placeholder give the whole map"
            )),
        }
    }

    fn scalar(&mut self, mut rest: &str) -> Result<CelTemplate, String> {
        let (mut parts, mut text) = (Vec::new(), String::new());
        let flush = |text: &mut String| {
            (!text.is_empty()).then(|| CelTemplate::Scalar(std::mem::take(text).into()))
        };
        while let Some((before, after)) = rest.split_once("((") {
            if let Some(plain) = before.strip_suffix('\\') {
                text.extend([plain, "(("]);
                rest = after;
                continue;
            }
            text += before;
            let (source, tail) = split_placeholder(after).ok_or_else(|| {
                let start = excerpt(after, 40);
                format!("`(( {start}` has no closing `))`; write `\\((` for plain text")
            })?;
            self.cel_bytes += source.len().max(MIN_SOURCE_BYTES);
            self.spend(0)?;
            let compiled = self.program.environment.compile(source.trim(), Type::Dyn);
            let located = |error| format!("in `(( {} ))`: {error}", excerpt(source, 60));
            parts.extend(flush(&mut text));
            parts.push(CelTemplate::Expression(compiled.map_err(located)?));
            rest = tail;
        }
        text += rest;
        parts.extend(flush(&mut text));
        Ok(match parts.len() {
            0 | 1 => parts.pop().unwrap_or(CelTemplate::Scalar("".into())),
            _ => CelTemplate::Joined(parts),
        })
    }
}

fn check_object(document: CelTemplate) -> Result<CelTemplate, String> {
    let is_missing = |key: &&str| document.field(key).is_none();
    match ["apiVersion", "kind"].into_iter().find(is_missing) {
        Some(key) if !matches!(document, CelTemplate::Expression(_)) => {
            Err(format!("expected an object with `{key}`"))
        }
        _ => Ok(document),
    }
}

/// The expression up to the `))` that is outside its own brackets and strings, and what follows.
fn split_placeholder(text: &str) -> Option<(&str, &str)> {
    let (mut depth, mut quote, mut is_escaped) = (0_usize, None, false);
    for (at, character) in text.char_indices() {
        match (quote, character) {
            _ if std::mem::take(&mut is_escaped) => {}
            (Some(_), '\\') => is_escaped = true,
            (Some(open), _) => quote = quote.filter(|_| character != open),
            (None, '"' | '\'') => quote = Some(character),
            (None, '(') => depth += 1,
            (None, ')') if depth > 0 => depth -= 1,
            (None, ')') => {
                let (source, rest) = text.split_at_checked(at)?;
                return Some((source, rest.strip_prefix("))")?));
            }
            (None, _) => {}
        }
    }
    None
}
