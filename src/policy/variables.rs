//! Strings and trees with `{{ }}` variables, and the checks on what those read.

use serde_json::Value;

use super::diagnostic::closest;
use super::reader::{Node, PolicyReader};
use crate::expr::glob::has_wildcard;
use crate::expr::jmespath::Expression;
use crate::expr::template::{self, Template, ValueTemplate};

/// Variables that the engine supplies outside `foreach`.
pub(crate) const BUILT_IN: [&str; 4] = [
    "request",
    "images",
    "serviceAccountName",
    "serviceAccountNamespace",
];

/// The inputs of an expression, from which the engine tells a request's text from the policy's.
pub(crate) struct Sources {
    /// The leading field paths read from the variables.
    pub(crate) paths: Vec<Vec<String>>,
    /// The strings with a wildcard that the author wrote.
    pub(crate) wildcards: Vec<String>,
}

impl Sources {
    fn new(paths: Vec<Vec<String>>, source: &Value) -> Self {
        let mut wildcards = Vec::new();
        for_each_string(source, &mut |text| {
            // In JMESPath, `*` and `?` also write projections and filters, which are not wildcards.
            let is_syntax = !paths.is_empty();
            let plain = ["[*]", "[?", ".*"]
                .iter()
                .filter(|_| is_syntax && split(text).iter().all(Piece::is_variable))
                .fold(text.to_owned(), |plain, syntax| plain.replace(syntax, ""));
            if has_wildcard(&plain) {
                wildcards.push(text.to_owned());
            }
        });
        Self { paths, wildcards }
    }
}

/// A string with variables.
pub(crate) struct Text {
    pub(crate) template: Template,
    pub(crate) reads: Sources,
}

/// A JSON value with variables.
pub(crate) struct Tree {
    pub(crate) template: ValueTemplate,
    pub(crate) reads: Sources,
}

impl Tree {
    /// For a value whose parts have been checked on their own.
    pub(super) fn unchecked(source: &Value) -> Option<Self> {
        let template = ValueTemplate::parse(source).ok()?;
        let reads = Sources::new(template.root_paths(), source);
        Some(Self { template, reads })
    }
}

/// A message. One whose variables fail is shown as written.
pub(crate) struct RuleMessage {
    pub(crate) source: String,
    pub(crate) template: Option<Template>,
}

/// A bare JMESPath expression, as in `list` and `jmesPath`.
pub(crate) enum Query {
    Fixed(Expression, Sources),
    /// A variable that yields the expression.
    Computed(Text),
}

impl Query {
    pub(crate) fn reads(&self) -> &Sources {
        match self {
            Self::Fixed(_, reads) => reads,
            Self::Computed(text) => &text.reads,
        }
    }
}

/// What a query runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Input {
    Variables,
    Value,
}

/// A run of a string: plain text, or one outermost variable with its braces.
#[derive(Clone, Copy)]
pub(super) enum Piece<'t> {
    Plain(&'t str),
    Variable(&'t str),
}

impl Piece<'_> {
    fn is_variable(&self) -> bool {
        matches!(self, Self::Variable(_))
    }
}

/// Splits `text` at its outermost variables. Escaped and unclosed braces are plain text.
pub(super) fn split(text: &str) -> Vec<Piece<'_>> {
    let slice = |range| text.get(range).unwrap_or_default();
    let (mut pieces, mut done) = (Vec::new(), 0);
    for range in template::variables(text) {
        pieces.push(Piece::Plain(slice(done..range.start)));
        done = range.end;
        pieces.push(Piece::Variable(slice(range)));
    }
    pieces.push(Piece::Plain(slice(done..text.len())));
    pieces.retain(|piece| !matches!(piece, Piece::Plain("")));
    pieces
}

pub(super) fn is_one_variable(text: &str) -> bool {
    matches!(split(text.trim()).as_slice(), [Piece::Variable(_)])
}

pub(super) fn has_variable(text: &str) -> bool {
    split(text).iter().any(Piece::is_variable)
}

/// Whether any string or map key has a variable.
pub(super) fn holds_variable(value: &Value) -> bool {
    let mut found = false;
    for_each_string(value, &mut |text| found |= has_variable(text));
    found
}

/// Visits every string and map key.
pub(super) fn for_each_string(value: &Value, visit: &mut dyn FnMut(&str)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter().for_each(|item| for_each_string(item, visit)),
        Value::Object(fields) => fields.iter().for_each(|(key, field)| {
            visit(key);
            for_each_string(field, visit);
        }),
        _ => {}
    }
}

/// A copy with every string and map key rewritten.
pub(super) fn map_strings(value: &Value, rewrite: &dyn Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => rewrite(text).into(),
        Value::Array(items) => items.iter().map(|v| map_strings(v, rewrite)).collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, field)| (rewrite(key), map_strings(field, rewrite)))
            .collect(),
        other => other.clone(),
    }
}

/// `\$(` is how a policy writes the `$(` of a container's environment variable.
pub(super) fn unescape_references(text: &str) -> String {
    text.replace("\\$(", "$(")
}

/// The depth in `element2` or `elementIndex2`: `Some(None)` for the innermost, `None` for any
/// other name.
pub(crate) fn element_depth(name: &str, stem: &str) -> Option<Option<usize>> {
    match name.strip_prefix(stem)? {
        "" => Some(None),
        digits => digits.parse().ok().map(Some),
    }
}

impl PolicyReader {
    pub(super) fn as_template(&mut self, node: &Node) -> Option<Text> {
        let source = self.as_text(node)?;
        self.template(&node.path, source)
    }

