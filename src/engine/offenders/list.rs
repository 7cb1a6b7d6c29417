//! Words each offender, and decides which values may be shown.
//!
//! Only what the writer sent is quoted, less a Secret's data and the values of `env`. What a lookup
//! gave is never quoted, since the writer may have no right to read it.

use serde_json::Value;

use super::condition::{written, written_tree};
use crate::engine::run::Run;
use crate::engine::scope::{VariableRef, View};
use crate::k8s::credential;
use crate::k8s::json::is_scalar;
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::k8s::pointer::{items, text, unescape};
use crate::k8s::server_generated::LAST_APPLIED;
use crate::k8s::support::one_line;
use crate::policy::{EntrySource, Query, Sources, Text};

const MAX_OFFENDERS: usize = 20;
/// Of one path, value or expectation.
const MAX_CHARS: usize = 240;
/// How many variables are followed in search of a value's sources.
const MAX_VISITS: u32 = 200;
/// A shorter text is part of too many others to count as quoted.
const MIN_QUOTE: usize = 4;

/// Where a value is.
pub(super) struct Place {
    /// In the object. For a computed value, that of the nearest thing that it stems from.
    pub(super) path: Vec<String>,
    /// What a computed value is called.
    pub(super) computed: Option<String>,
    /// Whether what is computed from it may be shown.
    pub(super) is_shown: bool,
}

impl Place {
    pub(super) fn root() -> Self {
        Self {
            path: Vec::new(),
            computed: None,
            is_shown: true,
        }
    }
}

pub(in crate::engine) struct OffenderList<'a> {
    run: &'a Run<'a>,
    /// Whether a mutation may have copied a Secret's data to any place.
    is_tainted: bool,
    env_values: Vec<&'a str>,
    lines: Vec<String>,
    left_out: usize,
    /// Starts each line that is added.
    pub(in crate::engine) prefix: String,
    pub(super) is_cut_short: bool,
}

impl<'a> OffenderList<'a> {
    pub(super) fn new(run: &'a Run<'a>, is_tainted: bool) -> Self {
        let mut env_values = Vec::new();
        visit(run.request.subject(), &mut Vec::new(), &mut |value, _| {
            env_values.extend(items(value, "/env").iter().map(|it| text(it, "/value")));
            run.budget.spend(1).is_ok()
        });
        env_values.retain(|value| !value.is_empty());
        Self {
            run,
            is_tainted,
            env_values,
            lines: Vec::new(),
            left_out: 0,
            prefix: String::new(),
            is_cut_short: false,
        }
    }

    pub(super) fn into_lines(mut self) -> Vec<String> {
        let is_cut_short = self.is_cut_short || self.run.budget.spend(1).is_err();
        self.lines.extend(match (self.left_out, is_cut_short) {
            (0, false) => None,
            (0, true) => Some("the search for further offenders was cut short".to_owned()),
            (count, false) => Some(format!("and {count} more")),
            (count, true) => Some(format!("and at least {count} more")),
        });
        self.lines
    }

    /// `near` is a path in the object, whose container the line names.
    pub(in crate::engine) fn add(&mut self, near: &[String], line: &str) {
        // Once the steps have run out, everything seems to fail.
        if self.run.budget.spend(1).is_err() {
            return;
        }
        let is_list = |key: &String| CONTAINER_LISTS.contains(&key.as_str());
        let container = (near.iter().rposition(is_list))
            .and_then(|list| self.at(near.get(..list + 2)?)?.get("name")?.as_str())
            .map(|name| format!("container {:?}: ", one_line(name, 63)));
        let line = format!("{}{}{line}", self.prefix, container.unwrap_or_default());
        let line = one_line(&line, 4 * MAX_CHARS);
        match self.lines.contains(&line) {
            true => {}
            false if self.lines.len() < MAX_OFFENDERS => self.lines.push(line),
            false => self.left_out += 1,
        }
    }