    pub(super) fn template(&mut self, field: &str, source: &str) -> Option<Text> {
        let template = self.parsed(field, Template::parse(source))?;
        self.check_variables(field, source, true);
        let reads = Sources::new(template.root_paths(), &source.into());
        Some(Text { template, reads })
    }

    pub(super) fn as_tree(&mut self, node: &Node) -> Option<Tree> {
        let source = map_strings(node.value, &unescape_references);
        match ValueTemplate::parse(&source) {
            Ok(template) => {
                for_each_string(&source, &mut |text| {
                    self.check_variables(&node.path, text, true);
                });
                let reads = Sources::new(template.root_paths(), &source);
                Some(Tree { template, reads })
            }
            Err(errors) => {
                for (inner, error) in errors {
                    self.broken(&node.path_within(&inner), error.to_string());
                }
                None
            }
        }
    }

    /// The message at `key`. A fault in it cannot change a verdict, so it is only a warning.
    pub(super) fn message(&mut self, node: &Node, key: &str) -> Option<RuleMessage> {
        let source = unescape_references(self.text(node, key)?);
        let field = node.path_to(key);
        let template = Template::parse(&source);
        match &template {
            Ok(_) => self.check_variables(&field, &source, false),
            Err(error) => self.warn(&field, error.to_string()),
        }
        let template = template.ok();
        Some(RuleMessage { source, template })
    }

    pub(super) fn as_query(&mut self, node: &Node, input: Input) -> Option<Query> {
        let source = self.as_text(node)?;
        if is_one_variable(source) {
            return Some(Query::Computed(self.template(&node.path, source.trim())?));
        }
        let expression = self.parsed(&node.path, Expression::parse(source))?;
        self.check_variables(&node.path, source, true);
        let paths = match input {
            Input::Variables => expression.root_paths(),
            Input::Value => expression.nested_root_paths(),
        };
        self.check_roots(&node.path, &paths, false);
        let reads = Sources::new(paths, &format!("{{{{{source}}}}}").into());
        Some(Query::Fixed(expression, reads))
    }

    /// An unknown variable refuses the policy if the text `decides` a verdict, and else only warns.
    fn check_variables(&mut self, field: &str, text: &str, decides: bool) {
        for piece in split(text) {
            let Piece::Variable(variable) = piece else {
                continue;
            };
            let paths = Template::parse(variable).map(|parsed| parsed.root_paths());
            let paths = paths.unwrap_or_default();
            if paths.iter().any(|path| is_identity(path)) {
                let cause = format!("variable {variable} is not allowed in background mode");
                self.rule.reads_user |= decides;
                self.rules_out_scans(field, &cause);
            }
            // Kyverno admits any variable that calls a function.
            self.check_roots(field, &paths, decides && !variable.contains('('));
        }
    }

    fn check_roots(&mut self, field: &str, paths: &[Vec<String>], is_strict: bool) {
        self.rule.reads_roles |= paths.iter().any(|path| match path.as_slice() {
            [root] => root == "request",
            [root, field, ..] => root == "request" && (field == "roles" || field == "clusterRoles"),
            [] => false,
        });
        let background = &mut self.rule.background;
        background.reads_user |= paths.iter().any(|path| is_identity(path));
        background.reads_old_object |= paths.iter().any(|path| match path.as_slice() {
            [root] => root == "request",
            [root, field, ..] => root == "request" && field == "oldObject",
            [] => true,
        });
        let roots = paths.iter().filter_map(|path| path.first());
        let (known, unknown): (Vec<_>, Vec<_>) = roots.partition(|root| self.is_defined(root));
        for root in unknown {
            let message = format!("unknown variable `{root}`; {}", self.fix_for(root));
            if is_strict && known.is_empty() {
                self.refuse(field, message);
            } else {
                self.warn(field, message);
            }
        }
    }

    fn is_defined(&self, root: &str) -> bool {
        let depth = element_depth(root, "element").or_else(|| element_depth(root, "elementIndex"));
        self.rule.takes_any_variable
            || BUILT_IN.contains(&root)
            || self.rule.sees_target && root == "target"
            || self.rule.context_names.iter().any(|name| name == root)
            || depth.is_some_and(|depth| depth.unwrap_or(0) < self.rule.foreach_depth)
    }

    fn fix_for(&self, root: &str) -> String {
        let mut names = BUILT_IN.to_vec();
        names.extend(self.rule.context_names.iter().map(String::as_str));
        if self.rule.foreach_depth > 0 {
            names.extend(["element", "elementIndex"]);
        } else if root.starts_with("element") {
            return "it exists only inside foreach".to_owned();
        }
        match (root, closest(root, &names)) {
            ("object" | "oldObject", _) => format!("did you mean `request.{root}`?"),
            ("target", _) => {
                "it exists only in a target's context and preconditions, and in its patch"
                    .to_owned()
            }
            ("", _) => "an empty string is written `''`".to_owned(),
            (_, Some(name)) => format!("did you mean `{name}`?"),
            (_, None) => "declare it under `context`, or write `\\{{` for plain braces".to_owned(),
        }
    }
}

fn is_identity(path: &[String]) -> bool {
    match path {
        [root, field, ..] if root == "request" => {
            matches!(field.as_str(), "userInfo" | "roles" | "clusterRoles")
        }
        [root, ..] => root == "serviceAccountName" || root == "serviceAccountNamespace",
        [] => false,
    }
}