    pub(in crate::engine) fn field(&mut self, path: &[String], expected: &str) {
        let found = self.at(path).unwrap_or(&Value::Null);
        let line = sentence(&pointer(path), found, self.is_public(path), expected);
        self.add(path, &line);
    }

    /// For a value that is no field of the object.
    pub(super) fn computed(&mut self, near: &Place, name: &str, found: &Value, expected: &str) {
        let is_shown = near.is_shown && !self.quotes_env(found);
        let name = match near.path.is_empty() {
            true => name.to_owned(),
            false => format!("at {}, {name}", pointer(&near.path)),
        };
        self.add(&near.path, &sentence(&name, found, is_shown, expected));
    }

    /// For what is `found` some `steps` beneath `place`.
    pub(super) fn within(
        &mut self,
        place: &Place,
        steps: &[String],
        found: &Value,
        expected: &str,
    ) {
        match &place.computed {
            None => self.field(&[&place.path, steps].concat(), expected),
            Some(name) => {
                let name = steps.iter().fold(name.clone(), |name, it| name + "." + it);
                self.computed(place, &name, found, expected);
            }
        }
    }

    fn at(&self, path: &[String]) -> Option<&'a Value> {
        (path.iter()).try_fold(self.run.request.subject(), |value, step| match value {
            Value::Array(items) => items.get(step.parse::<usize>().ok()?),
            _ => value.get(step),
        })
    }

    fn is_public(&self, path: &[String]) -> bool {
        let path = Vec::from_iter(path.iter().map(String::as_str));
        !self.is_tainted
            && !matches!(*path, [.., "env", _, "value"] | [.., LAST_APPLIED])
            && (!self.run.request.holds_credential() || credential::is_public(&path))
    }

    /// The path of `wanted`, if it is a part of the object or the copy of only one.
    pub(in crate::engine) fn locate(&self, wanted: &Value) -> Option<Vec<String>> {
        let (mut found, mut copies) = (None, 0);
        visit(
            self.run.request.subject(),
            &mut Vec::new(),
            &mut |value, path| {
                let is_itself = std::ptr::eq(value, wanted);
                if is_itself || !is_scalar(value) && value == wanted {
                    found = Some(Vec::from_iter(path.iter().map(Step::to_text)));
                    copies = if is_itself { 1 } else { copies + 1 };
                }
                !is_itself && self.run.budget.spend(1).is_ok()
            },
        );
        found.filter(|_| copies == 1)
    }

    /// `is_shown` says whether its list may be shown.
    pub(super) fn place_of(
        &self,
        element: &Value,
        index: usize,
        outer: Option<&Place>,
        is_shown: bool,
    ) -> Place {
        if let Some(path) = self.locate(element) {
            return Place {
                is_shown: self.is_public(&path),
                computed: None,
                path,
            };
        }
        // An element of `images` says where it is from.
        let path = match text(element, "/jsonPointer").strip_prefix('/') {
            Some(steps) if is_shown => steps.split('/').map(unescape).collect(),
            _ => outer.map(|it| it.path.clone()).unwrap_or_default(),
        };
        Place {
            path,
            computed: Some(format!("element[{index}]")),
            is_shown,
        }
    }

    /// A pattern's variable: its value if that may be shown, or else what the policy says.
    pub(super) fn variable(&self, text: &Text, view: &View, near: &Place) -> Value {
        let source = written(&text.template);
        let is_shown = near.is_shown && self.may_show(&source, &text.reads, view);
        match view.value(text) {
            Ok(value) if is_shown && !self.quotes_env(&value) => value.into_owned(),
            _ => source.into(),
        }
    }

    /// Whether the value of the expression `source` can come only from what the writer may see.
    pub(super) fn may_show(&self, source: &str, reads: &Sources, view: &View) -> bool {
        reads.paths.is_empty()
            || !(self.is_tainted || self.run.request.holds_credential() || self.names_env(source))
                && self.is_sent(reads, view, &mut MAX_VISITS.clone())
    }

    fn names_env(&self, source: &str) -> bool {
        let mut words = source.split(|c: char| !c.is_alphanumeric());
        !self.env_values.is_empty() && words.any(|word| matches!(word, "env" | "value" | "applied"))
    }

    /// Catches what [`Self::names_env`] cannot, such as a whole container turned into text.
    pub(super) fn quotes_env(&self, value: &Value) -> bool {
        let text = value.to_string();
        let is_quoted = |own: &&str| {
            let escaped = Value::from(*own).to_string();
            own.len() >= MIN_QUOTE && text.contains(escaped.trim_matches('"'))
        };
        let steps = self.env_values.len().saturating_mul(1 + text.len() / 256);
        self.run.budget.spend_items(steps).is_err()
            || !self.env_values.is_empty() && text.contains("\"value")
            || self.env_values.iter().any(is_quoted)
    }

    fn is_sent(&self, reads: &Sources, view: &View, visits: &mut u32) -> bool {
        reads.paths.iter().all(|path| {
            *visits = visits.saturating_sub(1);
            let Some(root) = path.first().filter(|_| *visits > 0) else {
                return false;
            };
            match view.binding(root) {
                None => true,
                Some(VariableRef::BuiltIn) => {
                    root != "request" || path.get(1).is_some_and(|key| key != "oldObject")
                }
                Some(VariableRef::Given(value)) => value.is_number(),
                Some(VariableRef::Element(_, list, view)) => self.is_sent(list, &view, visits),
                Some(VariableRef::Entry(entry, _, view)) => {
                    let EntrySource::Variable(variable) = &entry.source else {
                        return false;
                    };
                    let mut trees = variable.value.iter().chain(&variable.default);
                    let names_env = match &variable.query {
                        Some(Query::Fixed(query, _)) => self.names_env(query.as_str()),
                        other => other.is_some(),
                    } || trees
                        .any(|it| self.names_env(&written_tree(it).to_string()));
                    !names_env && variable.reads().all(|it| self.is_sent(it, &view, visits))
                }
            }
        })
    }
}

/// As Kyverno's messages write a path.
fn pointer(path: &[String]) -> String {
    (path.iter()).fold("/".to_owned(), |path, step| path + step + "/")
}

fn sentence(name: &str, found: &Value, is_shown: bool, expected: &str) -> String {
    let found = match found {
        Value::Null => "not set".to_owned(),
        // These may hold anything.
        Value::Object(_) => "set".to_owned(),
        Value::Array(items) if !items.iter().all(is_scalar) => "set".to_owned(),
        _ if is_shown => found.to_string(),
        _ => "set (value withheld)".to_owned(),
    };
    let [name, found, expected] = [name, &found, expected].map(|it| one_line(it, MAX_CHARS));
    format!("{name} is {found}, expected {expected}")
}

enum Step<'v> {
    Key(&'v str),
    Index(usize),
}

impl Step<'_> {
    fn to_text(&self) -> String {
        match self {
            Self::Key(key) => (*key).to_owned(),
            Self::Index(index) => index.to_string(),
        }
    }
}

/// Shows each part of `value` to `goes_on`, until that says no.
fn visit<'v>(
    value: &'v Value,
    path: &mut Vec<Step<'v>>,
    goes_on: &mut dyn FnMut(&'v Value, &[Step<'v>]) -> bool,
) -> bool {
    let fields = value.as_object().into_iter().flatten();
    let fields = fields.filter(|(key, _)| *key != "managedFields");
    let items = value.as_array().into_iter().flatten().enumerate();
    let mut parts = (fields.map(|(key, field)| (Step::Key(key), field)))
        .chain(items.map(|(index, item)| (Step::Index(index), item)));
    goes_on(value, path)
        && parts.all(|(step, part)| {
            path.push(step);
            let is_whole = visit(part, path, goes_on);
            path.pop();
            is_whole
        })
}
